"""Files of prompts, and worked examples to put before a prompt."""

import re
from dataclasses import dataclass
from pathlib import Path

from data_prep.errors import require
from data_prep.sources import records_of
from pipeline.generate.rows import Row, files_at, numbered_rows, text_of

QUESTION = "Question: {}\nAnswer:"
BETWEEN_EXAMPLES = "\n\n"
PROMPTS = ("prompt", "question", "text")
EXAMPLE_PROMPTS = ("prompt", "instruction", "input", "question")


def read_prompts(path: Path) -> list[str]:
    files = files_at(path)
    if not all(file.is_text for file in files):
        rows = numbered_rows(path, PROMPTS)  # an empty prompt begins a document
        return ["" if row.get("prompt") == "" else text_of(row, PROMPTS, where) for where, row in rows]
    texts = ("".join(piece["text"] for piece in records_of(file)) for file in files)
    prompts = [line for text in texts for line in re.split("[\r\n]", text) if line.strip()]
    require(prompts, f"{path} has no prompts. Write one on each line.")
    return prompts


@dataclass(frozen=True)
class Examples:
    text: str
    form: str  # in which the new prompt follows

    @classmethod
    def read(cls, file: Path, shots: int | None) -> "Examples":
        rows = numbered_rows(file, EXAMPLE_PROMPTS)
        require((shots or 0) <= len(rows), f"shots={shots}, but {file} has {len(rows)} rows.")
        field = next((name for name in EXAMPLE_PROMPTS if name in rows[0][1]), None)
        form = "{}" if field in ("prompt", "input") else QUESTION
        text = ""
        for where, row in rows[:shots]:
            prompt = form.format(_example_prompt(row, where))
            answer = text_of(row, ("completion", "output", "answer"), where)
            space = "" if prompt[-1:].isspace() or answer[:1].isspace() else " "
            text += prompt + space + answer + BETWEEN_EXAMPLES
        return cls(text, form)

    def before(self, prompt: str) -> str:
        return self.text + self.form.format(prompt)


def _example_prompt(row: Row, where: str) -> str:
    """In Alpaca's rows, `input` is what the instruction works on."""
    prompt = text_of(row, EXAMPLE_PROMPTS, where)
    has_input = row.get("instruction") and row.get("input") and not row.get("prompt")
    return f"{prompt}\n{text_of(row, ('input',), where)}" if has_input else prompt
