"""What each token may attend to, its position encoding, and the kernel that computes attention."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cache import Cache
from .config import ModelConfig, RotaryScaling

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

GENERAL_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Kernels(NamedTuple):
    """The fast paths that a model may take. All are off in a new one."""

    cudnn: bool = False  # cuDNN's attention, for rows that need no mask
    flex: bool = False  # FlexAttention, in place of a dense mask
    segments: bool = False  # attention for one packed example at a time, in place of a dense mask
    loss: Callable[..., Any] | None = None  # loss.chunk_logprobs, compiled


class Segment(NamedTuple):
    """A stretch of tokens whose positions count up, in rows laid end to end."""

    length: int
    keys: Tensor | None  # if it shares a prefix: the slots of that prefix, then its own
    mask: Tensor | None  # if it shares a prefix


class Layout(NamedTuple):
    """What all layers need to know about a batch. It is worked out once in a forward pass."""

    positions: Tensor  # (rows or 1, time): each token's index in its own sequence
    rotation: tuple[Tensor, Tensor] | None  # cosines and signed sines for each channel, always fp32
    slopes: Tensor | None  # ALiBi's, by head
    cache: Cache | None
    cudnn: bool = False
    # At most one of these three is set. With none, attention is plainly causal.
    mask: Tensor | None = None
    block_mask: "BlockMask | None" = None
    segments: list[Segment] | None = None


def make_layout(
    config: ModelConfig,
    tokens: Tensor,
    positions: Tensor | None,
    cache: Cache | None,
    dtype: torch.dtype,
    kernels: Kernels,
) -> Layout:
    """A token at position p sees itself and, for each position below p, the latest token that had it.

    That one rule covers plain rows, packed examples (positions restart at 0), left padding (position 0) and shared
    prefixes: with positions 0 1 2 3 2 3, two replies continue one prompt of two tokens. A cache holds none of the last.
    """
    time, device = tokens.shape[1], tokens.device
    new, slots = (Cache(time) if cache is None else cache).slots(time, device)
    slopes = alibi_slopes(config.heads, device) if config.positions == "alibi" else None
    # SDPA needs no mask for a causal square, or for one query that sees every key.
    masked = positions is not None or slopes is not None or 1 < time < len(slots)
    if positions is None:
        positions = new[None]
    rotation = rotary_angles(config, positions) if config.positions == "rotary" else None
    layout = Layout(positions, rotation, slopes, cache)
    if not masked:
        # cuDNN gives NaN gradients with a mask, and plans anew for each shape that a growing cache has.
        return layout._replace(cudnn=kernels.cudnn and cache is None)
    if kernels.flex and cache is None:
        return layout._replace(block_mask=_block_mask(positions.expand_as(tokens)))
    if kernels.segments and cache is None and slopes is None:
        return layout._replace(segments=_segments(positions.expand_as(tokens).flatten(), dtype))
    queries, own = new[:, None], positions[:, None, :, None]
    if cache is None:
        sees = (slots <= queries) & (queries < _replaced(positions)[:, None, None]) & (own.mT <= own)
    else:
        sees = (slots <= queries) & (queries - own <= slots)
    # Given a mask of booleans, each layer would make one of numbers, and keep it for the backward pass.
    bias = torch.zeros((), dtype=dtype, device=device) if slopes is None else slopes[:, None, None] * (slots - queries)
    return layout._replace(mask=torch.where(sees, bias.to(dtype), -torch.inf))


def attend(owner: nn.Module, q: Tensor, k: Tensor, v: Tensor, layout: Layout, dropout: float) -> Tensor:
    """q, k, v and the result are (rows, time, heads, head size). A cache keeps the keys and values under `owner`."""
    if layout.segments is not None:
        return _by_segment(q, k, v, layout.segments)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if layout.cache is not None:
        k, v = layout.cache.extend(owner, "keys", k), layout.cache.extend(owner, "values", v)
    if layout.block_mask is not None:
        y = _flex(q, k, v, layout)
    elif layout.cache is not None and q.shape[2] == 1:
        y = _decode(q, k, v, layout.mask)
    else:
        y = _sdpa(q, k, v, layout, dropout)
    return y.transpose(1, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, layout: Layout, dropout: float) -> Tensor:
    group, mask = q.shape[1] // k.shape[1], layout.mask
    if group > 1 and q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # In these cases only the quadratic kernel shares heads by itself.
        k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
    backends = [SDPBackend.CUDNN_ATTENTION, *GENERAL_BACKENDS] if layout.cudnn else GENERAL_BACKENDS
    # Chosen here rather than around the model, so that a block recomputed in backward gets the same kernel.
    with sdpa_kernel(backends, set_priority=True):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=group > 1)


def _decode(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """One new token. The heads that share keys go in as the queries of one head, so the cache is read only once."""
    by_key = (k.shape[1], -1)
    if mask is not None and mask.shape[1] > 1:
        mask = mask[:, :, 0].unflatten(1, by_key)
    with sdpa_kernel(GENERAL_BACKENDS) if q.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(q[:, :, 0].unflatten(1, by_key), k, v, mask).reshape(q.shape)


def _by_segment(q: Tensor, k: Tensor, v: Tensor, segments: list[Segment]) -> Tensor:
    """Packed rows on a CPU, whose kernel skips nothing that a mask hides."""
    flat = [each.flatten(0, 1) for each in (q, k, v)]
    results = []
    for segment, *own in zip(
        segments, *(each.split([segment.length for segment in segments]) for each in flat), strict=True
    ):
        if segment.keys is not None:
            own[1:] = [each.index_select(0, segment.keys) for each in flat[1:]]
        query, key, value = (each.transpose(0, 1)[None] for each in own)
        mask = segment.mask
        y = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
        results.append(y[0].transpose(0, 1))
    return torch.cat(results).view(q.shape)


def _flex(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    slopes = layout.slopes

    def alibi(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if slopes is None else score - slopes[head] * (query - key)

    return flex_attention(q, k, v, score_mod=alibi, block_mask=layout.block_mask, enable_gqa=True)


def _replaced(positions: Tensor) -> Tensor:
    """For each slot, the next one with the same position; the row's length if there is none."""
    ordered, order = positions.sort(dim=1, stable=True)
    following = torch.where(ordered[:, 1:] == ordered[:, :-1], order[:, 1:], positions.shape[1])
    return torch.full_like(order, positions.shape[1]).scatter(1, order[:, :-1], following)


