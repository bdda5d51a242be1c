"""Tables and the plot."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

SMOOTHING_SHARE = 0.04


@dataclass(frozen=True)
class Line:
    name: str
    batch_tokens: int
    tokens_per_second: float
    losses: list[float]  # of each step of the run at the common budget
    ends: list[tuple[int, float]]  # tokens and validation loss of each whole schedule


def markdown(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def draw(lines: list[Line], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for line in lines:
        window = max(1, int(SMOOTHING_SHARE * len(line.losses)))
        smooth = np.convolve(line.losses, np.ones(window) / window, "valid")
        steps = np.arange(len(smooth)) + (window + 1) / 2
        tokens, losses = np.array(line.ends).T
        (marks,) = axes.plot(tokens / line.tokens_per_second, losses, "o-", label=line.name)
        axes.plot(steps * line.batch_tokens / line.tokens_per_second, smooth, color=marks.get_color(), alpha=0.2)
    ends = [loss for line in lines for _, loss in line.ends]
    axes.set(xlabel="seconds of training", ylabel="loss", xlim=(0, None), ylim=(min(ends) - 0.2, max(ends) + 0.4))
    axes.set_title("Dots: validation loss after a whole schedule. Faint: training loss.", fontsize=10)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)
