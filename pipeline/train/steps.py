"""Put the model, optimizer, data and overseer together, and run the steps that are left."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from data_prep.errors import UserError
from pipeline.console import say, short, table
from pipeline.experiments.checkpoints import Checkpoint, steps_to_keep
from pipeline.experiments.tracker import Tracker
from pipeline.ranks.group import Group
from pipeline.ranks.signals import StopRequest
from pipeline.train.batches import TextBatches, window_count
from pipeline.train.cost import Cost
from pipeline.train.feed import Feed, Share
from pipeline.train.job import Job
from pipeline.train.module import TrainingModule
from pipeline.train.objectives import next_token_loss
from pipeline.train.optimizer import Optimizer
from pipeline.train.overseer import Overseer, Pace
from pipeline.train.parallel import build_model, initialize, weight_pieces
from pipeline.train.saver import Saver, own_share
from pipeline.train.trainer import make_trainer
from pipeline.train.tuning import Tuning, peak_flops, tune
from pipeline.train.validation import Validation


def train_steps(job: Job, group: Group, start: Checkpoint | None, stop: StopRequest, tracker: Tracker | None) -> None:
    schedule, cost = job.schedule, Cost.of(job.model)
    tuning = tune(cost, schedule, job.train, job.hardware, group)
    first = start.manifest["step"] if start else 0
    share = Share(schedule.rows, group.rank, group.size, tuning.micro_batch)
    if tracker is not None:
        say(f"Run {job.run.name}\n{table(_summary(job, cost, tuning, share, group, first, tracker))}")
        tracker.begin()
    try:
        model, sharers = build_model(job.model, tuning, group)
        optimizer = Optimizer(model, schedule, sharers, tuning.dtype, tuning.compiled)
        optimizer.next_step = first
        if start is None:
            initialize(model, job.seed)
        else:
            start.read_into({**weight_pieces(model), **optimizer.pieces()})

        pace = Pace(**start.manifest["state"]["pace"]) if start else Pace(0.0, 0.0, 0)
        peak_rate = group.size * peak_flops(group.device, tuning.dtype) / cost.flops_per_token
        keep = partial(steps_to_keep, last=job.train.keep_checkpoints, decay_start=schedule.decay_start)
        saver = Saver(job.run.checkpoints, group, keep)

        def save(step: int, row: dict[str, Any]) -> None:
            rate = schedule.batch_tokens / pace.step_seconds(step)
            state = {
                "model": asdict(job.model),
                "pace": asdict(pace),
                "speed": {"tokens_per_second": rate, "mfu": rate / peak_rate, "seconds": pace.seconds},
                "validation": {key: value for key, value in row.items() if key.startswith("val_")},
            }
            saver.save(step, own_share({**weight_pieces(model), **optimizer.pieces()}, group, tuning.shards), state)

        validation = Validation(
            job.corpus, job.mixture.weights, schedule.context, job.val_tokens, tuning.micro_batch, group
        )
        validate = partial(validation.run, model)
        overseer = Overseer(schedule, job.train, group, stop, pace, saver, tracker, validate, save, peak_rate)
        batches = TextBatches([s.split("train") for s in job.corpus.sets], job.mixture, schedule.context, job.seed)
        feed = Feed(batches, share, range(first, schedule.steps), group.device)
        module = TrainingModule(model, next_token_loss, optimizer, group, job.seed)
        group.progress()
        make_trainer(group, tuning.shards > 1, overseer).fit(module, feed)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The device ran out of memory at train.micro_batch={tuning.micro_batch}. Lower it, or set "
            "hardware.activation_checkpointing=true or hardware.strategy=fsdp; the run resumes with any of them."
        ) from error
    saver.finish()
    group.progress()


def _summary(
    job: Job, cost: Cost, tuning: Tuning, share: Share, group: Group, first: int, tracker: Tracker
) -> dict[str, str]:
    model, schedule = job.model, job.schedule
    corpus = []
    for shards, rows in zip(job.corpus.sets, job.mixture.counts(schedule.steps), strict=True):
        stream = shards.split("train")
        repeats = rows / max(1, window_count(stream, schedule.context))
        corpus.append(f"{shards.name}: {short(len(stream))} tokens, seen {repeats:.3g} times")
    device = torch.cuda.get_device_name(group.device) if group.device.type == "cuda" else "CPU"
    strategy = "ddp" if tuning.shards == 1 else "fsdp" if tuning.shards == group.size else "hsdp"
    hardware = [
        f"{group.size} x {device}" + (f" under {strategy}" if group.size > 1 else ""),
        "bf16" if tuning.dtype == torch.bfloat16 else "fp32",
        "compiled" if tuning.compiled else "not compiled",
        f"micro-batch {share.passes} x {tuning.micro_batch} rows",
        *["activation checkpointing"] * tuning.recompute,
    ]
    return {
        "model": f"{cost.parameters:,} parameters; {model.layers} layers of width {model.width}, "
        f"vocabulary {model.vocab_size:,}, context {model.context:,}",
        "tokens": f"{short(schedule.tokens)} in {schedule.steps:,} steps of {schedule.batch_tokens:,}"
        + (f"; resuming at step {first:,}" if first else ""),
        "corpus": "; ".join(corpus),
        "devices": ", ".join(hardware),
        "W&B": tracker.wandb.description,
    }
