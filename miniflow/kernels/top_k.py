"""Finding the k greatest elements, in order. NaN is the greatest, and of equals the earlier comes first.

A few elements are ranked by comparing all pairs, in lanes. If there are more, a threshold first rules out
nearly all of them. A heap takes over where too many candidates remain, because k is large or many are tied.
"""

from miniflow import jit
from miniflow.jit import In, Out, View, lanes, local
from miniflow.jit.sorting import RUN, sort_run
from miniflow.jit.tensor import WIDE
from miniflow.kernels.maxima import exceeds

BATCH = 64  # elements that are skipped together if none is a candidate


@jit.per_sequence
def top_k(x: In, out: Out, indices: Out) -> None:
    k = indices.size
    groups = (3 * k // 2 + WIDE - 1) // WIDE * WIDE  # whole vectors, and enough for a tight threshold
    if x.size == k == 1:
        indices[0] = 0
    elif x.size <= min(2 * groups, RUN):
        sort_run(x, 0, x.size, indices, exceeds)
    elif k:
        positions, values, count = local(RUN + 1, dtype=int), local(RUN, dtype=x.dtype), RUN + 1
        if groups <= RUN:
            count = find_candidates(x, threshold(x, k, groups), positions)
        if count <= RUN:
            for i in range(count):
                values[i] = x[positions[i]]
            sort_run(values, 0, count, indices, exceeds)
            for i in range(k):
                indices[i] = positions[indices[i]]
        else:
            select_by_heap(x, indices)
    for i in lanes(out.size):
        out[i] = x[indices[i]]


@jit.helper
def threshold(x: View, k: int, groups: int) -> float:
    """A value that at least k elements reach, and seldom many more.

    The elements are dealt out to the groups in turn, and the result is the k-th greatest of their maxima.
    """
    maxima, order = local(RUN, dtype=x.dtype), local(RUN, dtype=int)
    for group in lanes(groups):
        top = x[group]
        for turn in range(1, x.size // max(groups, 1)):
            top = max(top, x[turn * groups + group])
        maxima[group] = top
    sort_run(maxima, 0, groups, order, exceeds)
    return maxima[order[k - 1]]


@jit.helper
def find_candidates(x: View, least: float, positions: View) -> int:
    """Count the elements that reach `least`, and write the positions of the first RUN."""
    count = 0
    for first in range(0, x.size, BATCH):
        stop, hits = min(first + BATCH, x.size), 0.0
        for t in lanes(first, stop):
            hits += 0.0 if exceeds(least, x[t]) else 1.0
        for t in range(first, stop if hits and count <= RUN else first):
            positions[min(count, RUN)] = t  # always, since a branch could not be predicted
            count += not exceeds(least, x[t])
    return count


@jit.helper
def outranks(a: float, a_position: int, b: float, b_position: int) -> bool:
    return exceeds(a, b) or (a_position < b_position and not exceeds(b, a))


@jit.helper
def sink(x: View, heap: View, size: int, start: int, entry: int) -> None:
    """Put `entry` in the hole at `start` of a heap of positions, whose root ranks lowest."""
    hole, child = start, 2 * start + 1
    while child < size:
        left, right = heap[child], heap[min(child + 1, size - 1)]
        goes_right = outranks(x[left], left, x[right], right)
        lower, child = right if goes_right else left, child + goes_right
        if outranks(x[entry], entry, x[lower], lower):
            heap[hole], hole, child = lower, child, 2 * child + 1
        else:
            child = size
    heap[hole] = entry


@jit.helper
def select_by_heap(x: View, best: View) -> None:
    k = best.size
    for t in range(k - 1, -1, -1):
        sink(x, best, k, t, t)
    lowest = x[best[0]]
    for t in range(k, x.size):
        if exceeds(x[t], lowest):
            sink(x, best, k, 0, t)
            lowest = x[best[0]]
    for size in range(k - 1, 0, -1):
        last, best[size] = best[size], best[0]
        sink(x, best, size, 0, last)
