"""Which documents are held out: those with the lowest hashes, dealt in turn to validation and test."""

from collections.abc import Iterable

import numpy as np

# Only hashes below this are held out, apart from a tiny corpus's lowest two. The tokenizer never sees any of them.
HELD_OUT_BELOW = 1 << 61
ALWAYS_HELD_OUT = 2
SHARE, SMALL_CORPUS_SHARE, ENOUGH_TOKENS, MAX_TOKENS = 0.005, 0.05, 100_000, 10_000_000


def held_out_tokens(total: int) -> int:
    """For validation, and as many again for test."""
    return int(min(max(total * SHARE, min(total * SMALL_CORPUS_SHARE, ENOUGH_TOKENS)), MAX_TOKENS))


def choose_held_out(rows: Iterable[np.ndarray], total_tokens: int) -> dict[str, np.ndarray]:
    """The hashes of the validation and test documents. Memory holds only the lowest so far."""
    wanted = 2 * held_out_tokens(total_tokens)
    hashes, tokens = np.empty(0, np.uint64), np.empty(0, np.int64)
    ceiling = np.iinfo(np.uint64).max
    for new in rows:
        new = new[new["hash"] <= ceiling]
        if not len(new):
            continue
        hashes, copy_of = np.unique(np.concatenate([hashes, new["hash"]]), return_inverse=True)
        tokens = np.bincount(copy_of, np.concatenate([tokens, new["tokens"]])).astype(np.int64)
        eligible = hashes.searchsorted(np.uint64(HELD_OUT_BELOW))
        enough = min(tokens.cumsum().searchsorted(wanted) + 1, eligible)
        # One more is carried and never held out, so that training always has a document.
        carried = max(int(enough), ALWAYS_HELD_OUT) + 1
        hashes, tokens = hashes[:carried], tokens[:carried]
        if len(hashes) == carried:
            ceiling = hashes[-1]
    return {"val": hashes[:-1:2], "test": hashes[1:-1:2]}
