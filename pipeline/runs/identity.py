"""What makes two runs the same: their settings, their code and their validation text.

A command goes on with a run only if nothing that decides learning differs. An ablation must never get the old result.
"""

import ast
import os
import re
import shutil
import subprocess
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from operator import getitem
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml

from data_prep.errors import UserError, require
from data_prep.files import digest_of, read_json, typed_path, write_json, writing_to
from data_prep.progress import redacted
from pipeline.config import CONF, convert, flatten, plain
from pipeline.console import say
from pipeline.runs.run import Run, check_version, config_text

T = TypeVar("T")
Existing = Literal["refuse", "restart", "resume"]
PIPELINE = Path(__file__).parents[1]
SUBMITTED = "submitted.json"  # the commit and diff of the copy that `submit` makes of the code
PACKAGES = ("gptpipe", "torch", "lightning", "tokenizers", "datasets", "hydra-core", "wandb")
HELD_OUT_VERSION = 1

# Every Python file of these packages counts as a run's code, new ones too, unless it is listed below.
LEARNING_PACKAGES = ("model", "train", "recipes")
CANNOT_CHANGE_LEARNING = {
    "model": ("hf", "folder", "adapter_folder", "modeling_gptpipe", "bundle", "probe", "verify"),
    "train": ("monitor", "checkpointing", "cost"),
    "recipes": ("plan", "command", "task_scores"),
}
# Pretraining does not use these.
TUNING_RECIPES = (
    "tuning", "finetune", "added_tokens", "replay", "examples", "packing", "sft", "dpo", "reward", "grpo", "rewards",
)  # fmt: skip

# Keys and groups of keys that leave what a run learns as it is.
BOOKKEEPING = (
    "name", "root", "json", "existing", "dry_run", "wandb", "cluster", "hardware.timeout_minutes", "data.workers",
    "data.encoder", "data.range_bytes", "data.shard_tokens", "train.val_steps", "train.checkpoint_steps",
    "train.checkpoint_minutes", "train.keep_checkpoints", "train.keep_steps", "samples", "tasks", "shots", "limit",
)  # fmt: skip
SPEED_ONLY = ("hardware", "train.micro_batch", "rollout.batch")

# What release 0.1.0 did, for each key whose default has since become something else. Its runs go on with these values.
RELEASED: dict[str, Any] = {
    "replay": 0.0, "optim.uniform_decay": 0.0, "optim.average": 0.0, "train.dropout": 0.0,
    "train.induction_heads": False,
}  # fmt: skip
# A run stores the version of the defaults that it began with. These keys kept the value above until a later version.
DEFAULTS_VERSION, CHANGED_IN = 2, {"train.induction_heads": 2}


def is_setting(key: str) -> bool:
    """Whether the key is worth setting beside another run's."""
    return key not in BOOKKEEPING and key.partition(".")[0] not in BOOKKEEPING


def affects_learning(key: str) -> bool:
    return is_setting(key) and key not in SPEED_ONLY and key.partition(".")[0] not in SPEED_ONLY


@cache
def defaults(name: str) -> dict[str, Any]:
    """Each dotted key of conf/NAME.yaml and the files that it includes, with its value before any preset."""
    text = (CONF / f"{name}.yaml").read_text("utf-8")
    own = yaml.load(text, yaml.CSafeLoader)
    values: dict[str, Any] = {}
    for entry in own.pop("defaults", []):
        if isinstance(entry, str) and entry != "_self_":
            values |= defaults(str(Path(name).with_name(entry)))
        elif isinstance(entry, dict) and all(entry.values()):
            ((group, preset),) = entry.items()
            values |= defaults(f"{group}/{'base' if (CONF / group / 'base.yaml').exists() else preset}")
    prefix = "" if "/" not in name or text.startswith("# @package _global_") else name.partition("/")[0] + "."
    for key, value in flatten(own, prefix).items():
        is_number = isinstance(value, str) and re.fullmatch(r"-?[\d.]+e[-+]?\d+", value)  # PyYAML takes 1e-4 for text
        values[key] = float(value) if is_number else value
    return values


def _values_when_lacking(stage: str) -> dict[str, Any]:
    """A run lacks the keys that were added after it began. They have the values that do nothing."""
    return {
        key: RELEASED.get(key, False if isinstance(default, bool) else default)
        for key, default in defaults(stage).items()
        if not re.search(r"\?\?\?|\$\{", str(default))  # these have no value before the config is composed
    }


