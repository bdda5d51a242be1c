"""Layers that compute in their input's dtype, whatever their weights' dtype.

This stands in for autocast, whose rules differ between devices and releases.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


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
            hidden = F.silu(self.gate(x)) * hidden
        elif self.activation == "gelu":
            hidden = F.gelu(hidden, approximate="tanh")
        elif self.activation == "relu2":
            hidden = F.relu(hidden).square()
        else:
            hidden = F.relu(hidden)
        return self.down(hidden)
