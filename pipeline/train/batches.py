"""Which tokens each step trains on: a pure function of the seed and the step, so there is no loader state to save."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from data_prep.shards import TokenStream

SHUFFLE_ROUNDS = 6


def shuffled(indices: np.ndarray, count: int, key: Sequence[int]) -> np.ndarray:
    """Where a random permutation of range(count) sends `indices`, without building it: a Feistel network."""
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    low_bits = np.uint64((1 << half) - 1)
    round_keys = np.random.SeedSequence(key).generate_state(SHUFFLE_ROUNDS, np.uint64)
    result = indices.astype(np.uint64)
    todo = np.arange(len(result))
    while len(todo):  # the network permutes a power of four; values past `count` go round again
        left: np.ndarray = result[todo] >> half
        right: np.ndarray = result[todo] & low_bits
        for round_key in round_keys:
            mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 32)) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> (64 - half))
        result[todo] = (left << half) | right
        todo = todo[result[todo] >= count]
    return result.astype(np.int64)


def apportion(rows: int, weights: Sequence[float]) -> np.ndarray:
    """How many of the first `rows` rows each source supplies. No count ever falls as `rows` grows."""
    shares = [Fraction(str(weight)) for weight in weights]
    counts = []
    for index, share in enumerate(shares):
        counts.append(int(rows * share / sum(shares[index:])) if share else 0)
        rows -= counts[-1]
    return np.array(counts)


@dataclass(frozen=True)
class Mixture:
    """How many rows each source has supplied before any step."""

    rows: int  # in a step
    weights: tuple[float, ...]
    decay_weights: tuple[float, ...]
    decay_start: int
    origin_step: int  # where a branch left its parent
    origin_counts: tuple[int, ...]

    def _since_start(self, step: int) -> np.ndarray:
        now, turn = step * self.rows, self.decay_start * self.rows
        late = apportion(max(now, turn), self.decay_weights) - apportion(turn, self.decay_weights)
        return apportion(min(now, turn), self.weights) + late

    def counts(self, step: int) -> np.ndarray:
        return np.array(self.origin_counts) + self._since_start(step) - self._since_start(self.origin_step)


def window_count(stream: TokenStream, context: int) -> int:
    """Windows overlap by one token, so each token but the first is a target once in an epoch."""
    return max(0, len(stream) - 1) // context


@dataclass(frozen=True)
class TextBatches:
    streams: Sequence[TokenStream]
    mixture: Mixture
    context: int
    seed: int

    def windows(self, step: int, rows: range) -> np.ndarray:
        """Those rows of the step's global batch, each of context + 1 ids."""
        before, after = self.mixture.counts(step), self.mixture.counts(step + 1)
        sources = np.repeat(np.arange(len(self.streams)), after - before)[rows]
        draws = np.concatenate([np.arange(*span) for span in zip(before, after, strict=True)])[rows]
        ids = np.empty((len(rows), self.context + 1), np.int64)
        for source in np.unique(sources):
            stream, mine = self.streams[source], np.flatnonzero(sources == source)
            count = window_count(stream, self.context)
            epochs, places = np.divmod(draws[mine], count)
            for epoch in np.unique(epochs):
                # Keyed by the source's length, not its place in the list, which a branch may change.
                picked = shuffled(places[epochs == epoch], count, [self.seed, count, epoch])
                for row, window in zip(mine[epochs == epoch], picked, strict=True):
                    ids[row] = stream.read(window * self.context, self.context + 1)
        return ids
