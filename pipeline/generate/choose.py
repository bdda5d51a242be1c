"""From logits, of shape (rows, vocabulary), to each row's next token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.generate.config import Decoding


def penalise_repeats(scores: Tensor, seen: Sequence[Sequence[int]], penalty: float) -> Tensor:
    """Makes each row's `seen` tokens less likely, by transformers' rule."""
    if penalty == 1:
        return scores
    longest = max(map(len, seen))
    index = torch.tensor([[*row, *row[:1] * (longest - len(row))] for row in map(list, seen)], device=scores.device)
    repeats = scores.gather(1, index)
    return scores.scatter(1, index, torch.where(repeats < 0, repeats * penalty, repeats / penalty))


def confine(scores: Tensor, allowed: Tensor, end_id: int) -> Tensor:
    """Leaves each row its `allowed` tokens, given on the CPU.

    Where a text may end, its end gets the chance of all that may not follow. A base model would go on from `1` with a
    full stop, and never with its end token, so `10` would win however unlikely it is.
    """
    may_end = allowed[:, end_id].nonzero()[:, 0].to(scores.device)
    allowed = allowed.to(scores.device)
    confined = torch.where(allowed, scores, -torch.inf)
    if len(may_end):
        refused = torch.where(allowed[may_end], -torch.inf, scores[may_end]).logsumexp(dim=1)
        confined[may_end, end_id] = confined[may_end, end_id].logaddexp(refused)
    return confined


def choose(logits: Tensor, settings: Decoding, draws: Sequence[float]) -> Tensor:
    """`draws` holds a number in [0, 1) for each row, so a row's text does not depend on the rest of its batch."""
    if settings.temperature == 0:
        return logits.argmax(dim=1)
    tokens = None
    if settings.top_k or settings.top_p < 1:
        logits, tokens = logits.topk(min(settings.top_k or logits.shape[1], logits.shape[1]))
    # In fp64 and below the best logit, the smallest temperature does not overflow, nor a long sum drop the rare tokens.
    chances = ((logits - logits.amax(dim=1, keepdim=True)).double() / settings.temperature).softmax(dim=1)
    if settings.top_p < 1:
        chances = chances * (chances.cumsum(dim=1) - chances < settings.top_p)
    bounds = chances.cumsum(dim=1)
    picked = torch.searchsorted(bounds, bounds.new_tensor(draws)[:, None] * bounds[:, -1:], right=True)
    return (picked if tokens is None else tokens.gather(1, picked))[:, 0]
