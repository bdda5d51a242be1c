import gc
import os
from pathlib import Path

# Set before any library reads them. Tests never contact W&B, and xdist already uses every core.
os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ["SLURM_CONF"] = os.devnull  # so that SLURM's commands look for no cluster but the tests' own
os.environ["PYTHONPATH"] = f"{Path(__file__).parent}/site:{os.getenv('PYTHONPATH', '')}".rstrip(":")

import pytest
from hypothesis import settings

from tests.helpers import pretrain, write_corpus

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)


def pytest_collection_finish():
    """Every run ends by collecting garbage, which would search all the libraries that the tests have imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text") / "corpus.jsonl")


@pytest.fixture(scope="session")
def shards(corpus, tmp_path_factory):
    """The corpus, prepared once: pass it as data.source."""
    from pipeline.runs.run import Run

    root = tmp_path_factory.mktemp("prepared")
    pretrain(root, corpus, "name=first", "train.tokens=256")
    return Run(root, "first").corpus().sets[0].path
