"""From the size of a corpus and a budget to a shape, a length, learning rates and regularisation.

Only keys that are `auto` are filled in. docs/budget.md says what the constants rest on.
"""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from data_prep.errors import UserError
from pipeline.console import duration, short
from pipeline.distributed.launch import given_place, local_devices
from pipeline.hardware import HardwareConfig, device_name, gpu_count, gpu_present, pick_dtype
from pipeline.model.config import ModelConfig
from pipeline.recipes.config import PretrainConfig, induction_obstacle
from pipeline.train.config import TrainConfig
from pipeline.train.schedule import MIN_AUTO_ROWS, Schedule, auto_rows, best_batch, make_schedule, window_count

T = TypeVar("T")
Affords = Callable[[ModelConfig], int]  # the tokens that a budget pays for

# The layers and widths that size=auto chooses from. Each costs about half as much again as the one before.
SHAPES = (
    (2, 64), (2, 96), (2, 128), (3, 128), (4, 128), (4, 192), (6, 192), (6, 256), (8, 256), (6, 384), (8, 384),
    (8, 512), (10, 512), (10, 640), (12, 768), (16, 768), (14, 1024), (20, 1024), (20, 1280), (20, 1536), (24, 1792),
    (28, 2048), (28, 2560), (32, 3072), (32, 4096),
)  # fmt: skip
TOKENS_PER_PARAMETER = 8  # at least, while the text lasts
ENOUGH_EPOCHS = 7  # from here on, more compute goes into a larger model
MOST_EPOCHS, MOST_PRESET_EPOCHS = 32.0, 4.0
MOST_PARAMETERS_PER_TOKEN = 16
DEFAULT_SECONDS = {"gpu": 600, "cpu": 300}
UNLIMITED_TOKENS = 10**15  # the corpus of a plan that is given none

FORGETTING = 0.5  # the weights remember 1 / (FORGETTING x sqrt(epochs - 1)) epochs
LARGE_MODELS_FORGET = 0.12  # the power of the parameters, from 1M on, by which that memory shortens; at most to half
SHORTEST_MEMORY = 16  # steps
STEPS_PER_EPOCH = 48  # at least, since the memory is a part of an epoch
DROPOUT = 0.1
AVERAGE, AVERAGE_FROM_EPOCHS = 0.1, 6

# A learning rate at width 512, and the power of the width that it follows.
MUON_LR, ADAMW_LR = (0.025, -0.45), (0.0015, -1)
EMBEDDING_LR, HEAD_LR, SHARE_LR = (0.45, -0.25), (0.012, -0.25), (0.04, -0.45)
MOST_BATCH_FACTOR = 2  # by which a batch above or below the best one raises or lowers those rates

# Up to here a model does not find induction heads by itself. Longer runs have not been compared with and without them.
MOST_INDUCTION_TOKENS, LEAST_INDUCTION_HEAD_SIZE = 10**7, 32

UNLISTED_GPU_FLOPS, FP32_SLOWDOWN, CORE_FLOPS = 1e14, 15, 1.2e11
GPU_SECONDS_PER_LAYER = 1.5e-3  # to launch a step's kernels, which is all that a small model waits for


@dataclass(frozen=True)
class Speed:
    """A guess from data sheets, never a measurement, so that the same command on the same machine chooses the same."""

    flops: float  # of all devices together, at their peak
    on_gpu: bool

    @classmethod
    def of(cls, hardware: HardwareConfig) -> "Speed":
        """Of this machine, or of the job that this process is a rank of."""
        # `prepare` needs neither torch nor working GPUs, so it loads the one only for the other, and refuses nothing.
        with suppress(UserError):
            if ("torch" in sys.modules or gpu_present()) and gpu_count(hardware.accelerator):
                import torch

                place, device = given_place(hardware), torch.device("cuda", 0)
                is_fp32 = pick_dtype(hardware.precision, device) == torch.float32
                return cls.of_gpus(device_name(device), place.size if place else local_devices(hardware), is_fp32)
        return cls.of_cpus(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)

    @classmethod
    def of_cpus(cls, cores: int) -> "Speed":
        return cls(CORE_FLOPS * cores**0.7, on_gpu=False)  # small matrices keep few cores busy

    @classmethod
    def of_gpus(cls, name: str, count: int, is_fp32: bool = False) -> "Speed":
        from pipeline.train.cost import listed_gpu  # it loads torch

        listed = listed_gpu(name)
        return cls(count * (listed.flops if listed else UNLISTED_GPU_FLOPS) / (FP32_SLOWDOWN if is_fp32 else 1), True)

    def tokens(self, model: ModelConfig, seconds: float) -> int:
        """That the model trains on in this time. Narrow models use a device badly."""
        share = 0.5 * model.width / (model.width + 256) if self.on_gpu else model.width / (model.width + 96)
        return int(seconds * self.flops * share / flops_per_token(model))

    def hours(self, model: ModelConfig, schedule: Schedule) -> float:
        launching = schedule.steps * model.layers * GPU_SECONDS_PER_LAYER / 3600 if self.on_gpu else 0
        return max(schedule.tokens / self.tokens(model, 3600), launching)


