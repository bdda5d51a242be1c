"""Move a model towards chosen replies and away from rejected ones, by DPO."""

from typing import Any

from pipeline.tune.command import run_tuning
from pipeline.tune.config import PreferConfig

Config = PreferConfig


def run(config: Config) -> dict[str, Any] | None:
    return run_tuning("prefer", "pipeline.tune.preference", config)
