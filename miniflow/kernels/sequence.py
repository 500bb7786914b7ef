"""Kernels that compute along each sequence."""

from math import exp, inf, isnan, sqrt

import numpy as np

from miniflow import jit
from miniflow.jit import In, Out, SeqIn, SeqOut, SeqSum, Shared, lanes, length, position, row
from miniflow.kernels.elementwise import multiply
from miniflow.kernels.sequence_edit import copy_from, narrow
from miniflow.ops import sequence as ops


@jit.helper
def softmax(x: In, out: Out) -> tuple[float, float]:
    """Returns what was subtracted from the scores, and the sum of their exponentials after that."""
    top = -inf
    for i in lanes(x.size):
        top = max(top, x[i])
    shift, total = 0.0 if top == -inf else top, 0.0
    for i in lanes(x.size):
        out[i] = weight = exp(x[i] - shift)
        total += weight
    factor = 0.0 if total == 0.0 else 1.0 / total
    for i in lanes(x.size):
        out[i] *= factor
    return shift, total


@jit.helper
def softmax_grad(out: In, d_out: In, d_x: Out) -> None:
    dot = 0.0
    for i in lanes(out.size):
        dot += out[i] * d_out[i]
    for i in lanes(out.size):
        d_x[i] = out[i] * (d_out[i] - dot)


@jit.per_sequence
def softmax_sequence(x: In, out: Out) -> None:
    if len(x) == 1 and abs(x[0]) < inf:
        out[0] = 1.0
    else:
        softmax(x, out)


softmax_sequence_grad = jit.per_sequence(softmax_grad)


@jit.kernel(ops.sequence_softmax)
def sequence_softmax(ctx: jit.Context) -> None:
    softmax_sequence(ctx.input("X"), ctx.output("Out"))


@jit.kernel(ops.sequence_softmax.grad)
def sequence_softmax_grad(ctx: jit.Context) -> None:
    softmax_sequence_grad(ctx.input("Out"), ctx.grad("Out"), ctx.grad("X"))


@jit.helper
def pool_weight(pool_type: str) -> float:
    return 1.0 / length() if pool_type == "average" else 1.0 / sqrt(length()) if pool_type == "sqrt" else 1.0


@jit.per_row
def pool_sum(x: In, out: SeqSum, pool_type: str) -> None:
    weight = pool_weight(pool_type)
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


@jit.per_sequence
def pool_max(x: In, out: SeqOut, index: SeqOut, pad_value: float) -> None:
    for first in range(0, max(len(x), 1), 32):  # a few rows at a time, so that columns are read from cache
        for j in lanes(len(out)):
            best = (out[j] if first else x[0, j]) if len(x) else pad_value
            at = index[j] if first else 0
            for t in range(first, min(first + 32, len(x))):
                value = x[t, j]
                better = not (value <= best or isnan(best))
                best, at = value if better else best, t if better else at
            out[j], index[j] = best, at


@jit.kernel(ops.sequence_pool)
def sequence_pool(ctx: jit.Context) -> None:
    x, out, pool_type, pad_value = (
        ctx.input("X"),
        ctx.output("Out"),
        ctx.attr("pool_type"),
        ctx.attr("pad_value"),
    )
    if pool_type == "max":
        pool_max(x, out, ctx.output("MaxIndex"), pad_value)
    elif pool_type in ("first", "last"):
        pool_end(x, out, pad_value, pool_type == "last")
    elif pad_value == 0:
        pool_sum(x, out, pool_type)
    else:
        pool_sum(x, pooled := ctx.temporary(out.dims, out.dtype), pool_type)
        pad_empty(pooled, out, pad_value, over=x.rows)


@jit.per_row
def pool_grad(d_out: SeqIn, index: SeqIn, d_x: Out, pool_type: str) -> None:
    weight = pool_weight(pool_type)
    for j in lanes(len(d_x)):
        if pool_type in ("max", "first", "last"):
            chosen = index[j] if pool_type == "max" else 0 if pool_type == "first" else length() - 1
            gradient = d_out[j]
            d_x[j] = gradient if position() == chosen else 0.0
        else:
            d_x[j] = d_out[j] * weight


@jit.per_sequence
def pool_end_grad(d_out: SeqIn, d_x: Out, last: bool) -> None:
    copy_from(d_out, d_x.width - d_x.size if last else 0, 0.0, d_x)


@jit.kernel(ops.sequence_pool.grad)
def sequence_pool_grad(ctx: jit.Context) -> None:
    d_out, d_x, pool_type = ctx.grad("Out"), ctx.grad("X"), ctx.attr("pool_type")
    if pool_type in ("first", "last") and narrow(d_x):
        pool_end_grad(d_out, d_x, pool_type == "last")
    else:
        pool_grad(d_out, ctx.optional("MaxIndex"), d_x, pool_type)


def position_table(positions: int, width: int) -> np.ndarray:
    half = width // 2
    angles = np.arange(positions)[:, None] / 10000.0 ** (
        np.arange(half) / (half - 1) if half > 1 else np.ones(half)
    )
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


@jit.helper
def add_encoding(x: In, encoding: In, out: Out, alpha: float, beta: float) -> None:
    for j in lanes(len(x)):
        out[j] = alpha * x[j] + beta * encoding[j]


@jit.per_row
def encode_ragged(x: In, table: Shared, out: Out, alpha: float, beta: float) -> None:
    add_encoding(x, table.row(position()), out, alpha, beta)


@jit.per_row
def encode_dense(x: In, table: Shared, out: Out, alpha: float, beta: float) -> None:
    add_encoding(x, table.row(row() % len(table)), out, alpha, beta)


@jit.kernel(ops.add_position_encoding)
def add_position_encoding(ctx: jit.Context) -> None:
    x = ctx.input("X")
    encode, positions = (encode_ragged, x.rows.longest) if x.rows.ragged else (encode_dense, x.dims[1])
    table = ctx.table(position_table, positions, x.dims[-1], x.dtype)
    encode(x.as_rows(), table, ctx.output("Out").as_rows(), ctx.attr("alpha"), ctx.attr("beta"))


@jit.kernel(ops.add_position_encoding.grad)
def add_position_encoding_grad(ctx: jit.Context) -> None:
    if ctx.attr("alpha") == 1:
        ctx.alias("X@GRAD", ctx.grad("Out"))
    else:
        multiply(ctx.grad("Out").as_rows(), ctx.attr("alpha"), out=ctx.grad("X").as_rows())
