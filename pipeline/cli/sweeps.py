"""Names for the runs of a sweep."""

import re
from collections.abc import Sequence

from pipeline.cli.overrides import split_word


def name_suffix(words: Sequence[str], points: Sequence[Sequence[str]]) -> str:
    """Runs cannot share a name, so each gets the values that set its words apart from the other points'."""
    swept = [split_word(word) for word in words if not all(word in other for other in points)]
    return "".join("-" + re.sub(r"[^\w.-]+", "_", key.rpartition(".")[2] + text) for key, text in swept)
