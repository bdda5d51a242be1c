"""Sweeps: every combination of the values that are listed, one group for the runs, and a name for each."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import yaml
from hydra.errors import HydraException

from data_prep.errors import UserError
from data_prep.files import digest_of
from pipeline.cli.compose import holds_text, hydra_override, is_group, split_word
from pipeline.cli.stages import keys_of
from pipeline.config import CONF, flatten

LONGEST_LABEL = 24
PRETRAINING = ("plan", "prepare", "pretrain")  # they describe one run, so they give it one name
INDUCTION = "train.induction_heads"
DECIDE_INDUCTION = ("arch", "size", "data", "train.tokens", "train.epochs", "train.hours", "train.max_repeats")
Words = Sequence[str]


def sweep_points(words: Words, stages: Words, config_dirs: Sequence[Path], multirun: bool) -> list[list[str]]:
    """The words of each run. An experiment may list values too, and typed keys outrank it."""
    typed = dict(map(split_word, words))
    preset = _experiment(typed.get("experiment"), config_dirs)
    tried = {key.removeprefix("hydra.sweeper.params."): str(preset[key]) for key in preset if ".sweeper.params." in key}
    if not (multirun or tried):
        return [list(words)]
    types = {
        prefix + key: hint for stage in stages for key, hint in keys_of(stage).items() for prefix in ("", f"{stage}.")
    }
    listed = {key: text for key, text in tried.items() if key not in typed} | typed
    choices = {key: _values(key, text, types.get(key)) for key, text in listed.items()}
    swept = {key for key, values in choices.items() if len(values) > 1}
    # Only some of these runs might get induction heads, and their gain would pass for that of the swept key.
    given = {key.removeprefix("pretrain.") for key, value in (preset | listed).items() if value not in (None, "null")}
    may_differ = any(key.removeprefix("pretrain.").startswith(DECIDE_INDUCTION) for key in swept)
    if may_differ and INDUCTION in types and not given & {INDUCTION, "from"}:
        choices[INDUCTION] = ["false"]

    training = [stage for stage in stages if "name" in keys_of(stage)]
    if owners := [stage for stage in training if any(_takes(stage, key) for key in swept)]:
        name = "null" if "name" in swept else typed.get("name", "null")
        if name == "null":
            fixed = {key: text for key, text in typed.items() if key not in swept and _takes(training[0], key)}
            name = str(preset.get("name") or _derived_name(training[0], fixed, swept - tried.keys()))
        # A stage before the swept one has a single run, which keeps the name that it has outside a sweep.
        if owners[0] == training[0] and "name" not in swept:
            choices["name"] = [name]
        if "wandb.group" in types and not preset.get("wandb.group"):
            choices.setdefault("wandb.group", [os.environ.get("WANDB_RUN_GROUP") or name])
    return [
        list(point)
        for point in itertools.product(*([f"{key}={value}" for value in values] for key, values in choices.items()))
    ]


def _values(key: str, text: str, hint: Any) -> list[str]:
    if holds_text(hint):
        is_sentence = ", " in text and not text.startswith("[")
        return [text] if is_sentence else re.findall(r"""\[[^]]*\](?=,|$)|"[^"]*"|'[^']*'|[^,]+""", text) or [text]
    override = hydra_override(key, text)
    try:
        return list(override.sweep_string_iterator()) if override.is_sweep_override() else [text]
    except HydraException as error:
        raise UserError(f"{key}={text} cannot be swept. List the values, or use range(START,STOP,STEP).") from error


def _takes(stage: str, key: str) -> bool:
    key = key.removeprefix(f"{stage}.")
    return key in keys_of(stage) or is_group(key)


def _experiment(name: str | None, config_dirs: Sequence[Path]) -> dict[str, Any]:
    """Its flat values. If there is no such file, composing says so."""
    for file in (folder / "experiment" / f"{name}.yaml" for folder in (CONF, *config_dirs) if name):
        if os.path.isfile(file):  # noqa: PTH113 - pathlib raises for an overlong name
            try:
                return flatten(yaml.safe_load(file.read_bytes()) or {})
            except (yaml.YAMLError, AttributeError) as error:
                raise UserError(f"{file} must be YAML with lines of the form key: value. Fix it.") from error
    return {}


def _derived_name(stage: str, fixed: Mapping[str, str], swept_keys: set[str]) -> str:
    """It follows from what the runs have in common, so more values extend a sweep, and other data starts another."""
    from pipeline.runs.identity import affects_learning  # which would slow every command's start

    common = {key: text for key, text in fixed.items() if affects_learning(key) and key != "experiment"}
    title = re.sub(r"[^\w.-]+", "_", fixed.get("experiment", "sweep" if stage in PRETRAINING else stage))
    return title + (f"-{digest_of([common, sorted(swept_keys)])[:4]}" if common or swept_keys else "")


def swept_words(words: Words, points: Sequence[Words]) -> list[str]:
    return [word for word in words if not all(word in other for other in points)]


def name_suffix(words: Words, points: Sequence[Words]) -> str:
    """Runs cannot share a name, so each gets the values that set its words apart from the other points'."""
    everywhere = {word for point in points for word in point}
    suffix = ""
    for word in (word for word in swept_words(words, points) if split_word(word)[0] != "name"):
        label = _label(word)
        if len(label) > LONGEST_LABEL or any(_label(other) == label for other in everywhere - {word}):
            label = f"{label[:LONGEST_LABEL]}_{digest_of(word)[:4]}"
        suffix += f"-{label}"
    return suffix


def _label(word: str) -> str:
    """lr0.01, seed2 and biastrue need their key; muon, 125m and alibi speak for themselves."""
    key, text = split_word(word)
    if "/" in text:
        text = next((part for part in reversed(PurePath(text).parts) if "*" not in part), text)
    speaks = is_group(key) or (text[:1].isalpha() and text.lower() not in ("true", "false", "null", "none", "auto"))
    return re.sub(r"[^\w.-]+", "_", text if speaks else key.rpartition(".")[2] + text).strip("_")
