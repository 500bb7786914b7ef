from typing import Any

import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference

QUERIES, KEYS = [[2, 11, 1]], [[3, 17, 0]]


@reference(
    "sequence_attention",
    Sample(ragged(floats(14, 4), QUERIES), ragged(floats(20, 4), KEYS), ragged(floats(20, 6), KEYS), 2),
    Sample(
        *(ragged(floats(14, width), QUERIES) for width in (6, 3, 2)),
        num_heads=2,
        causal=True,
        scale=0.7,
        num_kv_heads=1,
        window=5,
    ),
)
def sequence_attention(
    q: Value, k: Value, v: Value, seed: Value | None, num_heads: int, **attrs: Any
) -> object:
    """Without dropout."""
    kv_heads, scale = attrs["num_kv_heads"] or num_heads, attrs["scale"] or (q.shape[1] / num_heads) ** -0.5

    def by_head(x: np.ndarray, heads: int) -> np.ndarray:
        return np.stack(np.split(x, heads, axis=1)).repeat(num_heads // heads, axis=0)

    def attend(queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        back = np.arange(len(queries))[:, None] - np.arange(len(keys))
        seen = (abs(back) < (attrs["window"] or np.inf)) & ((back >= 0) | (not attrs["causal"]))
        scores = np.where(seen, by_head(queries, num_heads) @ by_head(keys, kv_heads).mT * scale, -np.inf)
        weights = np.where(seen, np.exp(scores - scores.max(axis=2, keepdims=True, initial=-np.inf)), 0)
        weights = np.where(seen, weights / weights.sum(axis=2, keepdims=True), 0)
        return np.hstack(list(weights @ by_head(values, kv_heads)))

    return q.map(attend, k.sequences, np.split(v.data, k.lod[-1][1:])[:-1])
