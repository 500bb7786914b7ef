import numpy as np

from miniflow.testing import NESTED, Sample, Value, floats, ints, ragged, reference


@reference(
    "sequence_log_softmax",
    Sample(ragged(floats(40), [[1, 36, 3]])),
    Sample(ragged([[900.0], [901.0], [3.0], [-200.0], [0.5], [-1.0], [2.0]], NESTED)),
    Sample(ragged(floats(12, 19), [[1, 0, 11]])),
)
def sequence_log_softmax(x: Value) -> object:
    def log_softmax(scores: np.ndarray) -> np.ndarray:
        if np.all(scores == -np.inf):
            return scores
        shifted = scores - scores.max(axis=0)
        return shifted - np.logaddexp.reduce(shifted)

    return x.map(log_softmax)


@reference(
    "sequence_topk", Sample(ragged(floats(7, 1), NESTED), 2), Sample(ragged(floats(150), [[110, 33, 7]]), 7)
)
def sequence_topk(x: Value, k: int) -> object:
    def best(scores: np.ndarray) -> np.ndarray:
        rising = np.argsort(scores[::-1], axis=0, kind="stable")  # NaN sorts last
        return len(scores) - 1 - rising[::-1][:k]

    return x.map(lambda scores: np.take_along_axis(scores, best(scores), 0)), x.map(best)


@reference(
    "sequence_rank_loss",
    Sample(ragged(floats(40), [[1, 36, 3]]), ragged(ints(40, high=3), [[1, 36, 3]])),
    Sample(ragged(floats(7, 1), NESTED), ints(7, high=4), normalize=True),
    Sample(floats(7), ragged(floats(7, 1))),
)
def sequence_rank_loss(score: Value, label: Value, normalize: bool) -> object:
    lists = score if score.lod else label

    def loss(_: np.ndarray, start: int, stop: int) -> list[float]:
        scores, labels = score.data[start:stop].ravel(), label.data[start:stop].ravel()
        losses = np.logaddexp(0, scores - scores[:, None])[labels[:, None] > labels]
        return [losses.sum() / (max(len(losses), 1) if normalize else 1)]

    return lists.pool(loss, lists.lod[-1][:-1], lists.lod[-1][1:])
