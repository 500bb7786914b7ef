"""Sorts of the keys `id << 32 | row`. No two keys are equal, so rows with one id keep their order.

The host sorts by radix, on one thread. A GPU sorts by merging, with a thread for each key: a key's place is
the number of keys below it, so threads exchange nothing within a pass.
"""

from miniflow.compiler.schedule import count_below
from miniflow.core.dims import ONE, Dim, as_dim, product
from miniflow.jit import standard
from miniflow.jit.function import helper, per_row
from miniflow.jit.language import In, Shared, SharedOut, row
from miniflow.jit.tensor import Tensor

FIRST_RUN = 256  # keys that the first pass sorts by comparing all pairs
MERGES = 4  # passes after it, of which only as many run as the keys need
LEAST_FAN = 8  # runs that a pass merges into one; more, if the passes would not suffice


def sort_by_radix(keys: Tensor, height: Dim) -> Tensor:
    spare, starts = Tensor.new(keys.dims, "int64"), Tensor.new([2**standard.MAX_DIGIT], "int64")
    standard.sort_keys(keys, spare, starts, height, over=ONE, cost=product([keys.rows, 64]))
    return keys


@helper
def put(key: int, place: int, is_last_pass: bool, runs: SharedOut, ordered: SharedOut) -> None:
    if is_last_pass:
        ordered[place] = key
    else:
        runs[place] = key


@per_row
def sort_runs(own: In, keys: Shared, runs: SharedOut, ordered: SharedOut) -> None:
    key, first = own[0], row() & -FIRST_RUN
    place = first
    for i in range(first, min(first + FIRST_RUN, keys.size)):
        place += keys[i] < key
    put(key, place, keys.size <= FIRST_RUN, runs, ordered)


@per_row
def merge_runs(own: In, keys: Shared, run: int, merged: int, runs: SharedOut, ordered: SharedOut) -> None:
    """Sorted runs of `run` keys become runs of `merged` keys."""
    key, start = own[0], row() - row() % max(merged, 1)
    place, end = start, min(start + merged, keys.size)
    while start < end:
        place += count_below(keys[start:], min(run, end - start), key, 0)
        start += run
    put(key, place, keys.size <= merged, runs, ordered)


def _fan(count: int) -> int:
    fan = LEAST_FAN
    while FIRST_RUN * fan**MERGES < count:
        fan += 1
    return fan


def _exceeds(count: int, run: int) -> int:
    return count > run


def sort_by_merging(keys: Tensor) -> Tensor:
    count, run = keys.rows, as_dim(FIRST_RUN)
    ordered, runs = (Tensor.new(keys.dims, "int64") for _ in range(2))
    sort_runs(keys, keys, runs, ordered, cost=FIRST_RUN)  # with a cost, a pass shares no loop with wide rows
    for _ in range(MERGES):
        keys, runs, merged = runs, Tensor.new(keys.dims, "int64"), product([run, count.derive(_fan, count)])
        is_needed = count.derive(_exceeds, count, run)
        merge_runs(keys, keys, run, merged, runs, ordered, when=is_needed, cost=FIRST_RUN)
        run = merged
    return ordered
