"""What all contenders of a race share."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    layers: int
    width: int
    context: int
    vocab_size: int
    batch_tokens: int
    micro_batch: int
    tokens: int
    val_tokens: int
    device: str = ""
    precision: str = ""
    shards: str = ""
    seed: int = 0
    kv_heads: int | None = None

    @property
    def steps(self) -> int:
        return self.tokens // self.batch_tokens


SCALES = {
    "cpu": Setting(4, 128, 256, 4096, 4096, 8, 2**21, 2**17),
    "gpu": Setting(6, 512, 512, 8192, 32768, 64, 2**25, 2**20),
    "full": Setting(12, 768, 1024, 32768, 2**19, 32, 2_500_000_000, 2**22),
}
