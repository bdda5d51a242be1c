import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.model import loss
from pipeline.model.attention import Kernels, alibi_slopes, make_layout
from pipeline.model.cache import Cache
from pipeline.model.config import Extras
from pipeline.model.folder import empty_model
from pipeline.model.gpt import GPT
from tests.helpers import MODERN, logprobs, random_model, stage_config

VARIANTS = {
    "modern": {},
    "gpt2": {"positions": "learned", "norm": "layernorm", "activation": "gelu", "bias": True, "tied_head": True},
    "alibi-gqa": {"positions": "alibi", "kv_heads": 2, "activation": "relu", "qk_norm": False},
    "mqa": {"kv_heads": 1, "activation": "relu2"},
    "extras": {"extras": Extras(True, True, True, True), "kv_heads": 2},
}
variants = pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
TOKENS = torch.randint(300, (2, 20), generator=torch.Generator().manual_seed(1))


@variants
def test_no_position_sees_a_later_one(changes):
    model = random_model(**changes)
    plain = model(TOKENS)
    for position in (1, 7, 19):
        changed = TOKENS.clone()
        changed[:, position] = (changed[:, position] + 1) % 300
        moved = (model(changed) - plain).abs().amax(dim=(0, 2))
        assert moved[:position].max() == 0
        assert moved[position:].min() > 1e-4


@variants
def test_a_cache_gives_the_plain_logits(changes):
    model, cache = random_model(**changes), Cache(20)
    with torch.no_grad():
        pieces = [model(part, cache=cache) for part in TOKENS.split([5, 1, 3, 1, 10], dim=1)]
        torch.testing.assert_close(torch.cat(pieces, dim=1), model(TOKENS), atol=1e-4, rtol=1e-4)


