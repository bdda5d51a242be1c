"""Results of `evaluate`, kept with their run: one file in evaluations/ for each distinct way of scoring it."""

import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_prep.artifacts import digest_of
from data_prep.files import write_json
from pipeline.config import flatten
from pipeline.experiments.run import Run
from pipeline.experiments.wandb_log import WandbConfig, WandbLog

FORMAT_VERSION = 1
HEADLINES = ("loss", "perplexity", "bits_per_byte")


def store(run: Run, label: str, settings: Mapping[str, Any], result: Mapping[str, Any], wandb: WandbConfig) -> Path:
    """`settings` holds all that the result depends on, so that only a repeat replaces a file."""
    label = re.sub(r"[^\w.@-]+", "_", label)[:64]
    path = run.path / "evaluations" / f"{label}-{digest_of(settings)[:8]}.json"
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    write_json(path, {"format_version": FORMAT_VERSION, "time": stamp, "settings": settings, **result})
    step = "" if settings["step"] is None else f"@{settings['step']}"
    values = {f"evaluate{step}/{label}/{key}": result[key] for key in HEADLINES if result[key] is not None}
    for task, metrics in result["tasks"].items():
        values |= flatten(metrics, f"evaluate{step}/{task}/")
    log = WandbLog(wandb, run)
    log.summarize(values)
    log.close()
    return path
