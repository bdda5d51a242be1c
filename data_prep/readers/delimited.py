"""CSV and TSV, as spreadsheets save them: any usual delimiter, and a title or blank rows above the header."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

from data_prep.inputs import InputFile
from data_prep.records import NOT_UTF8, Bad, Reading, Records, match_name, missing_field, refusal

DELIMITERS = ",;\t|"
NO_DELIMITER = "\uffff"  # a lone column's commas are part of its text
HEAD_LINES, HEAD_CHARACTERS = 200, 1 << 18


def _rows(lines: list[str], delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # reported with its line, once the real reading gets there
        rows.extend(csv.reader(lines, delimiter=delimiter))
    return rows


def _find_header(head: list[str], fields: tuple[str, ...]) -> tuple[str, int]:
    """The delimiter and the header's line: a line that names a field, and that the rows below it match in width."""
    candidates = []
    for delimiter in DELIMITERS:
        for number, line in enumerate(head[:30]):
            names = next(iter(_rows([line], delimiter)), [])
            filled = sum(bool(name.strip()) for name in names)
            if filled and (not fields or any(match_name(names, field) is not None for field in fields)):
                widths = Counter(len(row) for row in _rows(head[number + 1 :], delimiter) if any(row))
                # A last line has no rows to match: it is the header only if it names a field or stands alone.
                fits = widths.most_common(1)[0][0] == len(names) if widths else bool(fields) or number == 0
                candidates.append(((fits and filled > 1, -number, len(names)), delimiter, number))
    if not candidates:
        return "", 0
    (_, _, width), delimiter, number = max(candidates, key=lambda candidate: candidate[0])
    return delimiter if width > 1 else NO_DELIMITER, number


def _lines(file: InputFile, stream: io.TextIOWrapper, reading: Reading) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(reading.max_record_bytes), ""), 1):
        if len(line) == reading.max_record_bytes:
            raise refusal(file, number, reading.too_large.problem)
        yield line


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in islice(lines, HEAD_LINES):
        head.append(line)
        if (size := size + len(line)) > HEAD_CHARACTERS:
            break
    return head


def _record(names: list[str], row: list[str]) -> dict[str, str] | Bad:
    try:
        "".join(row).encode()
    except UnicodeEncodeError:
        return NOT_UTF8
    if len(row) < len(names) or any(row[len(names) :]):
        return Bad(f"the row has {len(row)} cells and the header has {len(names)}. Put quotes around its text")
    return dict(zip(names, row, strict=False))


def read_csv(file: InputFile, reading: Reading) -> Records:
    csv.field_size_limit(reading.max_record_bytes)
    with file.open() as stream:
        lines = _lines(file, io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline=""), reading)
        head = _head(lines)
        if not any(line.strip() for line in head):
            return
        delimiter, above = _find_header(head, reading.expected if reading.field is None else (reading.field,))
        if not delimiter:
            delimiter, above = _find_header(head, ())
            if reading.field is not None or not delimiter:
                found = _rows(head[above:], delimiter or ",")[0]
                raise refusal(file, above + 1, missing_field(str(reading.field), found))
        spaced = head[above].count(f"{delimiter} ") == head[above].count(delimiter) > 0  # typed as `id, text`
        rows = csv.reader(chain(head[above:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        # A cell of several lines with no bare LF around: the whole file has had its line ends converted.
        converted = all(line.endswith("\r\n") for line in head[:-1]) and len(_rows(head, delimiter)) < len(head)
        line = above + 1
        try:
            header = next(rows)
            names = [name.strip() for name in header]
            while not names[-1]:
                names.pop()
            line = above + rows.line_num + 1
            for row in rows:
                if any(map(str.strip, row)) and not (row == header and len(names) > 1):  # joined files repeat it
                    yield line, _record(names, [cell.replace("\r\n", "\n") for cell in row] if converted else row)
                line = above + rows.line_num + 1
        except csv.Error as error:  # there is no telling where the next row starts, so this cannot be skipped
            problem = f"malformed CSV ({error}). Quote the cell and double each quote inside it, or copy the file again"
            raise refusal(file, line, reading.too_large.problem if "limit" in str(error) else problem) from error
