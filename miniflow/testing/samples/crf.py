import numpy as np

from miniflow.testing import NESTED, Sample, Value, floats, ints, ragged, reference


@reference(
    "linear_chain_crf",
    Sample(ragged(floats(7, 4)), floats(6, 4), ragged(ints(7, 1, high=4))),
    Sample(ragged(floats(7, 2), NESTED), floats(4, 2) + 100, ragged(ints(7, high=2), NESTED)),
)
def linear_chain_crf(emission: Value, transition: Value, label: Value) -> object:
    start, end, pairs = transition.data[0], transition.data[1], transition.data[2:]

    def cost(scores: np.ndarray, tags: np.ndarray) -> list[float]:
        if not len(scores):
            return [0.0]
        alpha, tags = start + scores[0], tags.ravel()
        for row in scores[1:]:
            alpha = np.logaddexp.reduce(alpha[:, None] + pairs) + row
        path = start[tags[0]] + pairs[tags[:-1], tags[1:]].sum() + end[tags[-1]]
        return [np.logaddexp.reduce(alpha + end) - path - scores[np.arange(len(tags)), tags].sum()]

    return emission.pool(cost, np.split(label.data, emission.lod[-1][1:])[:-1])


@reference(
    "crf_decoding",
    Sample(ragged(floats(7, 4)), floats(6, 4)),
    Sample(ragged(floats(7, 2), NESTED), floats(4, 2), ragged(ints(7, 1, high=2), NESTED)),
)
def crf_decoding(emission: Value, transition: Value, label: Value | None) -> object:
    start, end, pairs = transition.data[0], transition.data[1], transition.data[2:]
    tags = []
    for scores in filter(len, emission.sequences):
        best, pointers = start + scores[0], []
        for row in scores[1:]:
            pointers.append((best[:, None] + pairs).argmax(axis=0))
            best = (best[:, None] + pairs).max(axis=0) + row
        path = [(best + end).argmax()]
        for pointer in reversed(pointers):
            path.append(pointer[path[-1]])
        tags += reversed(path)
    column = np.array(tags, np.int64).reshape(-1, 1)
    return emission.like(column if label is None else (column == label.data.reshape(-1, 1)).astype(np.int64))
