import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference

QUERIES, KEYS = [[2, 19, 1]], [[3, 67, 0]]  # across the edges of a tile and of a block


@reference(
    "sequence_attention",
    Sample(ragged(floats(22, 4), QUERIES), ragged(floats(70, 4), KEYS), ragged(floats(70, 6), KEYS), 2),
    Sample(*(ragged(floats(22, 3), QUERIES) for _ in "qkv"), causal=True, scale=0.7),
)
def sequence_attention(
    q: Value, k: Value, v: Value, num_heads: int, causal: bool, scale: float | None
) -> object:
    def by_head(x: np.ndarray) -> np.ndarray:
        return np.stack(np.split(x, num_heads, axis=1))

    def attend(queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        scores = by_head(queries) @ by_head(keys).mT * (scale or (q.shape[1] / num_heads) ** -0.5)
        if causal:
            scores = np.where(np.tri(len(queries), len(keys), dtype=bool), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=2, keepdims=True, initial=-np.inf))
        return np.hstack(list(weights / weights.sum(axis=2, keepdims=True) @ by_head(values)))

    return q.map(attend, k.sequences, np.split(v.data, k.lod[-1][1:])[:-1])
