"""Hashes of runs of words, for finding text that is nearly the same: MinHash bands and overlap with evaluation sets."""

import re
import string

import numpy as np
from xxhash import xxh3_64_intdigest

MINHASH_WORDS = 5
BANDS, HASHES_PER_BAND = 14, 8  # FineWeb's: copies that share 75% of their runs are found 77% of the time, 85%: 99%
BLOCK = 2048  # runs hashed at a time, to stay in the processor's cache

# Chinese, Japanese and Thai have no spaces, so each of their characters counts as a word.
UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
WIDE_PUNCTUATION = re.compile("[\u00a0\u00a1\u00ab\u00bb\u00bf\u2000-\u206f\u3000-\u303f\uff01-\uff0f\uff1a-\uff1f]")
PUNCTUATION_TO_SPACE = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))


def _odd_numbers(count: int, seed: int) -> np.ndarray:
    return np.array([xxh3_64_intdigest(str(n).encode(), seed) | 1 for n in range(count)], np.uint64)


MIXER = _odd_numbers(1, seed=0)[0]
PERMUTATIONS = _odd_numbers(BANDS * HASHES_PER_BAND, seed=1).astype(np.uint32)[:, None]
BAND_MIXERS = _odd_numbers(HASHES_PER_BAND, seed=2)


def word_hashes(text: str) -> np.ndarray:
    """Letter case, punctuation and spacing make no difference."""
    if not text.isascii():
        text = UNSPACED.sub(r" \g<0> ", WIDE_PUNCTUATION.sub(" ", text))
    words = text.lower().encode().translate(PUNCTUATION_TO_SPACE).split()
    return np.fromiter(map(xxh3_64_intdigest, words), np.uint64, len(words))


def run_hashes(words: np.ndarray, length: int) -> np.ndarray:
    count = max(len(words) - length + 1, 0)
    hashes = words[:count].copy()
    for offset in range(1, length):
        hashes *= MIXER
        hashes += words[offset : offset + count]
    return hashes


def band_keys(text: str) -> np.ndarray:
    """Near copies very likely agree in one of these keys, and other documents in none."""
    words = word_hashes(text)
    if len(words) < MINHASH_WORDS:  # too short to be nearly the same: only an exact copy matches
        return np.full(BANDS, xxh3_64_intdigest(text.encode()), np.uint64)
    runs = (run_hashes(words, MINHASH_WORDS) >> np.uint64(32)).astype(np.uint32) | np.uint32(1)
    lowest = np.min([(PERMUTATIONS * runs[n : n + BLOCK]).min(axis=1) for n in range(0, len(runs), BLOCK)], axis=0)
    return lowest.astype(np.uint64).reshape(BANDS, HASHES_PER_BAND) @ BAND_MIXERS
