"""A completion as it appears in a terminal, or in a result."""

import sys
from collections.abc import Iterable
from dataclasses import asdict
from time import perf_counter
from typing import Any

from pipeline.console import printable
from pipeline.generate.text import Completion, pieces


def write(text: str) -> None:
    """A pipe gets the exact text."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def follow(stream: Iterable[Completion], show: bool) -> dict[str, Any]:
    """The stream's last completion and its speed, reading the prompt included."""
    start = perf_counter()
    for piece, completion in pieces(stream):  # noqa: B007 - the last one is the result
        if show:
            write(piece)
    if show:
        write("\n")
    return asdict(completion) | {"tokens_per_second": len(completion.token_ids) / (perf_counter() - start)}
