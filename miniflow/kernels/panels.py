"""Packs a matrix into panels, in the order that `dot` reads it, and decides when that pays."""

from typing import Any

import numpy as np

from miniflow import jit
from miniflow.backends.cpu.target import target
from miniflow.core.dims import Dim, as_dim, product
from miniflow.jit import Shared, SharedOut, View, dot, lanes, row
from miniflow.jit.tensor import WIDE

FEW_ROWS = 3  # so few read the matrix as it is, in long rows
MANY_ROWS = 192  # so many repay packing it for one product
FOUR = tuple(range(4))


@jit.per_row
def pack_panel(
    matrix: Shared, panels: SharedOut, start: int, depth: int, columns: int, transposed: bool, after: Shared
) -> None:
    """The matrix begins at element `start`, and is [depth, columns], or if transposed [columns, depth].

    `after` is not read, but keeps the launch from moving before the one that writes it.
    """
    left, panel = row() * panels.width, panels[row() * depth :]
    count = min(panels.width, columns - left)
    if transposed:
        for first in range(0, count, len(FOUR)):
            for k in range(depth):
                for c in FOUR:
                    j = min(first + c, count - 1)
                    panel[k, j] = matrix[start + (left + j) * depth + k]
    elif count == panels.width:
        for k in range(depth):
            for j in lanes(panels.width):
                panel[k, j] = matrix[start + k * columns + left + j]
    else:
        for k in range(depth):
            for j in lanes(count):
                panel[k, j] = matrix[start + k * columns + left + j]


def _panel_count(columns: int, width: int) -> int:
    return (columns + width - 1) // width


def _panel_rows(columns: int, width: int, depth: int) -> int:
    return (columns + width - 1) // width * depth


def packed(
    ctx: jit.Context,
    matrix: jit.Tensor,
    depth: Dim,
    columns: Dim,
    transposed: bool,
    start: Dim | int = 0,
    when: Dim | None = None,
    panel: int | None = None,
    after: jit.Tensor | None = None,
) -> jit.Tensor:
    """A [depth, columns] matrix as panels of a few columns, or of `panel`, one below the other.

    `dot` reads these fastest. A parameter that the program leaves alone is packed only when it has changed.
    """
    width = as_dim(panel or (target().tile_bytes // np.dtype(matrix.dtype).itemsize if ctx.on_host else 128))
    count, rows = (sized(_panel_count, columns, width), sized(_panel_rows, columns, width, depth))
    changed = ctx.when_changed(matrix)
    panels = (ctx.kept if changed else ctx.temporary)([rows, width], matrix.dtype)
    cost = product([depth, width, 8 if transposed else 2])
    pack_panel(
        matrix, panels, start, depth, columns, transposed, after, over=count, when=changed or when, cost=cost
    )
    return panels


def sized(function: Any, *dims: Dim) -> Dim:
    """A size that follows from others: now, if they are all fixed."""
    varying = [dim for dim in dims if dim.size is None]
    return varying[0].derive(function, *dims) if varying else as_dim(function(*(dim.size for dim in dims)))


@jit.helper
def dot_panels(
    x: View, panels: View, out: View, depth: int, top: int = 0, left: int = 0, add: bool = False
) -> None:
    """`out = x @ matrix[top:, left:]`, for a packed matrix of this depth. A panel begins at `left`."""
    for first in range(0, out.width, panels.width):
        start, part = (left + first) // panels.width * depth + top, out[:, first : first + panels.width]
        dot(x, panels[start : start + x.width, : part.width], part, add)


def _at_least(rows: int, least: int) -> int:
    return rows >= least


def panels_for(
    ctx: jit.Context, x: jit.Tensor, rows: Dim, y: jit.Tensor, transposed: bool, fused: bool
) -> tuple[Any, Any]:
    """The second matrix as panels, if that can pay; and a size that says in which runs it does."""
    depth, columns = y.dims[::-1] if transposed else y.dims
    # One that stays in cache is one panel. Its rows start on cache lines, but not a power of two apart.
    panel = (-(-(columns.size or 0) // WIDE) | 1) * WIDE if fused else None
    if ctx.when_changed(y):
        return packed(ctx, y, depth, columns, transposed, panel=panel), sized(
            _at_least, rows, as_dim(FEW_ROWS)
        )
    if ctx.in_loop:  # all steps share the packing
        return packed(ctx, y, depth, columns, transposed, panel=panel), 1
    if fused and not transposed and (columns.size or 0) % 128:  # its rows lie well enough as they are
        return None, 0
    pays = sized(_at_least, rows, as_dim(32 if fused and transposed else MANY_ROWS))
    if pays.size == 0:
        return None, 0
    # A large one is packed only once `x` is ready. Or a step would begin by copying all of its weights.
    return packed(
        ctx, y, depth, columns, transposed, when=pays, panel=panel, after=None if fused else x
    ), pays
