"""The ops of examples/forward_only.py again, each with a backward kernel written by hand.

They keep from the forward pass whatever saves work.
"""

from collections.abc import Callable
from math import exp, inf, sqrt
from typing import Any

import miniflow as mf
from examples import forward_only as derived
from miniflow import jit
from miniflow.jit import In, Out, SeqIn, SeqOut, Shared, Sum, lanes, position


def register(op: Any, reads: list[str], forward: Callable[..., None], backward: Callable[..., None]) -> None:
    """The backward body gets what it reads, the output's gradient, and the inputs' gradients."""
    op.grad_maker(lambda g: g.grad_op(g.wanted, reads))
    jit.kernel(op)(forward)
    jit.kernel(op.grad)(lambda ctx: backward(*map(ctx.input, reads), *map(ctx.grad, ["Out", *op.slots])))


@mf.op
def rms_scale_by_hand(x: mf.Variable, weight: mf.Variable) -> mf.Variable:
    mf.side_outputs(Factor=x.like([x.rows]))
    return x.like()


@jit.per_row
def normalize(x: In, weight: Shared, out: Out, kept: Out) -> None:
    squares = 0.0
    for j in lanes(len(x)):
        squares += x[j] * x[j]
    kept[0] = factor = 1.0 / sqrt(squares / len(x) + 1e-6)
    for j in lanes(len(x)):
        out[j] = x[j] * factor * weight[j]


@jit.per_row
def normalize_grad(x: In, weight: Shared, kept: In, d_out: In, d_x: Out, d_weight: Sum) -> None:
    factor, dot = kept[0], 0.0
    for j in lanes(len(x)):
        dot += d_out[j] * weight[j] * x[j]
    slope = dot * factor**3 / len(x)
    for j in lanes(len(x)):
        d_x[j] = d_out[j] * weight[j] * factor - x[j] * slope
        d_weight[j] += d_out[j] * x[j] * factor


register(
    rms_scale_by_hand,
    ["X", "Weight", "Factor"],
    lambda ctx: normalize(*map(ctx.optional, ["X", "Weight", "Out", "Factor"])),
    normalize_grad,
)


@mf.op
def max_sim_by_hand(query: mf.Variable, document: mf.Variable) -> mf.Variable:
    mf.side_outputs(Match=query.like([query.rows], dtype="int64"))
    return query.like([query.rows.parent])


@jit.per_sequence
def best_matches(query: In, document: In, out: SeqOut, match: Out) -> None:
    total = 0.0
    for i in range(len(query)):
        best, at = -inf, 0
        for t in range(len(document)):
            score = 0.0
            for j in lanes(query.width):
                score += query[i, j] * document[t, j]
            best, at = max(best, score), t if score > best else at
        total += best if len(document) else 0.0
        match[i] = at
    out[0] = total


@jit.per_sequence
def best_matches_grad(
    query: In, document: In, match: In, d_out: SeqIn, d_query: Out, d_document: Out
) -> None:
    for j in lanes(document.size):
        d_document[j] = 0.0
    for i in range(len(query)):
        at, weight = match[i], d_out[0]
        for j in lanes(query.width):
            d_query[i, j] = weight * document[at, j] if len(document) else 0.0
            if len(document):
                d_document[at, j] += weight * query[i, j]


register(
    max_sim_by_hand,
    ["Query", "Document", "Match"],
    lambda ctx: best_matches(*map(ctx.optional, ["Query", "Document", "Out", "Match"])),
    best_matches_grad,
)


@mf.op
def gated_scan_by_hand(x: mf.Variable, gate: mf.Variable) -> mf.Variable:
    return derived.gated_scan.infer(x, gate)


@jit.per_sequence
def scan_grad(gate: In, out: In, d_out: In, d_x: Out, d_gate: Out) -> None:
    for j in lanes(out.width):
        later = 0.0
        for t in reversed(range(len(out))):
            d_x[t, j] = d_state = d_out[t, j] + later
            d_gate[t, j] = d_state * out[t - 1, j] if t else 0.0
            later = d_state * gate[t, j]


register(gated_scan_by_hand, ["Gate", "Out"], derived.gated_scan_kernel, scan_grad)


@mf.op
def log_sum_exp_pool_by_hand(x: mf.Variable) -> mf.Variable:
    return x.like(rows=x.rows.parent)


@jit.per_row
def pool_grad(x: In, out: SeqIn, d_out: SeqIn, d_x: Out) -> None:
    for j in lanes(len(x)):
        d_x[j] = d_out[j] * exp(x[j] - out[j])


register(log_sum_exp_pool_by_hand, ["X", "Out"], derived.log_sum_exp_pool_kernel, pool_grad)


@mf.op
def rotary_by_hand(x: mf.Variable) -> mf.Variable:
    return x.like()


@jit.per_row
def rotate_back(d_out: In, table: Shared, d_x: Out) -> None:
    half, turn = len(d_out) // 2, table.row(position())
    for j in lanes(half):
        d_x[j] = d_out[j] * turn[j] + d_out[j + half] * turn[j + half]
        d_x[j + half] = d_out[j + half] * turn[j] - d_out[j] * turn[j + half]


rotary_by_hand.grad_maker(lambda g: g.grad_op(["X"], []))
jit.kernel(rotary_by_hand)(derived.rotary_kernel)


@jit.kernel(rotary_by_hand.grad)
def rotary_grad(ctx: jit.Context) -> None:
    d_x = ctx.grad("X")
    rotate_back(ctx.grad("Out"), ctx.table(derived.turns, d_x.rows.longest, d_x.width, d_x.dtype), d_x)
