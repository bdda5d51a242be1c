"""Tokens per second and memory at full size, with the same architecture and optimizer as the peer."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.race.report import markdown
from benchmarks.race.setting import Setting
from benchmarks.race.trials import OURS, Runner, Trial

ANY_RATE = 3e-4
LIKE = {"gpt2-recipe": "gpt2", "litgpt": "modern"}


def as_125m(setting: Setting) -> Setting:
    rows, passes = (32, 4) if setting.device == "cuda" else (2, 1)
    return replace(setting, layers=12, width=768, context=1024, micro_batch=rows, batch_tokens=passes * rows * 1024)


def speed(runner: Runner, setting: Setting) -> str:
    on_gpu = setting.device == "cuda"
    small = as_125m(setting)
    large = replace(small, layers=20, width=2048, kv_heads=4, context=2048, micro_batch=8)
    pairs = [("125m", small, "gpt2-recipe"), ("125m", small, "litgpt"), *[("1b", large, "litgpt")] * on_gpu]
    table = []
    for size, shape, peer in pairs:
        keys = (f"arch={LIKE[peer]}", "optim=adamw")
        trials = [Trial(peer, shape, ANY_RATE, keys), Trial(OURS, shape, keys=keys)]
        if peer == "litgpt" and on_gpu:
            trials.append(Trial(OURS, shape, keys=("arch=modern", "optim=muon")))
        timings = runner.timed(trials, steps=12 if on_gpu else 5, rounds=1)
        for trial, timing in zip(trials, timings, strict=True):
            name = f"gptpipe {' '.join(trial.keys)}" if trial.contender == OURS else peer
            ratios = f"{timing.rate / timings[0].rate:.2f}x speed, {timing.memory / timings[0].memory:.0%} memory"
            table.append({"size": size, "contender": name, **timing.cells(), "against the peer": ratios})
    return markdown(table)


def start(runner: Runner, setting: Setting) -> str:
    """From the command to its first logged step, with an empty compile cache and then with a full one."""
    seconds = {}
    with tempfile.TemporaryDirectory(dir=runner.folder) as root:
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{root}/inductor", "TRITON_CACHE_DIR": f"{root}/triton"}
        for name in ("cold", "warm"):
            words = [*Trial(OURS, as_125m(setting)).words(), f"root={root}", f"name={name}"]
            metrics, began = Path(root, "runs", name, "metrics.jsonl"), time.monotonic()
            with subprocess.Popen([sys.executable, "-m", "pipeline", "pretrain", *words], env=env) as job:
                while not (metrics.exists() and metrics.stat().st_size):
                    assert job.poll() is None, "the run ended before its first step"
                    time.sleep(0.05)
                seconds[name] = f"{time.monotonic() - began:.0f} s"
                job.terminate()
    return markdown([seconds])


def overhead(runner: Runner, setting: Setting) -> str:
    """With next to no model, a step is Lightning, logging, loading and the launch of its few kernels."""
    least = replace(setting, layers=1, width=8, context=8, micro_batch=1, batch_tokens=8)
    (timing,) = runner.timed([Trial(OURS, least, keys=("optim=adamw", "hardware.compile=false"))], steps=300, rounds=1)
    return f"A step's overhead is at most {1000 * least.batch_tokens / timing.rate:.1f} ms."
