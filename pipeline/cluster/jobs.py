"""A stage as one job of a chain, and the file from which that job reads its config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from data_prep.errors import require
from data_prep.files import read_json, write_json
from pipeline.config import plain

FORMAT_VERSION = 1


@dataclass(eq=False)
class Job:
    stage: str
    words: Sequence[str]  # as typed, for people to read; the job itself reads `config`
    config: Any
    after: "Job | None"
    model_from: "Job | None"  # a run's derived name is known only once its data is prepared
    reward_from: "Job | None" = None
    parts: int = 1  # above 1: a SLURM array
    label: str = ""  # names its files
    also_after: "list[Job]" = field(default_factory=list)  # the other runs of a sweep, for a stage that takes them all

    @property
    def waits_for(self) -> "list[Job]":
        return [] if self.after is None else [self.after, *self.also_after]

    def file(self, folder: Path, suffix: str) -> Path:
        return folder / f"{self.label}.{suffix}"

    def freeze(self, folder: Path) -> None:
        frozen = {
            "format_version": FORMAT_VERSION,
            "values": plain(self.config),
            "model_from": self.model_from and self.model_from.file(folder, "result.json").name,
            "reward_from": self.reward_from and self.reward_from.file(folder, "result.json").name,
            "result": self.file(folder, "result.json").name,
        }
        write_json(self.file(folder, "config.json"), frozen)


def lay_out(jobs: Sequence[Job], prepare_parts: int) -> list[Job]:
    """Label the jobs, and put an array before each `prepare`, which then only joins the parts and fills any gap."""
    laid = []
    for job in jobs:
        if job.stage == "prepare" and prepare_parts > 1 and job.config.from_ is None:
            config = replace(job.config, part=0, parts=prepare_parts)
            job.after = replace(job, config=config, parts=prepare_parts)
            laid.append(job.after)
        laid.append(job)
    for number, job in enumerate(laid, 1):
        job.label = f"{number}-{job.stage}" + "-parts" * (job.parts > 1)
    return laid


def thaw(file: Path) -> tuple[dict[str, Any], Callable[[Any], None]]:
    """The job's values, and the function that leaves its result for the jobs after it."""
    frozen = read_json(file)
    require(
        isinstance(frozen, dict) and frozen.get("format_version") == FORMAT_VERSION,
        f"{file} is not a job's config of format version {FORMAT_VERSION}. Submit the job again.",
    )
    values = frozen["values"]
    for key, earlier in (("model", frozen["model_from"]), ("reward_model", frozen["reward_from"])):
        if earlier:
            values[key] = read_json(file.with_name(earlier))["model"]
    return values, lambda result: write_json(file.with_name(frozen["result"]), plain(result))
