"""Tuning examples as an artifact: read, encoded and split once, then read back one at a time."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash

from data_prep.artifacts import Store, digest_of, read_manifest
from data_prep.conversations import SIDES, FieldNames, Messages, Row, Skip, reply_ends
from data_prep.digests import content_digest
from data_prep.errors import UserError, require
from data_prep.inputs import InputFile
from data_prep.progress import progress, say
from data_prep.python_examples import python_examples
from data_prep.readers import file_records
from data_prep.records import Bad, Reading, refusal
from data_prep.sources import PYTHON, resolve
from data_prep.tokenizer import Tokenizer
from data_prep.turns import Item, Turn, TurnEncoder, lay_out_turns, shared_start

Kind = Literal["replies", "pairs", "scored_pairs", "prompts"]
PARTS = ("tokens", "targets", "notes")  # each a file of the examples' bytes, end to end
INDEX = np.dtype([("prompt", "<u8"), ("content", "<u8"), ("held_out", "?"), *((part, "<i8", 2) for part in PARTS)])
NOTE_CHARS = 200
ENOUGH_PROMPTS = 20  # with fewer, holding out whole prompts would take too large a part


@dataclass(frozen=True)
class ExampleData:
    source: tuple[str, ...]
    fields: FieldNames
    max_examples: int | None
    validation: tuple[str, ...]
    val_fraction: float
    max_val_examples: int
    bad_records: Literal["stop", "skip"]
    python_bytes: int

    def __post_init__(self) -> None:
        require(self.source and all(self.source), "data.source is empty. Name a file, folder, glob or Hub data set.")
        require(0 < self.val_fraction < 1, f"data.val_fraction must lie between 0 and 1, not {self.val_fraction}.")
        for key in ("max_examples", "max_val_examples", "python_bytes"):
            value = getattr(self, key)
            require(value is None or value > 0, f"data.{key} must be positive, not {value}.")


@dataclass(frozen=True)
class Encoding:
    kind: Kind
    tokenizer: Tokenizer
    end_ids: tuple[int, ...]
    context: int  # the most tokens that the model reads of one conversation
    branch: bool


@dataclass(frozen=True)
class Examples:
    path: Path
    manifest: dict[str, Any]
    index: np.ndarray

    @classmethod
    def open(cls, path: Path) -> "Examples":
        return cls(path, read_manifest(path), np.load(path / "index.npy"))

    def numbers(self, held_out: bool) -> np.ndarray:
        """In the order of their hashes, which is random and does not depend on the order of the file."""
        order = np.argsort(self.index["content"], kind="stable")
        return order[self.index["held_out"][order] == held_out]

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.index["tokens"][:, 1] // 8

    @property
    def target_counts(self) -> np.ndarray:
        return self.index["targets"][:, 1] // 12

    def item(self, number: int) -> Item:
        tokens, targets = (np.frombuffer(self._read(part, number), "<i4") for part in Item._fields)
        return Item(tokens.reshape(-1, 2), targets.reshape(-1, 3))

    def prompt_ids(self, number: int) -> list[int]:
        """Up to its first target."""
        item = self.item(number)
        return item.tokens[: item.targets[0, 0] + 1, 0].tolist()

    def notes(self, number: int) -> dict[str, Any]:
        """`question`, the message before its first reply. A pair has SIDES too, and a prompt `messages` and `row`."""
        return json.loads(self._read("notes", number))

    def _read(self, part: str, number: int) -> bytes:
        start, size = self.index[part][number]
        with (self.path / f"{part}.bin").open("rb", buffering=0) as file:
            file.seek(start)
            return file.read(size)


def prepare_examples(data: ExampleData, encoding: Encoding, root: Path) -> Examples:
    listings = root / "artifacts" / "listings"
    sources = {typed: resolve(typed, data.python_bytes, listings) for typed in (*data.source, *data.validation)}
    train, validation = (
        [(file, typed == PYTHON) for typed in names for file in sources[typed].files]
        for names in (data.source, data.validation)
    )
    tokenizer = encoding.tokenizer
    recipe = {
        "data": asdict(data) | {"source": None, "validation": None, "python_bytes": None},
        "content": [content_digest([file for file, _ in files], root) for files in (train, validation)],
        "tokenizer": [tokenizer.digest, tokenizer.named, tokenizer.chat_template],
        "encoding": [encoding.kind, encoding.end_ids, encoding.context, encoding.branch],
    }
    name = sources[data.source[0]].name
    builder = _Builder(data, encoding)
    return Examples.open(
        Store(root, "examples").obtain(name, digest_of(recipe), lambda to: builder.build(to, train, validation))
    )


class _Builder:
    def __init__(self, data: ExampleData, encoding: Encoding) -> None:
        self.data, self.encoding = data, encoding
        self.encoder = TurnEncoder(encoding.tokenizer, encoding.end_ids)
        self.skipped: Counter[str] = Counter()
        self.shortened = 0
        self.preview: list[tuple[str, bool]] = []

    def build(self, folder: Path, *splits: list[tuple[InputFile, bool]]) -> dict[str, Any]:
        entries: list[Any] = []
        with ExitStack() as held, progress("Encoding the examples") as report:
            files = [held.enter_context((folder / f"{part}.bin").open("wb")) for part in PARTS]
            limits = (self.data.max_examples, self.data.max_val_examples)
            for held_out, (inputs, limit) in enumerate(zip(splits, limits, strict=True)):
                before, size, read = len(entries), sum(file.likely_text_bytes for file, _ in inputs), 0
                for turns, conversations, notes in islice(self._examples(inputs), limit):
                    item = lay_out_turns(turns, self.encoding.branch)
                    parts = (*(each.astype("<i4").tobytes() for each in item), json.dumps(notes, default=str).encode())
                    places = [(file.tell(), file.write(part)) for file, part in zip(files, parts, strict=True)]
                    texts = [[message["content"] for message in messages] for messages in conversations]
                    prompt = texts[0] if self.encoding.kind == "prompts" else texts[0][:-1]
                    entries.append((_hash(prompt), _hash(texts), held_out, *places))
                    read += sum(map(len, texts[0]))
                    report((len(entries) - before) / limit if limit else read / size, f"{len(entries):,} examples")
                self._require_some(not inputs or len(entries) > before, "validation" if held_out else "source")
        index = np.array(entries, INDEX)
        index = index if self.data.validation else _split(index, self.data)
        np.save(folder / "index.npy", index)
        held_out_digest = digest_of(sorted(index["content"][index["held_out"]].tolist()))
        return {
            "skipped": self.skipped,
            "shortened": self.shortened,
            "preview": self.preview,
            "held_out": held_out_digest,
        }

    def _require_some(self, condition: bool, key: str) -> None:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items()) or "it has no rows"
        mend = "Raise train.context, if the model's allows it" if "longer" in reasons else "Mend it, or name another"
        require(condition, f"data.{key} leaves no examples: {reasons}. {mend}.")

    def _examples(self, inputs: list[tuple[InputFile, bool]]) -> Iterator[tuple[list[Turn], Sequence[Messages], Any]]:
        for file, is_python in inputs:
            require(
                is_python or not file.is_text,
                f"{file.location} is plain text, by its name. Examples come as JSON, JSONL, CSV or Parquet; "
                "for plain text, use finetune.",
            )
            for number, record in python_examples(file) if is_python else file_records(file, Reading(field=None)):
                try:
                    require(not isinstance(record, Bad), getattr(record, "problem", ""))
                    require(isinstance(record, dict), "the record is not a JSON object. Mend the row")
                    yield self._example(Row(record, self.data.fields))
                except Skip as skip:
                    self.skipped[str(skip)] += 1
                except UserError as error:
                    if self.data.bad_records == "stop":
                        problem = f"{str(error).rstrip('.')} (data.bad_records=skip skips such rows)"
                        raise refusal(file, number, problem) from error
                    self.skipped["that cannot be read"] += 1

    def _example(self, row: Row) -> tuple[list[Turn], Sequence[Messages], Any]:
        kind, context, encoder = self.encoding.kind, self.encoding.context, self.encoder
        notes: dict[str, Any] = {}
        if kind == "replies":
            messages = row.conversation()
            ends = reply_ends(messages)
            conversations, turns = [messages], list[Turn]()
            for end in ends:
                if len((turn := encoder.last_turn(messages[:end])).inputs) > context:
                    self.shortened += bool(turns)
                    break
                turns.append(turn)
            asked = messages[: ends[0] - 1]
        elif kind == "prompts":
            asked = row.prompt()
            conversations, turns = [asked], [Turn(encoder.template.encode(asked, True), [encoder.turn_end])]
            notes = {"messages": [{key: each[key] for key in ("role", "content")} for each in asked], "row": row.record}
        else:
            conversations = list(row.pair())
            turns = list(map(encoder.last_turn if kind == "pairs" else encoder.to_score, conversations))
            asked = conversations[0][:-1]
            notes = {side: each[-1]["content"][:NOTE_CHARS] for side, each in zip(SIDES, conversations, strict=True)}
        if not turns or max(len(turn.inputs) for turn in turns) > context:
            raise Skip(f"longer than {context:,} tokens")
        self.preview = self.preview or self._pieces(turns if kind == "replies" else turns[:1])
        return turns, conversations, notes | {"question": asked[-1]["content"][:NOTE_CHARS]}

    def _pieces(self, turns: list[Turn]) -> list[tuple[str, bool]]:
        """The text as the model sees it, and whether each piece is a target."""
        decode, pieces, before = self.encoding.tokenizer.decode, [], list[int]()
        for prompt, reply in turns:
            pieces.append((decode(prompt[shared_start(prompt, before) :]), False))
            pieces += [(decode(reply), True)] * (self.encoding.kind in ("replies", "pairs"))
            before = prompt + reply
        return pieces


def _hash(texts: Any) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(texts).encode())


def _split(index: np.ndarray, data: ExampleData) -> np.ndarray:
    """The lowest hashes are held out. Examples that share a prompt stay on one side, so that none leaks."""
    hashes = index["prompt" if len(np.unique(index["prompt"])) >= ENOUGH_PROMPTS else "content"]
    distinct, counts = np.unique(hashes, return_counts=True)
    if len(distinct) == 1:
        say("warning: There is only one example, so validation scores the very one that is trained on.")
        index = np.concatenate([index, index[:1]])
        index["held_out"][-1] = True
        return index
    wanted = min(data.val_fraction * len(index), data.max_val_examples)
    small = counts <= max(wanted, counts.min())  # one prompt with half of the examples must not become the split
    taken = max(1, int(counts[small].cumsum().searchsorted(wanted, "right")))
    index["held_out"] = np.isin(hashes, distinct[small][:taken])
    return index
