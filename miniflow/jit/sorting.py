"""A stable sort for `jit` bodies. It only compares the values and moves their indices."""

from collections.abc import Callable
from math import nan

from miniflow.jit.function import helper
from miniflow.jit.language import View, lanes, local
from miniflow.jit.standard import truncate

RUN = 128  # so few are sorted quickest by comparing all pairs, in lanes
Precedes = Callable[[float, float], bool]  # a helper: `<` or `>`, with NaNs first or last


@helper
def argsort(x: View, descending: bool = False) -> View:
    """A row of indices that puts the elements of a view in order. Equal ones keep theirs; NaNs come last."""
    order, spare = local(x.size, dtype=int), local(x.size, dtype=int)
    precedes = _greater if descending else _less
    for first in range(0, x.size, RUN):
        sort_run(x, first, min(first + RUN, x.size), order, precedes)
    run = RUN
    while run < x.size:
        _merge_runs(x, order, spare, run, precedes)
        _merge_runs(x, spare, order, 2 * run, precedes)
        run *= 4
    return order


@helper
def _less(a: float, b: float) -> bool:
    return not (a >= b or a != a)


@helper
def _greater(a: float, b: float) -> bool:
    return not (a <= b or a != a)


@helper
def sort_run(x: View, first: int, stop: int, order: View, precedes: Precedes) -> None:
    """Sort at most RUN indices into their own range of `order`, as far as that reaches.

    A value's rank is the number that precede it. Equal ones fill the places from there, in turn.
    """
    descending, nans_first = precedes(1.0, 0.0), precedes(nan, 0.0)  # so that a pair takes one comparison
    ranks, taken, nans = local(RUN), local(RUN, dtype=int), 0
    for i in lanes(first, stop):
        nans += x[i] != x[i]
    number_rank, nan_rank = float(nans * nans_first), float((stop - first - nans) * (not nans_first))
    for i in lanes(stop - first):
        value, ahead = x[first + i], 0.0  # a float fills a vector as the values do
        for j in range(first, stop):
            ahead += 1.0 if (x[j] > value if descending else x[j] < value) else 0.0
        ranks[i], taken[i] = ahead + number_rank if value == value else nan_rank, 0
    for i in range(first, stop):
        rank = truncate(ranks[i - first])
        place, taken[rank] = first + rank + taken[rank], taken[rank] + 1
        if place < order.size:
            order[place] = i


@helper
def _merge_runs(x: View, source: View, target: View, run: int, precedes: Precedes) -> None:
    """Merge each two neighbouring runs of this length."""
    first = 0
    while first < x.size:
        middle, stop = min(first + run, x.size), min(first + 2 * run, x.size)
        left, right = first, middle
        while left < middle and right < stop:
            a, b = source[left], source[right]
            takes_right = precedes(x[b], x[a])
            target[left + right - middle] = b if takes_right else a
            left, right = left + (not takes_right), right + takes_right
        rest, done = left if left < middle else right, left + right - middle
        for i in lanes(stop - done):
            target[done + i] = source[rest + i]
        first = stop
