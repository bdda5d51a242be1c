"""Types and checks for the keys that choose tokens. Their values and meanings are in conf/decoding.yaml."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from data_prep.errors import require
from pipeline.hardware import Accelerator, Precision

STEPS_THAT_REPAY_COMPILING = 100_000  # a minute of compiling, against under a millisecond saved in each step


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

    def with_typed_stops(self) -> Self:
        """A shell has no easy way to type a new line or a tab."""
        return replace(self, stop=tuple(stop.replace("\\n", "\n").replace("\\t", "\t") for stop in self.stop))


@dataclass(frozen=True)
class DeviceConfig:
    accelerator: Accelerator
    precision: Precision
    compile: bool | Literal["auto"]

    def compiles(self, steps: int, on_gpu: bool) -> bool:
        return on_gpu and steps >= STEPS_THAT_REPAY_COMPILING if self.compile == "auto" else self.compile
