"""What a run minimises. An objective returns a sum over one pass; the training step divides by the global count."""

from collections.abc import Callable

from torch import Tensor

from pipeline.model.gpt import GPT

Objective = Callable[[GPT, Tensor, Tensor], Tensor]


def next_token_loss(model: GPT, tokens: Tensor, targets: Tensor) -> Tensor:
    return -model(tokens, targets, summed=True)
