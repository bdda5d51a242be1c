import shutil

import pytest

from data_prep.errors import UserError
from pipeline.runs.run import Run
from tests.helpers import assert_same_weights, metrics, pretrain, run_stage, write_corpus

PARENT = ("name=parent", "train.checkpoint_steps=2", "train.keep_checkpoints=9", "optim.lr=0.011", "arch=llama")


def branch(root, step, *words):
    return run_stage("pretrain", f"root={root}", f"from=parent@{step}", "name=child", *words)


def column(root, name, key):
    return [row[key] for row in metrics(root, name)]


@pytest.mark.parametrize("step", [2, 8])
def test_an_unchanged_branch_equals_its_parent(step, tmp_path):
    sources = [write_corpus(tmp_path / f"{seed}.jsonl", seed=seed) for seed in (0, 1)]
    parent = pretrain(
        tmp_path, f"[{sources[0]},{sources[1]}]", "data.weights=[2,1]", "data.decay_weights=[1,4]", *PARENT
    )
    sources[0].unlink()
    assert_same_weights(parent, branch(tmp_path, step))
    assert column(tmp_path, "child", "loss") == column(tmp_path, "parent", "loss")
    assert Run(tmp_path, "child").record()["parent"] == f"parent@{step}"


def test_a_longer_branch_equals_a_run_planned_that_long(shards, tmp_path):
    pretrain(tmp_path, shards, *PARENT)
    optim = Run(tmp_path, "parent").config()["optim"]  # a branch keeps the rates that suited its parent's budget
    rates = [f"optim.{key}={optim[key]}" for key in ("embedding_lr", "head_lr")]
    longer = pretrain(tmp_path, shards, *PARENT, *rates, "name=longer", "train.tokens=6144")
    assert_same_weights(longer, branch(tmp_path, 4, "train.tokens=6144"))


def test_an_early_cool_down_starts_from_the_full_rate(shards, tmp_path):
    pretrain(tmp_path, shards, *PARENT, "train.tokens=7680", "optim.final_fraction=0")
    branch(tmp_path, 9, "train.tokens=3328")
    assert column(tmp_path, "child", "lr")[8:] == pytest.approx([0.011 * f for f in (1, 1, 0.75, 0.5, 0.25)])


def test_skipped_batches_are_left_out(shards, tmp_path):
    frozen = [f"optim.{key}=0" for key in ("lr", "embedding_lr", "head_lr", "gain_lr")]  # a loss then names its batch
    pretrain(tmp_path, shards, *PARENT, *frozen)
    branch(tmp_path, 4, "train.skip_batches=3")
    assert column(tmp_path, "child", "loss")[4:9] == column(tmp_path, "parent", "loss")[7:]


def test_a_branch_takes_new_text_with_its_parents_tokenizer(corpus, tmp_path):
    pretrain(tmp_path, corpus, *PARENT)
    other = tmp_path / "other.jsonl"
    other.write_text("".join(f'{{"text": "zzz qqq {n} xxx jjj"}}\n' for n in range(900)))
    result = branch(tmp_path, 4, f"data.source=[{corpus},{other}]", "data.weights=[1,1]")
    assert "val_loss/other" in result
    assert len({s.manifest["tokenizer"] for run in Run.all(tmp_path) for s in run.corpus().sets}) == 1


def test_a_branch_outlives_its_parents_checkpoint(shards, tmp_path, stopped_at):
    parent = pretrain(tmp_path, shards, *PARENT)
    stopped_at(7, tmp_path, shards, "from=parent@2", "name=child")
    shutil.rmtree(Run(tmp_path, "parent").checkpoints)
    assert_same_weights(parent, branch(tmp_path, 2))


@pytest.mark.parametrize(
    ("step", "word", "message"),
    [(3, "seed=0", "no checkpoint at step 3"), (4, "size.width=64", "size.width was 32"), (12, "seed=0", "raise it")],
)
def test_a_branch_that_cannot_be_is_refused(step, word, message, shards, tmp_path):
    pretrain(tmp_path, shards, *PARENT)
    with pytest.raises(UserError, match=message):
        branch(tmp_path, step, word)
    assert not Run(tmp_path, "child").path.exists()
