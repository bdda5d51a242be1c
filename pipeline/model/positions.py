"""Where each token stands and what it may see, worked out once per forward pass."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .cache import Cache
from .config import ModelConfig

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class Layout(NamedTuple):
    positions: Tensor  # (rows or 1, time): each token's index in its own sequence
    rotation: tuple[Tensor, Tensor] | None  # cosines and sines, always fp32
    mask: Tensor | None  # for SDPA; None means plainly causal
    block_mask: "BlockMask | None"  # for FlexAttention, in place of `mask`
    slopes: Tensor | None  # ALiBi's, by head
    cache: Cache | None


def lay_out(
    config: ModelConfig, tokens: Tensor, positions: Tensor | None, cache: Cache | None, dtype: torch.dtype, flex: bool
) -> Layout:
    """A token at position p sees itself and the p slots before it.

    That one rule covers plain rows, packed examples (positions restart at 0) and left padding (position 0).
    """
    time, device = tokens.shape[1], tokens.device
    new, slots = (Cache(time) if cache is None else cache).slots(time, device)
    slopes = alibi_slopes(config.heads, device) if config.positions == "alibi" else None
    # SDPA needs no mask for a causal square, or for one query that sees every key.
    masked = positions is not None or slopes is not None or 1 < time < len(slots)
    if positions is None:
        positions = new[None]
    rotation = rotary_angles(config, positions) if config.positions == "rotary" else None
    if masked and flex and cache is None:
        return Layout(positions, rotation, None, _block_mask(positions.expand_as(tokens)), slopes, None)
    mask = None
    if masked:
        distance = new[:, None] - slots
        mask = (distance >= 0) & (distance <= positions[:, None, :, None])
        if slopes is not None:
            mask = torch.where(mask, -slopes[:, None, None] * distance, -torch.inf).to(dtype)
    return Layout(positions, rotation, mask, None, slopes, cache)


def _block_mask(positions: Tensor) -> "BlockMask":
    from torch.nn.attention.flex_attention import create_block_mask

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= positions[row, query])

    rows, time = positions.shape
    return create_block_mask(sees, rows, None, time, time, device=positions.device)


def rotary_angles(config: ModelConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    pairs = torch.arange(0, config.head_size, 2, dtype=torch.float32, device=positions.device)
    angles = positions[..., None, None].float() * (1 / config.rotary_base ** (pairs / config.head_size))
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of channels (i, i + half) of x, which is (rows, time, heads, head size)."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)], dim=-1)


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for the largest power of two of heads; further heads fall between its terms."""
    whole = 2 ** math.floor(math.log2(heads))
    index = torch.arange(heads, device=device)
    return 2 ** (-8 / whole * torch.where(index < whole, index + 1, index - whole + 0.5))
