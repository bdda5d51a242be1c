"""Types and checks for the `cluster` keys."""

import re
import shlex
from dataclasses import dataclass

from data_prep.errors import UserError, require

TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
SECRET = re.compile(r"""\b(\w*(?:TOKEN|_KEY|SECRET|PASSWORD))=["']?[^\s"'$`]""")
EARLY_WARNING_SECONDS = 60  # SLURM may send the warning this much sooner than asked


@dataclass(frozen=True)
class ClusterConfig:
    partition: str | None
    account: str | None
    qos: str | None
    time: str
    gpus_per_node: int
    gpu: str
    mfu: float
    cpus_per_task: int
    memory: str | None
    root: str | None
    setup: tuple[str, ...]
    launcher: str | None
    python: str | None
    options: tuple[str, ...]
    gpu_options: tuple[str, ...]
    cpu_partition: str | None
    cpu_cores: int
    prepare_parts: int
    offline: bool
    requeue: bool
    warning_seconds: int
    max_tries: int

    def __post_init__(self) -> None:
        for key in ("cpus_per_task", "cpu_cores", "prepare_parts", "warning_seconds", "max_tries"):
            require(getattr(self, key) > 0, f"cluster.{key} must be positive, not {getattr(self, key)}.")
        require(0 < self.mfu <= 1, f"cluster.mfu must be above 0 and at most 1, not {self.mfu}.")
        require(self.gpus_per_node >= 0, "cluster.gpus_per_node cannot be negative.")
        require(
            seconds_in(self.time) > self.warning_seconds + EARLY_WARNING_SECONDS,
            f"cluster.time={self.time} leaves no time to work before the warning, {self.warning_seconds} s from its "
            "end. Raise it, or lower cluster.warning_seconds.",
        )
        for option in (*self.options, *self.gpu_options):
            require(option.startswith("-"), f"{option!r} is not an sbatch option. Write it as --name=value.")
        for line in (*self.setup, *self.options, *self.gpu_options, self.launcher or ""):
            if secret := SECRET.search(line):
                raise UserError(
                    f"The cluster's settings spell out {secret[1]}, which would be copied into batch scripts. "
                    "Export it in your shell instead: the jobs inherit it."
                )
        for text in (self.launcher or "", *self.options, *self.gpu_options):
            try:
                shlex.split(text)
            except ValueError as error:
                raise UserError(f"Cannot split {text!r} into words: {error}. Mend its quotes.") from error


def seconds_in(time: str) -> int:
    """sbatch takes M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = TIME.fullmatch(time)
    if match is None:
        raise UserError(f"cluster.time={time} is not a time. Write HOURS:MINUTES:SECONDS, or DAYS-HOURS.")
    days, *parts = match.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    return 86_400 * int(days or 0) + sum(unit * int(part or 0) for unit, part in zip(units, parts, strict=True))
