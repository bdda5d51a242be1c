"""The table of runs, for the terminal."""

import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.console import printable, short
from pipeline.experiments.compare.differences import differing
from pipeline.experiments.compare.entries import BITS, RISING, Entry, cohorts, letter, several_tokenizers

NARROWEST_LAST_COLUMN = 32


def describe(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """What `json=true` gives for each run. Scores can be compared between runs of one `validation` letter."""
    settings = differing(entries)
    letters = {entry: letter(number) for number, cohort in enumerate(cohorts(entries)) for entry in cohort}
    return [
        {
            "name": entry.name,
            "stage": entry.stage,
            "state": entry.state,
            "step": entry.last.get("step", 0),
            "steps": entry.record.get("steps"),
            "tokens": entry.last.get("tokens", 0),
            "loss": entry.last.get("loss"),
            **{key: value for key, value in entry.validated.items() if key.startswith("val_")},
            "validation": letters[entry],
            "tokens_per_second": entry.speed,
            "parent": entry.record.get("parent"),
            "group": entry.record.get("wandb", {}).get("group"),
            "settings": settings[entry],
        }
        for entry in entries
    ]


def number(value: float | None, form: str = ".4f") -> str:
    return "" if value is None else format(value, form)


def progress(step: int, steps: int | None) -> str:
    return f"{100 * step // steps}%" if steps else f"step {step}"


def runs_table(entries: Sequence[Entry]) -> str:
    rows = describe(entries)
    several = {key: len({row[key] for row in rows}) > 1 for key in ("stage", "validation")}
    scores = ["val_loss", *[BITS] * several_tokenizers(entries), *dict.fromkeys(RISING.values())]
    usual = _usual([row["settings"] for row in rows])
    cells = [
        {
            "run": row["name"],
            "stage": row["stage"] * several["stage"],
            "state": row["state"],
            "done": progress(row["step"], row["steps"]),
            "tokens": short(row["tokens"]),
            **{title(key): number(row.get(key)) for key in scores},
            "on": row["validation"] * several["validation"],
            "tokens/s": short(row["tokens_per_second"]) if row["tokens_per_second"] else "",
            "parent": row["parent"] or "",
            "settings": _words({key: text for key, text in row["settings"].items() if usual.get(key) != text}),
        }
        for row in rows
    ]
    notes = [
        *[f"Where not shown: {_words(usual)}"] * bool(usual),
        *["Runs with different letters under `on` were validated on different data, and are not comparable."]
        * several["validation"],
        *["The tokenizers differ, so compare bits per byte and not loss."] * (BITS in scores),
    ]
    right = {"done", "tokens", "tokens/s", *map(title, scores)}
    return "\n".join([columns(cells, right), *(printable(note) for note in notes)])


def title(key: str) -> str:
    return "bits per byte" if key == BITS else key.replace("_", " ")


def _words(settings: Mapping[str, str]) -> str:
    return " ".join(f"{key}={text}" for key, text in settings.items())


def _usual(settings: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """The values that over two thirds of the runs share, which need not be repeated in each row."""
    counts = Counter(item for each in settings for item in each.items())
    having = Counter(key for each in settings for key in each)
    return {key: text for (key, text), count in counts.items() if 3 * count > 2 * having[key]}


def columns(rows: Sequence[Mapping[str, str]], right: set[str]) -> str:
    """Empty columns are left out. On a terminal, the last one wraps."""
    heads = [head for head in rows[0] if any(row[head] for row in rows)]
    lines = [heads, *([" ".join(printable(row[head]).splitlines()) for head in heads] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    indent = sum(widths[:-1]) + 2 * (len(heads) - 1)
    room = shutil.get_terminal_size().columns - indent if sys.stdout.isatty() else sys.maxsize
    printed = []
    for line in lines:
        *first, last = (
            f"{cell:{'>' if head in right else '<'}{width}}"
            for cell, head, width in zip(line, heads, widths, strict=True)
        )
        if room >= NARROWEST_LAST_COLUMN and len(last.rstrip()) > room:
            last = f"\n{' ' * indent}".join(textwrap.wrap(last, room, break_on_hyphens=False))
        printed.append("  ".join([*first, last]).rstrip())
    return "\n".join(printed)
