"""Train a reward model, which scores chosen replies above rejected ones."""

from typing import Any

from pipeline.tune.command import run_tuning
from pipeline.tune.config import ExampleConfig

Config = ExampleConfig


def run(config: Config) -> dict[str, Any] | None:
    return run_tuning("reward", "pipeline.tune.reward", config)
