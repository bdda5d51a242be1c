"""The real commands on the CUDA build of torch. The stand-in GPU shows what is launched, but no value and no speed."""

import json
import random

import pytest

# Enough of Python's own sources to fill the vocabulary and a batch.
TEXT = ("data.python_bytes=8e6", "tokenizer.sample_bytes_per_entry=200")
# As on plentiful text. So little of it would otherwise get small batches and dropout.
PLENTY = ("train.dropout=0", "optim.uniform_decay=0")


def launches(step, word=""):
    return sum(count for name, count in step["launch"].items() if word in name)


def assert_steady(steps):
    """After its first steps, a run compiles nothing, and the host waits only for the step before the last."""
    assert steps
    for step in steps:
        assert step["compiled_graphs"] == 0
        assert step["wait"] in ({}, {"event": 1})


def assert_as_estimated(outcome):
    assert outcome.status == 0
    assert not [reason for step in outcome.steps for reason in step["graph_breaks"]]
    (record,) = outcome.root.glob("runs/*/run.json")
    peak = max(step["peak_bytes"] for step in outcome.steps)
    assert json.loads(record.read_text())["tensor_bytes"] == pytest.approx(peak, rel=0.1)


@pytest.fixture(scope="session")
def base(gpu_runner, tmp_path_factory):
    """A model with grouped keys and a long context, from a run that goes through to its end."""
    shape = ("size=125m", "size.layers=8", "size.kv_heads=2", "arch.head_size=64", "train.context=8192")
    budget = ("train.tokens=16384", "train.batch_tokens=8192", "train.val_tokens=8192")
    done = gpu_runner(tmp_path_factory.mktemp("base"), "pretrain", *shape, *budget, *TEXT, "json=true")
    assert done.status == 0
    return json.loads(done.stdout)["model"]