def _block_mask(positions: Tensor) -> "BlockMask":
    from torch.nn.attention.flex_attention import create_block_mask

    replaced = _replaced(positions)

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < replaced[row, key]) & (positions[row, key] <= positions[row, query])

    rows, time = positions.shape
    return create_block_mask(sees, rows, None, time, time, device=positions.device)


def _segments(positions: Tensor, dtype: torch.dtype) -> list[Segment]:
    starts = ((positions.diff() != 1).nonzero()[:, 0] + 1).tolist()
    segments, seen = [], torch.arange(0)
    for start, end in pairwise([0, *starts, len(positions)]):
        shared = int(positions[start])
        seen = torch.cat([seen[:shared], torch.arange(start, end)])
        mask = torch.full((end - start, len(seen)), -torch.inf, dtype=dtype).triu_(shared + 1) if shared else None
        segments.append(Segment(end - start, seen if shared else None, mask))
    return segments


def rotary_angles(config: ModelConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    rates = frequencies(config, positions.device)
    if config.rotary_scaling is not None:
        rates = rates / slowdown(rates, config.rotary_scaling)
    angles = positions[..., None, None].float() * rates
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    pairs = torch.arange(0, config.head_size, 2, dtype=torch.float32, device=device)
    return 1 / config.rotary_base ** (pairs / config.head_size)


def slowdown(rates: Tensor, scaling: RotaryScaling) -> Tensor:
    """What each rotary frequency is divided by: 1 for short waves, `factor` for long ones, and a blend between."""
    turns = scaling.original_max_position_embeddings * rates / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return 1 / (kept + (1 - kept) / scaling.factor)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of channels (i, i + half) of x, which is (rows, time, heads, head size)."""
    partners = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)  # unlike a concatenation, this fuses with the QK-norm
    return (x * cos + partners * sin).to(x.dtype)


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for the largest power of two of heads; further heads fall between its terms."""
    whole = 2 ** math.floor(math.log2(heads))
    index = torch.arange(heads, device=device)
    return 2 ** (-8 / whole * torch.where(index < whole, index + 1, index - whole + 0.5))
