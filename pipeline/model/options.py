"""What `arch=` and `size=` say, checked and combined into a ModelConfig."""

from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Literal, get_args, get_origin

from data_prep.config import ChosenInt
from data_prep.errors import require
from pipeline.config import declared_in

from .config import Activation, Extras, ModelConfig, NormKind, Positions, WrappedConfig

SMALL_HEAD = 32
LIMITS = {"layers": 1024, "width": 65536}  # far past any real model; even to describe a larger one takes long


@dataclass(frozen=True)
@declared_in("arch/base.yaml")
class ArchConfig:
    name: str
    positions: Positions
    rotary_base: float
    norm: NormKind
    norm_eps: float
    activation: Activation
    head_size: int
    qk_norm: bool
    bias: bool
    dropout: float
    tied_head: bool
    extras: Extras

    def __post_init__(self) -> None:
        require(0 <= self.dropout < 1, f"arch.dropout must be at least 0 and below 1, not {self.dropout}.")
        for key in ("rotary_base", "norm_eps", "head_size"):
            require(getattr(self, key) > 0, f"arch.{key} must be positive, not {getattr(self, key)}.")


@dataclass(frozen=True)
class SizeConfig:
    name: str
    layers: ChosenInt
    width: ChosenInt
    heads: int | Literal["auto"]
    kv_heads: int | Literal["auto"]
    mlp_width: int | Literal["auto"]
    tokens: ChosenInt

    def __post_init__(self) -> None:
        for key in ("layers", "width", "heads", "kv_heads", "mlp_width", "tokens"):
            value = getattr(self, key)
            require(value == "auto" or value > 0, f"size.{key} must be positive, not {value}.")
        for key, most in LIMITS.items():
            if (value := getattr(self, key)) != "auto":
                require(value <= most, f"size.{key} can be at most {most:,}, not {value:,}.")


def model_config(arch: ArchConfig, size: SizeConfig, vocab_size: int, context: int) -> ModelConfig:
    width = size.width
    divisors = [count for count in range(1, width + 1) if width % count == 0]
    heads = size.heads
    if heads == "auto":
        aim = min(arch.head_size, max(SMALL_HEAD, width // 4))  # several small heads beat a single large one
        if size.kv_heads != "auto" and width // aim % size.kv_heads:
            aim = arch.head_size
        heads = min(divisors, key=lambda count: (width // count % 2, abs(width // count - aim)))
    nearest = min(divisors, key=lambda count: abs(count - heads))
    require(width % heads == 0, f"size.heads={heads} does not divide size.width={width}. Try size.heads={nearest}.")
    require(
        arch.positions != "rotary" or width // heads % 2 == 0,
        f"Rotary positions need an even head size, but size.width={width} over {heads} heads is {width // heads}.",
    )
    kv_heads = heads if size.kv_heads == "auto" else size.kv_heads
    require(heads % kv_heads == 0, f"size.kv_heads={kv_heads} must divide the number of heads, {heads}.")
    mlp_width = size.mlp_width
    if mlp_width == "auto":
        # SwiGLU has three matrices, so two thirds of the width keeps the parameter count.
        mlp_width = 64 * max(1, round(width * 8 / 3 / 64)) if arch.activation == "swiglu" else 4 * width
    # Every `arch` key reaches the model, as a field or as an option, so none can be dropped on the way.
    typed = {key: value for key, value in vars(arch).items() if key not in ("name", "head_size")}
    known = {field.name for field in fields(ModelConfig)}
    return ModelConfig(
        vocab_size=vocab_size,
        context=context,
        layers=size.layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_size=width // heads,
        mlp_width=mlp_width,
        options={key: value for key, value in typed.items() if key not in known},
        **{key: value for key, value in typed.items() if key in known},
    )


def options_off() -> dict[str, Any]:
    """For each key that only conf/arch/base.yaml declares, the value that does nothing: false, or else its default."""
    declared: dict[str, Any] = ArchConfig.DECLARED  # type: ignore[attr-defined]
    return {key: False if isinstance(default, bool) else default for key, default in declared.items()}


def with_options(stored: ModelConfig) -> ModelConfig:
    """A stored model's config, for the present code. It lacks the options added since, and so has them off."""
    return replace(stored, options=options_off() | stored.options)


def stored_config(stored: dict[str, Any]) -> ModelConfig:
    """The reverse of `ModelConfig.to_plain`, which other code may have written. What this code lacks is named."""
    if "source" in stored:
        return WrappedConfig.from_plain(stored)
    off = {field.name: False for field in fields(Extras)}
    known = {field.name: field for field in fields(ModelConfig)}
    options, extras = stored.get("options", {}), stored["extras"]
    unknown = [f"{key}={value}" for key, value in stored.items() if key not in known]
    unknown += [f"{key}={value}" for key, value in options.items() if key not in options_off()]
    unknown += [f"extras.{key}={value}" for key, value in extras.items() if key not in off and value]
    for key, field in known.items():
        has_default = field.default is not MISSING or field.default_factory is not MISSING
        require(key in stored or has_default, f"it has no {key}. Restore it, or give ModelConfig.{key} a default.")
        if get_origin(field.type) is Literal and key in stored and stored[key] not in get_args(field.type):
            unknown.append(f"{key}={stored[key]}")
    require(
        not unknown,
        f"it was trained with arch.{', arch.'.join(unknown)}, which this code lacks. Use the code that trained it.",
    )
    return with_options(ModelConfig.from_plain(stored | {"extras": {key: extras.get(key, False) for key in off}}))
