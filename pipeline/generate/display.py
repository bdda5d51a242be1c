"""A completion as it appears in a terminal, or in a result."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from time import perf_counter
from typing import Any

from pipeline.console import printable, say
from pipeline.generate.config import Request
from pipeline.generate.passages import Passage
from pipeline.generate.text import Completion, pieces

PREVIEW_CHARS = 60


def write(text: str) -> None:
    """A pipe gets the exact text."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def result_of(completion: Completion, request: Request) -> dict[str, Any]:
    result = {"text": completion.text, "token_ids": completion.token_ids, "finish": completion.finish}
    valid = {"valid": not request.is_cut_off(completion.finish)} if request.has_form else {}
    return result | valid | ({"passages": list(map(asdict, completion.passages))} if request.documents else {})


def follow(stream: Iterable[Completion], request: Request, show: bool) -> dict[str, Any]:
    """The stream's last completion and its speed, reading the prompt included."""
    start = perf_counter()
    for piece, completion in pieces(stream):  # noqa: B007 - the last one is the result
        if show:
            write(piece)
    speed = len(completion.token_ids) / (perf_counter() - start)
    if show:
        write("\n")
    if request.documents:
        say(_listed(completion.passages))
    if show:
        request.require_whole(completion.finish)
    elif request.is_cut_off(completion.finish):
        say(f"warning: The text was {request.cut_off_notice}")
    return result_of(completion, request) | {"tokens_per_second": speed}


def _listed(passages: Sequence[Passage]) -> str:
    lines = [f"  {each.source}:{each.line}  {_preview(each.text)}" for each in passages]
    none = "No passage was used: none shares a word with the prompt, or the context has no room for one."
    return printable("\n".join(["Passages used:", *lines])) if lines else none


def _preview(text: str) -> str:
    line = " ".join(text.split())
    return line[:PREVIEW_CHARS] + "..." * (len(line) > PREVIEW_CHARS)
