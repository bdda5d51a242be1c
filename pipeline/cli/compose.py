"""A stage's YAML files and the user's `key=value` words, composed into plain values."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from data_prep.errors import UserError, require
from data_prep.files import typed_path
from data_prep.progress import redacted
from pipeline.cli.stages import keys_of
from pipeline.config import CONF, alternatives, flatten, suggestion

LIST_ITEM = re.compile(r"""\s*("[^"]*"|'[^']*'|[^,]+?)\s*(?:,|$)""")
REFERENCE_WIDTH = 512


def by_width(rate: float, power: float, width: Any) -> float:
    require(width != "auto", "by_width needs a width. Set size.width, or a size= other than auto.")
    if not isinstance(width, int | float) or width < 1:
        return rate  # the check of size.width names the mistake
    return float(f"{rate * (width / REFERENCE_WIDTH) ** power:.3g}")


OmegaConf.register_new_resolver("by_width", by_width)


def presets(group: str, config_dirs: Sequence[Path]) -> list[str]:
    files = [file for folder in (CONF, *config_dirs) for file in folder.glob(f"{group}/*.yaml")]
    return sorted({file.stem for file in files} - {"base"})


def is_group(key: str) -> bool:
    return key.isidentifier() and (CONF / key).is_dir()


def compose(stage: str, words: Sequence[str], config_dirs: Sequence[Path] = (), check: bool = True) -> dict[str, Any]:
    """With `check` off, a value that the user must still give stays `???`."""
    types = keys_of(stage)
    typed = dict(map(split_word, words))
    try:
        groups = {key: text for key, text in typed.items() if is_group(key)}
        config = _with_presets(stage, groups, config_dirs)
        if "size.layers" in types and _has_no_size(config, typed):
            config = _with_presets(stage, groups | {"size": "auto"}, config_dirs)
        if "from" in types and (origin := typed.get("from", config.get("from"))) not in (None, "null"):
            _inherit(config, stage, origin, typed, config_dirs)
        for key, text in typed.items():
            if not is_group(key):
                value = _parse_value(key, text, _type_of(key, types, stage))
                OmegaConf.update(config, key, value, merge=False, force_add=True)
        values: Any = OmegaConf.to_container(config, resolve=True)
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(f"Cannot compose the config: {' '.join(str(error).splitlines()[:2])}") from error
    for key, value in flatten(values).items():
        require(not check or value != "???" or key in typed, f"{stage} needs {key}=. See gptpipe {stage} --help.")
        require(
            "wandb.mode" not in types or key == "text" or redacted(str(value)) == str(value),
            f"{key} holds a key or a password, and would be recorded with the run. Leave that out of it.",
        )
    return values


def _has_no_size(config: DictConfig, typed: dict[str, str]) -> bool:
    """Whether size=auto is the default. The built-in demo, and a shape that is typed in part, start from size=tiny."""
    tiny = OmegaConf.merge(*(OmegaConf.load(CONF / "size" / f"{name}.yaml").size for name in ("base", "tiny")))
    if "size" in typed or config.size != tiny or typed.get("from", config.get("from")) not in (None, "null"):
        return False
    if typed.get("train.hours", config.train.hours) not in (None, "null"):
        return True
    is_demo = typed.get("data.source", config.data.source) == "builtin:python"
    return not is_demo and not any(key.startswith("size.") for key in typed)


def _type_of(key: str, types: dict[str, Any], stage: str) -> Any:
    if get_origin(parent := types.get(key.rpartition(".")[0])) is dict:
        return get_args(parent)[1]
    groups = {known.partition(".")[0] for known in types if is_group(known.partition(".")[0])}
    require(key in types, f"{stage} has no key {key}. {suggestion(key, [*types, *groups])}")
    return types[key]


