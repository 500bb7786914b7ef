"""Finding the first maximum, in which NaN counts as the greatest."""

from math import isnan

from miniflow import jit
from miniflow.jit import In, SeqOut, View, lanes

BAND = 32  # rows that are searched together, so that their columns are read from the cache


@jit.helper
def exceeds(a: float, b: float) -> bool:
    """`a > b`, where NaN is greater than any number."""
    return not (a <= b or isnan(b))


@jit.helper
def better_in_column(x: View, start: int, stop: int, j: int, best: float, at: int) -> tuple[float, int]:
    """Column j's maximum and its row, up to row `stop`. `best` and `at` are those for the earlier rows."""
    for t in range(start, stop):
        value = x[t, j]
        better = exceeds(value, best)
        best, at = value if better else best, t if better else at
    return best, at


@jit.per_sequence
def pool_max(x: In, out: SeqOut, index: SeqOut, pad_value: float) -> None:
    for first in range(0, max(len(x), 1), BAND):
        for j in lanes(len(out)):
            best = (out[j] if first else x[0, j]) if len(x) else pad_value
            at = index[j] if first else 0
            out[j], index[j] = better_in_column(x, first, min(first + BAND, len(x)), j, best, at)
