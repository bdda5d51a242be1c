"""Checks of our own defaults: whether each extra earns its place, and whether the derived rates are near the best."""

from dataclasses import fields, replace

from benchmarks.race.report import markdown
from benchmarks.race.setting import Setting
from benchmarks.race.trials import OURS, Runner, Trial
from pipeline.model.config import Extras

RATES = ("lr", "embedding_lr", "head_lr", "gain_lr")
FACTORS = (1, 0.6, 1.6)


def widths(setting: Setting, *factors: float) -> list[Setting]:
    return [replace(setting, width=int(setting.width * factor), tokens=setting.tokens // 2) for factor in factors]


def ablate(runner: Runner, setting: Setting) -> str:
    extras, rows = [field.name for field in fields(Extras)], []
    for shape in widths(setting, 0.5, 1):
        without = [Trial(OURS, shape, keys=("arch=speedrun", f"arch.extras.{extra}=false")) for extra in extras]
        whole, *losses = runner.losses([Trial(OURS, shape, keys=("arch=speedrun",)), *without])
        changes = {f"no `{extra}`": f"{loss - whole:+.3f}" for extra, loss in zip(extras, losses, strict=True)}
        rows.append({"width": str(shape.width), "loss with all": f"{whole:.3f}", **changes})
    return markdown(rows)


def rates(runner: Runner, setting: Setting) -> str:
    rows = []
    for shape in widths(setting, 0.5, 1, 2):
        default = Trial(OURS, shape, keys=("arch=modern",))
        derived = {key: getattr(default.config().optim, key) for key in RATES}
        scaled = [tuple(f"optim.{key}={rate * factor:.3g}" for key, rate in derived.items()) for factor in FACTORS[1:]]
        losses = runner.losses([default, *(replace(default, keys=default.keys + keys) for keys in scaled)])
        cells = {f"rates x {factor}": f"{loss:.3f}" for factor, loss in sorted(zip(FACTORS, losses, strict=True))}
        rows.append({"width": str(shape.width), **cells, "default above best": f"{losses[0] - min(losses):.3f}"})
    return markdown(rows)
