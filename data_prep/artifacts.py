"""Folders under artifacts/KIND/NAME-HASH, named by what made them."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from data_prep.errors import require
from data_prep.files import atomic_folder, read_object, write_json, writing_to
from data_prep.progress import say

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def digest_of(recipe: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([FORMAT_VERSION, recipe], sort_keys=True).encode())


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of an artifact, once its version and the size of each of its files are checked."""
    require((folder / MANIFEST).is_file(), f"{folder} has no {MANIFEST}: it is missing or unfinished. Run prepare.")
    manifest = read_object(folder / MANIFEST)
    version = manifest.get("format_version")
    require(
        not isinstance(version, int) or version <= FORMAT_VERSION,
        f"{folder} has format version {version}, newer than {FORMAT_VERSION}. Upgrade gptpipe.",
    )
    require(
        isinstance(version, int) and isinstance(manifest.get("files"), dict),
        f"{folder / MANIFEST} is damaged. Delete {folder} and prepare it again.",
    )
    for name, size in manifest["files"].items():
        path = folder / name
        require(
            path.is_file() and path.stat().st_size == size,
            f"{path} is missing or has changed in size. Delete {folder} and prepare it again.",
        )
    return manifest


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with the process."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            say("Waiting for another process that is preparing the same data")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


class Store:
    """The artifacts of one kind."""

    def __init__(self, root: Path, kind: str) -> None:
        self.kind = kind
        self.folder = root.absolute() / "artifacts" / kind

    def find(self, digest: str) -> Path | None:
        """The name takes no part: the same content under another path is the same artifact."""
        return min((path.parent for path in self.folder.glob(f"*-{digest}/{MANIFEST}")), default=None)

    def work_folder(self, digest: str) -> Path:
        """Holds what an interrupted build continues from."""
        return self.folder.parent / "work" / digest

    def obtain(self, name: str, digest: str, build: Callable[[Path], dict[str, Any]]) -> Path:
        """The artifact's folder. If it is missing, one process runs `build`, which fills a folder and describes it."""
        if not self.find(digest):
            with locked(self.folder.parent / "locks" / digest):
                if not self.find(digest):
                    self._build(name, digest, build)
        found = self.find(digest)
        assert found
        read_manifest(found)
        return found

    def _build(self, name: str, digest: str, build: Callable[[Path], dict[str, Any]]) -> None:
        for left_by_a_kill in self.folder.glob(f".*-{digest}.*.partial"):
            shutil.rmtree(left_by_a_kill)
        with atomic_folder(self.folder / f"{name}-{digest}") as folder:
            details = build(folder)
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            files = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
            header = {"format_version": FORMAT_VERSION, "kind": self.kind, "name": name, "digest": digest}
            write_json(folder / MANIFEST, {**details, **header, "files": files})
        shutil.rmtree(self.work_folder(digest), ignore_errors=True)
