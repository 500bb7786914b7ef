"""Matrix products for other kernels to declare.

They are bodies round `dot`. One with a small fixed matrix runs on blocks of rows, and so fuses with the
launches before and after it; any other is cut into tiles of its result. A GPU leaves the largest to cuBLAS.
"""

from math import inf
from typing import Any

from miniflow import jit
from miniflow.core.dims import ONE, product
from miniflow.core.dtypes import Array
from miniflow.jit import In, Out, Shared, Sum, dot
from miniflow.jit.standard import copy
from miniflow.jit.tensor import MAX_LOCAL, WIDE
from miniflow.kernels.elementwise import multiply
from miniflow.kernels.gpu_tiles import by_gpu_tiles
from miniflow.kernels.panels import dot_panels, pack_panel, panels_for
from miniflow.kernels.tiles import Operands, by_tiles
from miniflow.ops.checks import broadcast

MAX_FUSED = 2**17  # elements of a matrix that stays in cache while blocks of rows go by
MAX_OWN = 2**18  # elements of the smallest of a product's three matrices, above which a GPU calls cuBLAS


@jit.per_block
def multiply_rows(x: In, matrix: Shared, panels: Shared, out: Out, transposed: bool, is_packed: int) -> None:
    if panels is not None and is_packed:
        dot_panels(x, panels, out, x.width)
    else:
        dot(x, matrix.T if transposed else matrix, out)


@jit.per_block
def sum_outer_products(x: In, y: In, total: Sum) -> None:
    dot(x.T, y, total)


def _is_small(ctx: jit.Context, matrix: jit.Tensor) -> bool:
    """On a GPU, a larger one pays in a loop, since the loop can then be a single kernel."""
    most = MAX_OWN if ctx.in_loop and not ctx.on_host else MAX_FUSED
    sizes = [dim.size or most + 1 for dim in matrix.dims]
    return len(sizes) == 2 and max(sizes) <= MAX_LOCAL and sizes[0] * sizes[1] <= most


def _cost(matrix: jit.Tensor) -> int:
    """Of one row: a multiplication in registers is far cheaper than an element in memory."""
    return (matrix.size.size or 0) // 4 + 1


def _sum_outer_products(ctx: jit.Context, x: jit.Tensor, y: jit.Tensor, out: jit.Tensor) -> None:
    """On a CPU, `dot` skips its first operand's zeros, and fills vectors with its second's columns."""
    y_first = y.narrow or (y.storage.often_zero and not x.storage.often_zero)
    if ctx.on_host and y_first and (x.width.size or 0) >= 2 * WIDE:
        sum_outer_products(y, x, flipped := ctx.temporary(out.dims[::-1], out.dtype), cost=_cost(out))
        pack_panel(flipped, out, 0, *out.dims, True, None, over=ONE, cost=product([out.size, 8]))
    else:
        sum_outer_products(x, y, out, cost=_cost(out))


def _stacked(ctx: jit.Context, tensor: jit.Tensor, out: jit.Tensor) -> tuple[jit.Tensor, bool]:
    """A factor's matrices one below the other, and whether it has one for each of the result's."""
    dims = tensor.dims[:-2]
    if product(dims) is ONE:
        return tensor.as_rows(), False
    if len(dims) < len(out.dims) - 2 or any(
        a.size == 1 != b.size for a, b in zip(dims, out.dims, strict=False)
    ):
        copy(tensor, out=(tensor := ctx.temporary([*out.dims[:-2], *tensor.dims[-2:]], tensor.dtype)))
    return tensor.as_rows(), True


def _by_library(
    ctx: jit.Context, x: jit.Tensor, y: jit.Tensor, out: jit.Tensor, trans_x: bool, trans_y: bool
) -> None:
    xp = ctx.xp

    def matmul(x: Array, y: Array, out: Array) -> None:
        xp.matmul(x.swapaxes(-1, -2) if trans_x else x, y.swapaxes(-1, -2) if trans_y else y, out=out)

    ctx.call(matmul, x, y, out, writes=[out], harmless=True)


def _multiply(
    ctx: jit.Context, x: jit.Tensor, y: jit.Tensor, out: jit.Tensor, trans_x: bool, trans_y: bool
) -> None:
    plain, depth = len(x.dims) == len(y.dims) == 2, x.dims[-2 if trans_x else -1]
    least, middle, _ = sorted(inf if dim.size is None else dim.size for dim in (*out.dims[-2:], depth))
    if plain and not trans_x and (x.width is ONE or out.width is ONE):
        multiply(x, y.reshape(1, y.size), out=out)
    elif plain and trans_x and not trans_y and ONE in (x.width, y.width):
        multiply(x, y, out=out.reshape(1, out.size))
    elif plain and not trans_x and _is_small(ctx, y):
        panels, is_packed = panels_for(ctx, x, x.rows, y, trans_y, fused=True) if ctx.on_host else (None, 0)
        multiply_rows(x, y, panels, out, trans_y, is_packed, cost=_cost(y))
    elif plain and trans_x and not trans_y and _is_small(ctx, out) and (ctx.on_host or ctx.in_loop):
        _sum_outer_products(ctx, x, y, out)
    elif not (ctx.on_host or ctx.in_loop) and least * middle > MAX_OWN:
        _by_library(ctx, x, y, out, trans_x, trans_y)
    else:
        (x, x_stacked), (y, y_stacked) = _stacked(ctx, x, out), _stacked(ctx, y, out)
        stack = out.reshape(product(out.dims[:-2]).dense, *out.dims[-2:])
        given = Operands(trans_x, trans_y, x_stacked, y_stacked)
        (by_tiles if ctx.on_host else by_gpu_tiles)(ctx, x, y, stack, depth, given)


def gemm(
    ctx: jit.Context, x: jit.Tensor, y: jit.Tensor, out: Any, trans_x: bool = False, trans_y: bool = False
) -> None:
    """Declare a product of (stacks of) matrices. Stack axes that `out` lacks are summed over."""
    if out is None:
        return
    dims = (*broadcast(x.dims[:-2], y.dims[:-2]), *out.dims[-2:])
    stretched = len(dims) > len(out.dims) or any(
        a.size == 1 != b.size for a, b in zip(out.dims, dims, strict=False)
    )
    full = ctx.temporary(dims, out.dtype) if stretched else out
    _multiply(ctx, x, y, full, trans_x, trans_y)
    if stretched:
        copy(full, out=out)
