"""JSON lines, a JSON array, or objects printed over several lines: the content decides, not the extension."""

import codecs
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import orjson

from data_prep.inputs import BUFFER_BYTES, InputFile
from data_prep.records import NOT_UTF8, Bad, Reading, Records, refusal

NOT_LINES = re.compile(rb"\s*(\[|\{\s*\n)")
GAP = re.compile(r"[\s,]*")


def holds_lines(stream: Any) -> bool:
    return not NOT_LINES.match(stream.peek(1024))


def bounded_lines(stream: BinaryIO, reading: Reading, within: float = math.inf) -> Iterator[bytes]:
    """The lines that start within so many bytes. Of one past the limit, only enough is kept to show that."""
    limit = reading.max_record_bytes
    while within > 0 and (line := stream.readline(limit)):
        yield line
        within -= len(line)
        while len(line) == limit and not line.endswith(b"\n"):
            line = stream.readline(limit)
            within -= len(line)


def _checked(record: Any) -> Any:
    """Bytes that are not UTF-8 arrive as lone surrogates, as do JSON escapes for half a character."""
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        if "\udc80" <= error.object[error.start] <= "\udcff":
            return NOT_UTF8
        return Bad("a \\u escape stands for half of a character. Mend or remove the record")
    return record


def _malformed(error: Exception) -> str:
    return f"malformed JSON ({getattr(error, 'msg', 'nested too deeply')}). Mend or remove the record"


def parse_lines(lines: Iterable[bytes], reading: Reading) -> Records:
    for number, line in enumerate(lines, 1):
        if len(line) >= reading.max_record_bytes:
            yield number, reading.too_large
            continue
        try:
            yield number, orjson.loads(line)
        except orjson.JSONDecodeError:
            # Python writes NaN, which orjson rejects; joined files hold byte-order marks.
            if text := line.removeprefix(codecs.BOM_UTF8).decode(errors="surrogateescape").strip():
                try:
                    yield number, _checked(json.loads(text))
                except (ValueError, RecursionError) as error:
                    yield number, Bad(_malformed(error))


def _parse_values(file: InputFile, stream: io.TextIOWrapper, reading: Reading) -> Records:
    """The items of an array, or values one after another. Malformed JSON has no next record to skip to."""
    decode = json.JSONDecoder().raw_decode
    text, position, line, in_array = "", 0, 1, False
    while True:
        start = GAP.match(text, position).end()  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        position = start
        if text.startswith("]" if in_array else "[", position):
            in_array, position = not in_array, position + 1
            continue
        try:
            record, end = decode(text, position)
        except (ValueError, RecursionError) as error:
            text, at = text[position:], getattr(error, "pos", position) - position
            position = 0
            may_go_on = at > len(text) - 16 or "Unterminated" in str(error)
            if len(text) > reading.max_record_bytes:
                raise refusal(file, line, reading.too_large.problem) from error
            if may_go_on and (more := stream.read(max(BUFFER_BYTES, len(text)))):
                text += more
            elif text:
                raise refusal(file, line + text.count("\n", 0, at), _malformed(error)) from error
            elif in_array:
                raise refusal(file, line, "the array has no end, so the file is cut off. Copy it again") from error
            else:
                return
        else:
            yield line, _checked(record)
            line += text.count("\n", position, end)
            position = end


def read_json_records(file: InputFile, reading: Reading) -> Records:
    with file.open() as stream:
        if holds_lines(stream):
            yield from parse_lines(bounded_lines(stream, reading), reading)
        else:
            yield from _parse_values(file, io.TextIOWrapper(stream, "utf-8", "surrogateescape"), reading)
