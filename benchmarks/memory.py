"""`plan`'s memory against the peak that a short real run logs: python -m benchmarks.memory ["key=value ..." ...]

On a GPU that is torch's peak of allocated tensors. On a CPU it is the peak resident size of rank 0's process.
Each run has two passes in a step, and validates and saves before its last step.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.helpers import command, metrics

SETTINGS = (
    "size=tiny train.micro_batch=8 train.batch_tokens=4096",
    "size=125m train.micro_batch=1 train.batch_tokens=2048",
)
STEPS = 3


def result_of(*words: str) -> dict[str, Any]:
    done = command(*words, "json=true")
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def compare(setting: str, root: Path, name: str) -> str:
    words = [f"root={root}", f"name={name}", "wandb.mode=disabled", "data.python_bytes=8e6", *setting.split()]
    step = result_of("plan", *words)["batch_tokens"]
    words += [f"train.tokens={STEPS * step}", f"train.val_tokens={step}", f"train.val_steps={STEPS - 1}"]
    result_of("prepare", *words)  # in a process of its own, so that its memory does not count
    planned = result_of("plan", *words)
    trained = result_of("pretrain", *words, "train.checkpoint_steps=1")
    assert trained["parameters"] == planned["parameters"], "the corpus is too small to fill the vocabulary"
    expected, peak = planned["memory_bytes"], max(row["memory_bytes"] for row in metrics(root, name))
    sizes = f"{expected / 2**20:,.0f} | {peak / 2**20:,.0f} | {expected / peak - 1:+.1%}"
    return f"| {setting} | {planned['device']} | {sizes} |"


def main() -> None:
    print("| keys | device | planned, MiB | measured, MiB | error |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        for number, setting in enumerate(sys.argv[1:] or SETTINGS):
            print(compare(setting, Path(root), f"trial{number}"), flush=True)


if __name__ == "__main__":
    main()
