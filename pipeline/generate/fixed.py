"""Decoding in steps of one fixed shape, which can be compiled once and replayed as a CUDA graph.

On a GPU, launching a small model's kernels from Python takes far longer than running them.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from pipeline.generate.reader import Reader, next_logits
from pipeline.model.cache import Cache, FixedCache
from pipeline.model.gpt import GPT

WARM_UP_STEPS = 2  # compiling, and cuBLAS's first allocations, cannot happen during a capture


class FixedStep:
    """One step over the buffers of `cache`. Its result is overwritten by the next one."""

    def __init__(self, forward: Callable[[Tensor, Tensor, Cache], Tensor], cache: Cache) -> None:
        buffer = next(iter(cache.buffers.values()))
        self.rows = len(buffer)
        self.inputs = torch.zeros(2 * self.rows + 1, dtype=torch.long, device=buffer.device)  # one copy fills all three
        tokens, positions, slot = self.inputs.split([self.rows, self.rows, 1])
        self.forward = partial(forward, tokens[:, None], positions[:, None], FixedCache(cache, slot))
        self.replay: Callable[[], Tensor] | None = None

    def __call__(self, tokens: Sequence[int], positions: Sequence[int], slot: int) -> Tensor:
        idle = [0] * (self.rows - len(tokens))
        self.inputs.copy_(torch.tensor([*tokens, *idle, *positions, *idle, slot]))
        if self.replay is None:
            # A step that is repeated writes the same values to the same slot, so warming up does no harm.
            self.replay = _captured(self.forward) if self.inputs.is_cuda else self.forward
        return self.replay()[: len(tokens)]


@lru_cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for all captures: cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


def _captured(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    stream, graph = _side_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            forward()
    torch.cuda.current_stream().wait_stream(stream)
    # NCCL's watchdog thread may call CUDA meanwhile, which the default mode counts as an error.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        logits = forward()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


class FixedReader(Reader):
    """Keeps its step, and the buffers under it, for as long as the rows and the capacity allow."""

    def __init__(self, model: GPT, compile: bool) -> None:
        super().__init__(model)
        self.forward = partial(torch.compile(next_logits) if compile else next_logits, model)
        self.step: FixedStep | None = None

    def _make_room(self, rows: int, capacity: int) -> None:
        if self.step is not None and self.step.rows != rows:
            self.cache.length = 0
        if self.step is None or (self.step.rows, self.cache.capacity) != (rows, capacity):
            self.step = None
            super()._make_room(rows, capacity)

    def _select_cached(self, rows: Sequence[int]) -> None:
        if self.step is not None and len(rows) > self.step.rows:
            self.step = None
        idle = 0 if self.step is None else self.step.rows - len(rows)
        super()._select_cached([*rows, *[0] * idle])

    def _step(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        if self.step is None:
            self.step = FixedStep(self.forward, self.cache)
        logits = self.step(tokens, positions, self.cache.length)
        self.cache.advance(1)
        return logits


def reader_for(model: GPT, compile: bool) -> Reader:
    return FixedReader(model, compile) if compile or model.head_weight.is_cuda else Reader(model)
