"""One rank's part in a run: claim the folder, resume or start, train, and leave a model."""

import math
import shutil
from contextlib import ExitStack
from typing import Any

from data_prep.errors import require
from data_prep.files import atomic_file, atomic_folder, write_text
from data_prep.tokenizer import Tokenizer
from pipeline.console import say
from pipeline.experiments.checkpoints import Checkpoint, folder_for
from pipeline.experiments.identity import claim
from pipeline.experiments.models import checkpoint_model, find_model
from pipeline.experiments.summary import model_card
from pipeline.experiments.tracker import Tracker
from pipeline.generate.sample import sample_text
from pipeline.model.folder import write_model
from pipeline.ranks import signals
from pipeline.ranks.group import Group
from pipeline.train.job import Job
from pipeline.train.saver import newest_whole

SAMPLE_TOKENS = 128


def fit(job: Job, group: Group) -> dict[str, Any] | None:
    with ExitStack() as held:
        stop = held.enter_context(signals.deferred())
        if result := group.on_lead(lambda: _open(job, held)):
            return result
        checkpoint = newest_whole(job.run.checkpoints, group)
        if checkpoint is None and job.origin is not None:
            checkpoint = group.on_lead(lambda: _copy_origin(job))
        start = checkpoint.manifest["step"] if checkpoint else 0
        tracker = Tracker(job.run, job.wandb, start, job.schedule.steps) if group.is_lead else None
        if tracker is not None:
            held.push(lambda kind, error, trace: tracker.close(error))
        if start < job.schedule.steps:
            from pipeline.train.steps import train_steps  # Lightning takes seconds, which a finished run need not pay

            train_steps(job, group, checkpoint, stop, tracker)
        return group.on_lead(lambda: _finish(job, tracker) if tracker else None)


def _open(job: Job, held: ExitStack) -> dict[str, Any] | None:
    """The stored result, if the run has finished."""
    run = job.run
    held.enter_context(run.locked())
    if job.origin is not None and not run.exists():
        find_model(job.origin, run.root)  # a mistyped step must leave no run behind
    claim(run, job.existing, job.values, job.record)
    if run.record().get("result") and run.model.exists():
        say(f"Run {run.name} has already finished.")
        return _result(job)
    run.update(result=None)
    with atomic_folder(run.checkpoints / ".probe"):  # find out now, not at the first save
        pass
    (run.checkpoints / ".probe").rmdir()
    if not run.tokenizer.exists():
        with atomic_folder(run.tokenizer) as folder:
            Tokenizer.load(job.corpus.tokenizer).save(folder)
    return None


def _copy_origin(job: Job) -> Checkpoint:
    """A branch takes its own copy, since its parent may prune the checkpoint."""
    assert job.origin is not None
    source = find_model(job.origin, job.run.root)
    require(source.run, f"from={job.origin} is not a checkpoint of a run.")
    assert source.run is not None
    Checkpoint(source.folder).verify()
    with atomic_file(job.run.metrics) as file:
        file.write(source.run.metrics.read_bytes())
    copy = job.run.checkpoints / source.folder.name
    with atomic_folder(copy) as folder:
        shutil.copytree(source.folder, folder, dirs_exist_ok=True)
    return Checkpoint(copy)


def _finish(job: Job, tracker: Tracker) -> dict[str, Any]:
    """Made from the last checkpoint, so it needs no other rank and can be repeated after a kill."""
    run, schedule = job.run, job.schedule
    checkpoint = Checkpoint(folder_for(run.checkpoints, schedule.steps))
    state = checkpoint.manifest["state"]
    model, tokenizer = checkpoint_model(checkpoint), Tokenizer.load(run.tokenizer)
    result = {
        "steps": schedule.steps,
        "tokens": schedule.tokens,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        **state["validation"],
        "val_perplexity": math.exp(min(state["validation"]["val_loss"], 700)),
        **state["speed"],
        "sample": sample_text(model, tokenizer, SAMPLE_TOKENS, job.seed),
    }
    with atomic_folder(run.model) as folder:
        write_model(folder, job.model, model.state_dict(), tokenizer)
        write_text(folder / "README.md", model_card(run.name, job.model, result))
    tracker.wandb.summarize(result)
    run.update(result=result)
    return _result(job)


def _result(job: Job) -> dict[str, Any]:
    return {"name": job.run.name, "model": str(job.run.model), **job.run.record()["result"]}
