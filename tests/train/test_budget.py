import json
import signal
from functools import reduce
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pipeline.exits import Ended
from pipeline.recipes import budget
from pipeline.recipes.budget import Speed
from pipeline.runs.models import find_model
from pipeline.runs.run import Run
from pipeline.train import spec
from pipeline.train.cost import Cost, Execution
from pipeline.train.dataloader import training_windows
from pipeline.train.loop import Loop
from pipeline.train.optim import make_optimizer
from pipeline.train.parallel import Mesh
from pipeline.train.schedule import Mixture
from tests.helpers import (
    assert_same_weights,
    command,
    metrics,
    pretrain,
    random_model,
    run_stage,
    small_run,
    stage_config,
    weights,
    write_corpus,
)

H100 = Speed.of_gpus("H100", 1)


def chosen(sources, *words, speed=H100):
    config = budget.with_vocabulary(stage_config("pretrain", "data.source=text", *words), sum(sources), speed)
    return budget.choose(config, config.tokenizer.vocab_size, sources, speed)


@pytest.mark.parametrize(
    ("words", "size"),
    [
        ("", "tiny"),
        ("data.source=text", "auto"),
        ("data=tinystories", "auto"),
        ("train.hours=1 size.width=256", "auto"),
        ("data.source=text size.width=256", "tiny"),
        ("data.source=text experiment=smoke", "tiny"),
        ("data.source=text size=40m train.hours=1", "40m"),
    ],
)
def test_auto_is_the_default_for_ones_own_text(words, size):
    assert stage_config("pretrain", *words.split()).size.name == size


@pytest.mark.parametrize("arch", ["modern", "gpt2", "speedrun"])
def test_the_flops_are_those_of_the_real_model(arch):
    model = chosen([10**7], f"arch={arch}", "size=auto", "size.kv_heads=1").model
    assert budget.flops_per_token(model) == Cost.of(model).flops_per_token


@pytest.mark.parametrize(
    ("words", "factor"),
    [
        ("train.batch_tokens=1048576", 2**0.5),
        ("train.batch_tokens=524288 train.tokens=2.5e10", 10**-0.19),
        ("train.batch_tokens=524288 train.tokens=2.5e7", 2),
        ("train.batch_tokens=1024", 0.5),
    ],
)
def test_learning_rates_follow_the_root_of_the_batch_over_the_best_one(words, factor):
    usual, other = (chosen([10**12], "size=125m", *each.split()).config.optim for each in ("", words))
    assert usual.lr == 0.0208
    for key in ("lr", "embedding_lr", "head_lr", "share_lr"):
        assert getattr(other, key) / getattr(usual, key) == pytest.approx(factor, rel=0.01)


def test_more_hours_buy_more_until_the_text_is_used_up():
    choices = [chosen([10**8], f"train.hours={4**power / 100}") for power in range(9)]
    compute = [budget.flops_per_token(each.model) * each.schedule.tokens for each in choices]
    assert all(after > 2 * before for before, after in pairwise(compute[:6]))
    assert [each.model.width for each in choices] == sorted(each.model.width for each in choices)
    assert (compute[-1], choices[-1].is_used_up, choices[4].is_used_up) == (compute[-2], True, False)


def test_the_rule_passes_near_the_published_optima():
    """For 100M to 200M tokens, slowrun and marin found 8 to 16 epochs, and a memory of about half an epoch."""
    choice = chosen([10**8], "train.hours=2")
    optim, schedule = choice.config.optim, choice.schedule
    assert 1.5e8 < budget.matrix_parameters(choice.model) < 6e8
    assert 7 <= schedule.tokens / 10**8 <= 16
    assert 0.3 < schedule.batch_tokens / (optim.lr * optim.uniform_decay) / 10**8 < 0.75


def test_the_weights_of_a_tiny_corpus_forget_within_an_epoch():
    """With a longer memory, 32 epochs of 25 kB ended worse than 23."""
    choice = chosen([10**4], "train.hours=1")
    optim = choice.config.optim
    assert choice.is_used_up
    assert choice.schedule.batch_tokens / (optim.lr * optim.uniform_decay) / 10**4 < 0.5


def test_a_single_epoch_is_not_regularised_and_a_small_source_is():
    plain = chosen([10**10], "size=125m").config
    assert (plain.optim.uniform_decay, plain.train.dropout) == (0, 0)
    assert (plain.optim.lr, plain.optim.embedding_lr, plain.optim.head_lr) == (0.0208, 0.407, 0.0108)
    mixed = chosen([10**10, 10**7], "size=125m", "data.source=[a,b]", "data.weights=[9,1]").config
    assert 0 < mixed.optim.uniform_decay < chosen([10**8], "size=125m", "train.epochs=25").config.optim.uniform_decay


def test_typed_keys_win():
    typed = {"size.width": 320, "size.heads": 5, "train.context": 96, "train.batch_tokens": 960}
    typed |= {"tokenizer.vocab_size": 999, "optim.head_lr": 0.5, "optim.uniform_decay": 0.25, "train.dropout": 0.3}
    config = chosen([10**6], "train.hours=1", "train.epochs=2.5", *(f"{k}={v}" for k, v in typed.items())).config
    assert {key: getattr(getattr(config, key.split(".")[0]), key.split(".")[1]) for key in typed} == typed
    assert config.train.tokens == pytest.approx(2.5e6, abs=2000)


def test_a_preset_that_is_too_large_says_so():
    assert "too few for size=125m" in chosen([750_000], "size=125m").reasons[0]


