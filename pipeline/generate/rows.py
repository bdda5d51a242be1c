"""Small files of rows, as people save them: prompts, worked examples and tasks."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_prep.errors import UserError, require
from data_prep.inputs import InputFile
from data_prep.sources import records_of, resolve

Row = dict[str, Any]
EMPTY = (None, "")


def files_at(path: Path) -> tuple[InputFile, ...]:
    require(os.path.exists(path), f"{path} does not exist. Check the path.")  # noqa: PTH110 - pathlib may raise
    return resolve(str(path)).files


def numbered_rows(path: Path, expected: tuple[str, ...]) -> list[tuple[str, Row]]:
    """Each row, after its place in words for a message. Any of the `expected` fields marks a table's header."""
    rows = [
        (f"Row {number} of {file.location}", _tidied(row))
        for file in files_at(path)
        for number, row in enumerate(records_of(file, expected), 1)
    ]
    require(rows, f"{path} has no rows.")
    return rows


def _tidied(row: Row) -> Row:
    """Names lose their case, and NaN, as which pandas writes a missing value, becomes null."""
    fields = sorted(row.items(), key=lambda field: field[0].islower())  # of `Prompt` and `prompt`, the second wins
    return {name.strip().lower(): None if value != value else value for name, value in fields}


def field_of(row: Mapping[str, Any], names: tuple[str, ...], where: str) -> Any:
    """The value of the first of `names` that the row has."""
    for name in names:
        if row.get(name) not in EMPTY:
            return row[name]
    if empty := [name for name in names if name in row]:
        raise UserError(f"{where} has no {empty[0]}: the field is empty. Fill it in, or remove the row.")
    raise UserError(f"{where} has no {' or '.join(names)}. Its fields are: {', '.join(row)[:200]}.")


def text_of(row: Mapping[str, Any], names: tuple[str, ...], where: str) -> str:
    value = field_of(row, names, where)
    require(isinstance(value, str | int | float), f"{where}: {names[0]} must be text, not {type(value).__name__}.")
    return str(value)
