"""Five ops with only a forward kernel each. miniflow derives their gradients."""

from math import exp, inf, log, sqrt

import numpy as np

import miniflow as mf
from miniflow import jit
from miniflow.jit import In, Out, SeqOut, Shared, lanes, position


@mf.op
def rms_scale(x: mf.Variable, weight: mf.Variable) -> mf.Variable:
    """RMSNorm: each row over its root mean square, times the weights."""
    mf.agree(x.dims[1], *weight.dims)
    return x.like()


@jit.per_row
def normalize(x: In, weight: Shared, out: Out) -> None:
    squares = 0.0
    for j in lanes(len(x)):
        squares += x[j] * x[j]
    factor = 1.0 / sqrt(squares / len(x) + 1e-6)
    for j in lanes(len(x)):
        out[j] = x[j] * factor * weight[j]


@jit.kernel(rms_scale)
def rms_scale_kernel(ctx: jit.Context) -> None:
    normalize(ctx.input("X"), ctx.input("Weight"), ctx.output("Out"))


@mf.op
def max_sim(query: mf.Variable, document: mf.Variable) -> mf.Variable:
    """The sum, over a query's rows, of the highest product with a row of its document."""
    mf.agree(query.dims[1], document.dims[1])
    return query.like([mf.agree(query.rows.parent, document.rows.parent)])


@jit.per_sequence
def best_matches(query: In, document: In, out: SeqOut) -> None:
    total = 0.0
    for i in range(len(query)):
        best = -inf
        for t in range(len(document)):
            score = 0.0
            for j in lanes(query.width):
                score += query[i, j] * document[t, j]
            best = max(best, score)
        total += best if len(document) else 0.0
    out[0] = total


@jit.kernel(max_sim)
def max_sim_kernel(ctx: jit.Context) -> None:
    best_matches(ctx.input("Query"), ctx.input("Document"), ctx.output("Out"))


@mf.op
def gated_scan(x: mf.Variable, gate: mf.Variable) -> mf.Variable:
    """h[t] = gate[t] * h[t - 1] + x[t], along each sequence."""
    return x.like([mf.agree(*sizes) for sizes in zip(x.dims, gate.dims, strict=True)])


@jit.per_sequence
def scan(x: In, gate: In, out: Out) -> None:
    for j in lanes(x.width):
        state = 0.0
        for t in range(len(x)):
            state = gate[t, j] * state + x[t, j]
            out[t, j] = state


@jit.kernel(gated_scan)
def gated_scan_kernel(ctx: jit.Context) -> None:
    scan(ctx.input("X"), ctx.input("Gate"), ctx.output("Out"))


@mf.op
def log_sum_exp_pool(x: mf.Variable) -> mf.Variable:
    """The log of the summed exponentials of each column of a sequence; 0 for an empty one."""
    return x.like(rows=x.rows.parent)


@jit.per_sequence
def pool(x: In, out: SeqOut) -> None:
    for j in lanes(x.width):
        top, total = -inf, 0.0
        for t in range(len(x)):
            top = max(top, x[t, j])
        for t in range(len(x)):
            total += exp(x[t, j] - top)
        out[j] = top + log(total) if len(x) else 0.0


@jit.kernel(log_sum_exp_pool)
def log_sum_exp_pool_kernel(ctx: jit.Context) -> None:
    pool(ctx.input("X"), ctx.output("Out"))


def _even(width: int) -> None:
    if width % 2:
        raise ValueError(f"the width must be even, not {width}")


@mf.op
def rotary(x: mf.Variable) -> mf.Variable:
    """Turn columns j and j + width / 2 of each row, by an angle that grows with its position."""
    _ = x.rows.parent
    mf.check(_even, x.dims[1])
    return x.like()


@jit.per_row
def rotate(x: In, table: Shared, out: Out) -> None:
    half, turn = len(x) // 2, table.row(position())
    for j in lanes(half):
        out[j] = x[j] * turn[j] - x[j + half] * turn[j + half]
        out[j + half] = x[j] * turn[j + half] + x[j + half] * turn[j]


def turns(positions: int, width: int) -> np.ndarray:
    """The cosines, and then the sines, of each position's angles."""
    angles = np.arange(positions)[:, None] / 10000.0 ** (np.arange(width // 2) / (width // 2))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


@jit.kernel(rotary)
def rotary_kernel(ctx: jit.Context) -> None:
    x = ctx.input("X")
    rotate(x, ctx.table(turns, x.rows.longest, x.width, x.dtype), ctx.output("Out"))
