"""The checks that all ranks make together: short runs of the real training loop, on made-up text."""

import io
import json
import math
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import psutil
import torch

from data_prep.files import write_text
from data_prep.shards import Corpus
from pipeline.check.device import largest_error
from pipeline.check.stage import Finding
from pipeline.console import in_bytes, short
from pipeline.distributed.group import Group
from pipeline.exits import Ended
from pipeline.model.folder import read_weights
from pipeline.recipes.config import PretrainConfig
from pipeline.recipes.pretrain import Pretrain
from pipeline.recipes.pretraining import TextData, find_corpus, make_spec
from pipeline.runs.run import Run, whole_rows
from pipeline.train.auto import Placement, peak_flops
from pipeline.train.fit import fit

SMALL_STEPS, SMALL_CONTEXT, STOP_AFTER = 8, 64, 2
RUN_TOLERANCE = 0.01  # sums in another order give 1e-5; a lost gradient or optimizer state gives over 0.1
TIMED_STEPS, STEP_SECONDS = 10, 4
LEAST_SHARE_OF_PLAN = {"cuda": 0.5, "cpu": 0.1}  # a CPU is often shared, and its model is too small to fill it
GPU_MEMORY_ERROR = 0.1
CPU_HEAP_FACTOR, CPU_HEAP_BYTES = 2, 200 << 20  # a process keeps much of what its tensors have freed
REDUCED_BYTES = {"cuda": 256 << 20, "cpu": 8 << 20}


def _planned_rate(planned: Placement, mfu: float, group: Group) -> float:
    """Tokens per second, as `plan` has it."""
    peak = min(group.gather(peak_flops(group.device, planned.machine.dtype)))
    return group.size * peak * mfu / planned.cost.flops_per_token


