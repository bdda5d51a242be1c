"""A rank's share of each batch, cut into passes of one fixed shape and read ahead of its step."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.model.loss import NO_TARGET
from pipeline.train.batches import TextBatches


class Batch(NamedTuple):
    step: int
    tokens: Tensor  # (passes, rows, context)
    targets: Tensor
    target_count: int  # over all ranks
    waited: float  # seconds that training stood still for it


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


@dataclass
class Feed:
    batches: TextBatches
    share: Share
    steps: range
    device: torch.device

    def __len__(self) -> int:
        return len(self.steps)

    def _read(self, step: int) -> tuple[Tensor, Tensor]:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)  # or this thread's pinning opens a context on GPU 0
        return self.share.in_passes(self.batches.windows(step, self.share.rows), pin=on_gpu)

    def __iter__(self) -> Iterator[Batch]:
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(self._read, self.steps.start)
            for step in self.steps:
                asked = time.perf_counter()
                tokens, targets = ahead.result()
                waited = time.perf_counter() - asked
                ahead = reader.submit(self._read, step + 1)
                yield Batch(step, tokens, targets, self.share.total * self.batches.context, waited)
