"""The commands of the tutorial and the README run, in their order, and the docs' links lead somewhere."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.__main__ import run
from tests.helpers import SMALL, importing_from, write_corpus

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PRETRAINING = [*SMALL, "train.context=128", "data.python_bytes=2e5"]
TUNING = ["samples=0", "train.epochs=0.2"]
# Added to each command, so that it takes seconds.
SHORTER = {
    "inspect": PRETRAINING,
    "plan": PRETRAINING,
    "pretrain": PRETRAINING,
    "check": ["hardware.compile=false", "mfu=0.0001"],
    "finetune": TUNING,
    "instruct": TUNING,
    "prefer": TUNING,
    "generate": ["max_new_tokens=4"],
    "chat": ["max_new_tokens=4"],
    "submit": ["dry_run=true"],
}


def commands_of(*pages):
    """A command that an earlier page has too is given once."""
    text = "".join((ROOT / page).read_text() for page in pages)
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()
    return list(dict.fromkeys(tuple(shlex.split(line, comments=True)) for line in lines))


def test_the_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus").mkdir()
    write_corpus(Path("corpus/part.jsonl"))
    write_corpus(Path("notes.jsonl"), documents=100, seed=1)
    rows = [{"prompt": f"{n} and 1?", "chosen": f"{n + 1}", "rejected": "no"} for n in range(60)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("replies.jsonl").write_text("\n".join(json.dumps({"prompt": r["prompt"], "completion": "yes"}) for r in rows))
    for program, stage, *words in commands_of("docs/tutorial.md", "README.md"):
        if program == "gptpipe":
            run([stage, *words, *SHORTER.get(stage, [])])
        elif stage != "test":
            make = ["make", "-f", ROOT / "Makefile", stage, *words, f"PYTHON={sys.executable}"]
            arguments = f"ARGS={' '.join(SHORTER[stage])}"
            subprocess.run([*make, arguments], check=True, env=os.environ | importing_from(ROOT))
    trained = {path.parts[1] for path in Path().glob("runs/*/model")}
    assert {"base", "arch-gpt2-seed0", "arch-modern-seed1", "domain", "assistant", "aligned"} < trained
    assert Path("runs/compare.html").exists()
    assert list(Path().glob("exports/aligned*.gguf"))
    assert "license: apache-2.0" in Path("exports/aligned/README.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
