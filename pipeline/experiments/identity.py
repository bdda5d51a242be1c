"""Whether a command continues an existing run. An ablation must never get the old result back."""

import ast
import importlib.metadata
import shutil
import subprocess
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from data_prep.artifacts import digest_of
from data_prep.errors import UserError, require
from data_prep.files import read_json, writing_to
from data_prep.redaction import redacted
from pipeline.config import flatten
from pipeline.console import say
from pipeline.experiments.run import Run

Existing = Literal["refuse", "restart", "resume"]
PIPELINE = Path(__file__).parents[1]
SUBMITTED = "submitted.json"  # the commit and diff of the copy that `submit` makes of the code
PACKAGES = ("gptpipe", "torch", "lightning", "tokenizers", "datasets", "hydra-core", "wandb")


def code_digests(stage: str = "pretrain") -> dict[str, str]:
    """Of the code that decides what is learned."""
    packages = ("model", "train") if stage == "pretrain" else ("model", "train", "tune")
    files = sorted(file for package in packages for file in PIPELINE.glob(f"{package}/*.py"))
    return {file.relative_to(PIPELINE.parent).as_posix(): source_digest(file) for file in files}


def source_digest(file: Path) -> str:
    """Comments, docstrings and layout do not count."""
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    return digest_of([line for line in ast.unparse(tree).splitlines() if line.strip() not in ("", "None")])


def provenance() -> dict[str, Any]:
    def git(*arguments: str) -> str | None:
        if not (PIPELINE.parent / ".git").exists() or not shutil.which("git"):
            return None
        done = subprocess.run(["git", *arguments], cwd=PIPELINE.parent, capture_output=True)
        return redacted(done.stdout.decode(errors="replace")) if done.returncode == 0 else None

    submitted = PIPELINE.parent / SUBMITTED
    installed = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in PACKAGES}
    return {
        "commit": (git("rev-parse", "HEAD") or "").strip() or None,
        "diff": git("diff", "HEAD", "--", "pipeline", "data_prep"),
        **(read_json(submitted) if submitted.exists() else {}),
        "packages": {name: found.version for name, found in installed.items() if found},
    }


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return [f"{key} was {old.get(key)}, now {new.get(key)}" for key in keys]


def claim(run: Run, existing: Existing, values: dict[str, Any], record: dict[str, Any]) -> None:
    """Make `run` the run that `record` describes: check the one that exists, or start it. Hold its lock."""
    code = code_digests(record["stage"]) | record.get("user_code", {})
    if run.exists():
        old = run.record()
        edited = [file for file in {**old["code"], **code} if old["code"].get(file) != code.get(file)]
        changed = old["identity"] != record["identity"]
        if existing == "restart" and (changed or edited):
            say(f"The old run is now {run.set_aside()}")
        elif changed:
            raise UserError(_refusal(run, values, record))
        elif edited:
            require(
                existing == "resume",
                f"Run {run.name} began before {', '.join(edited[:4])}{' and others' * (len(edited) > 4)} changed.\n"
                "Choose a new name=, existing=restart to move it aside, or existing=resume to go on with the new code.",
            )
            run.update(code=code, code_changes=[*old.get("code_changes", []), provenance()])
    if not run.exists():
        strays = [path.name for path in run.path.glob("[!.]*") if path.name != "config.yaml"]
        if strays:
            require(existing == "restart", f"{run.path} is not a run. Choose a new name=, or existing=restart.")
            say(f"The old folder is now {run.set_aside()}")
        with writing_to(run.path):
            run.path.mkdir(exist_ok=True)
        run.write_config(values)
        created = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        run.update(**record, created=created, wandb_id=uuid.uuid4().hex[:12], code=code, **provenance())


def _refusal(run: Run, values: dict[str, Any], record: dict[str, Any]) -> str:
    old = run.record()
    found = differences(old["identity"] | {"shards": None}, record["identity"] | {"shards": None})
    mend = "Choose a new name=, or existing=restart to move it aside"
    if old["stage"] != record["stage"]:
        found = [f"it was made by {old['stage']}"]
    elif old["identity"]["shards"] != record["identity"]["shards"]:
        typed = differences(
            *(
                flatten({key: each.get(key) for key in ("data", "tokenizer", "model")})
                for each in (run.config(), values)
            )
        )
        # Examples are also made anew for another context or template.
        found = (typed or ["the text of data.source has changed"] * bool(old["shards"] or not found)) + found
        if shards := ",".join(str(run.root / folder) for folder in old["shards"]):
            mend += f"; data.source=[{shards}] is the text that it began with"
    return f"Run {run.name} exists and differs: {'; '.join(dict.fromkeys(found[:5]))}.\n{mend}."