@variants
def test_sequences_in_one_row_do_not_see_each_other(changes):
    model = random_model(**changes)
    positions = torch.cat([torch.arange(8), torch.arange(12)])[None]
    apart = torch.cat([model(TOKENS[:, :8]), model(TOKENS[:, 8:])], dim=1)
    torch.testing.assert_close(model(TOKENS, positions=positions), apart, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_equals_the_mask():
    model = random_model(positions="alibi", kv_heads=2, head_size=16)
    positions = torch.cat([torch.arange(8), torch.arange(12)])[None]
    with torch.no_grad():
        masked = [model(TOKENS), model(TOKENS, positions=positions)]
        model.kernels = Kernels(flex=True)
        assert make_layout(model.config, TOKENS, None, None, torch.float32, model.kernels).block_mask is not None
        flexed = [model(TOKENS), model(TOKENS, positions=positions)]
    torch.testing.assert_close(flexed, masked, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("heads", [1, 6, 8, 12])
def test_alibi_slopes_are_those_of_bloom(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    theirs = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    torch.testing.assert_close(alibi_slopes(heads, torch.device("cpu")), theirs)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("as_compiled", [False, True])
def test_the_chunked_loss_is_cross_entropy(tied, as_compiled, monkeypatch):
    monkeypatch.setattr(loss, "chunk_size", lambda *_, **__: 64)
    model = random_model(tied_head=tied)
    if as_compiled:
        model.kernels = Kernels(loss=torch.compile(loss.chunk_logprobs, backend="eager", fullgraph=True))
    tokens = torch.randint(300, (5, 30), generator=torch.Generator().manual_seed(2))
    targets = tokens.roll(1).masked_fill(tokens % 3 == 0, loss.NO_TARGET)
    expected = F.cross_entropy(model(tokens).mT, targets, reduction="none")
    torch.testing.assert_close(-logprobs(model, tokens, targets), expected)
    gradients = torch.autograd.grad(-logprobs(model, tokens, targets, summed=True) / 7, model.parameters())
    torch.testing.assert_close(
        gradients, torch.autograd.grad(expected.sum() / 7, model.parameters()), atol=1e-4, rtol=1e-4
    )


class SoftCapped(GPT):
    def logits(self, hidden):
        return 3 * torch.tanh(super().logits(hidden) / 3)


@pytest.mark.parametrize("edit", ["none", "soft cap", "bias"])
def test_the_loss_follows_the_logits_whatever_was_done_to_them(edit, monkeypatch):
    monkeypatch.setattr(loss, "chunk_size", lambda *_, **__: 64)
    model, generator = random_model(), torch.Generator().manual_seed(2)
    if edit == "soft cap":
        model.__class__ = SoftCapped
    if edit == "bias":
        model.head.bias = torch.nn.Parameter(torch.randn(300, generator=generator))
    tokens, weights = torch.randint(300, (5, 30), generator=generator), torch.randn(5, 30, generator=generator)
    targets = tokens.roll(1).masked_fill(tokens % 3 == 0, loss.NO_TARGET)
    ours = logprobs(model, tokens, targets, temperature=0.7)
    plain = -F.cross_entropy(model(tokens).mT / 0.7, targets, reduction="none")
    assert ("Fused" in ours.grad_fn.name()) == (edit == "none")
    torch.testing.assert_close(ours, plain)
    gradients = (torch.autograd.grad((each * weights).sum(), model.parameters()) for each in (ours, plain))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@variants
def test_a_new_model_s_blocks_are_the_identity_and_its_guess_is_uniform(changes):
    torch.manual_seed(0)
    model = GPT(replace(MODERN, **changes))
    hidden, model.blocks = model.hidden_states(TOKENS), torch.nn.ModuleList()
    assert torch.equal(hidden, model.hidden_states(TOKENS))
    assert -logprobs(model, TOKENS, TOKENS.roll(1)).mean().item() == pytest.approx(math.log(300), abs=0.05)


def test_the_loss_never_holds_all_logits():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, tokens = random_model(vocab_size=8000), torch.zeros(128, 32, dtype=torch.int64)
    with Largest() as largest:
        logprobs(model, tokens, tokens, summed=True).backward()
    assert 8000 <= largest.size <= tokens.numel() * 8000 / 8


def test_rotary_tables_stay_fp32_in_a_bf16_run():
    config = replace(MODERN, context=2048)
    cos, sin = make_layout(config, torch.zeros(1, 2048), None, None, torch.bfloat16, Kernels()).rotation
    angles = torch.tensor([256, 257, 2047.0]).double()[:, None] * 10_000 ** -(torch.arange(0, 8, 2).double() / 8)
    assert cos.dtype == sin.dtype == torch.float32
    torch.testing.assert_close(cos[0, [256, 257, 2047], 0].double(), angles.cos().repeat(1, 2), atol=1e-4, rtol=0)


@variants
def test_bf16_reaches_every_matmul_and_leaves_gradients_fp32(changes):
    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.__name__.startswith(("mm", "addmm", "bmm", "_scaled_dot")) and args[0].numel():
                seen.add(args[1].dtype)
            return function(*args, **kwargs or {})

    model, seen = random_model(**changes), set()
    exact = logprobs(model, TOKENS, TOKENS, summed=True)
    model.compute_dtype = torch.bfloat16
    with Dtypes():
        rounded = logprobs(model, TOKENS, TOKENS, summed=True)
        rounded.backward()
    assert seen == {torch.bfloat16}
    assert {weight.grad.dtype for weight in model.parameters()} == {torch.float32}
    assert rounded.item() == pytest.approx(exact.item(), rel=0.02)


@pytest.mark.parametrize("norm", ["rmsnorm", "layernorm"])
def test_norms_work_in_fp32_and_return_their_input_dtype(norm):
    """Without autocast, whose rule for norms differs between devices."""
    layer, x = random_model(norm=norm).norm, torch.randn(2, 8, 32).bfloat16()
    assert layer(x).dtype == torch.bfloat16
    assert torch.equal(layer(x), layer(x.float()).bfloat16())


def test_cudnn_attention_is_for_fixed_unmasked_shapes_only():
    def cudnn(positions=None, cache=None, allowed=True):
        return make_layout(MODERN, TOKENS, positions, cache, torch.float32, Kernels(cudnn=allowed)).cudnn

    assert cudnn()
    assert not any([cudnn(allowed=False), cudnn(positions=torch.arange(20)[None]), cudnn(cache=Cache(20))])


def parameters(*words):
    config = stage_config("pretrain", *words)
    return sum(weight.numel() for weight in empty_model(config.model(config.tokenizer.vocab_size)).parameters())


def test_gpt2_has_its_published_size():
    assert parameters("arch=gpt2", "size=125m", "tokenizer.vocab_size=50257") == 124_439_808


@pytest.mark.parametrize(("size", "named"), [("125m", 125e6), ("350m", 350e6), ("1b", 1e9), ("7b", 7e9)])
def test_sizes_are_near_their_names(size, named):
    assert parameters(f"size={size}") == pytest.approx(named, rel=0.1)
