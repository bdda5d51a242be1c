import json
import random

import lm_eval
import pytest
import yaml
from lm_eval.tasks import TaskManager

from data_prep.errors import UserError
from pipeline.api import load
from pipeline.evaluate.task_files import read_task
from tests.helpers import run_stage
from tests.inference_helpers import WORDS, model_folder, prose

QUESTION = "Question: {{question}}\nAnswer:"
KINDS = {
    "multiple_choice": {"doc_to_text": QUESTION, "doc_to_choice": "choices", "doc_to_target": "answer"},
    "loglikelihood": {"doc_to_text": "{{question}}", "doc_to_target": "{{' ' + choices[0]}}"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{question}}"},
    "generate_until": {
        "doc_to_text": "{{question}}",
        "doc_to_target": "reply",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 5, "do_sample": False},
    },
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A model, a file of rows, and lm-eval's YAML for each kind of task over that file."""
    place, rng = tmp_path_factory.mktemp("tasks"), random.Random(0)
    model = load(model_folder(place / "weights", context=96))
    rows = []
    for number in range(40):
        question = prose(150 if number == 3 else rng.randint(2, 9), number)
        choices = [" ".join(rng.sample(WORDS, rng.randint(1, 2))) for _ in range(3)]
        reply = model.generate(question, temperature=0, max_new_tokens=5, stop="e") if number % 3 else "wrong"
        rows.append({"question": question, "choices": choices, "answer": rng.randrange(3), "reply": reply})
    files = {"data_files": {"test": str(write_rows(place / "quiz.jsonl", rows))}, "cache_dir": str(place / "cache")}
    for kind, fields in KINDS.items():
        task = {"task": kind, "output_type": kind, "dataset_path": "json", "dataset_kwargs": files, **fields}
        (place / f"{kind}.yaml").write_text(yaml.safe_dump(task | {"test_split": "test", "fewshot_split": "test"}))
    return place


def by_hf_backend(place, kinds, shots):
    return lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(place / "weights")},
        [str(place / f"{kind}.yaml") for kind in kinds],
        num_fewshot=shots,
        device="cpu",
        bootstrap_iters=0,
        task_manager=TaskManager(include_defaults=False),
    )["results"]


def evaluate(place, tasks, *words):
    return run_stage("evaluate", f"model={place}/weights", f"tasks=[{','.join(map(str, tasks))}]", *words)["tasks"]


def assert_same_metrics(ours, theirs):
    expected = {key[:-5]: value for key, value in theirs.items() if key.endswith(",none") and "stderr" not in key}
    assert any(value not in (0, 1) for value in expected.values())
    assert {key: ours[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_every_kind_of_task_equals_the_hf_backend(place):
    ours, theirs = evaluate(place, [place / f"{kind}.yaml" for kind in KINDS]), by_hf_backend(place, KINDS, 0)
    for kind in KINDS:
        assert_same_metrics(ours[kind], theirs[kind])


@pytest.mark.parametrize(("shots", "devices"), [(0, 1), (2, 2)])
def test_a_file_of_rows_equals_the_hf_backend(shots, devices, place):
    ours = evaluate(place, [place / "quiz.jsonl"], f"shots={shots}", f"hardware.devices={devices}")["quiz"]
    assert_same_metrics(ours, by_hf_backend(place, ["multiple_choice"], shots)["multiple_choice"])
    assert (ours["rows"], ours["shots"]) == (40, shots)


def test_questions_count_any_of_their_answers(place, tmp_path):
    model, questions = load(place / "weights"), ["a {{ cat }}", "a dog", "the sailor", "my brother"]
    replies = model.generate(
        [f"Question: {q}\nAnswer:" for q in questions], temperature=0, max_new_tokens=64, stop="\n"
    )
    answers = [replies[0] + ".", ["no", replies[1]], "no", replies[3] + " more"]
    rows = [{"question": question, "answer": answer} for question, answer in zip(questions, answers, strict=True)]
    assert evaluate(place, [write_rows(tmp_path / "qa.jsonl", rows)])["qa"]["exact_match"] == 0.5


@pytest.mark.parametrize(
    ("choices", "answer", "gold"),
    [(["x", "y"], 1, 1), (["x", "y"], "1", 1), (["x", "y"], "B", 1), (["x", "y"], "y", 1), (["B", "A"], "A", 1),
     (["1", "0"], "0", 1), (["1", "0"], 0, 0), ([1, 0], 0, 1), ('["x", "y"]', "x", 0)],
)  # fmt: skip
def test_an_answer_is_an_index_a_letter_or_a_choice(choices, answer, gold, tmp_path):
    file = write_rows(tmp_path / "a.jsonl", [{"question": "q", "choices": choices, "answer": answer}])
    assert read_task(file)[0]["gold"] == gold


@pytest.mark.parametrize(
    ("change", "message"),
    [({"answer": 2}, "Row 2 .* not a choice"), ({"choices": ["x", ""]}, "none of them empty"),
     ({"question": None}, "Row 2 .* no question"), ({"choices": ["x"]}, "only one choice")],
)  # fmt: skip
def test_a_bad_row_is_named(change, message, place, tmp_path):
    row = {"question": "q", "choices": ["x", "y"], "answer": 0}
    with pytest.raises(UserError, match=message):
        evaluate(place, [write_rows(tmp_path / "a.jsonl", [row, row | change])])


def test_a_mistyped_name_gets_a_suggestion(place):
    with pytest.raises(UserError, match="Did you mean hellaswag"):
        evaluate(place, ["helaswag"])
