"""A user's file of multiple-choice or question-and-answer rows, as an lm-eval task."""

import json
import re
from contextlib import suppress
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from data_prep.errors import UserError, require
from pipeline.generate.prompts import QUESTION, field_of, numbered_rows, text_of

VERBATIM = ("prompt", "query", "context", "ctx")
CHOICES = ("choices", "options", "endings")
ANSWERS = ("answer", "label", "gold", "completion", "answers")
MAX_ANSWER_TOKENS = 64


def read_task(file: Path) -> list[dict[str, Any]]:
    """Rows with `prompt`, and either `choices` and `gold` or `answers`. The first row sets the kind."""
    rows = numbered_rows(file)
    has_choices = any(rows[0][1].get(name) for name in CHOICES)
    return [
        {"prompt": _prompt(row, where)} | (_choices if has_choices else _answers)(row, where) for where, row in rows
    ]


def _prompt(row: dict[str, Any], where: str) -> str:
    if row.get("question") is None:
        return text_of(row, ("question", *VERBATIM), where)
    passage = [str(row[name]) for name in VERBATIM if row.get(name)][:1]
    return "\n".join([*passage, QUESTION.format(text_of(row, ("question",), where))])


def _texts(values: Any, what: str, where: str) -> list[str]:
    is_texts = isinstance(values, list) and all(isinstance(v, str | int | float) and str(v).strip() for v in values)
    require(is_texts and values, f"{where}: {what} must be a list of texts, none of them empty.")
    return [str(value).strip() for value in values]


def _choices(row: dict[str, Any], where: str) -> dict[str, Any]:
    listed, answer = field_of(row, CHOICES, where), field_of(row, ANSWERS, where)
    if isinstance(listed, str):  # a CSV cell
        with suppress(ValueError):
            listed = json.loads(listed)
    choices = _texts(listed, "choices", where)
    require(len(choices) > 1, f"{where} has only one choice. Give at least two.")
    # A number is an index, unless the choices are numbers too. Text is first looked for among the choices.
    by_index = [str(index) for index in range(len(choices))]
    by_letter = list(ascii_uppercase[: len(choices)])
    is_index = isinstance(answer, int) and not any(isinstance(choice, int) for choice in listed)
    for names in (by_index, choices) if is_index else (choices, by_index, by_letter):
        if str(answer).strip() in names:
            return {"choices": choices, "gold": names.index(str(answer).strip())}
    raise UserError(f"{where}: the answer {answer!r} is not a choice, a choice's index from 0, or its letter from A.")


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
