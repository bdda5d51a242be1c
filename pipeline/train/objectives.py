"""What a run minimises. An objective returns sums over one pass; the training step divides by the global count."""

from collections.abc import Callable

from torch import Tensor

from pipeline.model.gpt import GPT

Objective = Callable[..., dict[str, Tensor]]  # from the model and a pass to `loss`, and whatever else is to be logged


def next_token_loss(model: GPT, tokens: Tensor, targets: Tensor) -> Tensor:
    return -model(tokens, targets, summed=True)


def next_token(model: GPT, tokens: Tensor, targets: Tensor) -> dict[str, Tensor]:
    return {"loss": next_token_loss(model, tokens, targets)}
