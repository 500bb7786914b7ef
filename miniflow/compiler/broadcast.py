"""NumPy's broadcasting, put in terms of rows and of the axes within a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from miniflow.core.dims import ONE, Dim, product
from miniflow.jit.tensor import MAX_LOCAL

Dims = tuple[Dim, ...]


@dataclass(frozen=True)
class Broadcast:
    """Some tensors' common shape, as rows of `shape`. Axes that all of them treat alike are merged."""

    rows: Dim
    shape: Dims
    down: list[bool]  # for each tensor: whether it has a row for each row, or one for all
    axes: list[tuple[bool, ...]]  # and whether it runs along each axis of `shape`, or is repeated


def broadcast(shapes: Sequence[Dims], equal: Callable[[Dim, Dim], None]) -> Broadcast:
    """Sizes that are not fixed at 1 are reported to `equal`."""
    rank = max(1, *map(len, shapes))
    full: list[Dim] = []
    covers: list[tuple[bool, ...] | None] = []  # for each axis that is not 1: which tensors run along it
    for dims in zip(*((ONE,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        sized = [dim for dim in dims if dim.size != 1] or dims
        full.append(max(sized, key=lambda dim: (dim.ragged, dim.size is not None)))
        covers.append(None if full[-1].size == 1 else tuple(dim.size != 1 for dim in dims))
        for dim in sized:
            equal(dim, full[-1])

    # The first axis makes the best rows, since fusion follows it, unless they are too long to share out.
    split = 1
    while split < rank and len({*covers[: split + 1]} - {None}) < 2:
        if (width := product(full[split:]).size) is not None and width <= MAX_LOCAL:
            break
        split += 1
    if split < rank and product(full[split:]).size is None and len({*covers[1:]} - {None}) < 2:
        split = 1
    within = [(cover, dim) for cover, dim in zip(covers[split:], full[split:], strict=True) if cover]
    merged = [(cover, product(dim for _, dim in run)) for cover, run in groupby(within, lambda pair: pair[0])]
    down = next(filter(None, covers[:split]), merged[0][0] if len(merged) == 1 else (True,) * len(shapes))
    merged = merged or [((True,) * len(shapes), ONE)]
    axes = [tuple(cover[index] for cover, _ in merged) for index in range(len(shapes))]
    return Broadcast(product(full[:split]), tuple(dim for _, dim in merged), list(down), axes)
