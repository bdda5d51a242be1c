"""What the model will see of a shard set, read back from the shards themselves."""

from itertools import islice, pairwise
from typing import Any

import numpy as np

from data_prep.shards import SPLITS, ShardSet, TokenStream
from data_prep.tokenizer import Tokenizer

PERCENTILES = {"shortest": 0, "10%": 10, "median": 50, "90%": 90, "99%": 99, "longest": 100}
MEASURED_DOCUMENTS = 100_000


def counts(shards: ShardSet) -> dict[str, Any]:
    splits = {name: shards.manifest["splits"][name] for name in SPLITS}
    totals = {key: sum(split[key] for split in splits.values()) for key in ("documents", "tokens", "bytes")}
    return {
        "name": shards.name,
        "path": shards.path,
        **totals,
        "bytes_per_token": totals["bytes"] / totals["tokens"],
        "splits": {name: {key: split[key] for key in totals} for name, split in splits.items()},
        "removed": shards.manifest["removed"],
        "masked": shards.manifest["masked"],
    }


def document_lengths(stream: TokenStream) -> dict[str, int]:
    """In tokens, over the first documents of a large split."""
    lengths = [len(ids) for ids in islice(stream.documents(), MEASURED_DOCUMENTS)]
    return {name: int(np.percentile(lengths, at, method="nearest")) for name, at in PERCENTILES.items()}


def sample_rows(stream: TokenStream, tokenizer: Tokenizer, count: int, tokens: int, seed: int) -> list[str]:
    """Windows at random places, as training draws them."""
    tokens = min(tokens, len(stream))
    starts = np.random.default_rng(seed).integers(len(stream) - tokens + 1, size=count)
    return [tokenizer.decode(stream.read(start, tokens)) for start in starts]


def cut_into_tokens(text: str, tokenizer: Tokenizer) -> list[tuple[str, list[int]]]:
    """Pieces of the text with their ids. A character that takes several tokens is one piece."""
    encoding = tokenizer.literal.encode(text, add_special_tokens=False)
    ids, offsets = encoding.ids, encoding.offsets
    firsts = [n for n in range(len(ids)) if n == 0 or offsets[n][0] >= offsets[n - 1][1]]
    return [(tokenizer.decode(ids[a:b]), ids[a:b]) for a, b in pairwise([*firsts, len(ids)])]


def describe(counted: dict[str, Any]) -> dict[str, str]:
    """The result of `counts` as labelled lines."""
    return {
        **{name: "{tokens:,} tokens in {documents:,} documents".format(**s) for name, s in counted["splits"].items()},
        "text": f"{counted['bytes']:,} bytes, {counted['bytes_per_token']:.2f} for each token",
        "removed": listed(counted["removed"]) or "nothing",
        **({"masked": f"{counted['masked']:,} spans"} if counted["masked"] else {}),
        "shards": str(counted["path"]),
    }


def listed(removed: dict[str, int]) -> str:
    return ", ".join(f"{why.replace('_', ' ')}: {count:,}" for why, count in removed.items() if count)
