"""The log-probability of each target token, a chunk of rows at a time, so that the logits are never all held."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import frozen_linear

NO_TARGET = -100
VOCAB_MULTIPLE = 64  # tensor cores slow down severalfold on odd sizes such as GPT-2's 50,257
MIN_CHUNK_ROWS = 512  # below this, reading the head's weight costs more than multiplying by it
MIN_FROZEN_CHUNK_ROWS = 128  # on a CPU, when no gradient of the head has to be added up after each chunk

ChunkScorer = Callable[[Tensor, Tensor, Tensor, int, bool, bool], tuple[Tensor, Tensor | None]]


def score_chunk(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocab_size: int, with_gradient: bool, frozen: bool
) -> tuple[Tensor, Tensor | None]:
    """Each target's log-probability (0 where there is none) and, if asked, its gradient by the logits."""
    logits = (frozen_linear if frozen else F.linear)(hidden, weight).float()
    if vocab_size < len(weight):
        logits[:, vocab_size:].fill_(-torch.inf)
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


def chunk_rows(vocab_size: int, on_gpu: bool, frozen: bool = False) -> int:
    """As many rows as keep a GPU busy, or as stay in a CPU's cache."""
    least = MIN_FROZEN_CHUNK_ROWS if frozen and not on_gpu else MIN_CHUNK_ROWS
    return max(least, (2**28 if on_gpu else 2**21) // vocab_size)


def _chunks(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    rows = chunk_rows(len(weight), hidden.is_cuda, frozen=not weight.requires_grad) // 64 * 64
    hidden, padded = hidden.detach(), weight.detach().to(hidden.dtype)
    if missing := -len(weight) % VOCAB_MULTIPLE:
        padded = F.pad(padded, (0, 0, 0, missing))
    return padded, list(zip(hidden.flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True))


def target_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, score: ChunkScorer, summed: bool) -> Tensor:
    """Differentiable, by whichever way computes the logits the fewest times."""
    if not torch.is_grad_enabled():
        logprobs = _scores(hidden, weight, targets, score)
    elif not weight.requires_grad:
        logprobs = _FrozenHeadLogprobs.apply(hidden, weight, targets, score)
    else:
        logprobs = (_SummedLogprobs if summed else _RecomputedLogprobs).apply(hidden, weight, targets, score)
    return logprobs.sum() if summed else logprobs


def _scores(hidden: Tensor, weight: Tensor, targets: Tensor, score: ChunkScorer) -> Tensor:
    padded, chunks = _chunks(hidden, weight, targets)
    scores = [score(rows, padded, wanted, len(weight), False, not weight.requires_grad)[0] for rows, wanted in chunks]
    return torch.cat(scores).view_as(targets)


def _with_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, score: ChunkScorer, factors: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The log-probabilities, and the gradients of their sum, weighted by `factors`, by `hidden` and by `weight`."""
    frozen = not weight.requires_grad
    padded, chunks = _chunks(hidden, weight, targets)
    weight_gradient = None if frozen else torch.zeros_like(padded, dtype=torch.float32)
    hidden_gradients, logprobs, done = [], [], 0
    for rows, wanted in chunks:
        scores, gradient = score(rows, padded, wanted, len(weight), True, frozen)
        assert gradient is not None
        if factors is not None:
            gradient.mul_(factors[done : (done := done + len(rows)), None])
        logprobs.append(scores)
        hidden_gradients.append(frozen_linear(gradient, padded.T) if frozen else gradient @ padded)
        if weight_gradient is not None and rows.dtype == torch.float32:
            weight_gradient.addmm_(gradient.T, rows)
        elif weight_gradient is not None:
            weight_gradient += gradient.T @ rows
    return (
        torch.cat(logprobs).view_as(targets),
        torch.cat(hidden_gradients).view_as(hidden),
        None if weight_gradient is None else weight_gradient[: len(weight)],
    )


class _SummedLogprobs(torch.autograd.Function):
    """A sum's gradient is known up to a factor while each chunk's logits exist, so none is kept or computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, score: ChunkScorer) -> Tensor:
        logprobs, *gradients = _with_gradients(hidden, weight, targets, score)
        ctx.save_for_backward(*gradients)
        return logprobs.sum()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden_gradient, weight_gradient = ctx.saved_tensors
        return hidden_gradient * factor, weight_gradient * factor, None, None


class _FrozenHeadLogprobs(torch.autograd.Function):
    """Under a frozen head, so is each single token's."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, score: ChunkScorer) -> Tensor:
        logprobs, hidden_gradient, _ = _with_gradients(hidden, weight, targets, score)
        ctx.save_for_backward(hidden_gradient)
        return logprobs

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * factors[..., None], None, None, None


class _RecomputedLogprobs(torch.autograd.Function):
    """The head's own gradient needs each token's factor, so the backward pass makes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, score: ChunkScorer) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.score = score
        return _scores(hidden, weight, targets, score)

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, targets = ctx.saved_tensors
        return *_with_gradients(hidden, weight, targets, ctx.score, factors.flatten())[1:], None, None
