"""Causal self-attention with any number of key-value heads, and the choice of its kernel."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .config import ModelConfig
from .layers import Linear, Norm
from .positions import Layout, Span, rotate

GENERAL_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.dropout = config.dropout
        self.prefer_cudnn = False  # training turns it on for the GPUs on which it wins
        bias = config.bias or config.qkv_bias
        self.query = Linear(config.width, config.heads * config.head_size, bias)
        self.key = Linear(config.width, config.kv_heads * config.head_size, bias)
        self.value = Linear(config.width, config.kv_heads * config.head_size, bias)
        self.output = Linear(config.heads * config.head_size, config.width, config.bias)
        self.query_norm = Norm(config, config.head_size) if config.qk_norm else nn.Identity()
        self.key_norm = Norm(config, config.head_size) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, layout: Layout, extra_values: Tensor | None) -> Tensor:
        by_head = (*x.shape[:2], -1, self.head_size)
        q = self.query_norm(self.query(x).view(by_head))
        k = self.key_norm(self.key(x).view(by_head))
        v = self.value(x).view(by_head)
        if extra_values is not None:
            v = v + extra_values.view(by_head)
        if layout.rotation is not None:
            q, k = rotate(q, *layout.rotation), rotate(k, *layout.rotation)
        if layout.spans is not None:
            return self.output(_by_span(q, k, v, layout.spans))
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if layout.cache is not None:
            k, v = layout.cache.extend(self, "keys", k), layout.cache.extend(self, "values", v)
        y = _flex(q, k, v, layout) if layout.block_mask is not None else self._sdpa(q, k, v, layout)
        return self.output(y.transpose(1, 2).flatten(2))

    def kernels(self, layout: Layout) -> list[SDPBackend]:
        # cuDNN gives NaN gradients with a mask, and plans anew for each shape that a growing cache has.
        if self.prefer_cudnn and layout.mask is None and layout.cache is None:
            return [SDPBackend.CUDNN_ATTENTION, *GENERAL_KERNELS]
        return GENERAL_KERNELS

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
        group = q.shape[1] // k.shape[1]
        if q.shape[2] == 1 and layout.cache is not None:
            return _decode(q, k, v, layout.mask)
        if group > 1 and q.is_cuda and (layout.mask is not None or q.dtype == torch.float32):
            # In these cases only the quadratic kernel shares heads by itself.
            k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
        # Chosen here rather than around the model, so that a block recomputed in backward gets the same kernel.
        with sdpa_kernel(self.kernels(layout), set_priority=True):
            return F.scaled_dot_product_attention(
                q,
                k,
                v,
                attn_mask=layout.mask,
                dropout_p=self.dropout if self.training else 0.0,
                is_causal=layout.mask is None,
                enable_gqa=group > 1,
            )


def _decode(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """One new token. The heads that share keys go in as the queries of one head, so the cache is read only once."""
    by_key = (k.shape[1], -1)
    if mask is not None and mask.shape[1] > 1:
        mask = mask[:, :, 0].unflatten(1, by_key)
    with sdpa_kernel(GENERAL_KERNELS) if q.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(q[:, :, 0].unflatten(1, by_key), k, v, mask).reshape(q.shape)


def _by_span(q: Tensor, k: Tensor, v: Tensor, spans: list[Span]) -> Tensor:
    """Packed rows on a CPU, whose kernel skips nothing that a mask hides. q, k and v are (rows, time, heads, size)."""
    flat = [each.flatten(0, 1) for each in (q, k, v)]
    results = []
    for span, *own in zip(spans, *(each.split([span.length for span in spans]) for each in flat), strict=True):
        if span.keys is not None:
            own[1:] = [each.index_select(0, span.keys) for each in flat[1:]]
        query, key, value = (each.transpose(0, 1)[None] for each in own)
        y = F.scaled_dot_product_attention(query, key, value, span.mask, is_causal=span.mask is None, enable_gqa=True)
        results.append(y[0].transpose(0, 1))
    return torch.cat(results).view(*q.shape[:2], -1)


def _flex(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    slopes = layout.slopes

    def alibi(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if slopes is None else score - slopes[head] * (query - key)

    return flex_attention(q, k, v, score_mod=alibi, block_mask=layout.block_mask, enable_gqa=True)
