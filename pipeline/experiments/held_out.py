"""Which text a run is validated on, kept with the run so that it can be compared where the shards are not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from data_prep.files import read_json, write_json
from pipeline.experiments.run import Run

FORMAT_VERSION = 1
FILE = "held-out.json"


def keep_held_out(run: Run) -> None:
    record = run.record()
    if record.get("held_out") or not record.get("shards") or (run.path / FILE).exists():
        return
    import numpy as np

    sets = run.corpus().sets
    weights = (record.get("mixture") or {}).get("weights") or [1] * len(sets)
    hashes = [np.sort(np.fromfile(each.path / "val.hashes", "<u8")).astype(">u8").tobytes().hex() for each in sets]
    sources = sorted(zip(hashes, (round(weight / sum(weights), 6) for weight in weights), strict=True))
    write_json(run.path / FILE, {"format_version": FORMAT_VERSION, "sources": sources})


@dataclass(frozen=True)
class HeldOut:
    sources: tuple[tuple[str, float], ...]  # the hashes of each one's documents, rising, and its share

    @classmethod
    def of(cls, run: Run, record: Mapping[str, Any]) -> "HeldOut":
        if (run.path / FILE).exists():
            return cls(tuple(map(tuple, read_json(run.path / FILE)["sources"])))
        digest = record.get("held_out") or record["identity"].get("shards") or run.path
        return cls(((f"<{digest}>", 1),))

    def matches(self, other: "HeldOut") -> bool:
        """The lowest hashes are held out up to a count of tokens, so another tokenizer takes a few more or fewer."""
        if [share for _, share in self.sources] != [share for _, share in other.sources]:
            return False
        pairs = (sorted((one, two), key=len) for (one, _), (two, _) in zip(self.sources, other.sources, strict=True))
        return all(more.startswith(fewer) and len(more) <= 5 * len(fewer) for fewer, more in pairs)
