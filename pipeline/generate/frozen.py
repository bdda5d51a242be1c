"""Lays a model's weights out for inference alone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.model.gpt import GPT
from pipeline.model.layers import Linear
from pipeline.model.loss import VOCAB_MULTIPLE


class FrozenLinear(nn.Module):
    """On a CPU it uses oneDNN's packed layout, which is about twice as fast as F.linear's MKL on AMD's cores."""

    def __init__(self, weight: Tensor, bias: Tensor | None, pack: bool) -> None:
        super().__init__()
        self.packed = pack and weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, None) if self.packed else weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise.default(x, self.weight, self.bias, "none", [], "")
        return F.linear(x, self.weight, self.bias)


def freeze(model: GPT, device: torch.device, dtype: torch.dtype, to_compile: bool = False) -> GPT:
    """Changes `model` in place: it can no longer be trained or saved. Norms keep their fp32 weights."""
    pack = not to_compile  # the compiler cannot trace packed weights
    model.eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            module.to(device, dtype)
    model.to(device)
    for module in list(model.blocks.modules()):
        for name, child in module.named_children():
            if isinstance(child, Linear):
                setattr(module, name, FrozenLinear(child.weight, child.bias, pack))
    head = model.head_weight
    if device.type == "cuda" and (missing := -len(head) % VOCAB_MULTIPLE):
        head = F.pad(head, (0, 0, 0, missing))
    model.frozen_head = FrozenLinear(head, None, pack)
    return model
