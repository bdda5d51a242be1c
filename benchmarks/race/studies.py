"""Checks of our own defaults: whether each extra earns its place, and whether the derived rates are near the best."""

from dataclasses import fields, replace

from benchmarks.race.report import markdown
from benchmarks.race.setting import Setting
from benchmarks.race.trials import OURS, Runner, Trial
from pipeline.model.config import Extras

RATES = ("lr", "embedding_lr", "head_lr", "gain_lr")
FACTORS = (1, 0.6, 1.6)
SPEEDRUN = ("arch=speedrun", "train.induction_heads=false")  # which they would get without token_mix


def ablate(runner: Runner, setting: Setting) -> str:
    extras = [field.name for field in fields(Extras)]
    without = [Trial(OURS, setting, keys=(*SPEEDRUN, f"arch.extras.{extra}=false")) for extra in extras]
    whole, *losses = runner.losses([Trial(OURS, setting, keys=SPEEDRUN), *without])
    changes = {f"no `{extra}`": f"{loss - whole:+.3f}" for extra, loss in zip(extras, losses, strict=True)}
    return markdown([{"loss with all": f"{whole:.3f}", **changes}])


def rates(runner: Runner, setting: Setting) -> str:
    rows = []
    for shape in (replace(setting, tokens=setting.tokens // 10), setting):
        default = Trial(OURS, shape, keys=("arch=modern",))
        derived = {key: getattr(default.config().optim, key) for key in RATES}
        scaled = [tuple(f"optim.{key}={rate * factor:.3g}" for key, rate in derived.items()) for factor in FACTORS[1:]]
        losses = runner.losses([default, *(replace(default, keys=default.keys + keys) for keys in scaled)])
        cells = {f"rates x {factor}": f"{loss:.3f}" for factor, loss in sorted(zip(FACTORS, losses, strict=True))}
        rows.append({"steps": str(shape.steps), **cells, "default above best": f"{losses[0] - min(losses):.3f}"})
    return markdown(rows)
