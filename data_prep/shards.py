"""Token files: flat ids in SPLIT-NNNNN.npy, each document led by the start id."""

import io
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.artifacts import MANIFEST, read_manifest
from data_prep.errors import require
from data_prep.files import read_json

SPLITS = ("train", "val", "test")
HEADER_BYTES = 128  # numpy pads the header of any flat array to this
SCAN_TOKENS = 1 << 20


def id_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


class TokenStream:
    """One split, as a single array. It holds no file open, so threads and processes can share it freely."""

    def __init__(self, paths: Sequence[Path], lengths: Sequence[int], dtype: np.dtype, start_id: int) -> None:
        self.dtype = dtype
        self.start_id = start_id
        self._paths = [str(path) for path in paths]
        self._starts = list(accumulate(lengths, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` ids from `start` on, in the stored type: uint16 or uint32."""
        start, count = int(start), int(count)
        if not 0 <= start <= start + count <= len(self):
            raise IndexError(f"tokens {start} to {start + count} of {len(self)}")
        ids = np.empty(count, self.dtype)
        done = 0
        while done < count:
            shard = bisect_right(self._starts, start + done) - 1
            piece = ids[done : min(self._starts[shard + 1] - start, done + SCAN_TOKENS)]
            offset = HEADER_BYTES + (start + done - self._starts[shard]) * ids.itemsize
            descriptor = os.open(self._paths[shard], os.O_RDONLY)
            try:
                got = os.preadv(descriptor, [piece.data], offset)
            finally:
                os.close(descriptor)
            require(got == piece.nbytes, f"{self._paths[shard]} is cut short. Delete its folder and prepare it again.")
            done += len(piece)
        return ids

    def documents(self) -> Iterator[np.ndarray]:
        """Each document as it is stored: the start id, its ids, and the end id where that is another id."""
        pending = np.empty(0, self.dtype)
        for start in range(0, len(self), SCAN_TOKENS):
            ids = np.concatenate([pending, self.read(start, min(SCAN_TOKENS, len(self) - start))])
            *whole, pending = np.split(ids, np.flatnonzero(ids == self.start_id)[1:])
            yield from whole
        if len(pending):
            yield pending


class ShardWriter:
    """Appends ids to the files of one split."""

    def __init__(self, folder: Path, split: str, dtype: np.dtype, shard_tokens: int) -> None:
        self._folder, self._split, self._dtype, self._shard_tokens = folder, split, dtype, shard_tokens
        self.shards: dict[str, int] = {}
        self.tokens = 0

    def write(self, ids: np.ndarray) -> None:
        while len(ids):
            number, filled = divmod(self.tokens, self._shard_tokens)
            piece, ids = np.split(ids, [self._shard_tokens - filled])
            name = f"{self._split}-{number:05d}.npy"
            self.shards[name] = filled + len(piece)
            self.tokens += len(piece)
            with (self._folder / name).open("r+b" if filled else "wb") as file:
                header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self.shards[name],)}
                np.lib.format.write_array_header_1_0(file, header)
                file.seek(0, io.SEEK_END)
                file.write(np.ascontiguousarray(piece, self._dtype).data)


def is_shard_folder(path: Path) -> bool:
    if not os.path.isfile(path / MANIFEST):  # noqa: PTH113 - pathlib raises for an overlong name
        return False
    manifest = read_json(path / MANIFEST)
    return isinstance(manifest, dict) and manifest.get("kind") == "shards"


@dataclass(frozen=True)
class ShardSet:
    path: Path
    name: str
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path | str) -> "ShardSet":
        folder = Path(folder).absolute()
        require(is_shard_folder(folder), f"{folder} is missing, or is not a finished shard folder. Run prepare.")
        manifest = read_manifest(folder)
        return cls(folder, manifest["name"], manifest)

    @property
    def digest(self) -> str:
        return self.manifest["digest"]

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    def split(self, name: str) -> TokenStream:
        shards = self.manifest["splits"][name]["shards"]
        paths = [self.path / file for file in shards]
        return TokenStream(paths, list(shards.values()), np.dtype(self.manifest["dtype"]), self.manifest["start_id"])


@dataclass(frozen=True)
class Corpus:
    """One shard set for each weighted source, or one for all the sources together."""

    tokenizer: Path
    sets: tuple[ShardSet, ...]

    @classmethod
    def open(cls, folders: Iterable[Path | str], tokenizer: Path | None = None) -> "Corpus":
        """Sets that share a name are numbered, since the names label metrics."""
        sets = [ShardSet.open(folder) for folder in folders]
        for other in sets[1:]:
            require(
                other.manifest["tokenizer"] == sets[0].manifest["tokenizer"],
                f"{sets[0].path} and {other.path} have different tokenizers. "
                f"Prepare the second again with tokenizer.reuse={sets[0].tokenizer}.",
            )
        names = [each.name for each in sets]
        named = (replace(s, name=f"{s.name}-{n}") if names.count(s.name) > 1 else s for n, s in enumerate(sets, 1))
        return cls(tokenizer or sets[0].tokenizer, tuple(named))
