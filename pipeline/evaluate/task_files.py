"""A user's file of multiple-choice or question-and-answer rows, as an lm-eval task."""

import json
import re
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from data_prep.errors import require
from pipeline.generate.prompts import QUESTION
from pipeline.generate.rows import EMPTY, Row, field_of, numbered_rows, text_of

VERBATIM = ("prompt", "query", "context", "ctx")
CHOICES = ("choices", "options", "endings")
ANSWERS = ("answer", "label", "gold", "completion", "answers")
MAX_ANSWER_TOKENS = 64


def read_task(file: Path) -> list[dict[str, Any]]:
    """Rows with `prompt`, and either `choices` and `gold` or `answers`."""
    rows = numbered_rows(file, ("question", *VERBATIM))
    prompts = [_prompt(row, where) for where, row in rows]
    has_choices = any(row.keys() >= {"a", "b"} or any(map(row.get, CHOICES)) for _, row in rows)
    targets = _multiple_choice(rows) if has_choices else [_answers(row, where) for where, row in rows]
    return [{"prompt": prompt} | target for prompt, target in zip(prompts, targets, strict=True)]


def _prompt(row: dict[str, Any], where: str) -> str:
    if row.get("question") in EMPTY:
        return text_of(row, ("question", *VERBATIM), where)
    passage = [str(row[name]) for name in VERBATIM if row.get(name)][:1]
    return "\n".join([*passage, QUESTION.format(text_of(row, ("question",), where))])


def _texts(values: Any, what: str, where: str) -> list[str]:
    is_texts = isinstance(values, list) and all(isinstance(v, str | int | float) and str(v).strip() for v in values)
    require(is_texts and values, f"{where}: {what} must be a list of texts, none of them empty.")
    return [str(value).strip() for value in values]


def _listed(row: Row, where: str) -> list[Any]:
    """The choices: one field's list, or columns A, B, C as in a spreadsheet."""
    if not row.keys() & CHOICES and "a" in row:
        listed: Any = [row[letter] for letter in takewhile(row.__contains__, ascii_lowercase)]
        while listed and listed[-1] in EMPTY:
            listed.pop()
    elif isinstance(listed := field_of(row, CHOICES, where), str):  # a CSV cell
        with suppress(ValueError):
            listed = json.loads(listed)
    require(len(_texts(listed, "choices", where)) > 1, f"{where} has only one choice. Give at least two.")
    return listed


def _readings(listed: list[Any], answer: Any, where: str) -> dict[str, int]:
    """The right choice, by each way of reading the answer that fits, the likeliest way first."""
    typed = str(answer).strip()
    spellings = {
        "choice": [[str(choice).strip()] for choice in listed],
        "letter": [[letter, letter.upper()] for letter in ascii_lowercase[: len(listed)]],
        "index": [[str(index), f"{index}.0"] for index in range(len(listed))],
    }
    # A number is an index, unless the choices are numbers too.
    is_index = isinstance(answer, int | float) and all(isinstance(choice, str) for choice in listed)
    ways = ("index", "choice") if is_index else ("choice", "letter", "index")
    found = {way: next((n for n, names in enumerate(spellings[way]) if typed in names), None) for way in ways}
    fitting = {way: gold for way, gold in found.items() if gold is not None}
    require(fitting, f"{where}: the answer {answer!r} is not a choice, a choice's index from 0, or its letter from A.")
    return fitting


def _multiple_choice(rows: list[tuple[str, Row]]) -> list[Row]:
    """One way of reading serves the whole file, or an index would pass for a choice wherever those are numbers."""
    lists = [_listed(row, where) for where, row in rows]
    readings = [
        _readings(listed, field_of(row, ANSWERS, where), where)
        for listed, (where, row) in zip(lists, rows, strict=True)
    ]
    shared = [way for way in readings[0] if all(way in each for each in readings)][:1]
    task = []
    for listed, reading, (where, _) in zip(lists, readings, rows, strict=True):
        golds = {reading[way] for way in shared or reading}
        require(len(golds) == 1, f"{where}: the answer could name two choices. Write every row's answer in one way.")
        task.append({"choices": _texts(listed, "choices", where), "gold": golds.pop()})
    return task


def _answers(row: dict[str, Any], where: str) -> dict[str, Any]:
    answers = field_of(row, ANSWERS, where)
    return {"answers": _texts(answers if isinstance(answers, list) else [answers], "the answers", where)}


def _plain(text: str) -> list[str]:
    """Without case, spacing and closing punctuation. Signs and decimal points still count."""
    return re.sub(r"[.,;:!?]+(?=\s|$)", "", text.casefold()).split()


def _exact_match(row: dict[str, Any], replies: list[str]) -> dict[str, float]:
    return {"exact_match": float(_plain(replies[0]) in map(_plain, row["answers"]))}


def task_config(name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Functions, not templates, read the rows, so their text is never interpreted."""
    import datasets

    config: dict[str, Any] = {
        "task": name,
        "custom_dataset": lambda **_: datasets.DatasetDict({"test": datasets.Dataset.from_list(rows)}),
        "test_split": "test",
        "fewshot_split": "test",  # lm-eval never shows a row as its own example
        "doc_to_text": lambda row: row["prompt"],
    }
    if "choices" in rows[0]:
        metrics = ["acc", "acc_norm"]
        config |= {
            "output_type": "multiple_choice",
            "doc_to_choice": lambda row: row["choices"],
            "doc_to_target": lambda row: row["gold"],
        }
    else:
        metrics = ["exact_match"]
        config |= {
            "output_type": "generate_until",
            "doc_to_target": lambda row: row["answers"][0],
            "generation_kwargs": {"until": ["\n"], "do_sample": False, "max_gen_toks": MAX_ANSWER_TOKENS},
            "process_results": _exact_match,
        }
    return config | {"metric_list": [{"metric": m, "aggregation": "mean", "higher_is_better": True} for m in metrics]}
