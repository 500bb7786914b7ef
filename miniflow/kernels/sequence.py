"""Kernels that compute along each sequence."""

from math import inf, sqrt

import numpy as np

from miniflow import jit
from miniflow.jit import In, Out, SeqIn, SeqOut, SeqSum, Shared, lanes, length, position, row
from miniflow.kernels import long_sequences
from miniflow.kernels.elementwise import multiply
from miniflow.kernels.sequence_matmul import factors, max_of_products, pooled_grads
from miniflow.kernels.softmax import softmax, softmax_columns, softmax_columns_grad, softmax_grad
from miniflow.ops import sequence as ops


@jit.per_sequence
def softmax_sequence(x: In, out: Out) -> None:
    if len(x) == 1 and abs(x[0]) < inf:
        out[0] = 1.0
    else:
        softmax(x, out)


softmax_sequence_grad = jit.per_sequence(softmax_grad)


@jit.kernel(ops.sequence_softmax)
def sequence_softmax(ctx: jit.Context) -> None:
    x, out = ctx.input("X"), ctx.output("Out")
    if x.width.size != 1:
        softmax_columns(x, out, logarithm=False)
    elif ctx.on_host:
        softmax_sequence(x, out)
    else:
        long_sequences.softmax_in_pieces(ctx, x, out)


@jit.kernel(ops.sequence_softmax.grad)
def sequence_softmax_grad(ctx: jit.Context) -> None:
    out, d_out, d_x = ctx.input("Out"), ctx.grad("Out"), ctx.grad("X")
    if out.width.size != 1:
        softmax_columns_grad(out, d_out, d_x, logarithm=False)
    elif ctx.on_host:
        softmax_sequence_grad(out, d_out, d_x)
    else:
        long_sequences.softmax_grad_in_pieces(ctx, out, d_out, d_x)


@jit.per_row
def pool_sum(x: In, out: SeqSum, pool_type: str) -> None:
    is_mean = pool_type in ("average", "mean")
    weight = 1.0 / length() if is_mean else 1.0 / sqrt(length()) if pool_type == "sqrt" else 1.0
    for j in lanes(len(x)):
        out[j] += x[j] * weight


@jit.per_sequence
def pad_empty(pooled: SeqIn, out: SeqOut, pad_value: float) -> None:
    for j in lanes(len(out)):
        out[j] = pooled[j] if length() else pad_value


@jit.per_sequence
def pool_end(x: In, out: SeqOut, pad_value: float, last: bool) -> None:
    for j in lanes(len(out)):
        out[j] = x[len(x) - 1 if last else 0, j] if len(x) else pad_value


def _pool_max(ctx: jit.Context, x: jit.Tensor, out: jit.Tensor, pad_value: float) -> None:
    index = ctx.output("MaxIndex")
    if x.storage in factors and x.rows is x.storage.dims[0]:
        max_of_products(ctx, *factors[x.storage], out, index, pad_value)
    else:
        long_sequences.column_maxima(ctx, x, out, index, pad_value)


@jit.kernel(ops.sequence_pool)
def sequence_pool(ctx: jit.Context) -> None:
    x, out = ctx.input("X"), ctx.output("Out")
    pool_type, pad_value = ctx.attr("pool_type"), ctx.attr("pad_value")
    if pool_type == "max":
        _pool_max(ctx, x, out, pad_value)
    elif pool_type == "min":
        multiply(x, -1.0, out=(negated := ctx.temporary(x.dims, x.dtype)))
        _pool_max(ctx, negated, highest := ctx.temporary(out.dims, out.dtype), -pad_value)
        multiply(highest, -1.0, out=out)
    elif pool_type in ("first", "last"):
        pool_end(x, out, pad_value, pool_type == "last")
    elif pad_value == 0:
        pool_sum(x, out, pool_type)
    else:
        pool_sum(x, pooled := ctx.temporary(out.dims, out.dtype), pool_type)
        pad_empty(pooled, out, pad_value, over=x.rows)


@jit.per_row
def pool_grad(d_out: SeqIn, index: SeqIn, d_x: Out, pool_type: str) -> None:
    """The gradient of a pool that picks one row: the first, the last, or for each column that in `index`."""
    for j in lanes(len(d_x)):
        chosen = index[j] if index is not None else 0 if pool_type == "first" else length() - 1
        gradient = d_out[j]
        d_x[j] = gradient if position() == chosen else 0.0


@jit.kernel(ops.sequence_pool.grad)
def sequence_pool_grad(ctx: jit.Context) -> None:
    d_out, d_x, pool_type = ctx.grad("Out"), ctx.grad("X"), ctx.attr("pool_type")
    if pool_type in ("max", "min") or (pool_type in ("first", "last") and not d_x.narrow):
        pool_grad(d_out, ctx.optional("MaxIndex"), d_x, pool_type)
    else:
        ctx.derive()
    if pool_type == "max":
        pooled_grads[d_x.storage] = ctx.input("MaxIndex"), d_out


def position_table(positions: int, width: int) -> np.ndarray:
    half = width // 2
    angles = np.arange(positions)[:, None] / 10000.0 ** (
        np.arange(half) / (half - 1) if half > 1 else np.ones(half)
    )
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


@jit.helper
def add_encoding(x: In, encoding: In, out: Out, alpha: float | None, beta: float) -> None:
    for j in lanes(len(x)):
        out[j] = (x[j] if alpha is None else alpha * x[j]) + beta * encoding[j]


@jit.per_row
def encode_ragged(x: In, table: Shared, out: Out, alpha: float, beta: float) -> None:
    add_encoding(x, table.row(position()), out, alpha, beta)


@jit.per_row
def encode_dense(x: In, table: Shared, out: Out, alpha: float, beta: float) -> None:
    add_encoding(x, table.row(row() % max(len(table), 1)), out, alpha, beta)


@jit.kernel(ops.add_position_encoding)
def add_position_encoding(ctx: jit.Context) -> None:
    x = ctx.input("X")
    encode, positions = (encode_ragged, x.rows.longest) if x.rows.ragged else (encode_dense, x.dims[1])
    table = ctx.table(position_table, positions, x.dims[-1], x.dtype)
    alpha = None if ctx.attr("alpha") == 1 else ctx.attr("alpha")
    encode(x.as_rows(), table, ctx.output("Out").as_rows(), alpha, ctx.attr("beta"))


@jit.kernel(ops.add_position_encoding.grad)
def add_position_encoding_grad(ctx: jit.Context) -> None:
    if ctx.attr("alpha") == 1:
        ctx.alias("X@GRAD", ctx.grad("Out"))
    else:
        multiply(ctx.grad("Out").as_rows(), ctx.attr("alpha"), out=ctx.grad("X").as_rows())
