"""Small base models, small tuning sets and short tuning runs."""

import json
import random

from data_prep.tokenizer import Tokenizer
from pipeline.model.folder import write_model
from tests.helpers import random_model, run_stage
from tests.inference_helpers import SHAPES, WORDS, small_tokenizer

STOCK = ("gpt2", "llama", "modern")
SHORT = ("samples=0", "train.batch_tokens=128", "lora.rank=4")


def base_folder(folder, shape="modern", tokenizer=None, **changes):
    """Its weights are random, and large enough to show in the logits but small enough to learn from."""
    tokenizer: Tokenizer = tokenizer or small_tokenizer()
    model = random_model(**{"vocab_size": tokenizer.vocab_size, "context": 128} | SHAPES[shape] | changes)
    folder.mkdir(parents=True, exist_ok=True)
    write_model(folder, model.config, model.state_dict(), tokenizer)
    return folder


def rows(count=40, seed=0):
    """They serve every stage. A chosen reply always ends in `times`, and a rejected one in `sailor`."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    made = [(f"{words(4)} {number}?", f"{words(5)} times", f"{words(5)} sailor") for number in range(count)]
    return [{"prompt": prompt, "completion": good, "chosen": good, "rejected": bad} for prompt, good, bad in made]


def write_rows(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tuning_words(root, model, source, *words):
    return [*SHORT, f"root={root}", f"model={model}", f"data.source={source}", *words]


def tune(stage, root, model, source, *words):
    return run_stage(stage, *tuning_words(root, model, source, *words))


def make_job(stage, module, root, model, source, *words):
    from pipeline.tune.start import Start
    from tests.helpers import stage_config

    config = stage_config(stage, *tuning_words(root, model, source, *words))
    return module.make_job(Start.find(stage, config), config)