def stored_settings(run: Run, stage: str) -> dict[str, Any]:
    """A run's config by dotted key, with the keys that it lacks."""
    stored = flatten(run.config())
    return stored | {key: value for key, value in _values_when_lacking(stage).items() if key not in stored}


def differences(old: Mapping[str, Any], new: Mapping[str, Any], *, stage: str = "pretrain") -> list[str]:
    """Between what a run stored and a command's values, both by dotted key."""
    lacking, found = _values_when_lacking(stage), []
    for key in {**old, **new}:
        was, now = old.get(key, lacking.get(key)), new.get(key)
        if key not in old and key not in lacking and (key in defaults(stage) or not now):
            continue
        if was != now and key not in new and key not in defaults(stage):
            found.append(f"it has {key}={was}, a key that this code does not know")
        elif was != now:
            found.append(f"{key} was {was}, now {now}")
    return found


def auto_keys(config: Any) -> list[str]:
    """Of the config as it was typed. A run stores them as `auto` in run.json, and their values in config.yaml."""
    return [key for key, value in flatten(plain(config)).items() if value == "auto" and affects_learning(key)]


def settled(stage: str, config: T, inputs: Mapping[str, Any]) -> T:
    """`config` with the values that its run began with, where it leaves them to an `auto` or to a newer default.

    `inputs` is the part of the identity that no key gives, such as the digests of the shards.
    """
    values = plain(config)
    typed = flatten(values)
    for run in Run.all(Path(values["root"])):
        with suppress(UserError):  # a damaged run cannot go on
            if typed["name"] in (None, run.name) and (kept := _kept_values(run, stage, typed, inputs)):
                for key, value in kept.items():
                    if typed[key] != "auto":
                        say(f"Run {run.name} began before today's default of {key}, and keeps {key}={value}.")
                    *groups, leaf = key.split(".")
                    reduce(getitem, groups, values)[leaf] = value
                return convert(type(config), values)
    return config


