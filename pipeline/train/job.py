"""A run with every `auto` that affects learning worked out: all that a rank needs to train it."""

from dataclasses import dataclass
from typing import Any

from data_prep.shards import Corpus
from pipeline.experiments.identity import Existing
from pipeline.experiments.run import Run
from pipeline.experiments.wandb_log import WandbConfig
from pipeline.hardware import HardwareConfig
from pipeline.model.config import ModelConfig
from pipeline.train.batches import Mixture
from pipeline.train.config import TrainConfig
from pipeline.train.schedule import Schedule


@dataclass(frozen=True)
class Job:
    run: Run
    existing: Existing
    values: dict[str, Any]  # for config.yaml
    record: dict[str, Any]  # for run.json; holds the identity
    model: ModelConfig
    corpus: Corpus
    schedule: Schedule
    mixture: Mixture
    seed: int
    origin: str | None  # NAME@STEP, where a branch starts
    train: TrainConfig
    hardware: HardwareConfig
    wandb: WandbConfig

    @property
    def val_tokens(self) -> int:
        asked = self.train.val_tokens
        return min(max(self.schedule.tokens // 200, 2**16), 2**22) if asked == "auto" else asked
