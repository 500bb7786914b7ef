"""A product of (stacks of) matrices on a GPU, with a thread block for each tile of its result.

A deep product with few tiles, such as a weight's gradient, is also split along its depth. A second launch
adds the parts in order, so the result is repeatable.
"""

from miniflow import jit
from miniflow.core.dims import ONE, Dim, as_dim, product
from miniflow.jit import Out, Shared, SharedOut, dot, lanes, row
from miniflow.kernels.panels import sized
from miniflow.kernels.tiles import Operands, matrices_at, tile_at, tile_count

TILE = 64  # rows, and columns
BLOCKS = 256  # thread blocks that fill a large GPU
MIN_SPAN = 128  # of the depth, that is worth a part of its own


@jit.per_row
def multiply_part(
    x: Shared, y: Shared, out: SharedOut, stacks: int, rows: int, depth: int, span: int, given: Operands
) -> None:
    """One tile, over `span` of the depth. `out` has the whole stack of results for each such part."""
    matrix, top, left = tile_at(row(), rows, out.width, TILE, TILE)
    first = matrix // max(stacks, 1) * span
    a, b = matrices_at(matrix % max(stacks, 1), x, y, rows, out.width, depth, given)
    dot(
        (a.T if given.trans_x else a)[top : top + TILE, first : first + span],
        (b.T if given.trans_y else b)[first : first + span, left : left + TILE],
        out[matrix * rows : (matrix + 1) * rows][top : top + TILE, left : left + TILE],
    )


@jit.per_row
def add_parts(parts: Shared, out: Out) -> None:
    for j in lanes(len(out)):
        total = 0.0
        for part in range(len(parts)):
            total += parts[part, row() * len(out) + j]
        out[j] = total


def _parts(tiles: int, depth: int) -> int:
    return max(min(BLOCKS // max(tiles, 1), depth // MIN_SPAN), 1)


def _span(depth: int, parts: int) -> int:
    """A multiple of 32, so that the parts of a row start on cache lines."""
    return (depth + 32 * parts - 1) // (32 * parts) * 32


def by_gpu_tiles(
    ctx: jit.Context, x: jit.Tensor, y: jit.Tensor, out: jit.Tensor, depth: Dim, given: Operands
) -> None:
    """The arguments are those of `by_tiles`."""
    stacks, rows, columns = out.dims
    tiles = sized(tile_count, stacks, rows, columns, as_dim(TILE), as_dim(TILE))
    splits = tiles.size is not None and 2 * tiles.size <= BLOCKS and (depth.size is None or depth.size > 1024)
    parts = sized(_parts, tiles, depth) if splits else ONE
    target = ctx.temporary([parts, *out.dims], out.dtype) if splits else out
    sizes = stacks, rows, depth, sized(_span, depth, parts) if splits else depth
    multiply_part(
        x, y, target.as_rows(), *sizes, given, over=product([parts, tiles]), cost=product([TILE, depth])
    )
    if splits:
        add_parts(target.as_rows(1), out.as_rows())