def test_uniform_decay_shrinks_matrices_and_tables_by_one_share_and_nothing_else():
    model, config = random_model(), chosen([10**6], "size=tiny", "optim.lr=0.04", "optim.uniform_decay=0.5").config
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimizer = make_optimizer(model, config.optim, Mesh(), Execution(micro_batch=1))
    optimizer.parts = []  # which leaves only the decay
    optimizer.step()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight.detach(), before[name] * (0.98 if weight.ndim > 1 else 1))


def test_each_epoch_cuts_other_windows_from_all_of_the_text():
    ids = np.arange(32 * 10 + 1)
    stream = type("Stream", (), {"__len__": lambda _: len(ids), "read": lambda _, at, count: ids[at : at + count]})()
    mixture = Mixture(10, (1.0,), (1.0,), 0, 0, (0,))
    epochs = [training_windows([stream], mixture, 32, 0, step, range(10), shifts=True) for step in range(5)]
    assert len({int(windows[:, 0].min()) for windows in epochs}) == 5
    assert all(len(np.unique(windows[:, 1:])) == 320 for windows in epochs)
    assert (epochs[0] == training_windows([stream], mixture, 32, 0, 0, range(10))).all()


def test_many_epochs_end_better_with_the_rule_than_without(tmp_path):
    text = write_corpus(tmp_path / "little.jsonl", documents=24)
    words = "train.tokens=51200", "train.val_steps=200", "train.val_tokens=4096"
    plain = pretrain(tmp_path, text, *words, "optim.uniform_decay=0", "train.dropout=0")
    assert pretrain(tmp_path, text, *words)["val_loss"] < plain["val_loss"] - 0.03


def test_the_run_ends_with_the_moving_average_of_its_weights_also_after_a_resume(shards, tmp_path, stopped_at):
    every_step = "train.checkpoint_steps=1", "train.keep_checkpoints=99", "train.val_steps=99"
    pretrain(tmp_path, shards, "name=plain", *every_step)
    steps = [find_model(f"plain@{step}", tmp_path).load().state_dict() for step in range(1, 13)]
    words = "name=averaged", "optim.average=0.25", "train.val_steps=99"
    stopped_at(7, tmp_path, shards, *words)
    for name, tensor in weights(pretrain(tmp_path, shards, *words)).items():
        torch.testing.assert_close(
            tensor, reduce(lambda mean, new: mean.lerp(new, 1 / 3), (each[name] for each in steps))
        )


def test_sharded_ranks_decay_and_average_as_one_process_does(shards, tmp_path):
    words = "optim.average=0.25", "optim.uniform_decay=0.5", "train.val_steps=99"
    done = command(
        "pretrain",
        *small_run(tmp_path, shards, *words, "name=two", "hardware.devices=2", "hardware.strategy=fsdp", "json=true"),
    )
    assert done.returncode == 0, done.stderr
    assert_same_weights(json.loads(done.stdout), pretrain(tmp_path, shards, *words), tolerance=0.01)


def test_the_choice_is_stored_and_other_hardware_keeps_it(corpus, tmp_path, monkeypatch):
    words = "pretrain", f"root={tmp_path}", f"data.source={corpus}", "data.workers=1", "train.val_tokens=256"
    monkeypatch.setattr(Speed, "of", lambda _: Speed(4e7, on_gpu=False))
    planned = run_stage("plan", *words[1:])
    whole = run_stage(*words, "name=whole")
    assert planned["parameters"] == pytest.approx(whole["parameters"], rel=0.2)
    assert planned["tokens"] == pytest.approx(whole["tokens"], rel=0.2)
    assert [each["hours"] / planned["hours"] for each in planned["other_hours"]] == [0.5, 1, 2]
    with monkeypatch.context() as patch, pytest.raises(Ended):
        patch.setattr(Loop, "is_validation_due", lambda _, step: step == 2 and signal.raise_signal(signal.SIGTERM))
        run_stage(*words)
    monkeypatch.setattr(Speed, "of", lambda _: Speed(1e9, on_gpu=False))
    assert_same_weights(run_stage(*words), whole)
    assert len(Run.all(tmp_path)) == 2


@pytest.mark.parametrize(
    ("step_seconds", "stop_at"),
    [(lambda step: 1.0, None), (lambda step: 30 if step == 0 else 0.7 if step < 40 else 2.5, 40)],
    ids=["steady", "requeued on slower hardware"],
)
def test_a_run_ends_on_time_with_its_decay_complete(shards, tmp_path, monkeypatch, stopped_at, step_seconds, stop_at):
    clock, train_step = SimpleNamespace(now=0.0), Loop.train_step

    def slow_step(loop, batch):
        clock.now += step_seconds(batch.step)
        return train_step(loop, batch)

    monkeypatch.setattr(spec, "time", SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr(Loop, "train_step", slow_step)
    words = "name=run", "size=tiny", "train.tokens=auto", "train.val_steps=auto", "train.hours=0.04"
    if stop_at:
        stopped_at(stop_at, tmp_path, shards, *words)
        clock.now += 10_000  # in the queue
    result = pretrain(tmp_path, shards, *words)
    assert clock.now % 10_000 == pytest.approx(144, rel=0.05)
    rates = [row["lr"] for row in metrics(tmp_path, "run")]
    assert len(rates) == result["steps"] == Run(tmp_path, "run").record()["steps"]
    assert rates[-1] == pytest.approx(0.02 * max(rates))
    assert "slower than was planned for" in Run(tmp_path, "run").log.read_text()
    assert all(0 <= before - after < 0.1 * max(rates) for before, after in pairwise(rates[2:]))
    assert pretrain(tmp_path, shards, *words) == result
