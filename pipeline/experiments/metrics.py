"""metrics.jsonl: one row for each step, however often the run was resumed."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_prep.files import sync, writing_to


class MetricsFile:
    def __init__(self, path: Path, last_step: int) -> None:
        """Drops the rows after `last_step`, which are about to be made again, and any row cut off by a kill."""
        self._path = path
        kept = 0
        with writing_to(path), path.open("a+b") as file:
            file.seek(0)
            for line in file:
                if not line.endswith(b"\n") or not line.startswith(b"{") or json.loads(line)["step"] > last_step:
                    break
                kept += len(line)
            os.truncate(path, kept)

    def append(self, row: Mapping[str, Any]) -> None:
        with writing_to(self._path), self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def sync(self) -> None:
        """Call before a checkpoint appears, so that no crash leaves a gap behind it."""
        sync(self._path)
