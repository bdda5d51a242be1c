"""The peers' own models and training recipes. This runs in their environment."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.race.setting import Setting
from pipeline.model.config import ModelConfig

WARMUP_SHARE = 0.1  # AdamW ends lower with this than with a few steps


@dataclass
class Peer:
    model: torch.nn.Module
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # the mean over targets that are not -100
    update: Callable[[int], None]  # clips if the recipe does, sets the step's rates, and steps the optimizer


def adamw_recipe(model: torch.nn.Module, logits: Callable, setting: Setting, rate: float) -> Peer:
    """Warm-up, then cosine decay. The loss is compiled along with the model, which is faster than either's default."""
    model.to(setting.device)
    weights = list(model.parameters())
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": 0.1},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    warmup = math.ceil(WARMUP_SHARE * setting.steps)

    @torch.compile(dynamic=False)
    def loss(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(setting.device, torch.bfloat16, enabled=setting.precision == "bf16"):
            return torch.nn.functional.cross_entropy(logits(tokens).flatten(0, 1).float(), targets.flatten())

    def update(step: int) -> None:
        cosine = (1 + math.cos(math.pi * max(0, step - warmup) / max(1, setting.steps - warmup))) / 2
        for group in groups:
            group["lr"] = rate * min(1, (step + 1) / warmup) * (0.05 + 0.95 * cosine)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    return Peer(model, loss, update)


def litgpt(setting: Setting, shape: ModelConfig, rate: float) -> Peer:
    """litgpt's model and initialisation, in the shape of Qwen3 that our default has."""
    from lightning import Fabric
    from litgpt import GPT, Config
    from litgpt.pretrain import initialize_weights

    config = Config(
        block_size=shape.context,
        vocab_size=shape.vocab_size,
        padding_multiple=64,
        n_layer=shape.layers,
        n_embd=shape.width,
        n_head=shape.heads,
        n_query_groups=shape.kv_heads,
        intermediate_size=shape.mlp_width,
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_qk=True,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    model = GPT(config)
    initialize_weights(Fabric(accelerator="cpu"), model, shape.layers, shape.width)
    return adamw_recipe(model, model, setting, rate)


def gpt2_recipe(setting: Setting, shape: ModelConfig, rate: float) -> Peer:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=-(-shape.vocab_size // 64) * 64,
        n_positions=shape.context,
        n_layer=shape.layers,
        n_embd=shape.width,
        n_head=shape.width // 64,
        activation_function="gelu_pytorch_tanh",
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config)
    return adamw_recipe(model, lambda tokens: model(tokens).logits, setting, rate)


PEERS = {"litgpt": litgpt, "gpt2-recipe": gpt2_recipe}
