"""A rank's share of each batch, cut into passes of one fixed shape and read ahead of its step."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pipeline.model.loss import NO_TARGET
from pipeline.train.batches import TextBatches


class Batch(NamedTuple):
    step: int
    tokens: Any  # for each pass, a tensor of (rows, time)
    targets: Any
    target_count: int  # what the loss is a mean over, on all ranks together: tokens, or pairs
    size: int  # tokens on all ranks together, without padding
    packings: Sequence[Any] = ()  # for each pass of packed examples
    waited: float = 0.0  # seconds that training stood still for it
    facts: Mapping[str, float] = {}  # of the whole batch, for the log

    def passes(self) -> list[tuple[Any, ...]]:
        """Each is what an objective takes after the model."""
        return list(zip(self.tokens, self.targets, *[self.packings] * bool(self.packings), strict=True))


@dataclass(frozen=True)
class Share:
    """One rank's part of `total` rows. All ranks run equally many passes, since collectives pair them up."""

    total: int
    rank: int
    ranks: int
    micro_batch: int

    @property
    def rows(self) -> range:
        return range(self.rank, self.total, self.ranks)

    @property
    def passes(self) -> int:
        return math.ceil(self.total / (self.ranks * self.micro_batch))

    def in_passes(self, windows: np.ndarray, pin: bool) -> tuple[Tensor, Tensor]:
        """Tokens and targets; rows without targets fill what the windows leave over."""
        shape = (self.passes, self.micro_batch, windows.shape[1] - 1)
        tokens, targets = (torch.empty(shape, dtype=torch.int64, pin_memory=pin) for _ in range(2))
        for tensor, ids, filler in ((tokens, windows[:, :-1].clip(0), 0), (targets, windows[:, 1:], NO_TARGET)):
            rows = tensor.numpy().reshape(-1, shape[-1])
            rows[: len(ids)], rows[len(ids) :] = ids, filler
        return tokens, targets


class Batches(Protocol):
    def read(self, step: int, share: Share, pin: bool) -> Batch: ...


@dataclass
class Feed:
    batches: TextBatches | Batches
    share: Share
    steps: range
    device: torch.device

    def __len__(self) -> int:
        return len(self.steps)

    def _read(self, step: int) -> Batch:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)  # or this thread's pinning opens a context on GPU 0
        if not isinstance(self.batches, TextBatches):
            return self.batches.read(step, self.share, on_gpu)
        tokens, targets = self.share.in_passes(self.batches.windows(step, self.share.rows), on_gpu)
        size = self.share.total * self.batches.context
        return Batch(step, tokens, targets, size, size)

    def __iter__(self) -> Iterator[Batch]:
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(self._read, self.steps.start)
            for step in self.steps:
                asked = time.perf_counter()
                batch = ahead.result()
                waited = time.perf_counter() - asked
                ahead = reader.submit(self._read, step + 1)
                yield batch._replace(waited=waited)
