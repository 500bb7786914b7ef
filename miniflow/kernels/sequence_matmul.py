"""Kernels for the products of two sequences' rows, and for each row's greatest product.

The bodies are launched for each row, and the first row of a tile does the tile's work, so that a long
sequence spreads over threads.

A max pool of the products reads their factors instead, and the products' gradient reads the pool's. As with a
sparse gradient, the launches that fill the large tensors are still declared, and are dropped as dead code
unless something else reads them.
"""

from dataclasses import dataclass
from math import inf
from weakref import WeakKeyDictionary

from miniflow import jit
from miniflow.core.dims import Dim, product
from miniflow.jit import In, Out, Shared, SharedOut, Siblings, View, dot, lanes, length, local, position, row
from miniflow.jit.tensor import Storage
from miniflow.kernels.maxima import better_in_column
from miniflow.kernels.positions import first_row, scatter_rows
from miniflow.ops import sequence_matmul as ops

Pair = tuple[jit.Tensor, jit.Tensor]

# For the output of each `sequence_matmul`: its X and Y.
factors: WeakKeyDictionary[Storage, Pair] = WeakKeyDictionary()
# For the gradient of each max pool's input: the pool's MaxIndex, and the gradient of its output.
pooled_grads: WeakKeyDictionary[Storage, Pair] = WeakKeyDictionary()


@dataclass(frozen=True)
class Tiling:
    tile: int  # rows of the launch's own side
    block: int  # rows of the other side


def _tiling(ctx: jit.Context) -> Tiling:
    return Tiling(48, 192) if ctx.on_host else Tiling(16, 64)


def cost_against(other: jit.Tensor) -> Dim:
    """The work of a row that meets the longest sequence of the other side."""
    return product([other.rows.longest, other.width])


@jit.helper
def rows_of_my_tile(tiling: Tiling) -> int:
    """The number of rows in the tile that begins at this row, or 0 if none begins here."""
    return 0 if position() % tiling.tile else min(tiling.tile, length() - position())


@jit.helper
def products_with_block(x: View, y: View, first: int, tiling: Tiling) -> View:
    """The products of a block of Y's rows, from `first` on, with this tile of X's rows.

    The result has a column for each row of the tile. So `dot` transposes the tile, which is the smaller.
    """
    rows, count = rows_of_my_tile(tiling), min(tiling.block, len(y) - first)
    products = local(tiling.block, tiling.tile)[:count, :rows]
    dot(y[first : first + count], x[position() : position() + rows].T, products)
    return products


@jit.per_row
def multiply(x: Siblings, y: Siblings, start: In, out: SharedOut, tiling: Tiling) -> None:
    for first in range(0, len(y) if rows_of_my_tile(tiling) else 0, tiling.block):
        products = products_with_block(x, y, first, tiling)
        for i in range(products.width):
            at = start[0] + i * len(y) + first
            for j in lanes(len(products)):
                out[at + j] = products[j, i]


def _starts(ctx: jit.Context, products: jit.Tensor) -> jit.Tensor:
    """Where the products of each row of X begin."""
    first_row(starts := ctx.temporary([products.rows.parent], "int64"), over=products.rows)
    return starts


@jit.kernel(ops.sequence_matmul)
def sequence_matmul(ctx: jit.Context) -> None:
    x, y, out = ctx.input("X"), ctx.input("Y"), ctx.output("Out")
    multiply(x, y, _starts(ctx, out), out, _tiling(ctx), cost=cost_against(y))
    factors[out.storage] = x, y


@jit.per_row
def multiply_grad(
    other: Siblings, starts: Siblings, d_out: Shared, d_own: SharedOut, tiling: Tiling, of_x: bool
) -> None:
    """The gradient of one side. A sequence's part of `d_out` is a matrix with a row for each row of X."""
    rows, stride = rows_of_my_tile(tiling), len(other) if of_x else length()
    part = local(tiling.tile, tiling.block) if of_x else local(tiling.block, tiling.tile)
    for first in range(0, max(len(other), 1) if rows else 0, tiling.block):
        count = min(tiling.block, len(other) - first)
        top, left, height, width = (
            (position(), first, rows, count) if of_x else (first, position(), count, rows)
        )
        for i in range(height):
            at = starts[0] + (top + i) * stride + left
            for j in lanes(width):
                part[i, j] = d_out[at + j]
        weights = part[:rows, :count] if of_x else part[:count, :rows].T
        dot(weights, other[first : first + count], d_own[row() : row() + rows], add=first > 0)


@jit.per_row
def maximize(
    x: Siblings, y: Siblings, out: SharedOut, index: SharedOut, pad_value: float, tiling: Tiling
) -> None:
    """Each row of the tile has a lane, so a maximum needs no comparison across lanes."""
    for first in range(0, max(len(y), 1) if rows_of_my_tile(tiling) else 0, tiling.block):
        products = products_with_block(x, y, first, tiling)
        for i in lanes(products.width):
            best = out[row() + i] if first else -inf if len(y) else pad_value
            before = index[row() + i] - first if first else 0
            best, at = better_in_column(products, 0, len(products), i, best, before)
            out[row() + i], index[row() + i] = best, first + at


def max_of_products(
    ctx: jit.Context, x: jit.Tensor, y: jit.Tensor, out: jit.Tensor, index: jit.Tensor, pad_value: float
) -> None:
    maximize(x, y, out, index, pad_value, _tiling(ctx), over=x.rows, cost=cost_against(y))


@jit.per_row
def maximize_grad(index: In, d_max: In, y: Siblings, d_x: Out) -> None:
    for j in lanes(len(d_x)):
        d_x[j] = d_max[0] * y[index[0], j] if len(y) else 0.0


@jit.kernel(ops.sequence_matmul.grad)
def sequence_matmul_grad(ctx: jit.Context) -> None:
    x, y = ctx.input("X"), ctx.input("Y")
    d_out, d_x, d_y = ctx.grad("Out"), ctx.grad("X"), ctx.grad("Y")
    if d_out.storage in pooled_grads and d_out.rows is d_out.storage.dims[0]:
        index, d_max = (tensor.reshape(x.rows) for tensor in pooled_grads[d_out.storage])
        maximize_grad(index, d_max, y, d_x)
        scatter_rows(d_y, index, x, d_max)
    else:
        starts, tiling = _starts(ctx, d_out), _tiling(ctx)
        multiply_grad(y, starts, d_out, d_x, tiling, True, over=x.rows, cost=cost_against(y))
        multiply_grad(x, starts, d_out, d_y, tiling, False, over=y.rows, cost=cost_against(x))
