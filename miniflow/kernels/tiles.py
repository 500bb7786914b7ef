"""A product of (stacks of) matrices, cut into tiles of its result that suit a CPU's caches."""

from dataclasses import dataclass
from typing import Any

from miniflow import jit
from miniflow.core.dims import Dim, as_dim
from miniflow.jit import Shared, SharedOut, View, dot, lanes, local, row
from miniflow.kernels.panels import dot_panels, panels_for, sized

TILE_ROWS, TILE_COLUMNS, TILE_DEPTH = 192, 256, 256
# A tile of a packed product takes a depth of up to WHOLE_DEPTH at once. It then has so few rows that at most
# WHOLE_ELEMENTS of `x` must stay in the cache.
WHOLE_DEPTH, WHOLE_ELEMENTS = 2048, 48 * 1536
LEAST_ROWS = 48  # that a tile needs in order to repay its pass over `y`
TILE_WORK = 2**17  # multiplications that are worth a tile of their own


@dataclass(frozen=True)
class Operands:
    """How the two factors are stored. A body is compiled with these as constants."""

    trans_x: bool
    trans_y: bool
    x_stacked: bool  # whether it has a matrix for each of the result's, or one for all
    y_stacked: bool


@jit.helper
def tile_at(index: int, rows: int, columns: int, tall: int, wide: int) -> tuple[int, int, int]:
    """Which matrix of a stack a tile is in, and its first row and column there."""
    downs, acrosses = (rows + tall - 1) // max(tall, 1), (columns + wide - 1) // max(wide, 1)
    band, left = index // max(acrosses, 1), index % max(acrosses, 1) * wide
    return band // max(downs, 1), band % max(downs, 1) * tall, left


@jit.helper
def matrices_at(
    stack: int, x: View, y: View, rows: int, columns: int, depth: int, given: Operands
) -> tuple[Any, Any]:
    """The factors of one matrix of the result, as they are stored."""
    x_rows, y_rows = depth if given.trans_x else rows, columns if given.trans_y else depth
    a = x[stack * x_rows : (stack + 1) * x_rows] if given.x_stacked else x
    return a, y[stack * y_rows : (stack + 1) * y_rows] if given.y_stacked else y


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
    stack, top, left = tile_at(row(), rows, out.width, tall, wide)
    tile = out[stack * rows : (stack + 1) * rows][top : top + tall, left : left + wide]
    a, b = matrices_at(stack, x, y, rows, out.width, depth, given)
    # Rows that lie far apart evict each other from the cache, so a tile that reads them often copies them.
    near = local(TILE_DEPTH, TILE_ROWS + 16) if given.trans_x else local(TILE_ROWS, TILE_DEPTH + 16)
    in_layers = (len(tile) > 12 and not (is_packed and depth <= WHOLE_DEPTH)) or given.trans_x
    copies = in_layers and len(tile) > 12 and tile.width > 48 and x.width > near.width
    step = TILE_DEPTH if in_layers else max(depth, 1)
    first = 0
    while first < max(depth, 1):
        last = first + step
        own = a[first:last, top : top + tall] if given.trans_x else a[top : top + tall, first:last]
        other = b[left : left + wide, first:last].T if given.trans_y else b[first:last, left : left + wide]
        if copies:
            for i in range(len(own)):
                for j in lanes(own.width):
                    near[i, j] = own[i, j]
            copied = near[: len(own), : own.width]
            add_to_tile(copied, other, panels, tile, depth, first, left, is_packed, given)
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
    if columns <= TILE_COLUMNS and rows >= 4 * LEAST_ROWS:  # cutting so few columns would read `x` twice
        count = max(count + (count & 1), 4)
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


def tile_count(stacks: int, rows: int, columns: int, tall: int, wide: int) -> int:
    return stacks * ((rows + tall - 1) // tall) * ((columns + wide - 1) // wide)


def _tile_cost(rows: int, columns: int, depth: int, tall: int, wide: int) -> int:
    return max(min(rows, tall), 4) * min(columns, wide) * (depth + 4) // 4


def by_tiles(
    ctx: jit.Context, x: jit.Tensor, y: jit.Tensor, out: jit.Tensor, depth: Dim, given: Operands
) -> None:
    """`out` is [stacks, rows, columns]. The matrices of `x`, and of `y`, lie one below the other."""
    stacks, rows, columns = out.dims
    may_pack = not (given.y_stacked or given.trans_x)
    panels, is_packed = panels_for(ctx, x, rows, y, given.trans_y, fused=False) if may_pack else (None, 0)
    tall = sized(_tile_rows, stacks, rows, columns, depth, as_dim(is_packed))
    wide = sized(_tile_columns, stacks, rows, columns, depth, tall)
    count = sized(tile_count, stacks, rows, columns, tall, wide)
    cost = sized(_tile_cost, rows, columns, depth, tall, wide)
    multiply_tile(
        x, y, panels, out.as_rows(), rows, depth, tall, wide, is_packed, given, over=count, cost=cost
    )
