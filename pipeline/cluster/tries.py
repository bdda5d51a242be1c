"""The batch script gives up on a job that gets nowhere. This tells it that the job has got somewhere."""

import os
from contextlib import suppress


def note_progress() -> None:
    if file := os.environ.get("GPTPIPE_TRIES"):
        with suppress(FileNotFoundError):  # a container may not see it
            os.truncate(file, 0)
