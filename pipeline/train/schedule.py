"""How long a run is, how large its batches are, and its learning rate and mixture of sources at each step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from pipeline.train.config import OptimConfig, TrainConfig

MOMENTUM_WARMUP_STEPS = 300
MIN_AUTO_ROWS = 4
SHORTEST_DECAY = 0.05  # of the steps before it, even if the time is up
# The choices of optim.decay. Each falls from 1 to 0 as the share of the decay that is done goes from 0 to 1.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass
class Schedule:
    """Steps are counted from 0: step n takes the weights from n updates to n + 1. Only train.hours ever changes it."""

    steps: int
    rows: int
    context: int
    decay_start: int
    optim: "OptimConfig"
    # Of the rules that no key sets. A run and its branches keep the version that it began with.
    # 2 changed lr_factor. 3 keeps the best weights, stops a run that overfits, and shifts the windows in each epoch.
    version: int = 3
    bend: Sequence[float] = ()  # the step at which the decay last changed its slope, and the share of it done by then

    @property
    def batch_tokens(self) -> int:
        return self.rows * self.context

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_tokens

    def lr_factor(self, step: int) -> float:
        """The share of each peak learning rate that this step has."""
        warmup, decayed = self._warmup_and_decayed(step)
        left, final = DECAYS[self.optim.decay](decayed), self.optim.final_fraction
        return min(1.0, (step + 1) / max(warmup, 1)) * (final + (1 - final) * left)

    def _warmup_and_decayed(self, step: int) -> tuple[int, float]:
        """The steps of the warm-up, and the share of the decay that is done."""
        warmup, level_until, lowest_at = self.optim.warmup_steps, self.decay_start, self.steps
        if self.version > 1:  # in version 1 the decay overlapped the warm-up, and ended one step after the run
            warmup = warmup if warmup < self.steps else self.steps // 2
            level_until = max(level_until, warmup - 1)
            if self.optim.final_fraction > 0:  # a last step at a rate of 0 would waste its batch
                lowest_at = self.steps - 1
        since, done = self.bend or (level_until, 0.0)
        return warmup, min(1, done + (1 - done) * max(0, step - since) / max(lowest_at - since, 1))

    def retime(self, step: int, steps: int, most_steps: int) -> None:
        """Ends at `steps`, or as soon after as the decay can. Step `step` keeps its rate and its batch."""
        decayed = self._warmup_and_decayed(step)[1]
        soonest = min(step + max(3, int(SHORTEST_DECAY * step * (1 - decayed))), self.steps)
        self.steps = min(max(steps, soonest), most_steps)
        if step < self.decay_start:
            self.decay_start = max(step + 1, self.steps - round(self.optim.decay_fraction * self.steps))
        else:
            self.bend = step, decayed

    def timing(self) -> dict[str, Any]:
        return {"steps": self.steps, "decay_start": self.decay_start, "bend": list(self.bend)}

    def momentum(self, step: int) -> float:
        return max(0.0, self.optim.momentum - 0.1 * max(0.0, 1 - step / MOMENTUM_WARMUP_STEPS))

    def as_stored(self, record: Mapping[str, Any]) -> "Schedule":
        return replace(self, version=record.get("schedule_version", 1))


def make_schedule(train: "TrainConfig", optim: "OptimConfig", auto_tokens: int) -> Schedule:
    tokens = auto_tokens if train.tokens == "auto" else train.tokens
    rows = auto_rows(tokens, train.context) if train.batch_tokens == "auto" else train.batch_tokens // train.context
    steps = max(1, tokens // (rows * train.context))
    return Schedule(steps, rows, train.context, steps - round(optim.decay_fraction * steps), optim)


def best_batch(tokens: int) -> float:
    """4k tokens in a run of 2M, 32k in 30M, 512k in 2.5B. Beyond that it grows as tokens^0.38, as nanochat measured."""
    return min(2**12 * (tokens / 2e6) ** 0.7, 2**19 * (tokens / 2.5e9) ** 0.38)


def auto_rows(tokens: int, context: int) -> int:
    rows = 2 ** round(math.log2(max(best_batch(tokens) / context, MIN_AUTO_ROWS)))
    return max(1, min(rows, tokens // context))


def apportion(rows: int, weights: Sequence[float]) -> np.ndarray:
    """How many of the first `rows` rows each source supplies. No count ever falls as `rows` grows."""
    shares = [Fraction(str(weight)) for weight in weights]
    counts = []
    for index, share in enumerate(shares):
        counts.append(int(rows * share / sum(shares[index:])) if share else 0)
        rows -= counts[-1]
    return np.array(counts)


@dataclass(frozen=True)
class Mixture:
    """How many rows each source has supplied before any step."""

    rows: int  # in a step
    weights: tuple[float, ...]
    decay_weights: tuple[float, ...]
    decay_start: int
    origin_step: int  # where a branch left its parent
    origin_counts: tuple[int, ...]

    def _since_start(self, step: int) -> np.ndarray:
        now, turn = step * self.rows, self.decay_start * self.rows
        late = apportion(max(now, turn), self.decay_weights) - apportion(turn, self.decay_weights)
        return apportion(min(now, turn), self.weights) + late

    def counts(self, step: int) -> np.ndarray:
        return np.array(self.origin_counts) + self._since_start(step) - self._since_start(self.origin_step)


def window_count(tokens: int, context: int) -> int:
    """Windows overlap by one token, so each token but the first is a target once in an epoch."""
    return max(0, tokens - 1) // context
