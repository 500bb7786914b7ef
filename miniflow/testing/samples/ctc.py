from itertools import groupby

import numpy as np

from miniflow.core.tensor import LoDTensor
from miniflow.testing import NESTED, Sample, Value, floats, ints, ragged, reference


@reference(
    "ctc_loss",
    Sample(ragged(floats(7, 4)), ragged([3, 1, 2, 2], [[1, 0, 3]])),
    Sample(ragged(floats(7, 4) + 100, NESTED), ragged([[0], [0], [3], [1]], [[2, 0, 1], [2, 1, 1]]), 2),
    Sample(ragged(floats(40, 4), [[37, 3]]), ragged(ints(19, high=3).astype("int32"), [[18, 1]]), 3),
)
def ctc_loss(logits: Value, labels: Value, blank: int) -> object:
    def cost(scores: np.ndarray, ids: np.ndarray) -> list[float]:
        states = np.full(2 * len(ids) + 1, blank)
        states[1::2] = ids.ravel()
        alpha = np.where(np.arange(len(states)) == 0, 0.0, -np.inf)
        for row in scores:
            before = alpha.copy()
            alpha[1:] = np.logaddexp(alpha[1:], before[:-1])
            alpha[2:] = np.logaddexp(alpha[2:], np.where(states[2:] == states[:-2], -np.inf, before[:-2]))
            alpha += row[states] - np.nan_to_num(np.logaddexp.reduce(row), nan=np.nan, posinf=np.nan)
        return [-np.logaddexp.reduce(alpha[-2:])]

    return LoDTensor(logits.pool(cost, labels.sequences), labels.lod[:-1])


@reference(
    "ctc_greedy_decoder",
    Sample(ragged(floats(7, 3), NESTED)),
    Sample(ragged(floats(60, 3).round(), [[41, 19]]), 2),
)
def ctc_greedy_decoder(logits: Value, blank: int) -> object:
    return logits.map(
        lambda rows: np.array([id for id, _ in groupby(rows.argmax(1)) if id != blank], "int64")
    )
