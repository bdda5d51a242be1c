"""Teach a model to answer, from conversations or instructions with their replies."""

from typing import Any

from pipeline.tune.command import run_tuning
from pipeline.tune.config import ExampleConfig

Config = ExampleConfig


def run(config: Config) -> dict[str, Any] | None:
    return run_tuning("instruct", "pipeline.tune.instruction", config)
