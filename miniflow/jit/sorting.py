"""A stable sort for `jit` bodies. It only compares the values and moves their indices."""

from miniflow.jit.function import helper
from miniflow.jit.language import View, lanes, local

RUN = 64  # so few are sorted quickest by comparing all pairs, in lanes


@helper
def argsort(x: View, descending: bool = False) -> View:
    """A row of indices that puts the elements of a view in order. Equal ones keep theirs; NaNs come last."""
    order, spare = local(x.size, dtype=int), local(x.size, dtype=int)
    for first in range(0, x.size, RUN):
        _sort_run(x, first, min(first + RUN, x.size), order, spare, descending)
    run = RUN
    while run < x.size:
        _merge_runs(x, order, spare, run, descending)
        _merge_runs(x, spare, order, 2 * run, descending)
        run *= 4
    return order


@helper
def _precedes(a: float, b: float, descending: bool) -> bool:
    return (a > b if descending else a < b) or (b != b and a == a)


@helper
def _sort_run(x: View, first: int, stop: int, order: View, places: View, descending: bool) -> None:
    for i in lanes(first, stop):
        value, place = x[i], first
        for j in range(first, stop):
            other = x[j]
            ahead, behind = _precedes(other, value, descending), _precedes(value, other, descending)
            place += ahead or (j < i and not behind)
        places[i] = place
    for i in range(first, stop):
        order[places[i]] = i


@helper
def _merge_runs(x: View, source: View, target: View, run: int, descending: bool) -> None:
    """Merge each two neighbouring runs of this length."""
    first = 0
    while first < x.size:
        middle, stop = min(first + run, x.size), min(first + 2 * run, x.size)
        left, right = first, middle
        while left < middle and right < stop:
            a, b = source[left], source[right]
            takes_right = _precedes(x[b], x[a], descending)
            target[left + right - middle] = b if takes_right else a
            left, right = left + (not takes_right), right + takes_right
        rest, done = left if left < middle else right, left + right - middle
        for i in lanes(stop - done):
            target[done + i] = source[rest + i]
        first = stop
