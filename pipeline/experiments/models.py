"""`model=`: a run, one of its checkpoints, a folder or a Hub id."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from data_prep.errors import UserError, require
from data_prep.files import read_json
from data_prep.hub import download_model_files
from data_prep.tokenizer import Tokenizer
from pipeline.config import convert, suggestion
from pipeline.experiments.checkpoints import Checkpoint, folder_for, saved_steps
from pipeline.experiments.run import Run
from pipeline.model.config import ModelConfig

if TYPE_CHECKING:
    from pipeline.model.gpt import GPT

HUB_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
WEIGHT_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelSource:
    folder: Path  # a model folder, or a checkpoint's when `step` is set
    run: Run | None
    step: int | None

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.run.tokenizer if self.run and self.step is not None else self.folder)

    def end_ids(self, tokenizer: Tokenizer) -> set[int]:
        """Every id that ends a generated text."""
        file = self.folder / "generation_config.json"
        named = read_json(file).get("eos_token_id") if file.exists() else None
        return {tokenizer.end_id, *([named] if isinstance(named, int) else named or ())}

    def load(self) -> "GPT":
        """In fp32 on the CPU, in evaluation mode."""
        from pipeline.model.folder import read_model

        return read_model(self.folder) if self.step is None else checkpoint_model(Checkpoint(self.folder))


def find_model(name: str, root: Path) -> ModelSource:
    """Imports no torch, so a mistyped name is reported at once."""
    base, step = re.fullmatch(r"(.*?)(?:@(\d+))?", name, re.DOTALL).groups()  # type: ignore[union-attr]
    run = _find_run(base, root)
    if run is not None:
        steps = saved_steps(run.checkpoints)
        if step is not None:
            require(int(step) in steps, f"Run {run.name} has no checkpoint at step {step}. It has: {steps or 'none'}.")
            return ModelSource(folder_for(run.checkpoints, int(step)), run, int(step))
        latest = f", or use its latest checkpoint, {base}@{steps[-1]}" if steps else ""
        require(run.model.exists(), f"Run {run.name} has not finished. Run its command again to resume it{latest}.")
        return ModelSource(run.model, run, None)
    folder = Path(name).expanduser()
    if os.path.isdir(folder):  # noqa: PTH112 - pathlib raises for an overlong name
        require((folder / "config.json").exists(), f"{name} is not a model folder: it has no config.json.")
        return ModelSource(folder, _run_at(folder.absolute().parent) if folder.name == "model" else None, None)
    names = [run.name for run in Run.all(root)]
    unknown = f"model={name} is not a run under {root.absolute()}, a folder or a Hub id such as openai-community/gpt2."
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.startswith("runs/"):
        return ModelSource(_download(name), None, None)
    raise UserError(f"{unknown} {suggestion(base, names)}" if names else unknown)


def _download(name: str) -> Path:
    folder = download_model_files(name, [*HUB_FILES, "model.safetensors", WEIGHT_INDEX])
    if (folder / WEIGHT_INDEX).exists():
        download_model_files(name, sorted(set(read_json(folder / WEIGHT_INDEX)["weight_map"].values())))
    return folder


def _find_run(name: str, root: Path) -> Run | None:
    if name in [run.name for run in Run.all(root)]:
        return Run(root, name)
    return _run_at(Path(name).expanduser().absolute())


def _run_at(folder: Path) -> Run | None:
    is_run = folder.parent.name == "runs" and os.path.exists(folder / "run.json")  # noqa: PTH110
    return Run(folder.parents[1], folder.name) if is_run else None


def checkpoint_model(checkpoint: Checkpoint) -> "GPT":
    import torch

    from pipeline.model.folder import empty_model

    checkpoint.verify()
    model = empty_model(convert(ModelConfig, checkpoint.manifest["state"]["model"]))
    weights = {name: torch.empty(like.shape) for name, like in model.state_dict().items()}
    checkpoint.read_into({f"model/{name}": (0, tensor) for name, tensor in weights.items()})
    model.load_state_dict(weights, assign=True)
    return model.eval()
