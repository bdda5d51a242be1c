"""Types and checks for each training stage's keys. conf/ holds their defaults and their help."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from data_prep.chat.examples import ExampleData
from data_prep.config import DataConfig, TokenizerConfig
from data_prep.errors import UserError, require
from pipeline.evaluate.tasks import check_task_keys
from pipeline.model.config import LoraConfig, ModelConfig
from pipeline.model.options import ArchConfig, SizeConfig, model_config
from pipeline.train.config import Auto, OptimConfig, RunConfig, StepsConfig, TrainConfig

REFERENCE_WIDTH = 512
WARMUP_SHARE, MOST_WARMUP_STEPS = 0.05, 100


@dataclass(frozen=True)
class PretrainConfig(RunConfig):
    from_: str | None
    tasks: tuple[str, ...]
    shots: int | None
    limit: int | None
    data: DataConfig
    tokenizer: TokenizerConfig
    arch: ArchConfig
    size: SizeConfig
    optim: OptimConfig
    train: TrainConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.from_ or not self.train.skip_batches, "train.skip_batches is for a branch. Add from=NAME@STEP.")
        check_task_keys(self.tasks, self.shots, self.limit)
        if "auto" not in (self.size.layers, self.size.width):
            model = self.model(self.tokenizer.vocab_size)  # a shape that cannot be built is refused before any work
            if self.train.induction_heads is True and (obstacle := induction_obstacle(model)):
                raise UserError(f"train.induction_heads {obstacle}")

    @property
    def is_open(self) -> bool:
        """Whether the model or the budget waits for the corpus."""
        size = self.size
        return "auto" in (size.layers, size.width, size.tokens, self.tokenizer.vocab_size, self.train.context)

    @property
    def budget(self) -> int:
        """The most tokens that the run can train on, known without the corpus."""
        return self.size.tokens if self.train.tokens == "auto" else self.train.tokens

    def model(self, vocab_size: int) -> ModelConfig:
        return model_config(self.arch, self.size, vocab_size, self.train.context)


def induction_obstacle(model: ModelConfig) -> str | None:
    """train/induction.py takes a head of each layer, and two and a half heads' worth of the residual stream."""
    if model.positions != "rotary" or not model.qk_norm or model.tied_head:
        return "needs rotary positions, QK-norm and an untied head. Use arch=modern, or leave it out."
    if model.layers < 2 or model.heads < 4 or model.head_size % 4:
        return (
            "needs at least 2 layers and 4 heads, of a size that 4 divides. This model has "
            f"size.layers={model.layers} size.heads={model.heads}, of size {model.head_size}. Set those keys."
        )
    return None


@dataclass(frozen=True)
class CheckConfig(PretrainConfig):
    mfu: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.mfu <= 1, f"mfu must be above 0 and at most 1, not {self.mfu}.")


@dataclass(frozen=True)
class PlanConfig(CheckConfig):
    gpu: str | None


@dataclass(frozen=True)
class TuneTrain(StepsConfig):
    epochs: float
    context: int | Auto


@dataclass(frozen=True)
class TuneOptim:
    lr: float | Auto
    auto_lora_lr: float
    auto_full_lr: float
    weight_decay: float
    betas: tuple[float, ...]
    clip: float | None
    warmup_steps: int | Auto
    decay: str
    final_fraction: float

    def __post_init__(self) -> None:
        self.resolved(lora=True, width=REFERENCE_WIDTH, steps=1)  # which checks every value
        self.resolved(lora=False, width=REFERENCE_WIDTH, steps=1)

    def resolved(self, lora: bool, width: int, steps: int) -> OptimConfig:
        """AdamW, at one learning rate for all weights."""
        narrower = REFERENCE_WIDTH / width
        auto = self.auto_lora_lr * narrower**0.5 if lora else self.auto_full_lr * narrower
        lr = float(f"{auto:.2g}") if self.lr == "auto" else self.lr
        warmup = min(round(WARMUP_SHARE * steps), MOST_WARMUP_STEPS)
        return OptimConfig(
            name="adamw",
            lr=lr,
            embedding_lr=lr,
            head_lr=lr,
            gain_lr=lr,
            share_lr=lr,
            weight_decay=self.weight_decay,
            uniform_decay=0.0,
            average=0.0,
            betas=self.betas,
            momentum=0.0,
            clip=self.clip,
            warmup_steps=warmup if self.warmup_steps == "auto" else self.warmup_steps,
            decay=self.decay,
            decay_fraction=1.0,
            final_fraction=self.final_fraction,
        )


@dataclass(frozen=True)
class TuneConfig(RunConfig):
    model: str
    samples: int
    data: Any
    lora: LoraConfig
    optim: TuneOptim
    train: TuneTrain

    def __post_init__(self) -> None:
        super().__post_init__()
        lora = self.lora
        require(self.samples >= 0, "samples cannot be negative.")
        require(lora.rank >= 0, "lora.rank cannot be negative. 0 tunes all weights.")
        require(lora.alpha == "auto" or lora.alpha > 0, f"lora.alpha must be positive, not {lora.alpha}.")
        require(0 <= lora.dropout < 1, f"lora.dropout must be at least 0 and below 1, not {lora.dropout}.")
        require(lora.targets, "lora.targets is empty. Name some layers, or set lora.rank=0 to tune all weights.")


@dataclass(frozen=True)
class ExampleConfig(TuneConfig):
    data: ExampleData
    template: Literal["auto", "plain"] | Path
    template_options: dict[str, bool | str]


@dataclass(frozen=True)
class TextTrain(TuneTrain):
    val_tokens: int | Auto


@dataclass(frozen=True)
class AddTokens:
    add: int

    def __post_init__(self) -> None:
        require(0 <= self.add <= 1 << 18, f"tokenizer.add must be from 0 to 262,144, not {self.add}.")


@dataclass(frozen=True)
class TextConfig(TuneConfig):
    data: DataConfig
    tokenizer: AddTokens
    replay: float | Auto
    train: TextTrain

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.data.decay_weights is None, "In finetune the rate decays throughout. Use data.weights alone.")
        require(self.replay == "auto" or 0 <= self.replay < 1, f"replay must be from 0 to below 1, not {self.replay}.")


@dataclass(frozen=True)
class PreferConfig(ExampleConfig):
    beta: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.beta > 0, f"beta must be positive, not {self.beta}.")


@dataclass(frozen=True)
class RolloutConfig:
    prompts: int
    replies: int
    updates: int
    max_new_tokens: int | Auto
    temperature: float
    batch: int

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            require(value == "auto" or value > 0, f"rollout.{key} must be positive, not {value}.")
        require(self.replies > 1, "rollout.replies must be 2 or more, since a reply is judged against the others.")


@dataclass(frozen=True)
class ReinforceConfig(ExampleConfig):
    reward_model: str | None
    reward_function: str | None
    kl: float
    clip: float
    rollout: RolloutConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.reward_model or self.reward_function,
            "reinforce needs a reward. Add reward_model=RUN or reward_function=FILE.py:NAME.",
        )
        require(self.kl >= 0, "kl cannot be negative.")
        require(self.clip > 0, f"clip must be positive, not {self.clip}.")
        require(
            self.train.tokens == self.train.batch_tokens == "auto",
            "reinforce counts prompts, not tokens. Use train.epochs and rollout.prompts.",
        )
