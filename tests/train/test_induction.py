import copy
from dataclasses import replace

import pytest
import torch

from data_prep.errors import UserError
from data_prep.files import write_json
from pipeline.__main__ import parse, values_of_runs
from pipeline.model.gpt import GPT
from pipeline.recipes.budget import Speed, choose
from pipeline.runs.run import Run
from pipeline.train import induction
from tests.helpers import MODERN, assert_same_weights, pretrain, run_stage, stage_config, weights

ON = "train.induction_heads=true"
WIDE = replace(MODERN, context=64, layers=3, width=256, head_size=64)


def share_copied(model):
    """Of the tokens that are the model's first guess when a random text comes for the second time."""
    tokens = torch.stack([torch.randperm(300)[:32] for _ in range(4)]).repeat(1, 2)
    return (model(tokens)[:, 33:-1].argmax(-1) == tokens[:, 34:]).float().mean()


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_the_model_copies_from_its_context_before_any_training(kv_heads):
    torch.manual_seed(0)
    model = GPT(replace(WIDE, kv_heads=kv_heads))
    assert share_copied(model) < 0.1
    induction.add_induction_heads(model)
    assert share_copied(model) > 0.8


def test_a_rank_that_holds_only_some_rows_gets_the_same_values_there(monkeypatch):
    whole = GPT(WIDE)
    shard = copy.deepcopy(whole)
    torch.manual_seed(0)
    induction.add_induction_heads(whole)
    for rows in (slice(0, 30), slice(30, 220), slice(220, None)):  # the cuts fall inside the first and the last head
        monkeypatch.setattr(induction, "local", lambda weight, rows=rows: weight.detach()[rows])
        monkeypatch.setattr(induction, "first_row", lambda _, rows=rows: rows.start)
        torch.manual_seed(0)
        induction.add_induction_heads(shard)
    torch.testing.assert_close(shard.state_dict(), whole.state_dict())


def test_a_run_starts_from_them_and_a_branch_does_not_write_them_again(shards, tmp_path):
    parent = pretrain(tmp_path, shards, ON, "name=parent", "train.keep_steps=4")
    assert weights(parent)["embedding.weight"].mean(dim=0).norm() > 0.8 * 32**0.5  # the constant direction
    assert_same_weights(parent, run_stage("pretrain", f"root={tmp_path}", "from=parent@4", "name=child"))


@pytest.mark.parametrize(("word", "fix"), [("arch=gpt2", "arch=modern"), ("size.heads=2", "4 heads")])
def test_a_model_without_room_for_them_is_refused(word, fix):
    with pytest.raises(UserError, match=fix):
        stage_config("pretrain", "size=10m", ON, word)


def chosen(*words):
    config = stage_config("pretrain", *words)
    return choose(config, 4096, [10**12], Speed.of_cpus(2)).config


@pytest.mark.parametrize(
    ("words", "is_on"),
    [
        ("", True),
        ("size=125m train.tokens=1e7", True),
        ("size=125m", False),
        ("size=125m train.induction_heads=true", True),
        ("train.induction_heads=false", False),
        ("arch=gpt2", False),
        ("arch=speedrun", False),
        ("size.width=64", False),
        ("size.heads=8", False),
    ],
)
def test_auto_means_a_short_run_of_a_model_with_room(words, is_on):
    config = chosen(*words.split())
    assert config.train.induction_heads is is_on
    plain = chosen(*words.split(), "train.induction_heads=false")
    assert config.optim.embedding_lr / plain.optim.embedding_lr == pytest.approx(0.25 if is_on else 1, rel=0.01)


@pytest.mark.parametrize(
    ("words", "values"),
    [
        ("arch.qk_norm=false,true", [False, False]),
        ("size.width=64,128", [False, False]),
        ("train.tokens=5e6,2e7 from=null", [False, False]),
        ("seed=0,1", ["auto", "auto"]),
        ("size.width=128,256 train.induction_heads=true", [True, True]),
    ],
)
def test_a_sweep_over_models_starts_them_all_alike(words, values):
    runs = values_of_runs(parse(["pretrain", "-m", *words.split()]))
    assert [run["train"]["induction_heads"] for run in runs.values()] == values


@pytest.mark.parametrize(("words", "heads"), [("", 4), ("size.width=64", 2), ("size.width=384 size.kv_heads=3", 3)])
def test_a_narrow_model_gets_several_heads(words, heads):
    assert chosen(*words.split()).model(4096).heads == heads


def test_a_run_from_before_the_default_resumes_and_branches_as_it_began(shards, tmp_path, stopped_at):
    shape = ("size.width=128", "size.heads=auto")
    stopped_at(5, tmp_path, shards, "name=old", *shape, "size.heads=1", "train.induction_heads=false")
    run = Run(tmp_path, "old")
    run.write_config(run.config() | {"size": run.config()["size"] | {"heads": "auto"}})
    branch = run_stage("pretrain", f"root={tmp_path}", "from=old@5", "name=branch", "wandb.mode=disabled")
    assert stage_config("pretrain", f"root={tmp_path}", "from=old@5", "size=tiny", "arch.head_size=128").size.heads == 1
    with pytest.raises(UserError, match="induction_heads was False, now True"):  # since false was typed
        pretrain(tmp_path, shards, "name=old", *shape)
    write_json(run.path / "run.json", {key: value for key, value in run.record().items() if key != "defaults_version"})
    assert_same_weights(pretrain(tmp_path, shards, "name=old", *shape), branch)


def test_an_edited_attention_without_their_matrices_is_refused():
    model = GPT(WIDE)
    del model.blocks[2].attention.key
    with pytest.raises(UserError, match="induction_heads=false"):
        induction.add_induction_heads(model)
