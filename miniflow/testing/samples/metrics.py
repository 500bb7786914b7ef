from collections.abc import Callable
from math import comb

import numpy as np

from miniflow.testing import NESTED, Sample, Value, floats, ints, ragged, reference

LISTS = [[1, 76, 3]]
GRADED = Sample(ragged(floats(80).round(1), LISTS), ragged(ints(80, high=4).astype(float), LISTS))
BINARY = ragged([[1.0], [1], [0], [2], [2], [2], [3]], NESTED), [1.0, 0, 0, 0, 1, 1, 0]


def _each_list(measure: Callable[..., float], score: Value, label: Value) -> object:
    def of_list(rows: np.ndarray) -> list[float]:
        return [np.nan if np.isnan(rows).any() else measure(*rows.T)]

    both = np.column_stack([score.data.ravel(), label.data.ravel()]).view(Value)
    both.lod = score.lod or label.lod
    return both.pool(of_list)


@reference("ndcg", GRADED, Sample(*BINARY, 2))
def ndcg(score: Value, label: Value, k: int | None) -> object:
    def measure(scores: np.ndarray, labels: np.ndarray) -> float:
        if not (labels > 0).any():
            return 0
        gains = np.maximum(2 ** (labels - labels.max()) - 2 ** -labels.max(), 0)
        shared = np.array([gains[scores == own].mean() for own in np.sort(scores)[::-1][:k]])
        discounts = 1 / np.log2(np.arange(len(shared)) + 2)
        return shared @ discounts / (np.sort(gains)[::-1][:k] @ discounts)

    return _each_list(measure, score, label)


@reference("reciprocal_rank", GRADED, Sample(*BINARY))
def reciprocal_rank(score: Value, label: Value) -> object:
    def measure(scores: np.ndarray, labels: np.ndarray) -> float:
        if not (labels > 0).any():
            return 0
        best = scores[labels > 0].max()
        above, tied, hits = (scores > best).sum(), (scores == best).sum(), (labels[scores == best] > 0).sum()
        return sum(comb(tied - n, hits - 1) / comb(tied, hits) / (above + n) for n in range(1, tied + 1))

    return _each_list(measure, score, label)


@reference("auc", GRADED, Sample(*BINARY))
def auc(score: Value, label: Value) -> object:
    def measure(scores: np.ndarray, labels: np.ndarray) -> float:
        hits, misses = scores[labels > 0, None], scores[labels <= 0]
        return np.mean((hits > misses) + (hits == misses) / 2) if hits.size and misses.size else 0.5

    return _each_list(measure, score, label)
