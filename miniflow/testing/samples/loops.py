from itertools import pairwise

import numpy as np

from miniflow.core.subprogram import Statement, Subprogram
from miniflow.core.tensor import LoDTensor
from miniflow.testing import NESTED, Sample, Value, floats, ragged, reference

# These steps suit every dtype. The first outputs each row one step late, and the second ignores the ids.
DELAY = Subprogram(inputs=("state", "x"), statements=(), results=("x", "state"))
_CAST = Statement(type="cast", inputs={"X": "state"}, outputs={"Out": "logs"}, attrs={"dtype": "float64"})
STEADY = Subprogram(inputs=("state", "ids"), statements=(_CAST,), results=("state", "logs"))


@reference(
    "scan",
    Sample([ragged(floats(7, 3))], DELAY, [floats(3, 3)], init_depths=[0]),
    Sample([ragged(floats(7, 3), NESTED)], DELAY, [floats(3, 3)], init_depths=[0], reverse=True),
)
def scan(x: list[Value], init: list[Value], outer: None, seed: None, reverse: bool, backward: bool) -> object:
    states, out = init[0].data.copy(), np.empty_like(x[0].data)
    for sequence, (start, stop) in enumerate(pairwise(x[0].lod[-1])):
        for t in range(start, stop)[:: -1 if reverse != backward else 1]:
            out[t], states[sequence] = states[sequence], x[0].data[t]
    return {"Final0": init[0].like(states), "Out0": x[0].like(out)}


@reference("beam_search", Sample(STEADY, 0, 1, 3, 2, [floats(4, 3)]))
def beam_search(
    init: list[Value], outer: None, seed: None, end_id: int, beam_size: int, max_length: int
) -> object:
    beams = []
    for logs in init[0].data.astype(float):
        beam: list[list[int]] = [[]]
        for _ in range(max_length):
            every = [[id] for id in range(len(logs))]
            longer = [ids + more for ids in beam for more in ([[]] if end_id in ids else every)]
            beam = sorted(longer, key=lambda ids: -logs[ids].sum())[:beam_size]
        beams.append([(ids, logs[ids].sum()) for ids in beam])
    return (
        LoDTensor.from_sequences([[ids for ids, _ in beam] for beam in beams], 2, "int64"),
        LoDTensor.from_sequences([[score for _, score in beam] for beam in beams], 1, "float64"),
    )


@reference(
    "broadcast_rows",
    Sample(floats(1, 3), ragged(floats(7, 2))),
    Sample(floats(3, 3), ragged(floats(7, 2), NESTED), 1),
)
def broadcast_rows(x: Value, y: Value, depth: int) -> object:
    rows = len(y.lod[-depth]) - 1 if depth else len(y)
    return LoDTensor(np.broadcast_to(x.data, (rows, *x.shape[1:])), y.lod[: len(y.lod) - depth])
