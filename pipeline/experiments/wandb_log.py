"""Weights & Biases: online with a key and a route, otherwise offline. It never prompts, and never stops a run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.config import flatten
from pipeline.console import say
from pipeline.experiments.run import Run

PATIENCE_SECONDS = 30


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str | None
    entity: str | None
    group: str | None
    tags: tuple[str, ...]


def choose_mode(config: WandbConfig) -> tuple[str, str]:
    """The mode, and why it is not online."""
    mode = os.environ.get("WANDB_MODE", "online") if config.mode == "auto" else config.mode
    if mode != "online":
        return "disabled" if mode == "disabled" else "offline", ""
    import requests

    server = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    if not (os.environ.get("WANDB_API_KEY") or requests.utils.get_netrc_auth(server)):
        return "offline", "no key; `wandb login` sets one"
    try:
        requests.head(server, timeout=5)
    except requests.RequestException:
        return "offline", "no route to the server"
    return "online", ""


class WandbLog:
    """The W&B run of a run folder. Every process that opens it adds to the same W&B run."""

    def __init__(self, config: WandbConfig, run: Run) -> None:
        self._run: Any = None
        mode, reason = choose_mode(config)
        self.description = "disabled"
        for attempt in {"online": ("online", "offline"), "offline": ("offline",), "disabled": ()}[mode]:
            with self._contained():
                self._run = self._open(config, run, attempt)
                self.description = self._run.url if attempt == "online" else f"offline ({reason})".removesuffix(" ()")
                break
            reason = "the server refused"

    def _open(self, config: WandbConfig, run: Run, mode: Any) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        record = run.record()
        opened = wandb.init(
            mode=mode,
            id=record["wandb_id"],
            resume="allow" if mode == "online" else None,
            name=run.name,
            dir=run.path,
            project=config.project or os.environ.get("WANDB_PROJECT", "gptpipe"),
            entity=config.entity,
            group=config.group,
            tags=config.tags or None,
            job_type=record["stage"],
            config=flatten(run.config()),
            reinit="create_new",
            settings=wandb.Settings(
                silent=True, console="off", save_code=False, disable_git=True, init_timeout=PATIENCE_SECONDS
            ),
        )
        # W&B drops a `step=` that goes backwards, as it does on a resume, so our step is an ordinary metric.
        opened.define_metric("*", step_metric="tokens")
        return opened

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever W&B raises, metrics.jsonl is complete without it
            say(f"warning: W&B failed, and the run goes on: {str(error).partition(chr(10))[0]}")
            self._run = None

    def log(self, row: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._contained():
                self._run.log(dict(row))

    def summarize(self, values: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._contained():
                self._run.summary.update(dict(values))

    def close(self, failed: bool = False) -> None:
        if self._run is not None:
            with self._contained():
                self._run.finish(exit_code=int(failed))
