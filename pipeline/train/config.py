"""Types and checks for the keys that all training stages share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from data_prep.config import ChosenFloat, ChosenInt
from data_prep.errors import require
from pipeline.config import declared_in, suggestion
from pipeline.hardware import HardwareConfig
from pipeline.runs.identity import Existing, defaults
from pipeline.runs.run import check_name_and_seed
from pipeline.runs.wandb_log import WandbConfig
from pipeline.train.schedule import DECAYS

Auto = Literal["auto"]


@dataclass(frozen=True)
class StepsConfig:
    """What the `train` keys of all stages have in common."""

    tokens: int | Auto
    batch_tokens: int | Auto
    micro_batch: int | Auto
    val_steps: int | Auto
    checkpoint_steps: int | None
    checkpoint_minutes: float | None
    keep_checkpoints: int
    keep_steps: int | Literal["log"] | None
    patience: float | None

    def __post_init__(self) -> None:
        for key in vars(self).keys() - {"skip_batches", "dropout", "induction_heads", *getattr(self, "DECLARED", ())}:
            value = getattr(self, key)
            require(value in (None, "auto", "log") or value > 0, f"train.{key} must be positive, not {value}.")
        require((self.patience or 0) <= 1, "train.patience is a share of the run, at most 1. null never stops early.")

    def patience_identity(self) -> dict[str, Any]:
        """Empty at the default, so that runs from before the key keep their derived names."""
        return {} if self.patience == defaults("pretrain")["train.patience"] else {"train.patience": self.patience}

    def keeps(self, step: int) -> bool:
        """Whether train.keep_steps asks for this step's checkpoint."""
        if self.keep_steps == "log":
            return step.bit_count() == 1
        return self.keep_steps is not None and step % self.keep_steps == 0


def require_whole_rows(batch_tokens: int, context: int) -> None:
    require(
        batch_tokens % context == 0,
        f"train.batch_tokens={batch_tokens} is not a multiple of train.context={context}. "
        f"Try {max(1, round(batch_tokens / context)) * context}.",
    )


def val_sample_tokens(asked: int | Auto, train_tokens: int) -> int:
    return min(max(train_tokens // 200, 2**16), 2**22) if asked == "auto" else asked


@dataclass(frozen=True)
@declared_in("pretrain.yaml", "train")
class TrainConfig(StepsConfig):
    hours: float | None
    epochs: float | None
    max_repeats: ChosenFloat
    context: ChosenInt
    dropout: ChosenFloat
    induction_heads: bool | Auto
    skip_batches: int
    val_tokens: int | Auto

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.skip_batches >= 0, "train.skip_batches cannot be negative.")
        require(self.dropout == "auto" or 0 <= self.dropout < 1, "train.dropout must be at least 0 and below 1.")
        if self.context == "auto":
            return
        if self.batch_tokens != "auto":
            require_whole_rows(self.batch_tokens, self.context)
        step = self.context if self.batch_tokens == "auto" else self.batch_tokens
        require(
            self.tokens == "auto" or self.tokens >= step,
            f"train.tokens={self.tokens} is less than one batch of {step}. Raise it, or lower train.batch_tokens.",
        )


@dataclass(frozen=True)
@declared_in("optim/base.yaml")
class OptimConfig:
    name: str
    lr: ChosenFloat
    embedding_lr: ChosenFloat
    head_lr: ChosenFloat
    gain_lr: float
    share_lr: ChosenFloat
    weight_decay: float
    uniform_decay: ChosenFloat
    average: ChosenFloat
    betas: tuple[float, ...]
    momentum: float
    clip: float | None
    warmup_steps: int
    decay: str
    decay_fraction: float
    final_fraction: float

    def __post_init__(self) -> None:
        for key in (
            "lr",
            "embedding_lr",
            "head_lr",
            "gain_lr",
            "share_lr",
            "weight_decay",
            "uniform_decay",
            "warmup_steps",
        ):
            require(getattr(self, key) == "auto" or getattr(self, key) >= 0, f"optim.{key} cannot be negative.")
        for key in ("decay_fraction", "final_fraction", "average"):
            value = getattr(self, key)
            require(value == "auto" or 0 <= value <= 1, f"optim.{key} must be from 0 to 1, not {value}.")
        require(self.decay in DECAYS, f"optim.decay={self.decay} is not known. {suggestion(self.decay, DECAYS)}")
        require(len(self.betas) == 2 and all(0 <= b < 1 for b in self.betas), "optim.betas takes two values below 1.")
        require(0 <= self.momentum < 1, f"optim.momentum must be at least 0 and below 1, not {self.momentum}.")
        require(self.clip is None or self.clip > 0, "optim.clip must be positive, or null for no clipping.")


@dataclass(frozen=True)
class RunConfig:
    root: Path
    json: bool
    name: str | None
    seed: int
    existing: Existing
    callbacks: tuple[str, ...]
    train: Any  # each stage's own kind of StepsConfig
    hardware: HardwareConfig
    wandb: WandbConfig

    def __post_init__(self) -> None:
        check_name_and_seed(self.name, self.seed)
