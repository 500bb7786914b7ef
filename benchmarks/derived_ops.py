"""Five ops as a user would write them, with no backward pass. The `derived` suite times their gradients."""

from math import exp, inf, log, sqrt

import numpy as np

from miniflow import jit
from miniflow.jit import In, Out, SeqOut, Shared, lanes, position


@jit.per_row
def normalize(x: In, weight: Shared, out: Out) -> None:
    squares = 0.0
    for j in lanes(len(x)):
        squares += x[j] * x[j]
    factor = 1.0 / sqrt(squares / len(x) + 1e-6)
    for j in lanes(len(x)):
        out[j] = x[j] * factor * weight[j]


@jit.per_sequence
def best_matches(query: In, document: In, out: SeqOut) -> None:
    total = 0.0
    for i in range(len(query)):
        best = -inf
        for t in range(len(document)):
            score = 0.0
            for j in lanes(query.width):
                score += query[i, j] * document[t, j]
            best = max(best, score)
        total += best if len(document) else 0.0
    out[0] = total


@jit.per_sequence
def scan(x: In, gate: In, out: Out) -> None:
    for j in lanes(x.width):
        state = 0.0
        for t in range(len(x)):
            state = gate[t, j] * state + x[t, j]
            out[t, j] = state


@jit.per_sequence
def pool(x: In, out: SeqOut) -> None:
    for j in lanes(x.width):
        top, total = -inf, 0.0
        for t in range(len(x)):
            top = max(top, x[t, j])
        for t in range(len(x)):
            total += exp(x[t, j] - top)
        out[j] = top + log(total) if len(x) else 0.0


@jit.per_row
def rotate(x: In, table: Shared, out: Out) -> None:
    half, turn = len(x) // 2, table.row(position())
    for j in lanes(half):
        out[j] = x[j] * turn[j] - x[j + half] * turn[j + half]
        out[j + half] = x[j] * turn[j + half] + x[j + half] * turn[j]


def turns(positions: int, width: int) -> np.ndarray:
    """The cosines, and then the sines, of each position's angles."""
    angles = np.arange(positions)[:, None] / 10000.0 ** (np.arange(width // 2) / (width // 2))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
