"""Small corpora, small models and short runs for the tests to share."""

import json
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from pipeline.cli.compose import compose
from pipeline.cli.stages import load_stage
from pipeline.config import convert
from pipeline.model.config import NO_EXTRAS, ModelConfig

GPTPIPE = [sys.executable, "-m", "pipeline"]
# Twelve steps of eight rows.
SMALL = (
    "size.layers=2", "size.width=32", "size.heads=4", "tokenizer.vocab_size=300", "data.workers=1",
    "train.context=32", "train.batch_tokens=256", "train.tokens=3072", "train.val_tokens=512", "train.val_steps=6",
    "optim.warmup_steps=3",
)  # fmt: skip
MODERN = ModelConfig(
    vocab_size=300, context=32, layers=2, width=32, heads=4, kv_heads=4, head_size=8, mlp_width=48,
    positions="rotary", rotary_base=10_000.0, norm="rmsnorm", norm_eps=1e-6, activation="swiglu", qk_norm=True,
    bias=False, dropout=0.0, tied_head=False, extras=NO_EXTRAS,
)  # fmt: skip


def write_corpus(path, documents=400, seed=0):
    """Sentences from a small grammar, so that a few steps learn something."""
    rng = random.Random(seed)
    subjects = ["the cat", "a dog", "my neighbour", "the old sailor", "every child", "her brother"]
    verbs = ["sees", "follows", "paints", "remembers", "feeds", "calls"]

    def sentence():
        return f"{rng.choice(subjects)} {rng.choice(verbs)} {rng.choice(subjects)} {rng.randrange(100)} times."

    texts = (" ".join(sentence() for _ in range(rng.randint(2, 9))) for _ in range(documents))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def stage_config(stage, *words):
    return convert(load_stage(stage).Config, compose(stage, [str(word) for word in words]))


def run_stage(stage, *words):
    """In this process, which saves importing torch and Lightning again."""
    return load_stage(stage).run(stage_config(stage, *words))


def small_run(root, source, *words):
    return [*SMALL, f"root={root}", f"data.source={source}", *words]


def pretrain(root, source, *words):
    return run_stage("pretrain", *small_run(root, source, *words))


def command(*words, **options):
    return subprocess.run([*GPTPIPE, *map(str, words)], capture_output=True, text=True, timeout=600, **options)


def importing_from(folder):
    return {"PYTHONPATH": f"{folder}:{os.environ['PYTHONPATH']}"}


def wait_for(condition, seconds=300, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)


def metrics(root, name):
    path = Path(root, "runs", name, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def weights(result):
    from pipeline.model.folder import read_model

    return read_model(Path(result["model"])).state_dict()


def assert_same_weights(one, other, tolerance=0.0):
    """Each tensor's difference, relative to its size."""
    one, other = weights(one), weights(other)
    assert one.keys() == other.keys()
    for name in one:
        assert (one[name] - other[name]).norm() <= tolerance * one[name].norm(), name


def random_model(seed=0, **changes):
    """Every weight is far from zero, so that each part of the model shows in the logits."""
    import torch

    from pipeline.model.gpt import GPT

    model = GPT(replace(MODERN, **changes)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        gain = name.endswith("norm.weight")
        weight.data = torch.randn(weight.shape, generator=generator) * 0.25 + gain
    return model


def logprobs(model, tokens, targets, positions=None, **options):
    from pipeline.model.loss import token_logprobs

    return token_logprobs(model, model.hidden_states(tokens, positions), targets, **options)


def around_training_step(monkeypatch, change):
    """`change` gets each pretraining micro-batch and its loss, and returns the loss to use."""
    from pipeline.recipes.pretrain import Pretrain

    step = Pretrain.training_step
    monkeypatch.setattr(
        Pretrain, "training_step", lambda self, batch: {"loss": change(batch, step(self, batch)["loss"])}
    )


def short_of_memory(folder, rank, rows):
    """Variables under which that rank, in whichever process it starts, runs out of memory at more than `rows` rows."""
    program = f"""
import torch
def embedding(tokens, *rest, real=torch.nn.functional.embedding):
    if torch.distributed.is_initialized() and torch.distributed.get_rank() == {rank} and len(tokens) > {rows}:
        raise torch.OutOfMemoryError
    return real(tokens, *rest)
torch.nn.functional.embedding = embedding
"""
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(program)
    return {"PYTHONPATH": f"{folder / 'site'}:{Path(__file__).parents[1]}"}