def _with_presets(stage: str, chosen: dict[str, str], config_dirs: Sequence[Path]) -> DictConfig:
    chosen = {group: name for group, name in chosen.items() if (group, name) != ("experiment", "null")}
    for group, name in chosen.items():
        known = presets(group, config_dirs)
        mend = suggestion(name, known) + (" For your own text, use data.source=PATH." if group == "data" else "")
        require(name in known, f"There is no preset {group}={name}. {mend}")
    for file in (file for folder in config_dirs for file in folder.glob("experiment/*.yaml")):
        require(
            file.stem != chosen.get("experiment") or re.match(rb"\s*#\s*@package", file.read_bytes()),
            f"{file} must begin with `# @package _global_`, with no comment or byte-order mark before it.",
        )
    overrides = [f"{group}='{name}'" for group, name in chosen.items()]
    if config_dirs:
        overrides.append(f"hydra.searchpath={[f'file://{folder.absolute()}' for folder in config_dirs]}")
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        try:
            return hydra.compose(stage, overrides)
        except HydraException as error:
            if unknown := re.match(r"Could not override '(\w+)'", str(error)):
                raise UserError(f"{stage} does not take {unknown[1]}=. See gptpipe {stage} --help.") from error
            raise


def _inherit(config: DictConfig, stage: str, origin: str, typed: dict[str, str], config_dirs: Sequence[Path]) -> None:
    """A branch's defaults are its parent's values, except in what a typed preset sets."""
    from pipeline.recipes.pretraining import INHERITED, BranchPoint
    from pipeline.runs.identity import stored_settings

    root = typed_path(_unquoted(typed.get("root", config.root)))
    run = BranchPoint.find(_unquoted(origin), root).run
    parent = stored_settings(run, "pretrain")
    presets_only = {key: text for key, text in typed.items() if is_group(key) and key != "experiment"}
    both: Any = map(OmegaConf.to_container, (_with_presets(stage, presets_only, config_dirs), config))
    before, after = map(flatten, both)
    if typed.keys() & {"train.epochs", "train.hours"}:
        del parent["train.tokens"]
    for key, value in parent.items():
        if key.startswith(INHERITED) and key.partition(".")[0] not in typed and before.get(key) == after.get(key):
            require(key in after, f"Run {run.name} has {key}={value}, a key that this code does not know. Restore it.")
            OmegaConf.update(config, key, _escaped(value), merge=False)
    head_size = str(parent["arch.head_size"])
    if after["size.heads"] == "auto" and typed.get("arch.head_size", head_size) == head_size:
        config.size.heads = run.record()["identity"]["size.heads"]  # the rule behind `auto` may have changed since


def split_word(word: str) -> tuple[str, str]:
    key, equals, text = word.partition("=")
    require(equals, f"Expected key=value, not {word!r}. Put a value that has spaces in quotes.")
    return key.lstrip("+"), text


def holds_text(hint: Any) -> bool:
    """Text, a path, or a list of them."""
    return any(
        each in (str, Path) or (get_origin(each) is tuple and holds_text(get_args(each)[0]))
        for each in alternatives(hint)
    )


def hydra_override(key: str, text: str) -> Override:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        raise UserError(f"Cannot read the value in {key}={text}. See --help for what {key} takes.") from error


def _parse_value(key: str, text: str, hint: Any) -> Any:
    """Text and paths never meet Hydra's grammar, which has its own ideas about commas, accents and `007`."""
    options = alternatives(hint)
    is_list = any(get_origin(option) is tuple for option in options)
    if text == "null" and (NoneType in options or is_list):
        return None
    if not holds_text(hint) or (bool in options and text in ("true", "false")):
        override = hydra_override(key, text)
        require(not override.is_sweep_override(), f"{key}={text} names several values. Add -m to run once with each.")
        return override.value()
    if is_list and text.startswith("[") and text.endswith("]") and not os.path.exists(text):  # noqa: PTH110
        return [_escaped(_unquoted(item)) for item in LIST_ITEM.findall(text[1:-1])]
    return _escaped(_unquoted(text))


def _unquoted(text: str) -> str:
    """Hydra's users quote text twice; quotes that do not wrap the whole value are part of it."""
    if not re.fullmatch(r"""'[^']*'|"[^"]*\"""", text):
        return text
    try:
        return str(hydra_override("", text).value())
    except UserError:
        return text[1:-1]


def _escaped(value: Any) -> Any:
    """Text as OmegaConf must hold it for `${` to stay text."""
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