def matrix_parameters(model: ModelConfig) -> int:
    """Those that each token is multiplied by: the blocks' and the head's."""
    attention = 2 * (model.heads + model.kv_heads) * model.head_size
    mlp = (3 if model.activation == "swiglu" else 2) * model.mlp_width
    return model.width * (model.layers * (attention + mlp) + model.vocab_size)


def flops_per_token(model: ModelConfig) -> int:
    return 6 * matrix_parameters(model) + 12 * model.layers * model.heads * model.head_size * model.context


class Choice(NamedTuple):
    config: PretrainConfig  # with no `auto` left that affects learning
    model: ModelConfig
    schedule: Schedule
    most_steps: int  # however fast the hardware proves to be under train.hours
    is_used_up: bool  # the text, so that more time would go unused
    reasons: list[str]


def fill(group: T, **values: Any) -> T:
    """A typed key always wins."""
    return replace(group, **{key: value for key, value in values.items() if getattr(group, key) == "auto"})  # type: ignore[type-var]


def with_vocabulary(config: PretrainConfig, text_tokens: float, speed: Speed) -> PretrainConfig:
    """Fills what preparing needs: the vocabulary, and size.tokens, which is the budget if the text is plentiful."""
    train = config.train
    seconds = DEFAULT_SECONDS["gpu" if speed.on_gpu else "cpu"] if train.hours is None else 3600 * train.hours

    def tokens(vocab_size: int) -> int:
        if train.tokens != "auto":
            return train.tokens
        if config.size.tokens != "auto":
            return config.size.tokens
        if train.epochs is not None and train.hours is None:
            return max(1, int(train.epochs * text_tokens))
        affords = partial(speed.tokens, seconds=seconds)
        return max(1, affords(_with_shape(config, vocab_size, affords).model(vocab_size)))

    distinct = max(1, min(tokens(8192), text_tokens))
    vocab_size = min(max(2 ** round(math.log2(1024 * (distinct / 2e5) ** 0.35)), 1024), 32768)
    tokenizer = fill(config.tokenizer, vocab_size=vocab_size)
    return replace(config, tokenizer=tokenizer, size=fill(config.size, tokens=tokens(tokenizer.vocab_size)))


