"""gptpipe STAGE key=value ...: command line -> Hydra -> typed config -> stage."""

import argparse
import gc
import json
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from data_prep.errors import UserError, require
from pipeline.cli.compose import compose, load_stage
from pipeline.cli.help import overview, stage_help
from pipeline.cli.overrides import split_word, sweep
from pipeline.cli.sweeps import name_suffix
from pipeline.cluster.jobs import thaw
from pipeline.config import convert, key_types, plain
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
    parser.add_argument("--job", type=Path)  # the config that `submit` froze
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
            if values.get("name"):
                values["name"] += name_suffix(words, points)
    return composed


def run(arguments: Sequence[str]) -> None:
    options = parse(arguments)
    if options.stage is None:
        print(overview())
    elif options.help:
        print(stage_help(options.stage, [] if options.stage == "submit" else options.words, options.config_dir))
    elif options.stage == "submit":
        submit(options)
    elif options.cfg:
        show(jobs(options.stage, options))
    elif options.job:
        stage = load_stage(options.stage)
        values, keep = thaw(options.job)
        report(stage.run, convert(stage.Config, values | dict(map(split_word, options.words))), keep)
    else:
        stage = load_stage(options.stage)
        # Every point of a sweep is checked before the first one runs.
        for config in [convert(stage.Config, values) for values in jobs(options.stage, options)]:
            report(stage.run, config)


def submit(options: argparse.Namespace) -> None:
    from pipeline.cli.chain import read_submission  # it loads the training configs, which most commands need not

    config, chain = read_submission(options.words, options.config_dir, options.multirun)
    if options.cfg:
        show([plain(config), *(plain(job.config) for job in chain)])
    else:
        report(partial(load_stage("submit").run, jobs=chain), config)


def show(configs: Sequence[dict[str, Any]]) -> None:
    print(yaml.safe_dump_all(configs, sort_keys=False, allow_unicode=True), end="")


def report(work: Callable[[Any], Any], config: Any, keep: Callable[[Any], None] | None = None) -> None:
    with redirect_stdout(sys.stderr) if config.json else nullcontext():
        result = work(config)
    if result is None:  # of several ranks, only the first has a result
        return
    if keep:
        keep(result)
    if config.json:
        print(json.dumps(result, default=str), flush=True)


def main() -> None:
    # Searching torch's objects for garbage, while importing and again at exit, takes a fifth of a short command.
    gc.set_threshold(50_000)
    try:
        sys.exit(exit_status(lambda: run(sys.argv[1:])))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
