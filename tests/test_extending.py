"""The edits of docs/extending.md, applied as they are printed to a copy of the code."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from data_prep.errors import UserError
from pipeline.exits import Ended
from tests.helpers import SMALL, command, importing_from, metrics, pretrain, run_stage, small_run, weights

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/extending.md").read_text()
DIFFS = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
CALLBACK, STOCK_TRAINER = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
IDEAS = ["arch.layer_scale=true", "optim.z_loss=0.01", "optim.name=nesterov", "optim.lr=0.5", "optim.decay=sqrt"]
STOP = """
class Stop(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 5 and trainer.world_size == 2:
            __import__("signal").raise_signal(15)
"""
# All that needs only one process runs in one, to pay for the imports once.
REST = """
import json, sys, torch
from transformers import AutoModelForCausalLM
from pipeline.runs.models import find_model
from tests.helpers import pretrain, run_stage
root, shards, ideas, callbacks = json.loads(sys.argv[1])
out = {"resumed": pretrain(root, shards, *ideas, callbacks, "name=resumed")}
out["whole"] = pretrain(root, shards, *ideas, callbacks, "name=whole")
out["without"] = [pretrain(root, shards, *(set(ideas) - {idea}))["val_loss"] for idea in ideas]
out["older"] = pretrain(root, shards, "name=older", "existing=resume")
for name in ("resumed", "resumed@12"):
    out[f"evaluate {name}"] = run_stage("evaluate", f"root={root}", f"model={name}")["loss"]
words = (f"root={root}", "model=resumed", "prompt=the cat", "temperature=0", "max_new_tokens=8", "min_new_tokens=8")
out["generate"] = run_stage("generate", *words)
ours, tokens = find_model("resumed", __import__("pathlib").Path(root)).load(), torch.arange(24)[None]
theirs = AutoModelForCausalLM.from_pretrained(out["resumed"]["model"], trust_remote_code=True)
out["transformers"] = (theirs(tokens).logits - ours(tokens)).abs().max().item()
open(f"{root}/out.json", "w").write(json.dumps(out))
"""


def apply(diff, checkout):
    for path, hunk in re.findall(r"^--- (\S+)\n((?:(?!--- ).*\n)+)", diff, re.MULTILINE):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] in kept) for kept in (" -", " +"))
        text = (checkout / path).read_text()
        assert text.count(old) == 1, old
        (checkout / path).write_text(text.replace(old, new))


@pytest.fixture(scope="module")
def tried(shards, tmp_path_factory):
    """A run with all four ideas, stopped on two FSDP ranks and finished in one process; and runs to hold it against."""
    root, checkout = tmp_path_factory.mktemp("ideas"), tmp_path_factory.mktemp("checkout")
    for name in ("pipeline", "data_prep", "conf"):
        shutil.copytree(ROOT / name, checkout / name)
    (checkout / "tests").mkdir()
    shutil.copy(ROOT / "tests/helpers.py", checkout / "tests")
    for diff in DIFFS:
        apply(diff, checkout)
    (root / "my.py").write_text(CALLBACK + STOP)
    older = pretrain(root, shards, "name=older")
    callbacks = f"callbacks=[{root}/my.py:Norms,{root}/my.py:Stop]"
    there = {"cwd": checkout, "env": os.environ | importing_from(checkout) | {"HF_MODULES_CACHE": str(root / "hf")}}
    ranks = ("hardware.devices=2", "hardware.strategy=fsdp", "train.micro_batch=3")
    stopped = command("pretrain", *small_run(root, shards, *IDEAS, callbacks, "name=resumed", *ranks), **there)
    assert "saved at step 5" in stopped.stderr
    subprocess.run(
        [sys.executable, "-c", REST, json.dumps([str(root), str(shards), IDEAS, callbacks])], check=True, **there
    )
    return json.loads((root / "out.json").read_text()) | {"root": root, "there": there, "older before": older}


def test_each_idea_takes_two_files_and_changes_what_is_learned(tried):
    assert [len(set(re.findall(r"^--- (\S+)", diff, re.MULTILINE))) for diff in DIFFS] == [2, 2, 2]
    assert min(abs(loss - tried["whole"]["val_loss"]) for loss in tried["without"]) > 1e-5


def test_two_ranks_and_a_resume_give_one_process_s_run_with_its_logged_norms(tried):
    whole, resumed = (metrics(tried["root"], name) for name in ("whole", "resumed"))
    for key in ("loss", "z", "lr", "weight_norm/0", "grad_norm/0", "grad_norm/1"):
        assert [row[key] for row in resumed] == pytest.approx([row[key] for row in whole], rel=1e-3), key
    assert tried["resumed"]["val_loss"] == pytest.approx(tried["whole"]["val_loss"], rel=1e-4)


def test_the_new_parameter_starts_at_its_own_value_and_the_buffer_is_saved(tried):
    saved = load_file(Path(tried["resumed"]["model"], "model.safetensors"))
    assert 0 < (saved["gpt.blocks.1.gamma"] - 1).abs().max() < 0.3
    assert saved["gpt.blocks.1.depth_scale"].item() == pytest.approx(0.5**0.5)


def test_the_saved_model_is_the_trained_one_everywhere(tried):
    assert tried["evaluate resumed"] == pytest.approx(tried["evaluate resumed@12"], rel=1e-6)
    assert tried["evaluate resumed"] == pytest.approx(tried["resumed"]["val_loss"], abs=0.1)
    assert tried["transformers"] < 1e-4
    assert len(tried["generate"]["token_ids"]) == 8


def test_a_run_from_before_the_new_keys_is_still_the_same_run(tried):
    assert tried["older"] == tried["older before"]


@pytest.mark.parametrize("model", ["resumed", "resumed@12"])
def test_unedited_code_names_the_option_that_it_lacks(model, tried):
    with pytest.raises(UserError, match=r"arch\.layer_scale"):
        run_stage("evaluate", f"root={tried['root']}", f"model={model}")


def test_a_stock_trainer_learns_what_our_loop_does(shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, clip = {}, "optim.clip=0.05"  # low enough to bind
    exec(STOCK_TRAINER.replace('["data.source=corpus/"]', repr([*SMALL, clip, f"data.source={shards}"])), names)
    torch.testing.assert_close(
        names["recipe"].model.state_dict(), weights(pretrain(".", shards, clip)), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def on_step_end(self, *_): pass", "Mine.on_step_end would never be called"),
        ("def on_test_start(self, *_): pass", "Mine.on_test_start would never be called"),
        ("def __init__(self, every): pass", "cannot be made without arguments"),
        ("def state_dict(self): return {'seen': {1}}", "state_dict that JSON cannot hold"),
        (
            "def on_train_start(self, trainer, _): trainer.fit_loop",
            "line 3: the callback Mine failed in on_train_start",
        ),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_the_first_step(body, message, shards, tmp_path):
    (tmp_path / "my.py").write_text(f"from lightning.pytorch import Callback\nclass Mine(Callback):\n    {body}\n")
    with pytest.raises(UserError, match=message):
        pretrain(tmp_path, shards, "name=run", f"callbacks=[{tmp_path}/my.py:Mine]")
    assert not metrics(tmp_path, "run")


COUNTER = """
import signal
from lightning.pytorch import Callback
class Counter(Callback):
    def setup(self, trainer, pl_module, stage):
        self.steps = 0
    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.steps += 1
        pl_module.log_dict({"counted": self.steps, "global_step": pl_module.global_step, "own_loss": outputs["loss"]})
        if self.steps == 3:
            signal.raise_signal(signal.SIGTERM)
    def on_validation_end(self, trainer, pl_module):
        trainer.should_stop = trainer.callback_metrics["val_loss"] < 10
    def state_dict(self):
        return {"steps": self.steps}
    def load_state_dict(self, state):
        self.steps = state["steps"]
"""


def test_a_callback_keeps_its_state_and_can_finish_the_run(shards, tmp_path):
    (tmp_path / "my.py").write_text(COUNTER)
    words = (tmp_path, shards, "name=run", f"callbacks=[{tmp_path}/my.py:Counter]")
    with pytest.raises(Ended, match="saved at step 3"):
        pretrain(*words)
    result, rows = pretrain(*words), metrics(tmp_path, "run")
    assert [(row["counted"], row["global_step"]) for row in rows] == [(step, step) for step in range(1, 8)]
    assert all(row["own_loss"] == row["loss"] for row in rows)
    assert (result["steps"], result["val_loss"]) == (7, rows[-1]["val_loss"])
    assert pretrain(*words) == result


@pytest.mark.parametrize(
    ("name", "message"), [("moun", "Did you mean (Muon or )?muon"), ("LBFGS", "cannot take a step")]
)
def test_an_optimizer_that_cannot_work_is_refused_before_any_work(name, message, corpus, tmp_path):
    with pytest.raises(UserError, match=message):
        pretrain(tmp_path, corpus, f"optim.name={name}")
    assert not list(tmp_path.iterdir())


UNUSED = """
import torch
from pipeline.model import gpt
plain = gpt.Block.__init__
def with_unused(self, *arguments):
    plain(self, *arguments)
    self.unused = torch.nn.Parameter(torch.ones(32, 32))
gpt.Block.__init__ = with_unused
"""


def test_a_parameter_without_a_gradient_does_not_hold_ddp_up(shards, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(UNUSED)
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{ROOT}"}
    done = command("pretrain", *small_run(tmp_path, shards, "hardware.devices=2", "json=true"), env=env)
    assert json.loads(done.stdout)["val_loss"] == pytest.approx(
        pretrain(tmp_path / "plain", shards)["val_loss"], rel=1e-4
    ), done.stderr
