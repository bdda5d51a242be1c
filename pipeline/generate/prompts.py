"""Files of prompts, and worked examples to put before a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.errors import UserError, require
from data_prep.sources import read_records

QUESTION = "Question: {}\nAnswer:"
BETWEEN_EXAMPLES = "\n\n"


def field_of(row: Mapping[str, Any], names: tuple[str, ...], where: str) -> Any:
    """The value of the first of `names` that the row has."""
    for name in names:
        if row.get(name) is not None:
            return row[name]
    raise UserError(f"{where} has no {' or '.join(names)}. Its fields are: {', '.join(row)}.")


def text_of(row: Mapping[str, Any], names: tuple[str, ...], where: str) -> str:
    value = field_of(row, names, where)
    require(isinstance(value, str | int | float), f"{where}: {names[0]} must be text, not {type(value).__name__}.")
    return str(value)


def numbered_rows(file: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each row, after its place in words for a message."""
    require(file.exists(), f"{file} does not exist. Check the path.")
    rows = [(f"Row {number} of {file}", row) for number, row in enumerate(read_records([file]), 1)]
    require(rows, f"{file} has no rows.")
    return rows


def read_prompts(file: Path) -> list[str]:
    if file.suffix.lower() != ".txt":
        return [text_of(row, ("prompt", "question", "text"), where) for where, row in numbered_rows(file)]
    lines = "".join(row["text"] for _, row in numbered_rows(file)).split("\n")
    prompts = [line.removesuffix("\r") for line in lines if line.strip()]
    require(prompts, f"{file} has no prompts. Write one on each line.")
    return prompts


@dataclass(frozen=True)
class Examples:
    text: str
    form: str  # in which the new prompt follows

    @classmethod
    def read(cls, file: Path, shots: int | None) -> "Examples":
        rows = numbered_rows(file)
        require((shots or 0) <= len(rows), f"shots={shots}, but {file} has {len(rows)} rows.")
        form = "{}" if "prompt" in rows[0][1] or "input" in rows[0][1] else QUESTION
        text = ""
        for where, row in rows[:shots]:
            prompt = form.format(text_of(row, ("prompt", "input", "question"), where))
            answer = text_of(row, ("completion", "output", "answer"), where)
            space = "" if prompt[-1:].isspace() or answer[:1].isspace() else " "
            text += prompt + space + answer + BETWEEN_EXAMPLES
        return cls(text, form)

    def before(self, prompt: str) -> str:
        return self.text + self.form.format(prompt)
