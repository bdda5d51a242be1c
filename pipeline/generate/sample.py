"""A quick look at what a model writes unprompted."""

from dataclasses import replace

from data_prep.tokenizer import Tokenizer
from pipeline.generate.config import Decoding
from pipeline.generate.generator import Generator
from pipeline.generate.reader import Reader
from pipeline.model.gpt import GPT


def plain_decoding(max_new_tokens: int, temperature: float, seed: int) -> Decoding:
    return Decoding(
        max_new_tokens=max_new_tokens,
        min_new_tokens=0,
        temperature=temperature,
        top_k=None,
        top_p=1.0,
        repetition_penalty=1.0,
        beams=1,
        length_penalty=1.0,
        stop=(),
        seed=seed,
    )


def sample_text(model: GPT, tokenizer: Tokenizer, max_new_tokens: int, seed: int) -> str:
    """The beginning of one document, no longer than the context."""
    count = min(max_new_tokens, model.config.context)
    settings = replace(plain_decoding(count, 0.8, seed), min_new_tokens=count, top_k=50)
    generator = Generator(Reader(model), tokenizer, {tokenizer.start_id, tokenizer.end_id})
    was_training = model.training
    model.eval()
    try:
        return generator.complete([[tokenizer.start_id]], settings, batch_size=1)[0].text
    finally:
        model.train(was_training)
