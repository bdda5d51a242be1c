"""Which corpus a pretraining command trains on: newly prepared, or pinned by a run."""

from dataclasses import replace
from typing import Any

from data_prep.errors import SourceMissing, require
from data_prep.prepare import prepare
from data_prep.shards import Corpus
from pipeline.config import plain
from pipeline.console import say
from pipeline.experiments.run import Run
from pipeline.train.branch import Origin
from pipeline.train.pretraining import PretrainConfig

NOT_IN_SHARDS = ("weights", "decay_weights", "workers", "encoder", "range_bytes")


def find_corpus(config: PretrainConfig) -> Corpus:
    tokenizer = config.tokenizer
    if config.from_ is not None:
        parent = Origin.find(config.from_, config.root).run
        require(parent.config()["tokenizer"] == plain(tokenizer), "A branch keeps its parent's tokenizer.")
        if same_text(parent, config):
            return parent.corpus()
        tokenizer = replace(tokenizer, reuse=str(parent.tokenizer))
    try:
        return prepare(config.data, tokenizer, config.root, config.budget)
    except SourceMissing:
        runs = [run for run in Run.all(config.root) if config.name in (None, run.name) and same_text(run, config)]
        if not runs:
            raise
        newest = max(runs, key=lambda run: run.record()["created"])
        say(f"data.source cannot be found, so the shards that run {newest.name} pinned are used.")
        return newest.corpus()


def same_text(run: Run, config: PretrainConfig) -> bool:
    def text_keys(values: dict[str, Any]) -> Any:
        data = {key: value for key, value in values["data"].items() if key not in NOT_IN_SHARDS}
        return data, values["data"]["weights"] is None, values.get("tokenizer")

    return run.record()["stage"] == "pretrain" and text_keys(run.config()) == text_keys(plain(config))
