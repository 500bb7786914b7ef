"""The softmax and its logarithm, as helpers: over all of a view, or down each of its columns."""

from math import exp, inf, log

from miniflow import jit
from miniflow.jit import In, Out, View, lanes


@jit.helper
def shift_for(top: float) -> float:
    """What to subtract before `exp`, given the maximum. Scores that are all -inf then give zeros."""
    return 0.0 if top == -inf else top


@jit.helper
def reciprocal(total: float) -> float:
    return 0.0 if total == 0.0 else 1.0 / total


@jit.helper
def log_of_total(total: float) -> float:
    return 0.0 if total == 0.0 else log(total)


@jit.helper
def highest(x: View, start: int, stop: int) -> float:
    top = -inf
    for i in lanes(start, stop):
        top = max(top, x[i])
    return top


@jit.helper
def softmax(x: In, out: Out | None) -> tuple[float, float]:
    """Returns what was subtracted from the scores, and the sum of their exponentials after that."""
    shift, total = shift_for(highest(x, 0, x.size)), 0.0
    for i in lanes(x.size):
        weight = exp(x[i] - shift)
        total += weight
        if out is not None:
            out[i] = weight
    if out is not None:
        factor = reciprocal(total)
        for i in lanes(x.size):
            out[i] *= factor
    return shift, total


@jit.helper
def log_softmax(x: In, out: Out) -> None:
    shift, total = softmax(x, None)
    log_total = log_of_total(total)
    for i in lanes(x.size):
        out[i] = x[i] - shift - log_total


@jit.helper
def softmax_grad(out: In, d_out: In, d_x: Out) -> None:
    dot = 0.0
    for i in lanes(out.size):
        dot += out[i] * d_out[i]
    for i in lanes(out.size):
        d_x[i] = out[i] * (d_out[i] - dot)


@jit.helper
def log_softmax_grad(out: In, d_out: In, d_x: Out) -> None:
    total = 0.0
    for i in lanes(out.size):
        total += d_out[i]
    for i in lanes(out.size):
        d_x[i] = d_out[i] - exp(out[i]) * total


@jit.helper
def add_exactly(total: float, lost: float, term: float) -> tuple[float, float]:
    """One step of Kahan's sum: the new total, and what rounding lost from it."""
    corrected = term + lost
    result = total + corrected
    return result, corrected - (result - total) if abs(result) < inf else 0.0


@jit.per_sequence
def softmax_columns(x: In, out: Out, logarithm: bool) -> None:
    for j in lanes(x.width):
        top, total, lost = -inf, 0.0, 0.0
        for t in range(len(x)):
            top = max(top, x[t, j])
        shift = shift_for(top)
        for t in range(len(x)):
            out[t, j] = weight = exp(x[t, j] - shift)
            total, lost = add_exactly(total, lost, weight)
        norm = log_of_total(total) if logarithm else reciprocal(total)
        for t in range(len(x)):
            out[t, j] = x[t, j] - shift - norm if logarithm else out[t, j] * norm


@jit.per_sequence
def softmax_columns_grad(out: In, d_out: In, d_x: Out, logarithm: bool) -> None:
    for j in lanes(out.width):
        total, lost = 0.0, 0.0
        for t in range(len(out)):
            total, lost = add_exactly(total, lost, d_out[t, j] if logarithm else out[t, j] * d_out[t, j])
        for t in range(len(out)):
            d_x[t, j] = (
                d_out[t, j] - exp(out[t, j]) * total if logarithm else out[t, j] * (d_out[t, j] - total)
            )
