"""The race: how many tokens and seconds we need for the loss at which each peer's best run ends."""

import math
import runpy
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from benchmarks.race.report import Line, draw, markdown
from benchmarks.race.setting import Setting
from benchmarks.race.trials import OURS, Runner, Trial

ADAMW_PEERS = ("litgpt", "gpt2-recipe")
ADAMW_RATE_TIMES_WIDTH = 0.6  # where their sweeps start
BUDGETS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 1.5, 2, 3)  # ours, as multiples of the peers'
CONTENDERS = {"modern": ("arch=modern",), "speedrun": ("arch=speedrun",)}


def best_rate(runner: Runner, peer: str, setting: Setting) -> Trial:
    """Rates a factor of two apart, until the best has a worse one on either side."""
    middle = ADAMW_RATE_TIMES_WIDTH / setting.width if peer in ADAMW_PEERS else runpy.run_path(peer)["RATE"]
    while True:
        trials = [Trial(peer, setting, middle * factor) for factor in (1, 0.5, 2)]
        losses = runner.losses(trials)
        best = trials[losses.index(min(losses))]
        if best is trials[0]:
            return best
        middle = best.rate


def ladder(runner: Runner, keys: tuple[str, ...], setting: Setting, targets: list[float]) -> list[Trial]:
    """Whole schedules at our default rates, of more and more budgets until they bracket every target."""
    rungs = [
        Trial(OURS, replace(setting, tokens=int(setting.steps * budget) * setting.batch_tokens), keys=keys)
        for budget in BUDGETS
    ]
    low, high = BUDGETS.index(1 / 2), BUDGETS.index(1)
    while True:
        losses = runner.losses(rungs[low : high + 1])
        wider = max(0, low - (losses[0] < max(targets))), min(len(rungs) - 1, high + (losses[-1] > min(targets)))
        if wider == (low, high):
            return rungs[low : high + 1]
        low, high = wider


def tokens_for(target: float, points: list[tuple[int, float]]) -> float:
    """Interpolated in log tokens."""
    for (fewer, above), (more, below) in pairwise(points):
        if above >= target >= below:
            return fewer * (more / fewer) ** ((above - target) / (above - below))
    return math.nan


def race(runner: Runner, setting: Setting, other_peers: list[str], own_keys: list[str]) -> str:
    peers = {Path(peer).stem: best_rate(runner, peer, setting) for peer in (*ADAMW_PEERS, *other_peers)}
    targets = dict(zip(peers, runner.losses(list(peers.values())), strict=True))
    ours = {name: (*keys, *own_keys) for name, keys in CONTENDERS.items()}
    ladders = {name: ladder(runner, keys, setting, list(targets.values())) for name, keys in ours.items()}
    full = peers | {name: Trial(OURS, setting, keys=keys) for name, keys in ours.items()}
    results = dict(zip(full, runner.side_by_side(list(full.values())), strict=True))
    timings = dict(zip(full, runner.timed(list(full.values())), strict=True))
    points = {name: [(setting.tokens, loss)] for name, loss in targets.items()}
    for name, rungs in ladders.items():
        points[name] = list(zip((rung.setting.tokens for rung in rungs), runner.losses(rungs), strict=True))

    rows = []
    for name, trial in full.items():
        result, timing = results[name], timings[name]
        row = {
            "contender": name if name in peers else f"**gptpipe {name}**",
            "parameters (inner / all)": f"{result['inner_parameters'] / 1e6:.2f}M / {result['parameters'] / 1e6:.1f}M",
            "best rate": f"{trial.rate:.2g}" if trial.rate else "default",
            "loss": f"{result['val_loss']:.3f}",
            **timing.cells(),
        }
        for peer, target in targets.items():
            row[f"to {peer}'s loss"] = f"{setting.tokens / timing.rate:.0f} s" if name == peer else ""
            if name in ladders:
                needed = tokens_for(target, points[name])
                seconds, theirs = needed / timing.rate, setting.tokens / timings[peer].rate
                ratios = f"**{theirs / seconds:.2f}x** sooner, {setting.tokens / needed:.2f}x fewer tokens"
                row[f"to {peer}'s loss"] = f"{seconds:.0f} s: {ratios}"
        rows.append(row)
    lines = [
        Line(name, setting.batch_tokens, timings[name].rate, results[name]["losses"], points[name]) for name in full
    ]
    draw(lines, runner.folder / "race.png")
    return markdown(rows)
