from collections.abc import Callable
from itertools import pairwise

import numpy as np

from miniflow.testing import NESTED, Sample, Value, floats, ragged, reference

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "identity": lambda x: x,
}


def _steps(input: Value, is_reverse: bool) -> list[range]:
    """Each sequence's rows, in the order that the cell reads them."""
    return [range(a, b)[:: -1 if is_reverse else 1] for a, b in pairwise(input.lod[-1])]


def _damped(*shape: int) -> np.ndarray:
    """Weights under which an unbounded state does not explode along a long sequence."""
    return floats(*shape, low=-0.125, high=0.125)


@reference(
    "gru",
    Sample(ragged(floats(7, 6)), floats(2, 6)),
    Sample(
        ragged(floats(7, 6), NESTED),
        *(_damped(2, 6), floats(1, 6), floats(3, 2), "relu", "tanh", True, True),
    ),
)
def gru(
    input: Value,
    weight: Value,
    bias: Value | None,
    h0: Value | None,
    activation: str,
    gate_activation: str,
    is_reverse: bool,
    origin_mode: bool,
) -> object:
    d, x = len(weight), input.data if bias is None else input.data + bias.data
    w_gates, w_candidate = np.split(weight.data.ravel(), [2 * d * d])
    w_gates, w_candidate = w_gates.reshape(d, 2 * d), w_candidate.reshape(d, d)
    hidden = np.empty((len(x), d))
    for sequence, rows in enumerate(_steps(input, is_reverse)):
        h = np.zeros(d) if h0 is None else h0.data[sequence]
        for t in rows:
            u, r = np.split(ACTIVATIONS[gate_activation](x[t, : 2 * d] + h @ w_gates), 2)
            c = ACTIVATIONS[activation](x[t, 2 * d :] + (r * h) @ w_candidate)
            hidden[t] = h = u * h + (1 - u) * c if origin_mode else (1 - u) * h + u * c
    return input.like(hidden)


@reference(
    "lstm",
    Sample(ragged(floats(7, 8)), floats(2, 8)),
    Sample(
        ragged(floats(7, 8), NESTED),
        *(_damped(2, 8), floats(8), floats(3, 2), floats(3, 2)),
        is_reverse=True,
        cell_activation="identity",
        candidate_activation="relu",
    ),
)
def lstm(
    input: Value,
    weight: Value,
    bias: Value | None,
    h0: Value | None,
    c0: Value | None,
    is_reverse: bool,
    gate_activation: str,
    cell_activation: str,
    candidate_activation: str,
) -> object:
    d, x = len(weight), input.data if bias is None else input.data + bias.data
    hidden, cell = np.empty((2, len(x), d))
    for sequence, rows in enumerate(_steps(input, is_reverse)):
        h, c = (np.zeros(d) if given is None else given.data[sequence] for given in (h0, c0))
        for t in rows:
            candidate, gates = np.split(x[t] + h @ weight.data, [d])
            i, f, o = np.split(ACTIVATIONS[gate_activation](gates), 3)
            cell[t] = c = f * c + i * ACTIVATIONS[candidate_activation](candidate)
            hidden[t] = h = o * ACTIVATIONS[cell_activation](c)
    return input.like(hidden), input.like(cell)
