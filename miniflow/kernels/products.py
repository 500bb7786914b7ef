"""Matrix products for other kernels to declare.

On the host they are bodies round `dot`. One with a small fixed matrix runs on blocks of rows, and so fuses
with the launches before and after it; any other is cut into tiles of its result. A GPU calls cuBLAS.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from miniflow import jit
from miniflow.backends.cpu.target import target
from miniflow.core.dims import ONE, Dim, as_dim, product
from miniflow.core.dtypes import Array
from miniflow.jit import In, Out, Shared, SharedOut, Sum, View, dot, lanes, local, row
from miniflow.jit.standard import copy
from miniflow.jit.tensor import MAX_LOCAL, WIDE
from miniflow.kernels.elementwise import multiply
from miniflow.ops.checks import broadcast

MAX_FUSED = 2**17  # elements of a matrix that stays in cache while blocks of rows go by
TILE_ROWS, TILE_COLUMNS, TILE_DEPTH = 192, 256, 256
# A tile of a packed product takes the whole depth at once, up to this, with so many elements of `x` in cache.
WHOLE_DEPTH, WHOLE_ELEMENTS = 2048, 48 * 1536
TILE_WORK = 2**17  # multiplications that are worth a tile of their own
FEW_ROWS = 3  # so few read the matrix as it is, in long rows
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
    count, rows = (_sized(_panel_count, columns, width), _sized(_panel_rows, columns, width, depth))
    changed = ctx.when_changed(matrix)
    panels = (ctx.kept if changed else ctx.temporary)([rows, width], matrix.dtype)
    cost = product([depth, width, 8 if transposed else 2])
    pack_panel(
        matrix, panels, start, depth, columns, transposed, after, over=count, when=changed or when, cost=cost
    )
    return panels


def _sized(function: Any, *dims: Dim) -> Dim:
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


@jit.per_block
def multiply_rows(x: In, matrix: Shared, panels: Shared, out: Out, transposed: bool, is_packed: int) -> None:
    if panels is not None and is_packed:
        dot_panels(x, panels, out, x.width)
    else:
        dot(x, matrix.T if transposed else matrix, out)


@jit.per_block
def sum_outer_products(x: In, y: In, total: Sum) -> None:
    dot(x.T, y, total)


def _at_least(rows: int, least: int) -> int:
    return rows >= least


def _panels_for(
    ctx: jit.Context, x: jit.Tensor, rows: Dim, y: jit.Tensor, transposed: bool, fused: bool
) -> tuple[Any, Any]:
    """The second matrix as panels, if that can pay; and a size that says in which runs it does."""
    depth, columns = y.dims[::-1] if transposed else y.dims
    # One that stays in cache is one panel. Its rows start on cache lines, but not a power of two apart.
    panel = (-(-(columns.size or 0) // WIDE) | 1) * WIDE if fused else None
    if ctx.when_changed(y):
        return packed(ctx, y, depth, columns, transposed, panel=panel), _sized(
            _at_least, rows, as_dim(FEW_ROWS)
        )
    if ctx.in_loop:  # all steps share the packing
        return packed(ctx, y, depth, columns, transposed, panel=panel), 1
    if fused and not transposed and (columns.size or 0) % 128:  # its rows lie well enough as they are
        return None, 0
    pays = _sized(_at_least, rows, as_dim((32 if transposed else 192) if fused else TILE_ROWS))
    if pays.size == 0:
        return None, 0
    # A large one is packed only once `x` is ready. Or a step would begin by copying all of its weights.
    return packed(
        ctx, y, depth, columns, transposed, when=pays, panel=panel, after=None if fused else x
    ), pays


@dataclass(frozen=True)
class Operands:
    """What `multiply_tile` is compiled for."""

    trans_x: bool
    trans_y: bool
    x_stacked: bool  # whether it has a matrix for each of the result's, or one for all
    y_stacked: bool


@jit.per_row
def multiply_tile(
    x: Shared,
    y: Shared,
    panels: Shared,
    out: SharedOut,
    rows: int,
    depth: int,
    tall: int,
    wide: int,
    is_packed: int,
    given: Operands,
) -> None:
    """One tile of `tall` rows and `wide` columns, of a stack of results with `rows` rows each."""
    downs, acrosses = (
        max((rows + tall - 1) // max(tall, 1), 1),
        max((out.width + wide - 1) // max(wide, 1), 1),
    )
    column_tile, left = row() // max(acrosses, 1), row() % max(acrosses, 1) * wide
    stack, top = column_tile // max(downs, 1), column_tile % max(downs, 1) * tall
    tile = out[stack * rows : (stack + 1) * rows][top : top + tall, left : left + wide]
    x_rows, y_rows = depth if given.trans_x else rows, out.width if given.trans_y else depth
    a = x[stack * x_rows : (stack + 1) * x_rows] if given.x_stacked else x
    b = y[stack * y_rows : (stack + 1) * y_rows] if given.y_stacked else y
    # Rows that lie far apart evict each other from the cache, so a tile that reads them often copies them.
    near = local(TILE_DEPTH, TILE_ROWS + 16) if given.trans_x else local(TILE_ROWS, TILE_DEPTH + 16)
    in_layers = (len(tile) > 12 and not (is_packed and depth <= WHOLE_DEPTH)) or given.trans_x
    copies = in_layers and len(tile) > 12 and tile.width > 48 and x.width > near.width
    step = TILE_DEPTH if in_layers else max(depth, 1)
    first = 0
    while first < max(depth, 1):
        own = (
            a[first : first + step, top : top + tall]
            if given.trans_x
            else a[top : top + tall, first : first + step]
        )
        other = (
            b[left : left + wide, first : first + step].T
            if given.trans_y
            else b[first : first + step, left : left + wide]
        )
        if copies:
            for i in range(len(own)):
                for j in lanes(own.width):
                    near[i, j] = own[i, j]
            add_to_tile(
                near[: len(own), : own.width], other, panels, tile, depth, first, left, is_packed, given
            )
        else:
            add_to_tile(own, other, panels, tile, depth, first, left, is_packed, given)
        first += step


@jit.helper
def add_to_tile(
    a: View,
    b: View,
    panels: Any,
    tile: View,
    depth: int,
    top: int,
    left: int,
    is_packed: int,
    given: Operands,
) -> None:
    if panels is not None and is_packed:
        dot_panels(a, panels, tile, depth, top, left, top > 0)
    else:
        dot(a.T if given.trans_x else a, b, tile, top > 0)


def _tile_rows(stacks: int, rows: int, columns: int, depth: int, is_packed: int) -> int:
    """Tiles are equal, and small enough that a few threads each get some."""
    is_whole = is_packed and depth <= WHOLE_DEPTH
    most = min(TILE_ROWS, WHOLE_ELEMENTS // max(depth, 1)) if is_whole else TILE_ROWS
    count = max((rows + most - 1) // max(most, 1), 1)
    while (
        stacks * count * ((columns + 63) // 64) < 4
        and rows >= 24 * count
        and rows * columns * depth > TILE_WORK * count
    ):
        count *= 2
    return max((rows + 6 * count - 1) // (6 * count), 1) * 6


def _tile_columns(stacks: int, rows: int, columns: int, depth: int, tall: int) -> int:
    """Few tiles come in an even number, so that threads finish together."""
    most = TILE_COLUMNS if rows > 12 else 4 * TILE_COLUMNS
    count, others = max((columns + most - 1) // most, 1), stacks * ((rows + tall - 1) // tall)
    wide = max((columns + 64 * count - 1) // (64 * count), 1) * 64
    tiles = others * ((columns + wide - 1) // wide)
    while (
        wide > 64 and rows * columns * depth > TILE_WORK * count and (tiles < 4 or (tiles < 16 and tiles & 1))
    ):
        count += 1
        wide = (columns + 64 * count - 1) // (64 * count) * 64
        tiles = others * ((columns + wide - 1) // wide)
    return wide


def _tile_count(stacks: int, rows: int, columns: int, tall: int, wide: int) -> int:
    return stacks * ((rows + tall - 1) // tall) * ((columns + wide - 1) // wide)


def _tile_cost(rows: int, columns: int, depth: int, tall: int, wide: int) -> int:
    return max(min(rows, tall), 4) * min(columns, wide) * (depth + 4) // 4


def _by_tiles(
    ctx: jit.Context, x: jit.Tensor, y: jit.Tensor, out: jit.Tensor, trans_x: bool, trans_y: bool
) -> None:
    stacks, (rows, columns), depth = (
        product(out.dims[:-2]).dense,
        out.dims[-2:],
        x.dims[-2 if trans_x else -1],
    )

    def stacked(tensor: jit.Tensor) -> tuple[jit.Tensor, bool]:
        dims = tensor.dims[:-2]
        if product(dims) is ONE:
            return tensor.as_rows(), False
        if len(dims) < len(out.dims) - 2 or any(
            a.size == 1 != b.size for a, b in zip(dims, out.dims, strict=False)
        ):
            copy(tensor, out=(tensor := ctx.temporary([*out.dims[:-2], *tensor.dims[-2:]], tensor.dtype)))
        return tensor.as_rows(), True

    (x, x_stacked), (y, y_stacked) = stacked(x), stacked(y)
    panels, is_packed = (
        (None, 0) if y_stacked or trans_x else _panels_for(ctx, x, rows, y, trans_y, fused=False)
    )
    tall = _sized(_tile_rows, stacks, rows, columns, depth, as_dim(is_packed))
    wide = _sized(_tile_columns, stacks, rows, columns, depth, tall)
    sizes = rows, depth, tall, wide, is_packed, Operands(trans_x, trans_y, x_stacked, y_stacked)
    count, cost = (
        _sized(_tile_count, stacks, rows, columns, tall, wide),
        _sized(_tile_cost, rows, columns, depth, tall, wide),
    )
    multiply_tile(x, y, panels, out.as_rows(), *sizes, over=count, cost=cost)


def _is_small(matrix: jit.Tensor) -> bool:
    sizes = [dim.size or MAX_FUSED + 1 for dim in matrix.dims]
    return len(sizes) == 2 and max(sizes) <= MAX_LOCAL and sizes[0] * sizes[1] <= MAX_FUSED


def _cost(matrix: jit.Tensor) -> int:
    """Of one row: a multiplication in registers is far cheaper than an element in memory."""
    return (matrix.size.size or 0) // 4 + 1


def _sum_outer_products(ctx: jit.Context, x: jit.Tensor, y: jit.Tensor, out: jit.Tensor) -> None:
    """`dot` skips the zeros of its first operand, and fills its vectors with the columns of its second."""
    y_first = y.narrow or (y.storage.often_zero and not x.storage.often_zero)
    if y_first and (x.width.size or 0) >= 2 * WIDE:
        sum_outer_products(y, x, flipped := ctx.temporary(out.dims[::-1], out.dtype), cost=_cost(out))
        pack_panel(flipped, out, 0, *out.dims, True, None, over=ONE, cost=product([out.size, 8]))
    else:
        sum_outer_products(x, y, out, cost=_cost(out))


def _on_host(
    ctx: jit.Context, x: jit.Tensor, y: jit.Tensor, out: jit.Tensor, trans_x: bool, trans_y: bool
) -> None:
    plain = len(x.dims) == len(y.dims) == 2
    if plain and not trans_x and (x.width is ONE or out.width is ONE):
        multiply(x, y.reshape(1, y.size), out=out)
    elif plain and trans_x and not trans_y and ONE in (x.width, y.width):
        multiply(x, y, out=out.reshape(1, out.size))
    elif plain and not trans_x and _is_small(y):
        panels, is_packed = _panels_for(ctx, x, x.rows, y, trans_y, fused=True)
        multiply_rows(x, y, panels, out, trans_y, is_packed, cost=_cost(y))
    elif plain and trans_x and not trans_y and _is_small(out):
        _sum_outer_products(ctx, x, y, out)
    else:
        _by_tiles(ctx, x, y, out, trans_x, trans_y)


def gemm(
    ctx: jit.Context, x: jit.Tensor, y: jit.Tensor, out: Any, trans_x: bool = False, trans_y: bool = False
) -> None:
    """Declare a product of (stacks of) matrices. Stack axes that `out` lacks are summed over."""
    if out is None:
        return
    xp = ctx.xp

    def by_library(x: Array, y: Array, out: Array) -> None:
        xp.matmul(x.swapaxes(-1, -2) if trans_x else x, y.swapaxes(-1, -2) if trans_y else y, out=out)

    dims = (*broadcast(x.dims[:-2], y.dims[:-2]), *out.dims[-2:])
    stretched = len(dims) > len(out.dims) or any(
        a.size == 1 != b.size for a, b in zip(out.dims, dims, strict=False)
    )
    full = ctx.temporary(dims, out.dtype) if stretched else out
    if ctx.on_host:
        _on_host(ctx, x, y, full, trans_x, trans_y)
    else:
        ctx.call(by_library, x, y, full, writes=[full], harmless=True)
    if stretched:
        copy(full, out=out)
