"""python -m benchmarks.race [PART ...]: see docs/performance.md."""

import argparse
import math
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.race.setting import SCALES, Setting
from benchmarks.race.speed import overhead, speed, start
from benchmarks.race.studies import ablate, rates
from benchmarks.race.to_a_loss import race
from benchmarks.race.trials import OutOfTime, Runner
from pipeline.cli.compose import compose
from pipeline.cli.stages import load_stage
from pipeline.config import convert
from pipeline.hardware import gpu_count

PARTS = {"race": race, "speed": speed, "start": start, "overhead": overhead, "ablate": ablate, "rates": rates}
LARGEST_BUDGET = 3  # times the scale's tokens
GPT2_VOCABULARY = 50257


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.race")
    parser.add_argument("parts", nargs="*", default="race", choices=PARTS)
    parser.add_argument("--scale", choices=SCALES, default="gpu" if gpu_count("auto") else "cpu")
    parser.add_argument("--source", default="builtin:python", help="as data.source")
    parser.add_argument("--peers", default=sys.executable, help="the Python that has benchmarks/race/peers.txt")
    parser.add_argument("--also", action="append", default=[], help="another peer's file, with build() and RATE")
    parser.add_argument("--keys", nargs="+", default=[], help="for gptpipe's side of the race")
    parser.add_argument("--width", type=int, help="in place of the scale's")
    parser.add_argument("--tokens", type=lambda text: int(float(text)), help="in place of the scale's")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="untimed trials side by side")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no trial later; run again to go on")
    parser.add_argument("--out", type=Path, default=Path("bench"))
    return parser.parse_args()


def with_shards(setting: Setting, source: str, root: Path) -> Setting:
    prepare, most = load_stage("prepare"), max(LARGEST_BUDGET * setting.tokens, 30_000_000)
    words = [f"data.source={source}", f"tokenizer.vocab_size={setting.vocab_size}", f"data.max_tokens={most}"]
    result = prepare.run(convert(prepare.Config, compose("prepare", [*words, f"root={root}", "json=true"])))
    return replace(setting, shards=str(result["shards"]))


def main() -> None:
    options = parse()
    device = "cuda" if gpu_count("auto") else "cpu"
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # of each trial
    options.out.mkdir(parents=True, exist_ok=True)
    runner = Runner(options.out.absolute(), options.peers, options.jobs, time.monotonic() + 60 * options.minutes)
    scale = replace(SCALES[options.scale], device=device, precision=options.precision, seed=options.seed)
    scale = replace(scale, width=options.width or scale.width, tokens=options.tokens or scale.tokens)
    try:
        for part in [options.parts] if isinstance(options.parts, str) else options.parts:
            setting = replace(scale, vocab_size=GPT2_VOCABULARY) if part == "speed" else scale
            others = [options.also, options.keys] if part == "race" else []
            print(PARTS[part](runner, with_shards(setting, options.source, runner.folder), *others), end="\n\n")
    except OutOfTime:
        sys.exit("The minutes are used up. The same command goes on from here.")


if __name__ == "__main__":
    main()
