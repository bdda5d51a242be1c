"""The rewrite that compiled blocks get. The rewritten graph runs as it is, without the minutes that Inductor takes."""

import pytest
import torch

from pipeline.model.config import LoraConfig
from pipeline.model.lora import add_adapters
from pipeline.train import parallel
from pipeline.train.cost import Execution
from tests.helpers import logprobs, random_model


def edited(edit):
    model = random_model(layers=1, bias=edit == "bias")
    model.compute_dtype = None if edit == "no cast" else torch.float64  # stands for bf16, without its rounding
    block = model.blocks[0]
    if edit == "a hook on a norm":
        block.mlp_norm.register_forward_hook(lambda _, __, output: output.tanh())
    if edit == "a second reader":
        block.mlp.register_forward_hook(lambda _, inputs, output: output + inputs[0])
    if edit == "a hook on a linear layer":
        block.mlp.up.register_forward_hook(lambda _, __, output: output.tanh())
    if edit == "lora":
        torch.manual_seed(0)
        add_adapters(model, LoraConfig(rank=2, alpha=2, dropout=0.0, targets=("query",)), torch.float32)
    return model


@pytest.mark.parametrize(
    ("edit", "rows", "folded"),
    [
        ("none", 8, 2),
        ("none", 1, 0),
        ("no cast", 8, 0),
        ("recompute", 8, 2),
        ("bias", 8, 2),
        ("a hook on a linear layer", 8, 2),
        ("a hook on a norm", 8, 1),
        ("a second reader", 8, 1),
        ("lora", 8, 0),
    ],
)
def test_norm_weights_are_folded_only_where_the_gradients_stay_the_same(edit, rows, folded, monkeypatch):
    graphs = []
    monkeypatch.setattr("torch._inductor.compile", lambda traced, *_: graphs.append(traced) or traced.forward)
    plain, fast = edited(edit), edited(edit)
    parallel.speed_up(fast, Execution(compiled=True, recompute=edit == "recompute"), torch.device("cpu"))
    fast.kernels, fast.norm = plain.kernels, edited(edit).norm
    tokens = torch.randint(300, (rows, 32), generator=torch.Generator().manual_seed(0))
    losses = [logprobs(model, tokens, tokens.roll(1), summed=True) for model in (plain, fast)]
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    sum(losses).backward()
    for one, other in zip(plain.parameters(), fast.parameters(), strict=True):
        assert not one.requires_grad or (one.grad - other.grad).norm() <= 1e-4 * one.grad.norm()
    (traced,) = graphs
    nodes = [node for part in traced.modules() if hasattr(part, "graph") for node in part.graph.nodes]
    assert sum(node.target is torch.rms_norm and node.args[2] is None for node in nodes) == folded
