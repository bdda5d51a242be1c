"""A run folder: runs/NAME/."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import yaml

from data_prep.errors import UserError, require
from data_prep.files import read_json, write_json, write_text, writing_to
from data_prep.shards import Corpus

FORMAT_VERSION = 1
LOCK_WAIT_SECONDS = 3  # a killed job's ranks take a moment to go


def check_name(name: str) -> None:
    require(
        re.fullmatch(r"\w[\w.,+= -]{0,127}", name),
        f"name={name!r} cannot name a run. Use up to 128 letters, digits, dots, dashes and underscores.",
    )


@dataclass(frozen=True)
class Run:
    root: Path
    name: str

    @classmethod
    def all(cls, root: Path) -> list["Run"]:
        return [cls(root, record.parent.name) for record in sorted((root / "runs").glob("*/run.json"))]

    @property
    def path(self) -> Path:
        return self.root.absolute() / "runs" / self.name

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    def exists(self) -> bool:
        return (self.path / "run.json").exists()

    def record(self) -> dict[str, Any]:
        record = read_json(self.path / "run.json")
        version = record["format_version"]
        require(version <= FORMAT_VERSION, f"Run {self.name} has format version {version}. Upgrade gptpipe.")
        return record

    def update(self, **fields: Any) -> None:
        """Only the holder of the lock may call this."""
        before = self.record() if self.exists() else {"format_version": FORMAT_VERSION}
        write_json(self.path / "run.json", before | fields)

    def config(self) -> dict[str, Any]:
        return yaml.safe_load((self.path / "config.yaml").read_bytes())

    def write_config(self, values: dict[str, Any]) -> None:
        write_text(self.path / "config.yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def pins(self, corpus: Corpus) -> list[str]:
        """Shard folders under `root` are pinned relative to it, so that it can move."""
        root = self.root.absolute()
        return [str(s.path.relative_to(root) if s.path.is_relative_to(root) else s.path) for s in corpus.sets]

    def corpus(self) -> Corpus:
        return Corpus.open([self.root / folder for folder in self.record()["shards"]])

    def set_aside(self) -> Path:
        stamp = time.strftime("%Y%m%d-%H%M%S")
        names = (self.path.with_name(f"{self.name}.old-{stamp}-{number}") for number in range(1, 1000))
        return self.path.rename(next(path for path in names if not path.exists()))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system holds the lock, so it goes with the process, however that ends."""
        lock = filelock.FileLock(self.path.with_name(f".{self.name}.lock"), timeout=LOCK_WAIT_SECONDS)
        with writing_to(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise UserError(
                    f"Another job is writing to run {self.name}. Wait for it, or choose a new name=."
                ) from None
        try:
            yield
        finally:
            lock.release()
