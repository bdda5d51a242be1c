"""Real weights, beside transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.api import load

PROMPT = "In 1969, the first people to"
TEXT = "The café opened in 1921. Its owner, a sailor from Kraków, served tea, bread and soup until the winter of 1939."


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_greedy_text_beams_and_loss_equal_transformers(name):
    ours, tokenizer = load(name), AutoTokenizer.from_pretrained(name)
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    for beams in (1, 3):
        expected = theirs.generate(ids, do_sample=False, num_beams=beams, max_new_tokens=12)[0, ids.shape[1] :]
        (completion,) = ours.complete([PROMPT], temperature=0, beams=beams, max_new_tokens=12)
        assert (completion.token_ids, completion.text) == (expected.tolist(), tokenizer.decode(expected))
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(TEXT).input_ids]])
    with torch.no_grad():
        assert ours.score(TEXT).loss == pytest.approx(theirs(ids, labels=ids).loss.item(), rel=1e-5)
