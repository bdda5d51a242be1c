"""Types and checks for the keys that choose tokens. Their values and meanings are in conf/decoding.yaml."""

from dataclasses import dataclass

from data_prep.errors import require


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    repetition_penalty: float
    beams: int
    length_penalty: float
    stop: tuple[str, ...]
    seed: int | None

    def __post_init__(self) -> None:
        for key in ("max_new_tokens", "repetition_penalty", "beams"):
            require(getattr(self, key) > 0, f"{key} must be positive, not {getattr(self, key)}.")
        for key in ("min_new_tokens", "temperature", "top_k"):
            require((getattr(self, key) or 0) >= 0, f"{key} must be 0 or more, not {getattr(self, key)}.")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        require(all(self.stop), "stop holds an empty string, which would end every text at once. Remove it.")
