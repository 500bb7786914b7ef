"""How a ranking is judged, and the baseline to beat."""

import numpy as np

import miniflow as mf
from miniflow import layers as L


def mean_reciprocal_rank(scores: np.ndarray) -> float:
    """Row i scores every document for query i, whose answer is document i."""
    lists = map(mf.LoDTensor.from_sequences, (scores, np.eye(len(scores), scores.shape[1], dtype=np.bool_)))
    return float(np.mean(mf.evaluate(L.reciprocal_rank, *lists)))


def bm25(queries: mf.LoDTensor, documents: mf.LoDTensor, k1: float = 1.2, b: float = 0.75) -> np.ndarray:
    """The Okapi BM25 score of every query with every document."""
    asked = np.unique(queries.data)
    counts, lengths = _counts(documents, asked), np.diff(documents.lod[0])[:, None]
    holders = np.count_nonzero(counts, axis=0)
    rarity = np.log1p((len(documents) - holders + 0.5) / (holders + 0.5))
    saturated = counts * (k1 + 1) / (counts + k1 * (1 - b + b * lengths / lengths.mean()))
    return _counts(queries, asked) @ (rarity * saturated).T


def _counts(texts: mf.LoDTensor, ids: np.ndarray) -> np.ndarray:
    """How often each text holds each of `ids`."""
    size = ids.max() + 1
    return np.array([np.bincount(text, minlength=size)[ids] for text in texts])