def replies(folder, longest):
    """Examples of up to about `longest` tokens, each with words of its own."""
    rng = random.Random(0)
    words = ["self", "return", "if", "the", "def", "for", "in", "not", "is", "a", "of", "to"]
    lengths = [longest, longest, *(rng.randrange(20, longest // 4) for _ in range(400))]
    rows = [{"prompt": f"number {n}", "response": " ".join(rng.choices(words, k=k))} for n, k in enumerate(lengths)]
    (folder / "replies.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.source={folder / 'replies.jsonl'}"


def test_125m_on_one_h100(on_gpu):
    pauses = ("train.val_steps=4", "train.checkpoint_steps=4")
    done = on_gpu(
        "pretrain", "size=125m", "train.tokens=2.5e9", "train.batch_tokens=524288", *TEXT, *PLENTY, *pauses, steps=7
    )
    assert_as_estimated(done)
    assert "1 x NVIDIA H100 80GB HBM3, bf16, compiled, micro-batch 128 rows, gradient accumulation 4" in done.stderr
    first, *training, paused, after, last = done.steps
    assert first["compiled_graphs"] == 3 + 2 * 3  # the block, the last norm, the loss; Muon's two parts for 3 shapes
    assert paused["compiled_graphs"] == 3  # validation has no gradients
    assert_steady([*training, after, last])
    assert launches(last, "cudnn") == 12 * 4 * 2  # attention, forward and backward, in each layer and micro-batch
    assert launches(last, "triton_for_") <= 4  # Muon applies its 84 updates by shape
    assert launches(last) <= 3500
    assert last["triton_bytes"] <= 560e9
    assert list(done.root.glob("runs/*/compile-cache/*"))


@pytest.mark.parametrize(("ranks", "nodes", "strategy"), [(8, 1, "auto"), (16, 2, "hsdp")])
def test_1b_as_rank_0(ranks, nodes, strategy, on_gpu):
    words = (
        "size=1b",
        "train.tokens=2e10",
        "train.batch_tokens=1048576",
        f"hardware.strategy={strategy}",
        *TEXT,
        *PLENTY,
    )
    done = on_gpu("pretrain", *words, ranks=ranks, nodes=nodes, steps=13)
    assert_as_estimated(done)
    assert f"{ranks} x NVIDIA H100 80GB HBM3 under {strategy.replace('auto', 'ddp')}, bf16, compiled" in done.stderr
    assert done.steps[0]["compiled_graphs"] <= 3 + 2 * 4
    assert not any(step["compiled_graphs"] for step in done.steps[1:])
    assert_steady(done.steps[11:])  # DDP times its first ten steps, and waits for the GPU to do so
    # Gradients cross once in a step, in fp32, however many micro-batches it has.
    sent, whole, matrices = done.steps[-1]["bytes"], 4 * 1_012_489_216, 4 * 878_182_400
    if strategy == "auto":  # a matrix's gradient goes to its owner alone
        assert (sent["reduce"], sent["all-reduce"]) == pytest.approx((matrices, whole - matrices), rel=0.001)
    else:
        assert sent["all-reduce"] == pytest.approx(whole * nodes / ranks, rel=0.001)


@pytest.mark.parametrize(
    ("gpu", "words", "longest", "kernel"),
    [
        ("H100", "hardware.compile=true train.batch_tokens=65536", 2000, "flex_attention"),
        ("4090", "train.context=4096 train.batch_tokens=65536", 4000, "fmha"),
        ("4090", "train.context=8192 train.batch_tokens=131072", 8000, "fmha"),
        ("4090", "train.context=8192 train.batch_tokens=65536 lora.rank=0", 8000, "fmha"),
        ("T4", "hardware.compile=true train.batch_tokens=16384", 2000, "fmha"),
    ],
)
def test_packed_tuning(gpu, words, longest, kernel, base, on_gpu, tmp_path):
    budget = ("train.epochs=20", "train.val_steps=100")
    done = on_gpu("instruct", f"model={base}", replies(tmp_path, longest), *budget, *words.split(), gpu=gpu, steps=5)
    assert_as_estimated(done)
    assert "out of memory" not in done.stderr
    assert_steady(done.steps[2:])  # the second count of targets makes that size a variable
    assert launches(done.steps[-1], kernel) > 0


def test_finetune_samples_for_replay_and_trains_new_rows(base, on_gpu):
    budget = ("train.context=256", "train.batch_tokens=16384", "train.tokens=131072", "train.val_tokens=16384")
    words = (f"model={base}", "tokenizer.add=100", "data.python_bytes=4e6", "train.val_steps=100", *budget)
    done = on_gpu("finetune", *words, gpu="4090", steps=4)
    assert done.status == 0
    assert done.steps[0]["graph"] == {"capture": 1, "replay": 255}
    assert_steady(done.steps[2:])


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_decoding_replays_one_graph(compiled, base, on_gpu):
    tokens = ("min_new_tokens=40", "max_new_tokens=40", "temperature=0")
    done = on_gpu("generate", f"model={base}", "prompt=def main", *tokens, f"hardware.compile={compiled}")
    assert done.status == 0
    (whole,) = done.steps
    assert not whole["graph_breaks"]
    assert whole["compiled_graphs"] == (compiled == "true")
    assert whole["graph"] == {"capture": 1, "replay": 39}


def test_a_run_that_is_out_of_memory_goes_on_with_less(on_gpu):
    words = ("size=125m", "train.tokens=2.5e9", "hardware.compile=false", "existing=restart", *TEXT)
    done = on_gpu("pretrain", *words, gpu="4090", taken_bytes=12 << 30, steps=2)
    assert_as_estimated(done)
    assert "warning: The device ran out of memory with a micro-batch of" in done.stderr
    assert len(done.steps) == 2


def test_7b_on_a_24_gb_card_is_refused_before_any_work(on_gpu, tmp_path):
    done = on_gpu("pretrain", "size=7b", gpu="4090")
    assert done.status == 2
    assert "Use 8 such GPUs under fsdp" in done.stderr
    assert not list(tmp_path.glob("*/*"))


def test_check_runs_all_its_cuda_code_and_fails_a_gpu_that_computes_nothing(on_gpu):
    done = on_gpu("check", "json=true")
    assert done.status == 4
    checks = {each["name"]: each for each in json.loads(done.stdout)["checks"]}
    assert {name for name, each in checks.items() if each["passed"]} == {"compiler", "attention kernel", "memory"}
    assert checks["attention kernel"]["detail"] == "cuDNN attention"
    assert "compiled bf16 at 128 x 1,024 tokens is inf" in checks["loss and gradients"]["detail"]
    assert "FlexAttention is inf" in checks["packed rows"]["detail"]
    assert "CUDA graph are inf" in checks["decoding"]["detail"]
    assert "the loss went from 0.000 to 0.000" in checks["speed"]["detail"]
    assert not [each for each in checks.values() if "Error" in each["detail"]]
