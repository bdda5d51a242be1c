"""What there is to score: the documents of a source, or of a run's held-out split."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from data_prep import hub
from data_prep.config import DataConfig
from data_prep.errors import require
from data_prep.files import typed_path
from data_prep.progress import say
from data_prep.shards import ShardSet, is_shard_folder
from data_prep.sources import read_documents, resolve
from data_prep.tokenizer import Tokenizer

TEXTS_AT_ONCE = 64
HUB_TOKENS = 10_000_000  # what data.max_tokens=auto takes of a Hub data set, which may hold trillions


class Document(NamedTuple):
    ids: Sequence[int]  # led by the start id, which is not scored
    bytes: int


def encoded(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[Document]:
    texts = iter(texts)
    while batch := list(islice(texts, TEXTS_AT_ONCE)):
        for text, ids in zip(batch, tokenizer.encode_documents(batch), strict=True):
            yield Document([tokenizer.start_id, *ids], len(text.encode()))


@dataclass(frozen=True)
class ScoredText:
    data: DataConfig
    sets: tuple[ShardSet, ...]  # when there are none, `data` names text
    split: str
    max_tokens: int | None  # of each shard set, or of all the text
    bytes: int | None  # of all the text, where it has no limit

    @classmethod
    def open(cls, data: DataConfig, split: str, sets: Sequence[ShardSet] = ()) -> "ScoredText":
        """Local text is read through once, so that a bad record stops the command before any scoring."""
        clean = data.clean
        if data.weights or data.validation or clean.min_chars or clean.max_chars or clean.mask or clean.overlap:
            say("warning: evaluate scores text as it is, and ignores data.clean.*, data.weights and data.validation.")
        limit = None if data.max_tokens == "auto" else data.max_tokens
        folders = [typed_path(source) for source in data.source]
        if not sets and all(map(is_shard_folder, folders)):
            sets = [ShardSet.open(folder) for folder in folders]
        if sets:
            require(
                any(len(each.split(split)) for each in sets),
                f"The {split} split of {sets[0].name} is empty. Choose another split=, or name text with data.source=.",
            )
            return cls(data, tuple(sets), split, limit, None)
        if split != "val":
            say(f"warning: data.source is scored whole. split={split} is for a run's corpus or a shard folder.")
        files = [file for source in data.source for file in resolve(source, data.python_bytes).files]
        if data.max_tokens == "auto" and any(file.location.startswith(hub.PREFIX) for file in files):
            limit = HUB_TOKENS
        return cls(data, (), split, limit, None if limit else sum(len(text.encode()) for text in read_documents(data)))

    def share_done(self, tokens: float, size: float) -> float:
        lengths = [len(each.split(self.split)) for each in self.sets]
        total = sum(min(length, self.max_tokens or length) for length in lengths) or self.max_tokens
        return tokens / total if total else size / (self.bytes or 1)

    def documents(self, tokenizer: Tokenizer) -> Iterator[Document]:
        if not self.sets:
            yield from self._limited(encoded(read_documents(self.data), tokenizer), tokenizer)
        for shards in self.sets:
            yield from self._limited(self._stored(shards, tokenizer), tokenizer)

    def _stored(self, shards: ShardSet, tokenizer: Tokenizer) -> Iterator[Document]:
        """Shards of another tokenizer are turned back into text, so any two models can be compared on one split."""
        own = Tokenizer.load(shards.tokenizer)
        stored = (ids.tolist() for ids in shards.split(self.split).documents())
        bodies = (ids[1:-1] if ids[-1] == own.end_id else ids[1:] for ids in stored)
        if own.digest != tokenizer.digest:
            return encoded(map(own.decode, bodies), tokenizer)
        sizes = own.byte_lengths()
        return (Document([own.start_id, *ids], int(sizes[ids].sum())) for ids in bodies)

    def _limited(self, documents: Iterator[Document], tokenizer: Tokenizer) -> Iterator[Document]:
        left = self.max_tokens
        for document in documents:
            if left is not None and (left := left - len(document.ids) + 1) < 0:
                ids = document.ids[:left]
                yield Document(ids, int(tokenizer.byte_lengths()[list(ids)].sum()))
                if self.data.max_tokens == "auto":
                    say(f"Scoring the first {HUB_TOKENS:,} tokens of a Hub data set; data.max_tokens=null scores all.")
                return
            yield document
