"""Prompts, examples and tasks, in files as people save them."""

import gzip
import json

import pytest

from data_prep.errors import UserError
from pipeline.evaluate.task_files import read_task
from pipeline.generate.prompts import Examples, read_prompts

PROMPTS = ["the cat", "Hola, ¿qué tal?"]


@pytest.fixture
def saved(tmp_path):
    def save(name, text):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("prompts", "{}\n{}\n"),
        ("a.md", "{}\n\n{}"),
        ("a.txt.gz", "\ufeff{}\r\n{}\r\n"),
        ("a.txt", "{}\r{}\r"),
        ("a.csv", "Prompt\n{}\n{}\n"),
        ("a.csv", "Details;Values\nID;PROMPT\n1;{}\n2;{}\n"),
        ("a.jsonl", '{{"Question": "{}"}}\n{{"Prompt": "no", "prompt": "{}"}}\n'),
    ],
)
def test_prompts_are_the_same_in_every_form(name, form, saved):
    assert read_prompts(saved(name, form.format(*PROMPTS))) == PROMPTS


def test_a_missing_value_is_not_the_prompt_nan(saved):
    with pytest.raises(UserError, match=r"Row 2 .* the field is empty"):
        read_prompts(saved("a.jsonl", '{"prompt": ""}\n{"prompt": NaN}\n'))


def test_alpacas_rows_keep_their_instruction(saved):
    rows = [{"instruction": "Add.", "input": "1, 2", "output": "3"}, {"instruction": "Hi", "input": "", "output": "Ho"}]
    examples = Examples.read(saved("a.json", json.dumps(rows)), None)
    assert examples.before("x") == "Question: Add.\n1, 2\nAnswer: 3\n\nQuestion: Hi\nAnswer: Ho\n\nQuestion: x\nAnswer:"


@pytest.mark.parametrize(
    "text",
    [
        "Question,A,B,C,Answer\nq,1,4,3,B\nr,5,6,,a\n",
        'question,choices,answer\nq,"[1,4,3]",1\nr,"[5,6]",0\n',
        'question,choices,answer\nq,"[1,4,3]",1.0\nr,"[5,6]",0.0\n',
        'question,choices,answer\nq,"[1,4,3]",4\nr,"[5,6]",5\n',
        'question,choices,answer\nq,"[1,4,3]",B\nr,"[5,6]",0\n',
    ],
)
def test_a_spreadsheet_of_questions_is_the_same_task_in_every_form(text, saved):
    task = read_task(saved("a.csv", text))
    assert [(row["choices"], row["gold"]) for row in task] == [(["1", "4", "3"], 1), (["5", "6"], 0)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [('q,,1\nr,"[5,6]",0\n', "Row 1 .* no choices"), ('q,"[1,4]",1\nr,"[5,6]",A\n', "Row 1 .* two choices")],
)
def test_a_task_that_could_be_misread_is_refused(rows, message, saved):
    with pytest.raises(UserError, match=message):
        read_task(saved("a.csv", f"question,choices,answer\n{rows}"))
