"""Progress on stderr: a bar on a terminal, a plain line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from data_prep.redaction import redacted

SECONDS_BETWEEN_LINES = 15


def say(message: str) -> None:
    """Messages quote what was typed, and a batch job's log keeps them."""
    print(redacted(message), file=sys.stderr, flush=True)


@contextmanager
def progress(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yields a function that takes the share done and a note."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        columns = Progress.get_default_columns()
        with Progress(*columns, "{task.fields[note]}", console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(title, total=1, note="")
            yield lambda share, note: bar.update(task, completed=share, note=note)
        return

    say(title)
    last_line = time.monotonic()

    def report(share: float, note: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"{title}: {min(share, 1):.0%}, {note}")

    yield report
