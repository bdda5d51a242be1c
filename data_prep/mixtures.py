"""Keeps one source's held-out documents out of the training text of the others in a mixture."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.artifacts import MANIFEST, Store, digest_of
from data_prep.assemble import SplitWriter, is_in
from data_prep.errors import UserError, require
from data_prep.files import read_json, write_json
from data_prep.shards import ShardSet
from data_prep.tokenizer import Tokenizer

HELD_OUT = ("val", "test")
BLOCK_HASHES = 1 << 22


def _hashes(shards: ShardSet, split: str) -> np.ndarray:
    return np.fromfile(shards.path / f"{split}.hashes", "<u8")


def _trained_on(sets: Sequence[ShardSet], root: Path) -> np.ndarray:
    """The held-out hashes that some set trains on. Each set holds out by its own size, so they can disagree."""
    saved_at = root / "artifacts" / "mixtures" / f"{digest_of(sorted(each.digest for each in sets))}.json"
    if saved_at.exists():
        return np.array(read_json(saved_at), np.uint64)
    held_out = np.unique(np.concatenate([_hashes(each, split) for each in sets for split in HELD_OUT]))
    found: set[int] = set()
    for each in sets:
        with (each.path / "train.hashes").open("rb") as file:
            while len(block := np.fromfile(file, "<u8", BLOCK_HASHES)):
                found.update(block[is_in(held_out, block)].tolist())
    with suppress(UserError):  # a read-only root only loses the cache
        write_json(saved_at, sorted(found))
    return np.array(sorted(found), np.uint64)


def _without(shards: ShardSet, leaked: np.ndarray, root: Path) -> Path:
    """A set that shares the training files of `shards`, and whose held-out splits lack the leaked documents."""
    keep = {split: ~is_in(leaked, _hashes(shards, split)) for split in HELD_OUT}
    if all(each.all() for each in keep.values()):
        return shards.path
    require(
        keep["val"].any(),
        f"Another source trains on every validation document of {shards.name}. Leave out data.weights, so that "
        "copies across sources are removed, or give data.validation.",
    )

    def build(folder: Path) -> dict[str, Any]:
        def link_or_copy(source: str, target: str) -> None:
            try:
                os.link(source, target)
            except OSError:  # another file system
                shutil.copyfile(source, target)

        rewritten = shutil.ignore_patterns(MANIFEST, *(f"{split}[-.]*" for split in HELD_OUT))
        shutil.copytree(shards.path, folder, ignore=rewritten, copy_function=link_or_copy, dirs_exist_ok=True)
        manifest, lengths = shards.manifest, Tokenizer.load(shards.tokenizer).byte_lengths()
        splits = dict(manifest["splits"])
        for split in HELD_OUT:
            stream = shards.split(split)
            writer = SplitWriter(folder, split, stream.dtype, manifest["recipe"]["shard_tokens"])
            ids = np.concatenate([stream.read(0, 0), *compress(stream.documents(), keep[split])])
            writer.add(ids, _hashes(shards, split)[keep[split]], int(lengths[ids].sum()))
            splits[split] = writer.summary()
        removed = manifest["removed"] | {"trained_on_elsewhere": sum(int((~each).sum()) for each in keep.values())}
        return manifest | {"splits": splits, "removed": removed}

    digest = digest_of([shards.digest, [np.flatnonzero(~each).tolist() for each in keep.values()]])
    return Store(root, "shards").obtain(shards.manifest["name"], digest, build)


def separated(sets: Sequence[ShardSet], root: Path) -> list[Path]:
    if len(sets) == 1:
        return [sets[0].path]
    leaked = _trained_on(sets, root)
    return [_without(each, leaked, root) for each in sets]
