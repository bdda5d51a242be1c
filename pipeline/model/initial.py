"""Initial weights: a function of the seed and the parameter's name alone, so the same on any number of devices."""

import zlib

import torch
from torch import Tensor

from .config import ModelConfig

QK_GAIN = 1.2  # sharper attention from the start


def initial_value(config: ModelConfig, name: str, shape: torch.Size, seed: int) -> Tensor:
    module, kind = name.split(".")[-2:]
    # Blocks and extras start as the identity, which lets any depth take a high rate.
    if kind in ("bias", "shares") or module in ("output", "down", "bigram_embedding"):
        return torch.zeros(shape)
    if module.endswith("norm"):
        return torch.full(shape, QK_GAIN if module in ("query_norm", "key_norm") else 1.0)
    if module in ("embedding", "position_embedding"):
        deviation = 0.02 if config.tied_head else 1.0  # a tied table is also the head, whose logits must start small
    elif module == "head":
        deviation = 0.001
    else:
        deviation = 0.6 * config.width**-0.5
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.randn(shape, generator=generator).mul_(deviation)
