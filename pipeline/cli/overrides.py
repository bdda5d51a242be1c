"""`key=value` words, read as people type them."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.errors import HydraException

from data_prep.errors import UserError, require
from pipeline.config import alternatives

LIST_ITEM = re.compile(r"""\s*("[^"]*"|'[^']*'|[^,]+?)\s*(?:,|$)""")


def split_word(word: str) -> tuple[str, str]:
    key, equals, text = word.partition("=")
    require(equals, f"Expected key=value, not {word!r}. Put a value that has spaces in quotes.")
    return key.lstrip("+"), text


def is_text(hint: Any) -> bool:
    return any(option in (str, Path) for option in alternatives(hint))


def is_text_list(hint: Any) -> bool:
    return any(get_origin(option) is tuple and is_text(get_args(option)[0]) for option in alternatives(hint))


def parse_value(key: str, text: str, hint: Any) -> Any:
    """Text and paths never meet Hydra's grammar, which has its own ideas about commas, accents and `007`."""
    if text == "null" and (NoneType in alternatives(hint) or is_text_list(hint)):
        return None
    if is_text_list(hint) and text.startswith("[") and text.endswith("]") and not os.path.exists(text):  # noqa: PTH110
        return [_unquoted(item) for item in LIST_ITEM.findall(text[1:-1])]
    if is_text(hint) or is_text_list(hint):
        return _unquoted(text)
    override = _parse(key, text)
    require(not override.is_sweep_override(), f"{key}={text} names several values. Add -m to run once with each.")
    return override.value()


def sweep(words: Sequence[str], types: Mapping[str, Any]) -> list[list[str]]:
    """Every combination of the values that the words list."""
    choices = []
    for key, text in map(split_word, words):
        hint = types.get(key)
        if not (is_text(hint) or is_text_list(hint)):
            values = _listed(key, text)
        elif ", " in text and not text.startswith("["):  # a sentence
            values = [text]
        else:
            values = re.findall(r"""\[[^]]*\](?=,|$)|"[^"]*"|'[^']*'|[^,]+""", text) or [text]
        choices.append([f"{key}={value}" for value in values])
    return [list(combination) for combination in itertools.product(*choices)]


def _listed(key: str, text: str) -> list[str]:
    override = _parse(key, text)
    try:
        return list(override.sweep_string_iterator()) if override.is_sweep_override() else [text]
    except HydraException as error:
        raise UserError(f"{key}={text} cannot be swept. List the values, or use range(START,STOP,STEP).") from error


def _parse(key: str, text: str) -> Override:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        raise UserError(f"Cannot read the value in {key}={text}. See --help for what {key} takes.") from error


def _unquoted(text: str) -> str:
    """Hydra's users quote text twice; quotes that do not wrap the whole value are part of it."""
    if re.fullmatch(r"""'[^']*'|"[^"]*\"""", text):
        try:
            value = _parse("", text)._value
        except UserError:
            return text[1:-1]
        return value.text if isinstance(value, QuotedString) else text
    return text
