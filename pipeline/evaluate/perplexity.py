"""Loss, perplexity and bits per byte over documents, in sliding windows that score each token once."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from data_prep.errors import require
from pipeline.evaluate.documents import Document
from pipeline.evaluate.scorer import Scorer, Span

POOL_TOKENS = 2**18  # on each rank; windows are sorted by length within a pool, so that little is padding
T_QUANTILE_TERMS = (1.96, 2.372, 2.823, 2.556, 1.59, 1.405)  # Student's 97.5% point, in powers of 1 / freedom


@dataclass(frozen=True)
class Windows:
    context: int
    stride: int

    @classmethod
    def within(cls, model_context: int, context: int | None, stride: int | None) -> "Windows":
        context = model_context if context is None else context
        require(0 < context <= model_context, f"context must be from 1 to the model's {model_context}, not {context}.")
        stride = max(1, context // 2) if stride is None else stride
        require(0 < stride <= context, f"stride must be from 1 to the context, {context}, not {stride}.")
        return cls(context, stride)

    def over(self, ids: Sequence[int]) -> Iterator[Span]:
        array = np.array(ids)  # whose slices share memory, however much the windows overlap
        start = scored = 0
        while scored < len(ids) - 1:
            end = min(start + self.context, len(ids) - 1)
            yield Span(array[start : end + 1], end - scored)
            start, scored = start + self.stride, end

    def ending(self, ids: Sequence[int], scored: int) -> Iterator[Span]:
        """For the last `scored` tokens alone, with as much before them as fits."""
        end = len(ids)
        while scored:
            count = scored if scored <= self.context else self.stride
            yield Span(ids[max(0, end - self.context - 1) : end], count)
            end, scored = end - count, scored - count


@dataclass(frozen=True)
class Perplexity:
    """Intervals are at 95%, and take the documents as the independent draws; one document gives none."""

    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int
    documents: int
    loss_interval: list[float] | None
    perplexity_interval: list[float] | None
    bits_per_byte_interval: list[float] | None


def document_losses(
    scorer: Scorer,
    documents: Iterable[Document],
    windows: Windows,
    rank: int = 0,
    ranks: int = 1,
    report: Callable[[float, float], None] = lambda tokens, size: None,
) -> np.ndarray:
    """A row for each document: the summed loss of this rank's windows, and all its tokens and bytes.

    `report` is told about how many tokens and bytes are done.
    """
    tables = [np.zeros((0, 3))]
    done = np.zeros(2)
    for pool in _pools(documents, POOL_TOKENS * ranks):
        table = np.array([[0.0, len(document.ids) - 1, document.bytes] for document in pool])
        mine = [(owner, span) for owner, document in enumerate(pool) for span in windows.over(document.ids)][
            rank::ranks
        ]
        size = table[:, 1:].sum(axis=0)
        scores = scorer.score([span for _, span in mine], lambda count: report(*done + size * count / len(mine)))  # noqa: B023 - called at once
        np.subtract.at(table[:, 0], np.array([owner for owner, _ in mine], int), scores[:, 0])
        tables.append(table)
        done += size
    return np.vstack(tables)


def _pools(documents: Iterable[Document], tokens: int) -> Iterator[list[Document]]:
    pool: list[Document] = []
    pooled = 0
    for document in documents:
        pool.append(document)
        if (pooled := pooled + len(document.ids)) >= tokens:
            yield pool
            pool, pooled = [], 0
    if pool:
        yield pool


def summarize(by_rank: Sequence[np.ndarray]) -> Perplexity:
    rows = np.column_stack([sum(each[:, 0] for each in by_rank), by_rank[0][:, 1:]])
    losses, tokens, sizes = rows[rows[:, 1] > 0].T
    require(len(losses), "There is no text to score: every document is empty.")
    loss, loss_interval = _ratio(losses, tokens)
    bits, bits_interval = _ratio(losses / math.log(2), sizes)
    return Perplexity(
        loss=loss,
        perplexity=_exp(loss),
        bits_per_byte=bits,
        tokens=int(tokens.sum()),
        bytes=int(sizes.sum()),
        documents=len(losses),
        loss_interval=loss_interval,
        perplexity_interval=loss_interval and list(map(_exp, loss_interval)),
        bits_per_byte_interval=bits_interval,
    )


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))


def _ratio(tops: np.ndarray, bottoms: np.ndarray) -> tuple[float, list[float] | None]:
    """A ratio of sums, and its interval by the delta method."""
    ratio, count = float(tops.sum() / bottoms.sum()), len(tops)
    if count == 1:
        return ratio, None
    error = np.std(tops - ratio * bottoms, ddof=1) / bottoms.mean() / math.sqrt(count)
    margin = float(error * sum(term / (count - 1) ** power for power, term in enumerate(T_QUANTILE_TERMS)))
    return ratio, [max(0.0, ratio - margin), ratio + margin]