def all_reduce(planned: Placement, mfu: float, group: Group) -> Finding:
    """It fails if a step's traffic would take longer than its arithmetic, behind which it could then not hide."""
    size, seconds, wrong = REDUCED_BYTES[group.device.type], [], 0
    for _ in range(5):
        tensor = torch.full((size // 4,), group.rank + 1.0, device=group.device)
        start = time.perf_counter()
        wrong += int((group.sum(tensor) != group.size * (group.size + 1) / 2).sum())
        seconds.append(time.perf_counter() - start)
    bandwidth = min(group.gather(2 * size * (group.size - 1) / group.size / min(seconds)))
    sent = sum(planned.memory.traffic(planned.execution))
    share = sent / bandwidth / (planned.schedule.batch_tokens / _planned_rate(planned, mfu, group))
    if wrong:
        return False, f"{wrong:,} sums are wrong"
    return share < 1, f"{bandwidth / 1e9:.3g} GB/s; the {in_bytes(sent)} that a rank sends take {share:.0%} of a step"


class _Enough(Exception):
    """Ends the timed run before it saves."""


@dataclass(frozen=True)
class WatchedData(TextData):
    before_step: Callable[[int], None]


class Watched(Pretrain):
    data: WatchedData

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.data.before_step(batch.step)

    def conclude(self) -> dict[str, Any]:
        return {}


class Small(Watched):
    reduced_elements = 0  # so that its gradients travel as a large model's do


@dataclass
class Runs:
    config: PretrainConfig  # whose root is a scratch folder
    planned: Placement
    mfu: float
    group: Group
    resident: list[int] = field(default_factory=list)  # the process's memory before the timed run, and at each step
    peak_bytes: int = 0

    @property
    def strategies(self) -> list[str]:
        if self.group.size == 1:
            return []
        return ["ddp", "fsdp", "hsdp"] if 1 < self.group.local_size < self.group.size else ["ddp", "fsdp"]

    def against_one_process(self, strategy: str) -> Finding:
        run = self._train(self._small(strategy, strategy), self.group)
        return self._compared(run, f"a run on {self.group.size} ranks", "one process")

    def resume(self) -> Finding:
        def stop(step: int) -> None:
            if step == STOP_AFTER and self.group.rank == self.group.size - 1:
                self.group.stop.handle(signal.SIGUSR1, None)

        config = self._small("resumed", self.planned.execution.strategy(self.group.size))
        try:
            self._train(config, self.group, stop)
            return False, "the run did not stop when it was asked to"
        except Ended as end:
            if end.status != 128 + signal.SIGUSR1:
                raise
        self.group.ends_together = False
        steps: list[int] = []
        run = self._train(config, self.group, steps.append)
        if steps[0] <= STOP_AFTER:
            return False, f"the run went back to step {steps[0]}, so its checkpoint was not read"
        return self._compared(run, f"a run resumed at step {steps[0]}", "an uninterrupted one")

    def speed(self) -> Finding:
        def watch(step: int) -> None:
            self.resident.append(psutil.Process().memory_info().rss)
            if step == TIMED_STEPS:
                raise _Enough

        config, planned = self._timed, self._planned_rate
        self.resident.append(psutil.Process().memory_info().rss)
        with suppress(_Enough):
            self._train(config, self.group, watch)
        on_gpu = self.group.device.type == "cuda"
        self.peak_bytes = torch.cuda.max_memory_allocated() if on_gpu else max(self.resident) - self.resident[0]
        rows = self.group.on_rank_zero(lambda: [row for row, _ in whole_rows(Run(config.root, "timed").metrics)])
        rate, mfu = (statistics.median(row[key] for row in rows[2:]) for key in ("tokens_per_second", "mfu"))
        model = self.planned.cost.config
        detail = (
            f"{model.layers} layers of width {model.width}: {short(rate)} tokens/s at {mfu:.0%} MFU, "
            f"where plan assumes {short(planned)} at {self.mfu:.0%}"
        )
        if not rows[-1]["loss"] < rows[0]["loss"]:
            return False, f"{detail}; but the loss went from {rows[0]['loss']:.3f} to {rows[-1]['loss']:.3f}"
        return rate >= LEAST_SHARE_OF_PLAN[self.group.device.type] * planned, detail

    def memory(self) -> Finding:
        if len(self.resident) <= TIMED_STEPS:
            return False, "not measured, since the timed run has failed"
        estimate = Run(self.config.root, "timed").record()["tensor_bytes"]
        if self.group.device.type == "cuda":
            limit, what = (1 + GPU_MEMORY_ERROR) * estimate, "tensors took"
        else:
            limit, what = CPU_HEAP_FACTOR * estimate + CPU_HEAP_BYTES, "the process grew by"
        detail = f"{what} {in_bytes(self.peak_bytes)}, where plan has {in_bytes(estimate)} of tensors"
        return self.peak_bytes <= limit, f"{detail} (limit {in_bytes(limit)})"

    @cached_property
    def _planned_rate(self) -> float:
        return _planned_rate(self.planned, self.mfu, self.group)

    @cached_property
    def _timed(self) -> PretrainConfig:
        """The planned run, with as much of its batch as takes a few seconds. Accumulating takes memory, so it stays."""
        execution, context, ranks = self.planned.execution, self.planned.schedule.context, self.group.size
        at_once = ranks * execution.micro_batch * context
        accumulation = max(2, int(STEP_SECONDS * self._planned_rate / at_once))
        batch = min(self.planned.schedule.batch_tokens, accumulation * at_once)
        train = replace(self.config.train, tokens=1000 * batch, batch_tokens=batch, micro_batch=execution.micro_batch)
        hardware = replace(
            self.config.hardware,
            strategy=execution.strategy(ranks),  # type: ignore[arg-type]
            compile=execution.compiled,
            activation_checkpointing=execution.recompute,
        )
        return replace(self.config, name="timed", train=train, hardware=hardware)

    @property
    def _small_batch(self) -> int:
        return 4 * self.group.size * SMALL_CONTEXT

    def _small(self, name: str, strategy: Any) -> PretrainConfig:
        """In fp32, so that runs which should be equal very nearly are."""
        config, batch = self.config, self._small_batch
        return replace(
            config,
            name=name,
            arch=replace(config.arch, dropout=0.0, head_size=32),
            size=replace(config.size, layers=2, width=64, heads="auto", kv_heads="auto", mlp_width="auto"),
            optim=replace(config.optim, warmup_steps=2),
            train=replace(
                config.train,
                tokens=SMALL_STEPS * batch,
                batch_tokens=batch,
                context=SMALL_CONTEXT,
                micro_batch=2,
                induction_heads=False,
            ),
            hardware=replace(config.hardware, strategy=strategy, precision="fp32", compile=False),
        )

    def _train(self, config: PretrainConfig, group: Group, before_step: Any = lambda step: None) -> Run:
        """Saves only where it must, validates only at its end, and logs nowhere."""
        once: Any = {"val_steps": 10**6, "val_tokens": 1024, "checkpoint_steps": None, "checkpoint_minutes": None}
        train = replace(config.train, skip_batches=0, hours=None, dropout=0.0, **once)
        wandb = replace(config.wandb, mode="disabled")
        config = replace(config, from_=None, existing="refuse", callbacks=(), data=self._data, train=train, wandb=wandb)
        spec = make_spec(config, self._corpus)
        data = WatchedData(**vars(spec.data), before_step=before_step)
        # The made-up text may not fill the vocabulary, but the timed model's head must have its real size.
        recipe, model = ("Watched", self.planned.cost.config) if config.name == "timed" else ("Small", spec.model)
        with redirect_stderr(io.StringIO()):
            fit(replace(spec, recipe=f"{__name__}:{recipe}", data=data, model=model), group)
        return spec.run

    def _compared(self, run: Run, what: str, other: str) -> Finding:
        def compare() -> float:
            pair = run, self._train(self._small("alone", "ddp"), self.group.alone())
            ours, right = (read_weights(each.model) for each in pair)
            curves = (
                torch.tensor([[row["loss"], row["grad_norm"]] for row, _ in whole_rows(each.metrics)]).T
                for each in pair
            )
            return largest_error([*((ours[name], right[name]) for name in right), *zip(*curves, strict=True)])

        error = self.group.on_rank_zero(compare)
        return error <= RUN_TOLERANCE, f"{what} ends {error:.2g} from {other} (limit {RUN_TOLERANCE:g})"

    @property
    def _data(self) -> Any:
        own: Any = {
            "validation": (),
            "test": (),
            "weights": None,
            "decay_weights": None,
            "max_tokens": None,
            "exclude": (),
        }
        return replace(self.config.data, source=(str(self.config.root / "made-up.jsonl"),), text_field="text", **own)

    @cached_property
    def _corpus(self) -> Corpus:
        # A word is a token or more, and some of the text is held out.
        words = int(1.3 * max(int(self._timed.train.batch_tokens), self._small_batch)) + 50_000

        def prepare() -> Corpus:
            write_text(self.config.root / "made-up.jsonl", made_up_text(words))
            tokenizer = replace(self.config.tokenizer, reuse=None, sample_bytes_per_entry=50)
            with redirect_stderr(io.StringIO()):
                return find_corpus(replace(self.config, from_=None, data=self._data, tokenizer=tokenizer))

        return self.group.on_rank_zero(prepare)


def made_up_text(words: int) -> str:
    """JSON lines of random words, which are as unevenly frequent as real ones."""
    generator, each = np.random.default_rng(0), 500
    letters = generator.integers(ord("a"), ord("z") + 1, (50_000, 7), dtype=np.uint8)
    lexicon = [row.tobytes().decode()[: 2 + number.bit_length() // 3] for number, row in enumerate(letters)]
    ranks = (len(lexicon) ** generator.random((math.ceil(words / each), each))).astype(int) - 1
    return "".join(json.dumps({"text": " ".join(lexicon[rank] for rank in row)}) + "\n" for row in ranks.tolist())
