"""Layers that compute in their input's dtype, whatever their weights' dtype.

This stands in for autocast, whose rules differ between devices and releases.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


def frozen_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, for a weight that needs no gradient."""
    on_onednn = x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()
    if on_onednn and x.numel() and torch.backends.mkldnn.is_available():
        return _OneDnnLinear.apply(x, weight)
    return F.linear(x, weight)


class _OneDnnLinear(torch.autograd.Function):
    """In fp32 F.linear uses MKL, which on AMD's cores is up to twice as slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return frozen_linear(gradient, ctx.saved_tensors[0].T), None


def _saves_memory(x: Tensor, weight: Tensor) -> bool:
    """Under frozen weights, activations are most of the memory. Compiled code works out what to keep by itself."""
    return not torch.compiler.is_compiling() and x.requires_grad and not weight.requires_grad


class _FrozenRmsNorm(torch.autograd.Function):
    """Keeps its input as it came, where the plain operations keep it twice in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (x, weight), dtype = ctx.saved_tensors, gradient.dtype
        x, gradient = x.float(), gradient * weight.float()
        inverse = 1 / (x.square().mean(dim=-1, keepdim=True) + ctx.eps)
        along = (gradient * x).mean(dim=-1, keepdim=True) * inverse
        return gradient.addcmul_(x, along, value=-1).mul_(inverse.sqrt()).to(dtype), None, None


class _Gated(torch.autograd.Function):
    """silu(gate) x up, without keeping the first factor."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient * up, gate), F.silu(gate).mul_(gradient)


class Norm(nn.Module):
    """LayerNorm or RMSNorm, worked out in fp32."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.centred = config.norm == "layernorm"
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if self.centred and config.bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.centred:
            bias = None if self.bias is None else self.bias.float()
            return F.layer_norm(x.float(), self.weight.shape, self.weight.float(), bias, self.eps).to(x.dtype)
        if _saves_memory(x, self.weight):
            return _FrozenRmsNorm.apply(x, self.weight, self.eps)
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.gate = Linear(config.width, config.mlp_width, config.bias) if config.activation == "swiglu" else None
        self.up = Linear(config.width, config.mlp_width, config.bias)
        self.down = Linear(config.mlp_width, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.up(x)
        if self.gate is not None:
            gate = self.gate(x)
            hidden = _Gated.apply(gate, hidden) if _saves_memory(gate, self.gate.weight) else F.silu(gate) * hidden
        elif self.activation == "gelu":
            hidden = F.gelu(hidden, approximate="tanh")
        elif self.activation == "relu2":
            hidden = F.relu(hidden).square()
        else:
            hidden = F.relu(hidden)
        return self.down(hidden)
