import shutil

import pytest

from data_prep.errors import UserError
from pipeline.experiments import identity, run
from pipeline.experiments.run import Run
from pipeline.train import steps
from tests.helpers import assert_same_weights, pretrain, write_corpus


def test_a_finished_run_returns_at_once_whatever_the_hardware(shards, tmp_path, monkeypatch):
    first = pretrain(tmp_path, shards)
    monkeypatch.delattr(steps, "train_steps")
    unimportant = ("train.micro_batch=1", "hardware.precision=bf16", "train.checkpoint_steps=5", "wandb.project=x")
    assert pretrain(tmp_path, shards, *unimportant, "existing=restart") == first


@pytest.mark.parametrize(
    "word", ["optim.lr=0.001", "seed=1", "arch.qk_norm=false", "train.tokens=2560", "size.layers=1"]
)
def test_an_ablation_never_gets_the_old_result(word, shards, tmp_path):
    first = pretrain(tmp_path, shards)
    assert pretrain(tmp_path, shards, word)["val_loss"] != first["val_loss"]
    for existing in ("refuse", "resume"):
        with pytest.raises(UserError, match=f"{word.partition('=')[0]} was .*\n.*existing=restart"):
            pretrain(tmp_path, shards, f"name={first['name']}", f"existing={existing}", word)


def test_restart_keeps_the_old_run(shards, tmp_path):
    old = pretrain(tmp_path, shards, "name=run")
    new = pretrain(tmp_path, shards, "name=run", "seed=1", "existing=restart")
    assert [each.record()["result"]["val_loss"] for each in Run.all(tmp_path)] == [new["val_loss"], old["val_loss"]]


def test_edited_text_is_another_run(tmp_path):
    source = write_corpus(tmp_path / "corpus.jsonl")
    first = pretrain(tmp_path, source)
    write_corpus(source, seed=1)
    with pytest.raises(UserError, match=r"the text of data\.source has changed") as refusal:
        pretrain(tmp_path, source, f"name={first['name']}")
    assert pretrain(tmp_path, source)["name"] != first["name"]
    pinned = str(refusal.value).rpartition("data.source=")[2].split()[0]
    assert pretrain(tmp_path, pinned, f"name={first['name']}") == first


def test_edited_code_is_refused_but_an_edited_comment_is_not(shards, tmp_path, stopped_at, uninterrupted, monkeypatch):
    copy = shutil.copytree(identity.PIPELINE, tmp_path / "checkout/pipeline")
    monkeypatch.setattr(identity, "PIPELINE", copy)
    file = copy / "model/layers.py"
    stopped_at(2, tmp_path, shards, "name=run")
    file.write_text(file.read_text().replace('"""Layers', '# A remark.\n\n"""Other layers'))
    stopped_at(5, tmp_path, shards, "name=run")
    file.write_text(file.read_text().replace("F.silu", "F.mish"))
    with pytest.raises(UserError, match=r"pipeline/model/layers\.py changed"):
        pretrain(tmp_path, shards, "name=run")
    assert_same_weights(uninterrupted, pretrain(tmp_path, shards, "name=run", "existing=resume"))


def test_two_jobs_cannot_write_to_one_run(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "LOCK_WAIT_SECONDS", 0)
    with Run(tmp_path, "run").locked(), pytest.raises(UserError, match="Another job"):
        pretrain(tmp_path, shards, "name=run")


def test_a_folder_that_is_not_a_run_is_left_alone(shards, tmp_path):
    (tmp_path / "runs/run/model").mkdir(parents=True)
    with pytest.raises(UserError, match="is not a run"):
        pretrain(tmp_path, shards, "name=run")
