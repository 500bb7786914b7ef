"""Which elements an access touches in all iterations of its loops: enough to prove that none comes twice."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from miniflow.jit.derive.form import Form
from miniflow.jit.derive.ssa import Access, Loop
from miniflow.jit.polynomial import Polynomial

NONE, UNIT = Polynomial.of(0), Polynomial.of(1)
Axis = tuple[Polynomial, Polynomial]  # a stride and a count


@dataclass(frozen=True)
class Footprint:
    """A strided set of elements: the lowest index, and an axis for each loop round the access."""

    first: Polynomial
    axes: tuple[tuple[Loop | None, Axis], ...]  # None for an axis of a tile
    descending: frozenset[Loop]  # the loops that go along their axis from its end

    def beside(self, other: Footprint) -> object:
        """A key to compare with `other.beside(self)`.

        The two are equal if the accesses touch the same elements in each iteration of the loops round both.
        """
        shared = {loop for loop, _ in other.axes}
        axes = Counter((loop if loop in shared else None, axis) for loop, axis in self.axes)
        return self.first, axes, self.descending & shared


def footprint(form: Form, access: Access) -> Footprint | None:
    """None unless the index is linear in the loops' variables, and nothing else in it changes."""
    of = functools.partial(Polynomial.of, definitions=form.definitions)
    first, descending = of(access.index), set()
    axes: list[tuple[Loop | None, Axis]] = [(None, (of(s), of(count))) for s, count in access.spans]
    for loop in reversed(access.loops):
        slope, count = first.slope(loop.var), (of(loop.stop) - of(loop.start)) * of(loop.step)
        if not loop.counted or (abs(loop.step) > 1 and count.unknowns):
            return None
        if abs(loop.step) > 1:
            count = of(math.ceil(count.typical / loop.step**2))
        first, stride = first + slope * (of(loop.start) - of(loop.var)), slope * of(loop.step)
        if stride.typical < 0:
            first, stride = first + stride * (count - UNIT), NONE - stride
            descending.add(loop)
        axes.append((loop, (stride, count)))
    sizes = [first, *(size for _, axis in axes for size in axis)]
    sources = {var for size in sizes for unknown in size.unknowns for var in form.sources(unknown)}
    changes = any(form.is_inside(var, loop) for var in sources for loop in access.loops)
    return None if changes else Footprint(first, tuple(axes), frozenset(descending))


def tiled(footprints: Sequence[Footprint | None], dense: bool = True) -> tuple[Polynomial, Polynomial] | None:
    """The start and the stop of a range in which these touch each element exactly once, or else None.

    Without `dense`, they may skip elements.
    """
    alike: dict[tuple[Axis, ...], list[Polynomial]] = defaultdict(list)
    for found in footprints:
        if not found:
            return None
        alike[tuple(axis for _, axis in found.axes)].append(found.first)
    ranges = []
    for axes, firsts in alike.items():
        firsts.sort(key=lambda first: first.typical)
        gaps = {later - earlier for earlier, later in pairwise(firsts)}
        size, every = UNIT, [*axes, *((gap, Polynomial.of(len(firsts))) for gap in gaps)]
        for stride, count in sorted(every, key=lambda axis: axis[0].typical):
            fits = stride == size or (not dense and stride.typical > 0 and stride.is_multiple_of(size))
            if len(gaps) > 1 or not (fits or count == UNIT):
                return None
            size = size if count == UNIT else stride * count
        ranges.append((firsts[0], firsts[0] + size))
    ranges.sort(key=lambda bounds: bounds[0].typical)
    if any((stop - start).unknowns for start, stop in ranges[1:-1]):
        return None  # its size might be negative, and then its neighbours would overlap
    joined = all(before[1] == after[0] for before, after in pairwise(ranges))
    return (ranges[0][0], ranges[-1][1]) if ranges and joined else None


def written_once(form: Form, writes: Sequence[Access]) -> bool:
    """Whether no element is written twice. Equal writes in the two arms of a branch count as one."""
    seen: list[tuple[Access, Footprint]] = []
    distinct = []
    for write in writes:
        if not (found := footprint(form, write)):
            return False
        other_arms = {(region[0], 1 - region[1]) for region in write.path if isinstance(region, tuple)}
        twins = [earlier for earlier, known in seen if known.beside(found) == found.beside(known)]
        if any(other_arms.isdisjoint(twin.path) for twin in twins):
            return False
        seen.append((write, found))
        distinct += [] if twins else [found]
    return tiled(distinct, dense=False) is not None
