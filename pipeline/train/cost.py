"""Parameters, FLOPs and memory of a run, from its shapes alone."""

import math
from dataclasses import dataclass

from pipeline.model.config import ModelConfig
from pipeline.model.folder import empty_model
from pipeline.model.loss import chunk_rows

# Dense bf16 FLOP/s, by a part of the device's name. The first match counts.
PEAK_FLOPS = {
    "H100 PCIe": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12, "H100": 989e12, "H200": 989e12, "H800": 989e12,
    "GB200": 2500e12, "B200": 2250e12, "A100": 312e12, "A800": 312e12, "A40": 150e12, "A30": 165e12, "A10G": 70e12,
    "A10": 125e12, "L40S": 362e12, "L40": 181e12, "L4": 121e12, "A6000": 155e12, "4090": 165e12, "3090": 71e12,
    "5090": 210e12, "MI300X": 1307e12,
}  # fmt: skip


@dataclass(frozen=True)
class Cost:
    config: ModelConfig
    parameters: int
    matrix_parameters: int  # in the blocks' linear layers

    @classmethod
    def of(cls, config: ModelConfig) -> "Cost":
        model = empty_model(config)
        matrices = [m.weight for m in model.blocks.modules() if hasattr(m, "in_features")]
        return cls(config, sum(p.numel() for p in model.parameters()), sum(m.numel() for m in matrices))

    @property
    def head_parameters(self) -> int:
        return self.config.vocab_size * self.config.width

    @property
    def flops_per_token(self) -> int:
        """Forward and backward: 6 for each matrix weight, the head included, plus attention."""
        config = self.config
        attention = 12 * config.layers * config.heads * config.head_size * config.context
        return 6 * (self.matrix_parameters + self.head_parameters) + attention

    def state_bytes(self, muon: bool, shards: int, ranks: int) -> int:
        """Weights, gradients and optimizer state on one rank, all fp32. Muon's is split even under DDP."""
        in_muon = self.matrix_parameters if muon else 0
        sharded = 2 * self.parameters + 2 * (self.parameters - in_muon)
        return math.ceil(4 * (sharded / shards + in_muon / (shards if shards > 1 else ranks)))

    def pass_bytes(self, rows: int, itemsize: int, compiled: bool, recompute: bool, on_gpu: bool) -> int:
        """What a forward and backward pass over `rows` rows adds at its peak."""
        config, tokens = self.config, rows * self.config.context
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        normed = 2 * config.width + config.qk_norm * (queries + keys)
        mlp = config.mlp_width * ((3 if compiled else 4) if config.activation == "swiglu" else 2)
        block = itemsize * (2 * config.width + 2 * queries + 2 * keys + mlp) + normed * (itemsize if compiled else 8)
        if config.positions == "alibi" and not (compiled and on_gpu):
            block += itemsize * config.heads * config.context
        kept = config.layers * (itemsize * config.width if recompute else block) + block
        logits = min(tokens, chunk_rows(config.vocab_size, on_gpu)) * config.vocab_size
        loss = logits * (2 * itemsize + (0 if compiled else 4)) + 8 * self.head_parameters
        rounded_weights = (itemsize < 4) * itemsize * (self.matrix_parameters + self.head_parameters)
        return tokens * kept + loss + rounded_weights // (config.layers if recompute else 1)
