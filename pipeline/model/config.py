"""Everything that fixes a GPT's shape and arithmetic."""

from dataclasses import dataclass
from typing import Literal

Positions = Literal["learned", "rotary", "alibi"]
NormKind = Literal["layernorm", "rmsnorm"]
Activation = Literal["gelu", "relu", "relu2", "swiglu"]


@dataclass(frozen=True)
class Extras:
    """Options that no stock transformers class has; see extras.py."""

    token_mix: bool
    value_embeddings: bool
    embedding_skip: bool
    bigram_embeddings: bool


NO_EXTRAS = Extras(token_mix=False, value_embeddings=False, embedding_skip=False, bigram_embeddings=False)


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    context: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    positions: Positions
    rotary_base: float
    norm: NormKind
    norm_eps: float
    activation: Activation
    qk_norm: bool
    bias: bool
    dropout: float
    tied_head: bool
    extras: Extras
