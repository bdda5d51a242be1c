"""How much size=auto makes of a small corpus. See docs/budget.md.

python -m benchmarks.scarce train.jsonl,held-out.jsonl [MORE ...] [--before CHECKOUT] [--sweep] [--keys KEY=VALUE ...]

Each file has a `text` on each line. A size is the start of the training file, so shuffle that first.
The same command again goes on with the runs that are missing.
"""

import argparse
import json
import subprocess
import sys
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.cli.compose import compose
from pipeline.config import convert
from pipeline.recipes.budget import SHAPES, Choice, flops_per_token
from pipeline.recipes.command import pretrain
from pipeline.recipes.config import PretrainConfig
from pipeline.recipes.pretraining import find_corpus, for_preparing, plan_run, token_counts

# Release 0.1.0's default: size=tiny for four epochs. Its limit of 1.5M tokens is lifted, which only helps it.
OLD_DEFAULT = ("size=tiny", "size.tokens=1e12", "size.heads=1")


@dataclass(frozen=True)
class Text:
    train: Path
    held_out: Path
    kilobytes: int
    options: argparse.Namespace

    def words(self, root: str = "now") -> list[str]:
        out = self.options.out.absolute()
        file = out / f"{self.train.stem}-{self.kilobytes}.jsonl"
        if not file.exists():
            with self.train.open(encoding="utf-8") as stream:
                lines = stream.readlines()
            before = list(accumulate((len(json.loads(line)["text"].encode()) for line in lines), initial=0))
            if before[-1] < 1000 * self.kilobytes:
                sys.exit(f"{self.train} has under {self.kilobytes} kB of text. Lower --kilobytes.")
            count = len(list(takewhile(lambda size: size < 1000 * self.kilobytes, before)))
            file.write_text("".join(lines[:count]), encoding="utf-8")
        sources = f"data.source={file}", f"data.validation={self.held_out.absolute()}", "data.workers=1"
        quiet = "json=true", "wandb.mode=disabled", "train.val_steps=1e9", "train.val_tokens=1e7"
        return [*sources, *quiet, f"root={out / root}", *self.options.keys]

    def config(self, *words: str) -> PretrainConfig:
        return convert(PretrainConfig, compose("pretrain", [*self.words(), *words]))

    def plan(self, *words: str) -> Choice:
        config = for_preparing(self.config(*words))
        return plan_run(config, token_counts(find_corpus(config)), config.tokenizer.vocab_size)

    def within(self, flops: float) -> tuple[str, str]:
        """The keys that give size=auto this much compute."""
        config = for_preparing(self.config("size=auto"))
        sets, budgets = token_counts(find_corpus(config)), np.geomspace(1e4, 1e11, 4000).astype(int).tolist()

        def cost(tokens: int) -> int:
            sized = replace(config, size=replace(config.size, tokens=tokens))
            return flops_of(plan_run(sized, sets, config.tokenizer.vocab_size))

        return "size=auto", f"size.tokens={budgets[max(bisect_right(budgets, flops, key=cost) - 1, 0)]}"

    def bits(self, *words: str) -> float:
        result: Any = pretrain(self.config(*words))
        return result["val_bits_per_byte"]

    def old_bits(self) -> float:
        command = [sys.executable, "-m", "pipeline", "pretrain", *self.words("before"), *OLD_DEFAULT]
        done = subprocess.run(command, cwd=self.options.before, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout)["val_bits_per_byte"]

    def worth(self, bits: float) -> str:
        """The text that the old default needs for these bits per byte, between doublings of it."""
        worse = self.old_bits()
        for doublings in range(self.options.doublings):
            better = replace(self, kilobytes=self.kilobytes << doublings + 1).old_bits()
            if better <= bits:
                return f"{2 ** (doublings + (worse - bits) / (worse - better)):.1f}x"
            worse = better
        return f"over {2**self.options.doublings}x"


def flops_of(choice: Choice) -> int:
    return flops_per_token(choice.model) * choice.schedule.tokens


def neighbours(text: Text, choice: Choice) -> Iterator[tuple[str, list[str]]]:
    """At equal compute: half and twice the decay, and a smaller and a larger shape with more and fewer epochs."""

    def keys(layers: int, width: int) -> list[str]:
        words = ["size=auto", f"size.layers={layers}", f"size.width={width}"]
        tokens = flops_of(choice) // flops_per_token(text.plan(*words).model)
        return [*words, f"train.tokens={tokens}"]

    place = SHAPES.index((choice.model.layers, choice.model.width))
    for factor in (0.5, 2):
        decay = f"optim.uniform_decay={factor * choice.config.optim.uniform_decay:.2g}"
        yield decay, [*keys(*SHAPES[place]), decay]
    for other in {max(place - 2, 0), place + 2} - {place}:
        yield "{} x {}".format(*SHAPES[other]), keys(*SHAPES[other])


def study(text: Text) -> None:
    options, old_flops = text.options, flops_of(text.plan(*OLD_DEFAULT))
    for multiple in options.compute:
        words = text.within(multiple * old_flops)
        choice, bits = text.plan(*words), text.bits(*words)
        line = f"{text.train.stem}, {text.kilobytes} kB, {flops_of(choice) / old_flops:.2f}x the compute: "
        line += f"{choice.model.layers} x {choice.model.width}, {choice.schedule.tokens:,} tokens, "
        line += f"{bits:.4f} bits per byte"
        print(line + (f", worth {text.worth(bits)}" if options.before else ""), flush=True)
        for label, keys in neighbours(text, choice) if options.sweep else ():
            print(f"  with {label}: {text.bits(*keys) - bits:+.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scarce", description=__doc__)
    parser.add_argument("corpora", nargs="+", metavar="TRAIN,HELD_OUT")
    parser.add_argument("--kilobytes", type=int, nargs="+", default=[25, 200])
    parser.add_argument("--compute", type=float, nargs="+", default=[1, 4], help="as multiples of the old default's")
    parser.add_argument("--before", type=Path, help="a checkout of release 0.1.0, to measure the worth against")
    parser.add_argument("--doublings", type=int, default=3, help="of the text that the old default is given")
    parser.add_argument("--sweep", action="store_true", help="also train the neighbours of each choice")
    parser.add_argument("--keys", nargs="+", default=[], help="for every run, such as hardware.precision=bf16")
    parser.add_argument("--out", type=Path, default=Path("bench"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for corpus in options.corpora:
        train, held_out = map(Path, corpus.split(","))
        for kilobytes in options.kilobytes:
            study(Text(train, held_out, kilobytes, options))


if __name__ == "__main__":
    main()