def choose(config: PretrainConfig, vocab_size: int, sources: Sequence[int], speed: Speed) -> Choice:
    """For a config that has been through `with_vocabulary`. `sources` has the training tokens of each shard set."""
    weights = config.data.weights or (1.0,) * len(sources)
    shares = [weight / sum(weights) for weight in weights]
    # The corpus that would be repeated as often, on average, as the mixture's tokens are.
    distinct = 1 / sum(share**2 / max(tokens, 1) for share, tokens in zip(shares, sources, strict=True))
    is_preset = "auto" not in (config.size.layers, config.size.width)
    affords, typed = _affordable(config, vocab_size, speed), _typed_tokens(config.train, sum(sources))
    if typed is not None and config.train.hours is None:
        affords = None
    config = _with_shape(config, vocab_size, affords, typed, distinct, min(sources))
    model, train = config.model(vocab_size), config.train
    epoch = sum(window_count(tokens, model.context) for tokens in sources) * model.context

    by_preset = is_preset and train.hours is None and config.size.name != "auto"
    train = fill(train, max_repeats=MOST_PRESET_EPOCHS if by_preset else MOST_EPOCHS)
    tokens = most = _typed_tokens(train, epoch) or 0
    if affords is not None and typed is None:
        # In a mixture, small sources may repeat more than that; a preset's budget follows the corpus as a whole.
        most = int(train.max_repeats * (epoch if by_preset else min(epoch, distinct)))
        tokens = min(most, affords(model))
    rows = auto_rows(max(tokens, 1), model.context)
    if tokens > epoch:
        rows = min(rows, 2 ** int(math.log2(max(MIN_AUTO_ROWS, epoch / STEPS_PER_EPOCH / model.context))))
    batch = rows * model.context if train.batch_tokens == "auto" else train.batch_tokens
    is_used_up = typed is None and tokens == most and not by_preset
    tokens = max(1, tokens // batch) * batch
    train = replace(train, tokens=tokens, batch_tokens=batch)
    epochs = [max(1.0, round(tokens * s / max(own, 1), 2)) for s, own in zip(shares, sources, strict=True)]
    chooses_induction = train.induction_heads == "auto"
    train = fill(train, induction_heads=_gains_from_induction(model, tokens))
    config = _regularised(replace(config, train=train), model, shares, epochs)

    schedule = make_schedule(config.train, config.optim, 0)
    reasons = _shape_reasons(config, model, sum(sources), is_preset, is_used_up)
    if not is_preset and typed is None and train.hours is None:
        time = duration(3600 * speed.hours(model, schedule))
        reasons.insert(0, f"Without train.hours the budget is a modest one: this run should take about {time}.")
    if chooses_induction and train.induction_heads:
        reasons.append("This run is too short to learn to copy, so it starts with train.induction_heads=true.")
    if config.optim.uniform_decay or config.train.dropout:
        reasons.append(
            f"Repeated text gets optim.uniform_decay={config.optim.uniform_decay:g} and "
            f"train.dropout={config.train.dropout:g}, so that it is not learned by heart."
        )
    return Choice(config, model, schedule, max(1, most // batch), is_used_up, reasons)


def _typed_tokens(train: TrainConfig, epoch: int) -> int | None:
    if train.tokens != "auto":
        return train.tokens
    return None if train.epochs is None else int(train.epochs * epoch)


def _affordable(config: PretrainConfig, vocab_size: int, speed: Speed) -> Affords | None:
    if config.train.hours is not None:
        return partial(speed.tokens, seconds=3600 * config.train.hours)
    if "auto" not in (config.size.layers, config.size.width):
        return lambda _: config.size.tokens
    usual = _with_shape(config, vocab_size, None, config.size.tokens).model(vocab_size)
    return lambda model: config.size.tokens * flops_per_token(usual) // flops_per_token(model)


def _with_shape(
    config: PretrainConfig,
    vocab_size: int,
    affords: Affords | None,
    tokens: int | None = None,
    distinct: float = math.inf,
    shortest_source: float = math.inf,
) -> PretrainConfig:
    """The largest shape that the corpus can use, and that the budget trains for long enough, or for `tokens`."""

    def suits(candidate: PretrainConfig) -> bool:
        model = candidate.model(vocab_size)
        parameters = matrix_parameters(model)
        enough = TOKENS_PER_PARAMETER * parameters
        if parameters > MOST_PARAMETERS_PER_TOKEN * distinct:
            return False
        if affords is None:
            return (tokens or 0) >= enough
        return affords(model) >= (tokens or min(enough, ENOUGH_EPOCHS * distinct))

    candidates = list(_candidates(config, shortest_source))
    return next((each for each in reversed(candidates[1:]) if suits(each)), candidates[0])


def _candidates(config: PretrainConfig, shortest: float) -> Iterator[PretrainConfig]:
    if "auto" not in (config.size.layers, config.size.width, config.train.context):
        yield config
        return
    refusals = []
    for layers, width in SHAPES:
        size = fill(config.size, layers=layers, width=width)
        context = min(max(2 ** math.ceil(math.log2(size.width)), 64), 2048)
        context = min(context, 2 ** int(math.log2(max(2, min(shortest, 2**20) / 8))))
        if config.train.batch_tokens != "auto":
            context = math.gcd(context, config.train.batch_tokens)
        if config.train.tokens != "auto":
            context = min(context, config.train.tokens)
        try:
            yield replace(config, size=size, train=fill(config.train, context=context))
        except UserError as error:  # as where a typed head count does not divide this width
            refusals.append(error)
    if len(refusals) == len(SHAPES):
        raise refusals[-1]


def _gains_from_induction(model: ModelConfig, tokens: int) -> bool:
    has_room = not induction_obstacle(model) and model.head_size >= LEAST_INDUCTION_HEAD_SIZE
    return has_room and tokens <= MOST_INDUCTION_TOKENS and not model.extras.token_mix  # which finds them at once


def with_rates(config: PretrainConfig, repeated: float = 0.0, oversize: float = 1.0) -> PretrainConfig:
    """`repeated` is the share of the run's tokens that it has seen before. Tables memorise those at high rates.

    `oversize` is the batch over the best one for the budget. Fewer and larger steps must each go further.
    """
    # The rule for repeated text was tuned at its own small batches, so this one fades out there.
    by_batch = min(max(oversize**0.5, 1 / MOST_BATCH_FACTOR), MOST_BATCH_FACTOR) ** (1 - repeated)

    def rate(rule: tuple[float, float], factor: float = 1.0) -> float:
        return float(f"{by_batch * factor * rule[0] * (config.size.width / 512) ** rule[1]:.3g}")

    # A faster embedding would overwrite the directions that the induction heads read before they are put to use.
    embedding_factor = min(1 - 0.85 * repeated, 0.25 if config.train.induction_heads is True else 1)
    optim = fill(
        config.optim,
        lr=rate(MUON_LR if config.optim.name == "muon" else ADAMW_LR),
        embedding_lr=rate(EMBEDDING_LR, embedding_factor),
        head_lr=rate(HEAD_LR, 1.0 if config.arch.tied_head else 1 - 0.65 * repeated),
        share_lr=rate(SHARE_LR),
    )
    return replace(config, optim=optim)


def _regularised(
    config: PretrainConfig, model: ModelConfig, shares: Sequence[float], epochs: Sequence[float]
) -> PretrainConfig:
    """Each source asks for what suits its own repeats, and counts by its share. A single epoch asks for nothing."""

    def mean(of_epochs: Callable[[float], float]) -> float:
        return sum(share * of_epochs(each) for share, each in zip(shares, epochs, strict=True))

    schedule = make_schedule(config.train, config.optim, 0)
    config = with_rates(config, mean(lambda e: 1 - 1 / e), schedule.batch_tokens / best_batch(schedule.tokens))
    forgetting = FORGETTING * min(max(matrix_parameters(model) / 1e6, 1) ** LARGE_MODELS_FORGET, 2)
    shrink_per_step = min(forgetting * mean(lambda e: e * math.sqrt(e - 1)) / schedule.steps, 1 / SHORTEST_MEMORY)
    decay = float(f"{shrink_per_step / config.optim.lr:.2g}") if config.optim.lr else 0.0
    # A model that is small beside its corpus cannot memorise it, and dropout only slows it.
    room = min(1.0, matrix_parameters(model) * mean(lambda e: e) / schedule.tokens / 4)
    dropout = round(DROPOUT * room * mean(lambda e: min(max((e - 4) / 8, 0), 1)), 2)
    average = AVERAGE if mean(lambda e: e >= AVERAGE_FROM_EPOCHS) > 0.5 else 0.0
    return replace(
        config,
        optim=fill(config.optim, uniform_decay=decay, average=average),
        train=fill(config.train, dropout=dropout),
    )


def _shape_reasons(
    config: PretrainConfig, model: ModelConfig, corpus: int, is_preset: bool, is_used_up: bool
) -> list[str]:
    tokens, parameters, reasons = int(config.train.tokens), matrix_parameters(model), []
    if not is_preset:
        reasons.append(
            f"{model.layers} layers of width {model.width} suit {short(corpus)} tokens of text and this budget: "
            f"{tokens / corpus:.3g} epochs, and {tokens / parameters:.3g} tokens for each parameter."
        )
    elif config.size.name != "auto" and parameters > max(2 * tokens, 10**7):
        reasons.append(
            f"warning: {short(tokens)} tokens are too few for size={config.size.name}. "
            "size=auto makes a better model in the same time."
        )
    if is_used_up:
        reasons.append("That uses the text up: more hours would buy nothing, but more text would.")
    return reasons
