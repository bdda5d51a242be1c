"""The last pass: the documents that are kept go from the range files into the shards of their split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.cleaning import Verdict
from data_prep.range_files import RangeFile, with_offsets
from data_prep.shards import SPLITS, ShardWriter

REMOVED = len(SPLITS)


@dataclass(frozen=True)
class Judged:
    """Range files with the reduce's verdicts. The user's own validation files come first."""

    files: Sequence[RangeFile]
    verdicts: np.ndarray
    own_validation: int
    max_tokens: int | None

    def __iter__(self) -> Iterator[tuple[RangeFile, bool, np.ndarray]]:
        """Each file, whether it is the user's validation, and its rows, up to the last document within max_tokens."""
        room = self.max_tokens or np.inf
        for file, offset, rows in with_offsets(self.files):
            rows["verdict"] = self.verdicts[offset : offset + len(rows)]
            if offset < self.own_validation:
                yield file, True, rows
                continue
            used = np.cumsum(rows["tokens"] * (rows["verdict"] == Verdict.kept), dtype=np.int64)
            fitting = int(used.searchsorted(room, side="right"))
            yield file, False, rows[:fitting]
            if fitting < len(rows):
                return
            room -= int(used[-1]) if fitting else 0

    def kept_rows(self) -> Iterator[np.ndarray]:
        return (rows[rows["verdict"] == Verdict.kept] for _, is_validation, rows in self if not is_validation)

    def tokens(self) -> int:
        return sum(int(rows["tokens"].sum()) for rows in self.kept_rows())


def is_in(sorted_hashes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    return sorted_hashes.searchsorted(hashes, "right") > sorted_hashes.searchsorted(hashes, "left")


class SplitWriter(ShardWriter):
    """Also keeps a split's counts, and the hash of each document in SPLIT.hashes."""

    def __init__(self, folder: Path, split: str, dtype: np.dtype, shard_tokens: int) -> None:
        super().__init__(folder, split, dtype, shard_tokens)
        self._hashes = folder / f"{split}.hashes"
        self._hashes.touch()
        self._documents = self._bytes = 0

    def add(self, ids: np.ndarray, hashes: np.ndarray, text_bytes: int) -> None:
        self.write(ids)
        with self._hashes.open("ab") as file:
            file.write(hashes.astype("<u8").tobytes())
        self._documents += len(hashes)
        self._bytes += text_bytes

    def summary(self) -> dict[str, Any]:
        return {"documents": self._documents, "tokens": self.tokens, "bytes": self._bytes, "shards": self.shards}


def _ids_of(ids: np.ndarray, lengths: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Copies runs of neighbouring documents, which is far quicker than a mask over tokens."""
    starts = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    edges = starts[np.flatnonzero(np.diff(chosen, prepend=False, append=False))].tolist()
    return np.concatenate([ids[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)])


def write_shards(
    judged: Judged, held_out: dict[str, np.ndarray], folder: Path, dtype: np.dtype, shard_tokens: int
) -> dict[str, Any]:
    """Returns the manifest's counts."""
    writers = [SplitWriter(folder, split, dtype, shard_tokens) for split in SPLITS]
    verdicts: Counter[int] = Counter()
    masked = 0
    for file, is_validation, rows in judged:
        splits = np.full(len(rows), SPLITS.index("val" if is_validation else "train"))
        for split, hashes in held_out.items():
            splits[is_in(hashes, rows["hash"])] = SPLITS.index(split)
        splits[rows["verdict"] != Verdict.kept] = REMOVED
        ids = file.ids()
        for index, writer in enumerate(writers):
            if (chosen := splits == index).any():
                writer.add(_ids_of(ids, rows["tokens"], chosen), rows["hash"][chosen], int(rows["bytes"][chosen].sum()))
        verdicts.update(dict(enumerate(np.bincount(rows["verdict"]).tolist())))
        masked += int(rows["masked"][splits != REMOVED].sum())
    return {
        "splits": {split: writer.summary() for split, writer in zip(SPLITS, writers, strict=True)},
        "removed": {verdict.name: verdicts[verdict] for verdict in Verdict if verdict != Verdict.kept},
        "masked": masked,
    }
