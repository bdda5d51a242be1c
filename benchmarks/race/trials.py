"""One training run of one contender. Results are kept, so a benchmark can be run in parts."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path

import torch

from benchmarks.race.peer_trial import parameter_counts
from benchmarks.race.setting import Setting
from data_prep.files import digest_of, read_json, write_json
from pipeline.cli.compose import compose
from pipeline.config import convert
from pipeline.console import say
from pipeline.hardware import pick_dtype
from pipeline.model.config import ModelConfig
from pipeline.model.folder import empty_model
from pipeline.recipes.budget import UNLIMITED_TOKENS, Speed, choose
from pipeline.recipes.config import PretrainConfig
from pipeline.runs.identity import code_digests
from pipeline.train.auto import peak_flops
from pipeline.train.cost import Cost

OURS = "gptpipe"


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    contender: str  # OURS, a peer's name, or the file of another peer
    setting: Setting
    rate: float | None = None  # a peer's
    keys: tuple[str, ...] = ()  # ours; for a peer, they give the shape
    repeat: int = 0  # tells apart timings of the same thing

    def words(self) -> list[str]:
        s = self.setting
        values = {
            "data.source": s.shards, "tokenizer.vocab_size": s.vocab_size, "seed": s.seed, "size.layers": s.layers,
            "size.width": s.width, "size.kv_heads": s.kv_heads or "auto", "train.context": s.context,
            "train.tokens": s.tokens, "train.batch_tokens": s.batch_tokens, "train.micro_batch": s.micro_batch,
            "train.val_tokens": s.val_tokens, "train.val_steps": s.steps, "hardware.accelerator": s.device,
            "hardware.devices": 1, "hardware.precision": s.precision, "hardware.compile": "true",
            "hardware.activation_checkpointing": "false", "wandb.mode": "offline",
        }  # fmt: skip
        if self.repeat:  # or the checkpoint before the decay would fall among the few timed steps
            values["optim.decay_fraction"] = 1
        return [f"{key}={value}" for key, value in values.items()] + list(self.keys)

    def config(self) -> PretrainConfig:
        typed = convert(PretrainConfig, compose("pretrain", self.words()))
        return choose(typed, self.setting.vocab_size, [UNLIMITED_TOKENS], Speed.of_cpus(1)).config

    def cost(self) -> Cost:
        return Cost.of(self.config().model(self.setting.vocab_size))

    def __str__(self) -> str:
        what = " ".join([Path(self.contender).stem, *self.keys]) + (f" at rate {self.rate:.3g}" if self.rate else "")
        return f"{what}, width {self.setting.width}, {self.setting.tokens:,} tokens"


@dataclass(frozen=True)
class Timing:
    rate: float  # tokens per second
    mfu: float
    memory: int

    def cells(self) -> dict[str, str]:
        return {"tokens/s": f"{self.rate:,.0f}", "MFU": f"{self.mfu:.0%}", "peak MiB": f"{self.memory / 2**20:,.0f}"}


@dataclass
class Runner:
    folder: Path
    peers_python: str
    jobs: int
    deadline: float

    def side_by_side(self, trials: list[Trial]) -> list[dict]:
        """For losses: their timings mean nothing."""
        specs = [self._spec(trial) for trial in trials]  # Hydra composes in one thread at a time
        with ThreadPoolExecutor(self.jobs) as pool:
            return list(pool.map(self._result, trials, specs))

    def losses(self, trials: list[Trial]) -> list[float]:
        """A run that diverged counts as the worst."""
        losses = [result["val_loss"] for result in self.side_by_side(trials)]
        return [loss if math.isfinite(loss) else math.inf for loss in losses]

    def timed(self, trials: list[Trial], steps: int = 30, rounds: int = 2) -> list[Timing]:
        """Short runs, one at a time and in turn. Each contender gets the median step of its best round."""
        results: dict[Trial, list[dict]] = {trial: [] for trial in trials}
        for repeat, trial in product(range(1, rounds + 1), trials):
            s = trial.setting
            short = replace(trial, setting=replace(s, tokens=steps * s.batch_tokens, val_tokens=1), repeat=repeat)
            results[trial].append(self._result(short, self._spec(short)))
        setting = trials[0].setting
        peak = _peak_flops(setting.device, setting.precision)
        timings = []
        for trial, runs in results.items():
            rate = trial.setting.batch_tokens / min(statistics.median(run["step_seconds"]) for run in runs)
            memory = min(run["memory_bytes"] for run in runs)  # the first round may have compiled
            timings.append(Timing(rate, rate * trial.cost().flops_per_token / peak, memory))
        return timings

    def _spec(self, trial: Trial) -> dict:
        spec = asdict(trial) | {"shape": asdict(trial.cost().config)}
        if trial.contender == OURS:
            return spec | {"optim": asdict(trial.config().optim), "code": code_digests()}
        return spec

    def _result(self, trial: Trial, spec: dict) -> dict:
        kept = self.folder / "trials" / f"{digest_of(spec)}.json"
        if not kept.exists():
            if time.monotonic() > self.deadline:
                raise OutOfTime
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                result = (_ours if trial.contender == OURS else self._peer)(trial, spec, Path(scratch))
            write_json(kept, result | {"trial": spec})
            say(f"{trial}: loss {result['val_loss']:.4f}")
        return read_json(kept)

    def _peer(self, trial: Trial, spec: dict, scratch: Path) -> dict:
        _run([self.peers_python, "-m", "benchmarks.race.peer_trial", json.dumps(spec), str(scratch / "result.json")])
        return read_json(scratch / "result.json")


def _ours(trial: Trial, spec: dict, scratch: Path) -> dict:
    """Through the real command, so Lightning, logging and loading all count."""
    command = [sys.executable, "-m", "pipeline", "pretrain", *trial.words(), f"root={scratch}", "name=trial"]
    _run(command)
    rows = [json.loads(line) for line in (scratch / "runs/trial/metrics.jsonl").read_text().splitlines()]
    return {
        "losses": [row["loss"] for row in rows],
        "step_seconds": [trial.setting.batch_tokens / row["tokens_per_second"] for row in rows[1:]],
        "memory_bytes": rows[1]["memory_bytes"],  # before a checkpoint's copy is made
        "val_loss": rows[-1]["val_loss"],
        **parameter_counts(empty_model(ModelConfig.from_plain(spec["shape"]))),
    }


def _peak_flops(device: str, precision: str) -> float:
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    return peak_flops(torch.device(device), pick_dtype(precision, torch.device(device)))


def _run(command: list[str]) -> None:
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    if done.returncode:
        sys.exit(f"A trial failed:\n{done.stderr[-3000:]}")