def _kept_values(run: Run, stage: str, typed: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Empty unless the command is this run's own."""
    record = run.record()
    identity = record["identity"]
    if record["stage"] != stage or restarts(run, typed["existing"]) or not (typed["name"] or _has_derived_name(run)):
        return {}
    if any(identity[key] != value for key, value in inputs.items()):
        return {}
    # Without either, the command may be a new experiment, which must get today's defaults.
    resumes = typed["name"] or (typed["existing"] == "resume" and not record.get("result"))
    is_released = "auto" not in record  # such a run does not say which of its values came from an `auto`
    version = 0 if is_released else record.get("defaults_version", 1)
    own, stored, kept = flatten(run.config()), stored_settings(run, stage), {}
    # A path may differ if its content is known to be the same, or if `claim` will check that against the named run.
    may_move = ("model", "data.source") if typed["name"] or "shards" in inputs else ("model",)
    for key, value in typed.items():
        was = stored.get(key, value)
        if was == "auto" and stage == "pretrain":
            was = identity.get(key, was)  # config.yaml leaves the head count and the like as `auto`
        if was == value or not affects_learning(key) or key in may_move:
            continue
        was_auto = value == "auto" and (own.get(key) == "auto" or key in record.get("auto", ()))
        may_have_been_auto = value == "auto" and is_released
        is_new_default = value == defaults(stage).get(key) and (
            key not in own or (key in RELEASED and was == RELEASED[key] and version < CHANGED_IN.get(key, 1))
        )
        if not (was_auto or (resumes and (may_have_been_auto or is_new_default))):
            return {}  # an `auto` may depend on this key
        kept[key] = was
    return kept


def _has_derived_name(run: Run) -> bool:
    return run.name.endswith(digest_of(run.record()["identity"])[:6])


def derived_name(root: Path, stem: str, identity: Mapping[str, Any]) -> str:
    """For a run without name=. One that began before a key was added has another digest, and keeps its name."""
    name = f"{stem}-{digest_of(identity)[:6]}"
    if Run(root, name).exists():
        return name
    for run in Run.all(root):
        if run.name[:-6] == f"{stem}-" and _has_derived_name(run):
            record = run.record()
            if not differences(record["identity"], identity, stage=record["stage"]):
                return run.name
    return name


def _decides_learning(file: str, stage: str) -> bool:
    package, _, module = file.removeprefix("pipeline/").removesuffix(".py").partition("/")
    unused = stage == "pretrain" and package == "recipes" and module in TUNING_RECIPES
    return not unused and module not in CANNOT_CHANGE_LEARNING.get(package, ())


def code_digests(stage: str = "pretrain") -> dict[str, str]:
    files = [file for package in LEARNING_PACKAGES for file in (PIPELINE / package).rglob("*.py")]
    names = sorted(file.relative_to(PIPELINE.parent).as_posix() for file in files)
    # Editors keep their locks and copies under hidden names.
    wanted = [name for name in names if "/." not in name and _decides_learning(name, stage)]
    return {name: source_digest(PIPELINE.parent / name) for name in wanted}


def _user_code_digests(values: Mapping[str, Any]) -> dict[str, str]:
    """By the file's name and not its folder, so that a project can move."""
    digests: dict[str, str] = {}
    for entry in (*(values.get("callbacks") or ()), values.get("reward_function") or ""):
        file, _, name = entry.rpartition(":")
        if file.endswith(".py"):
            key = Path(file).name if entry == values.get("reward_function") else f"{Path(file).name}:{name}"
            digests[key] = digests.get(key, "") + source_digest(typed_path(file))
    return digests


def source_digest(file: Path) -> str:
    """Comments, docstrings and layout do not count."""
    try:
        return _digest_of_source(file.read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{file} cannot be read as Python: {error}. Fix it.") from error


@cache  # each run of a sweep asks for the same files
def _digest_of_source(source: bytes) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    return digest_of([line for line in ast.unparse(tree).splitlines() if line.strip() not in ("", "None")])


def git(*arguments: str) -> str:
    """What git prints in gptpipe's own checkout; nothing where there is none."""
    if not (PIPELINE.parent / ".git").exists() or not shutil.which("git"):
        return ""
    done = subprocess.run(["git", *arguments], cwd=PIPELINE.parent, capture_output=True)
    return done.stdout.decode(errors="replace") if done.returncode <= 1 else ""  # 1: the files differ


def git_diff(*arguments: str) -> str:
    return redacted(git("diff", "--no-color", "--no-ext-diff", *arguments))


def provenance() -> dict[str, Any]:
    import importlib.metadata  # it takes a tenth of a short command

    folders = ("pipeline", "data_prep", "conf")
    untracked = git("ls-files", "-z", "--others", "--exclude-standard", "--", *folders).split("\0")
    new = [git_diff("--no-index", "--", os.devnull, file) for file in untracked if file.endswith((".py", ".yaml"))]
    commit, submitted = git("rev-parse", "HEAD").strip() or None, PIPELINE.parent / SUBMITTED
    installed = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in PACKAGES}
    return {
        "commit": commit,
        "diff": commit and git_diff("HEAD", "--", *folders) + "".join(new),
        **(read_json(submitted) if submitted.exists() else {}),
        "packages": {name: found.version for name, found in installed.items() if found},
    }


def _launch() -> tuple[str | None, bool]:
    """A name that all tries of this job share, and whether this may be a later try."""
    env = os.environ
    if tries := env.get("GPTPIPE_TRIES"):  # slurm/job.sbatch keeps it through requeues, and in the jobs that it chains
        return digest_of(tries), True
    retries = (env.get(key, "0") for key in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    return env.get("SLURM_JOB_ID") or env.get("TORCHELASTIC_RUN_ID"), any(count != "0" for count in retries)


def restarts(run: Run, existing: Existing) -> bool:
    """A requeued job runs the same command again, and must go on with the run that its first try began."""
    launch, is_retry = _launch()
    return existing == "restart" and not (is_retry and launch and run.exists() and run.record().get("launch") == launch)


def claim(run: Run, existing: Existing, values: dict[str, Any], record: dict[str, Any]) -> None:
    """Make `run` the run that `record` describes: check the one that exists, or start it. Hold its lock."""
    stage = record["stage"]
    code = code_digests(stage) | _user_code_digests(values)
    if restarts(run, existing) and any(run.path.glob("*")):
        require(not run.is_named_by(record["parent"]), f"{run.name} is the run to start from. Choose a new name=.")
        say(f"The old run is now {run.set_aside()}")
    if run.exists():
        if check_resumable(run, existing, values, record):
            run.update(code=code, code_changes=[*run.record().get("code_changes", []), provenance()])
        return
    with writing_to(run.path):
        for path in run.path.glob("[!.]*"):
            left_by_a_kill = path.name == "config.yaml" and path.read_bytes() == config_text(values).encode()
            require(left_by_a_kill, f"{run.path} is not a run. Choose a new name=, or existing=restart.")
        run.path.mkdir(exist_ok=True)
    facts = {"created": time.strftime("%Y-%m-%dT%H:%M:%S%z"), "wandb_id": uuid.uuid4().hex[:12], **provenance()}
    run.write_config(values)
    run.update(**record, **facts, launch=_launch()[0], code=code, defaults_version=DEFAULTS_VERSION)


def check_resumable(run: Run, existing: Existing, values: dict[str, Any], record: dict[str, Any]) -> bool:
    """Refuses a command that may not go on with this run. Says whether it goes on with edited code."""
    old, stage = run.record(), record["stage"]
    if differences(old["identity"], record["identity"], stage=stage):
        raise UserError(_refusal(run, values, record))
    code = code_digests(stage) | _user_code_digests(values)
    files = [file for file in {**old["code"], **code} if _decides_learning(file, stage)]
    edited = [file for file in files if old["code"].get(file) != code.get(file)]
    require(
        not edited or existing == "resume",
        f"Run {run.name} began before {', '.join(edited[:4])}{' and others' if edited[4:] else ''} changed.\n"
        "Choose a new name=, existing=restart to move it aside, or existing=resume to go on with the new code.",
    )
    return bool(edited)


def _refusal(run: Run, values: dict[str, Any], record: dict[str, Any]) -> str:
    old = run.record()
    found = differences(old["identity"] | {"shards": None}, record["identity"] | {"shards": None}, stage=old["stage"])
    mend = "Choose a new name=, or existing=restart to move it aside"
    if old["stage"] != record["stage"]:
        found = [f"it was made by {old['stage']}"]
    elif old["identity"]["shards"] != record["identity"]["shards"]:
        stored, new = (
            flatten({key: each.get(key) for key in ("data", "tokenizer", "model")}) for each in (run.config(), values)
        )
        if typed := differences(stored, new, stage=old["stage"]):
            found = typed + found
        elif old["shards"] or not found:  # examples are also made anew for another context or template
            found.insert(0, "the text of data.source has changed")
        if shards := ",".join(str(run.root / folder) for folder in old["shards"]):
            mend += f"; data.source=[{shards}] is the text that it began with"
    return f"Run {run.name} exists and differs: {'; '.join(dict.fromkeys(found[:5]))}.\n{mend}."


@dataclass(frozen=True)
class HeldOut:
    """The text that a run is validated on. held-out.json keeps it, so that runs compare where the shards are not."""

    sources: tuple[tuple[str, float], ...]  # the keys of each source's documents, rising, and its share of the loss

    @staticmethod
    def _weights(record: Mapping[str, Any]) -> list[float] | None:
        return (record.get("mixture") or {}).get("weights") or record["identity"].get("data.weights")

    @classmethod
    def store(cls, run: Run) -> None:
        record = run.record()
        if record.get("held_out") or not record.get("shards") or run.held_out.exists():
            return
        import numpy as np

        sets = run.corpus().sets
        weights = cls._weights(record) or [1] * len(sets)
        # The keys rise as documents are held out. Without them, the split is the user's own or has lost some text.
        files = [keys if (keys := each.path / "val.keys").exists() else each.path / "val.hashes" for each in sets]
        hashes = [np.sort(np.fromfile(file, "<u8")).astype(">u8").tobytes().hex() for file in files]
        sources = sorted(zip(hashes, (round(weight / sum(weights), 6) for weight in weights), strict=True))
        write_json(run.held_out, {"format_version": HELD_OUT_VERSION, "sources": sources})

    @classmethod
    def of(cls, run: Run, record: Mapping[str, Any]) -> "HeldOut":
        weights = cls._weights(record) or [1]
        shares = [weight / sum(weights) for weight in weights]
        if run.held_out.exists():
            stored = check_version(read_json(run.held_out), HELD_OUT_VERSION, run.held_out)
            sources = tuple(map(tuple, stored["sources"]))
            # Release 0.1.0 stored equal shares for every `finetune` run, whatever its weights.
            if len(weights) == 1 or sorted(share for _, share in sources) == sorted(round(s, 6) for s in shares):
                return cls(sources)
        return cls(((f"<{record.get('held_out') or record['identity'].get('shards') or run.path} {shares}>", 1),))

    def matches(self, other: "HeldOut") -> bool:
        """The lowest keys are held out up to a count of tokens, so another tokenizer takes a few more or fewer."""
        ours, theirs = ([source for source in each.sources if source[1]] for each in (self, other))  # of weight above 0
        if [share for _, share in ours] != [share for _, share in theirs]:
            return False
        pairs = (sorted((one, two), key=len) for (one, _), (two, _) in zip(ours, theirs, strict=True))
        return all(more.startswith(fewer) and len(more) <= 5 * len(fewer) for fewer, more in pairs)
