"""Corpora, settings and read-back for the tests of data preparation."""

import json
import random
from dataclasses import replace
from functools import cache

from data_prep.prepare import prepare
from data_prep.shards import SPLITS
from data_prep.tokenizer import Tokenizer
from tests.helpers import stage_config

AWKWARD = [
    "007", "NA", "null", "2024-01-02", "1e5", "True", " padded ", 'say "hi", then; go\tnow | here', "two\nlines",
    "a\u2028b\x85c", "déjà vu 日本語 🙂", "<|endoftext|> spelled out", "back\\slash", "=1+1", "text",
]  # fmt: skip


def sentences(count, seed=0, words=30, letters="abcdefghij"):
    rng = random.Random(seed)
    vocabulary = ["".join(rng.choices(letters, k=rng.randint(2, 7))) for _ in range(400)]
    return [" ".join(rng.choices(vocabulary, k=words)) + "." for _ in range(count)]


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def saved(path, content):
    """Writes bytes as they are, and a list of texts as JSON lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else jsonl(content))
    return path


@cache
def defaults():
    return stage_config("prepare", "tokenizer.vocab_size=400", "data.workers=1")


def settings(source, clean=None, reuse=None, **data):
    sources = tuple(map(str, source if isinstance(source, list) else [source]))
    config = replace(defaults().data, source=sources, clean=replace(defaults().data.clean, **clean or {}), **data)
    return config, replace(defaults().tokenizer, reuse=reuse and str(reuse))


def prepared(root, source, **keys):
    """The one shard set, or the sets of a mixture."""
    sets = prepare(*settings(source, **keys), root, 10**6).sets
    return sets if keys.get("weights") else sets[0]


def texts_of(shards, *splits):
    tokenizer = Tokenizer.load(shards.tokenizer)
    return [tokenizer.decode(ids[1:]) for split in splits or SPLITS for ids in shards.split(split).documents()]


def content(shards):
    """All that a shard set says, apart from its name."""
    files = {path.name: path.read_bytes() for path in shards.path.glob("*.npy")}
    return files, shards.manifest["splits"], shards.manifest["removed"], shards.manifest["tokenizer"]
