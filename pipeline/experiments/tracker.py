"""Where each step's numbers go: metrics.jsonl, W&B and the terminal."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from pipeline.console import duration, say, short
from pipeline.exits import Ended
from pipeline.experiments.metrics import MetricsFile
from pipeline.experiments.run import Run
from pipeline.experiments.wandb_log import WandbConfig, WandbLog

SECONDS_BETWEEN_LINES = 10


class Tracker:
    def __init__(self, run: Run, wandb: WandbConfig, start: int, steps: int) -> None:
        self.metrics = MetricsFile(run.metrics, start)
        self.wandb = WandbLog(wandb, run)
        self._start, self._steps = start, steps
        self._bar: Progress | None = None
        self._last_line = -float("inf")

    def begin(self) -> None:
        if sys.stderr.isatty():
            columns = BarColumn(bar_width=None), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=Console(stderr=True), expand=True, redirect_stdout=False)
            self._task = self._bar.add_task("starting", total=self._steps, completed=self._start)
            self._bar.start()

    def log(self, row: Mapping[str, Any], seconds_left: float | None) -> None:
        self.metrics.append(row)
        self.wandb.log(row)
        step = f"step {row['step']:>{len(str(self._steps))}}/{self._steps}"
        parts = [f"loss {row['loss']:.3f}"]
        if "tokens_per_second" in row:
            parts.append(f"{short(row['tokens_per_second'])} tokens/s")
        if "mfu" in row:
            parts.append(f"MFU {row['mfu']:.0%}")
        if seconds_left is not None:
            parts.append(f"{duration(seconds_left)} left")
        if self._bar is not None:
            self._bar.update(self._task, completed=row["step"], description="  ".join(parts))
        elif time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES or row["step"] == self._steps:
            self._last_line = time.monotonic()
            say("  ".join([step, *parts]))
        if "val_loss" in row:
            say(f"{step}  validation loss {row['val_loss']:.3f}  bits per byte {row['val_bits_per_byte']:.3f}")

    def close(self, error: BaseException | None) -> None:
        if self._bar is not None:
            self._bar.stop()
        stopped = isinstance(error, Ended) and error.status > 128
        self.wandb.close(failed=error is not None and not stopped)
