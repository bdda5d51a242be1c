"""The log-probability of each target token, a chunk of rows at a time, so that the logits are never all held."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

NO_TARGET = -100
VOCAB_MULTIPLE = 64  # tensor cores slow down severalfold on odd sizes such as GPT-2's 50,257
MIN_CHUNK_ROWS = 512  # below this, reading the head's weight costs more than multiplying by it

ChunkScorer = Callable[[Tensor, Tensor, Tensor, int, bool], tuple[Tensor, Tensor | None]]


def score_chunk(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocab_size: int, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Each target's log-probability (0 where there is none) and, if asked, its gradient by the logits."""
    logits = F.linear(hidden, weight).float()
    if vocab_size < len(weight):
        logits[:, vocab_size:] = -torch.inf
    counted = (targets != NO_TARGET)[:, None]
    targets = targets.clamp(min=0)[:, None]
    if torch.compiler.is_compiling():
        # Written as maps and reductions, which fuse so that no fp32 logits are stored.
        total = logits.logsumexp(dim=1, keepdim=True)
        logprobs = logits.gather(1, targets) - total
        is_target = torch.arange(len(weight), device=logits.device) == targets
        gradient = (is_target.float() - (logits - total).exp()) * counted if with_gradient else None
    else:
        logits = logits.log_softmax(dim=1)
        logprobs = logits.gather(1, targets)
        share = counted.float()
        gradient = logits.exp_().mul_(-share).scatter_add_(1, targets, share) if with_gradient else None
    return (logprobs * counted)[:, 0], None if gradient is None else gradient.to(hidden.dtype)


def chunk_rows(vocab_size: int, on_gpu: bool) -> int:
    """As many rows as keep a GPU busy, or as stay in a CPU's cache."""
    return max(MIN_CHUNK_ROWS, (2**28 if on_gpu else 2**21) // vocab_size)


def _chunks(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    padded = weight.to(hidden.dtype)
    if missing := -len(weight) % VOCAB_MULTIPLE:
        padded = F.pad(padded, (0, 0, 0, missing))
    rows = chunk_rows(len(weight), hidden.is_cuda) // 64 * 64
    return padded, list(zip(hidden.flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True))


@torch.no_grad()
def target_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, score: ChunkScorer) -> Tensor:
    padded, chunks = _chunks(hidden, weight, targets)
    return torch.cat([score(rows, padded, wanted, len(weight), False)[0] for rows, wanted in chunks]).view_as(targets)


class SummedLogprobs(torch.autograd.Function):
    """The sum of `target_logprobs`, differentiable.

    A sum's gradient is known up to a factor while each chunk's logits exist, so none is kept or computed twice.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, score: ChunkScorer) -> Tensor:
        padded, chunks = _chunks(hidden.detach(), weight.detach(), targets)
        weight_gradient = torch.zeros_like(padded, dtype=torch.float32)
        hidden_gradients, logprobs = [], []
        for rows, wanted in chunks:
            scores, gradient = score(rows, padded, wanted, len(weight), True)
            assert gradient is not None
            logprobs.append(scores)
            hidden_gradients.append(gradient @ padded)
            if rows.dtype == torch.float32:
                weight_gradient.addmm_(gradient.T, rows)
            else:
                weight_gradient += gradient.T @ rows
        ctx.save_for_backward(torch.cat(hidden_gradients).view_as(hidden), weight_gradient[: len(weight)])
        return torch.cat(logprobs).sum()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden_gradient, weight_gradient = ctx.saved_tensors
        return hidden_gradient * factor, weight_gradient * factor, None, None
