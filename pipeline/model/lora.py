"""LoRA: the model is frozen, and chosen linear layers each learn a low-rank change."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import LoraConfig
from .gpt import GPT
from .layers import Linear, frozen_linear


class Adapted(nn.Module):
    """A frozen layer whose weight acts as weight + scale x lora_b @ lora_a."""

    def __init__(self, layer: Linear, lora: LoraConfig) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.lora_a = nn.Parameter(torch.empty(lora.rank, layer.in_features, device=layer.weight.device))
        self.lora_b = nn.Parameter(torch.empty(layer.out_features, lora.rank, device=layer.weight.device))
        self.dropout = nn.Dropout(lora.dropout)
        self.scale = lora.scale
        self.enabled = True

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        y = frozen_linear(rows, self.weight.to(x.dtype))
        if self.bias is not None:
            y += self.bias.to(x.dtype)
        if self.enabled:
            low = F.linear(self.dropout(rows), self.lora_a.to(x.dtype))
            y.addmm_(low, self.lora_b.to(x.dtype).T, alpha=self.scale)
        return y.unflatten(0, x.shape[:-1])


def add_adapters(model: GPT, lora: LoraConfig, dtype: torch.dtype) -> None:
    """The adapters' values are left unset. Frozen matrices need no fp32 master, so they are held in `dtype`."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding) and module is not model.reward_head:
            module.to(dtype)
    model.requires_grad_(False)
    if model.reward_head is not None:
        model.reward_head.requires_grad_(True)
    for module in list(model.blocks.modules()):
        for name, child in module.named_children():
            if name in lora.targets and isinstance(child, Linear):
                setattr(module, name, Adapted(child, lora))


@contextmanager
def adapters_off(model: GPT) -> Iterator[None]:
    """Inside, the model is the one that tuning started from."""
    layers = [module for module in model.modules() if isinstance(module, Adapted)]
    for layer in layers:
        layer.enabled = False
    try:
        yield
    finally:
        for layer in layers:
            layer.enabled = True


def merged(name: str, weights: Mapping[str, Tensor], scale: float) -> Tensor:
    """The plain model's weight of that name, in fp32, from an adapted model's weights."""
    layer, _, kind = name.rpartition(".")
    if kind != "weight" or f"{layer}.lora_a" not in weights:
        return weights[name].float()
    return torch.addmm(weights[name].float(), weights[f"{layer}.lora_b"], weights[f"{layer}.lora_a"], alpha=scale)
