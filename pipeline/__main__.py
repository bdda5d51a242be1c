"""gptpipe STAGE key=value ...: command line -> Hydra -> typed config -> stage."""

import argparse
import json
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import yaml

from data_prep.errors import UserError, require
from pipeline.cli.compose import compose, load_stage
from pipeline.cli.help import overview, stage_help
from pipeline.cli.overrides import split_word, sweep
from pipeline.config import convert, key_types
from pipeline.exits import exit_status


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("gptpipe", add_help=False)
    parser.add_argument("stage", nargs="?")
    parser.add_argument("words", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # --cfg always resolves
    parser.add_argument("-cd", "--config-dir", type=Path, action="append", default=[])
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise UserError(f"Unknown option {unknown[0]}. Settings are written key=value; see --help.")
    for folder in options.config_dir:
        require(folder.is_dir(), f"--config-dir {folder} is not a folder.")
    return options


def jobs(stage: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    """The values for each run of the stage: one, or one for each point of a sweep."""
    points = sweep(options.words, key_types(load_stage(stage).Config)) if options.multirun else [options.words]
    composed = [compose(stage, words, options.config_dir, check=not options.cfg) for words in points]
    if len({values.get("name") for values in composed}) < len(composed):
        for words, values in zip(points, composed, strict=True):
            if values.get("name"):  # runs cannot share a name, so each gets its swept values
                swept = [split_word(word) for word in words if not all(word in other for other in points)]
                suffix = "-".join(key.rpartition(".")[2] + text for key, text in swept)
                values["name"] += "-" + re.sub(r"[^\w.-]+", "_", suffix)
    return composed


def run(arguments: Sequence[str]) -> None:
    options = parse(arguments)
    if options.stage is None:
        print(overview())
    elif options.help:
        print(stage_help(options.stage, options.words, options.config_dir))
    elif options.cfg:
        print(yaml.safe_dump_all(jobs(options.stage, options), sort_keys=False, allow_unicode=True), end="")
    else:
        stage = load_stage(options.stage)
        # Every point of a sweep is checked before the first one runs.
        for config in [convert(stage.Config, values) for values in jobs(options.stage, options)]:
            with redirect_stdout(sys.stderr) if config.json else nullcontext():
                result = stage.run(config)
            if config.json and result is not None:  # of several ranks, only the first has a result
                print(json.dumps(result, default=str), flush=True)


def main() -> None:
    try:
        sys.exit(exit_status(lambda: run(sys.argv[1:])))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
