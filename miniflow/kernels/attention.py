"""Kernels for attention, in tiles: no matrix of scores is ever stored.

A work item owns a tile of one sequence's rows, and meets the other side's rows a block at a time. Each row
of the tile has a lane, so a softmax needs no sum across lanes. Forward, the tile is queries. Backward,
tiles of queries make Q's gradient and tiles of keys make K's and V's, so no two items add to one row.

Norms keeps, for each query and head, the largest product and the reciprocal of the softmax's sum.
"""

from dataclasses import dataclass
from math import exp, inf
from typing import Any

from miniflow import jit
from miniflow.jit import In, Out, SharedOut, Siblings, View, lanes, length, local, position, row
from miniflow.jit.steps import MAX_LOCAL
from miniflow.kernels.crf import reciprocal, shift_for
from miniflow.ops import attention as ops

BLOCK = 64  # rows of the other side
EIGHT = tuple(range(8))


@dataclass(frozen=True)
class Heads:
    """What a body is compiled for."""

    number: int
    key_width: int
    value_width: int
    tile: int
    causal: bool


@jit.helper
def eight_dots(a: View, starts: Any, a_step: int, b: View, b_start: int, b_step: int, depth: int) -> Any:
    """Eight dot products that share their second vector: enough to keep a core's multipliers busy."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = 0.0
    for i in range(depth):
        at, y = i * a_step, b[b_start + i * b_step]
        s0 += a[starts[0] + at] * y
        s1 += a[starts[1] + at] * y
        s2 += a[starts[2] + at] * y
        s3 += a[starts[3] + at] * y
        s4 += a[starts[4] + at] * y
        s5 += a[starts[5] + at] * y
        s6 += a[starts[6] + at] * y
        s7 += a[starts[7] + at] * y
    return s0, s1, s2, s3, s4, s5, s6, s7


@jit.helper
def eight_starts(first: int, step: int, last: int) -> Any:
    """Evenly spaced indices. Any past `last` repeat it, so a ragged edge needs no code of its own."""
    a, b, c, d = first, min(first + step, last), min(first + 2 * step, last), min(first + 3 * step, last)
    e, f = min(first + 4 * step, last), min(first + 5 * step, last)
    return a, b, c, d, e, f, min(first + 6 * step, last), min(first + 7 * step, last)


@jit.helper
def own_row(lane: int) -> int:
    """The position of a lane's row. Lanes past the end of the sequence repeat its last row."""
    return min(position() + lane, length() - 1)


@jit.helper
def transposed(x: View, head: int, width: int, tile: int) -> View:
    """One head of the tile's rows, as [width, tile]."""
    out = local(width * tile)
    for lane in lanes(tile):
        start = own_row(lane) * x.width + head * width
        for d in range(width):
            out[d * tile + lane] = x[start + d]
    return out


@jit.helper
def zeros(size: int) -> View:
    out = local(size)
    for i in lanes(size):
        out[i] = 0.0
    return out


@jit.helper
def dots(other: View, first: int, count: int, head: int, own: View, tile: int) -> View:
    """A block of the other side's rows, times a transposed tile: [count, tile]."""
    out, width = local(BLOCK * tile), len(own) // tile
    start = first * other.width + head * width
    for o in range(0, count, 8):
        starts = eight_starts(start + o * other.width, other.width, start + (count - 1) * other.width)
        for lane in lanes(tile):
            sums = eight_dots(other, starts, 1, own, lane, tile, width)
            for r in EIGHT:
                out[(o + r) * tile + lane] = sums[r]
    return out


@jit.helper
def add_weighted(
    total: View, decay: Any, weights: View, other: View, first: int, count: int, head: int, tile: int
) -> None:
    """`total = decay * total + weights.T @ block`, for a total of [tile, width]."""
    width = len(total) // tile
    for own in range(0, min(tile, length() - position()), 8):
        starts = own, own + 1, own + 2, own + 3, own + 4, own + 5, own + 6, own + 7
        for d in lanes(width):
            start = first * other.width + head * width + d
            sums = eight_dots(weights, starts, tile, other, start, other.width, count)
            for r in EIGHT:
                at = (own + r) * width + d
                total[at] = (total[at] if decay is None else total[at] * decay[own + r]) + sums[r]


@jit.helper
def write_tile(total: View, factors: Any, out: View, head: int, tile: int) -> None:
    width = len(total) // tile
    for own in range(min(tile, length() - position())):
        factor = 1.0 if factors is None else factors[own]
        for d in lanes(width):
            out[row() + own, head * width + d] = total[own * width + d] * factor


@jit.per_row
def attend(
    q: Siblings, k: Siblings, v: Siblings, out: SharedOut, norms: SharedOut, scale: float, heads: Heads
) -> None:
    tile = heads.tile
    stop = min(len(k), position() + tile) if heads.causal else len(k)
    for head in range(heads.number if position() % tile == 0 else 0):
        queries, total = transposed(q, head, heads.key_width, tile), zeros(tile * heads.value_width)
        tops, sums, decay = local(tile), zeros(tile), local(tile)
        for lane in lanes(tile):
            tops[lane] = -inf
        for first in range(0, stop, BLOCK):
            count = min(BLOCK, stop - first)
            weights = dots(k, first, count, head, queries, tile)
            for lane in lanes(tile):
                top, added = tops[lane], 0.0
                if heads.causal:
                    for o in range(max(position() + 1 - first, 0), count):
                        at = o * tile + lane
                        weights[at] = -inf if first + o - position() > lane else weights[o * tile + lane]
                for o in range(count):
                    product = weights[o * tile + lane]
                    top = product if product > top else top  # a NaN shows in the sum anyway
                shift = shift_for(top)
                for o in range(count):
                    weights[o * tile + lane] = weight = exp((weights[o * tile + lane] - shift) * scale)
                    added += weight
                decay[lane] = exp((tops[lane] - shift) * scale)
                tops[lane], sums[lane] = top, sums[lane] * decay[lane] + added
            add_weighted(total, decay, weights, v, first, count, head, tile)
        for lane in lanes(min(tile, length() - position())):
            norms[row() + lane, 2 * head] = shift_for(tops[lane])
            norms[row() + lane, 2 * head + 1] = sums[lane] = reciprocal(sums[lane])
        write_tile(total, sums, out, head, tile)


def _settings(ctx: jit.Context) -> tuple[float, Heads]:
    q, k, v = map(ctx.input, "QKV")
    number = ctx.attr("num_heads")
    key_width, value_width = ((size or 0) // number for size in (q.width.size or k.width.size, v.width.size))
    tile = 16 if 16 * max(key_width, value_width) <= MAX_LOCAL else 8
    return ctx.attr("scale") or key_width**-0.5, Heads(
        number, key_width, value_width, tile, ctx.attr("causal")
    )


def _inputs(ctx: jit.Context) -> tuple[jit.Tensor, jit.Tensor, jit.Tensor]:
    """Q, K and V. V may have come without a LoD, so it takes K's."""
    q, k, v = map(ctx.input, "QKV")
    return q, k, v.reshape(k.rows, v.width)


@jit.kernel(ops.sequence_attention)
def sequence_attention(ctx: jit.Context) -> None:
    attend(*_inputs(ctx), ctx.output("Out"), ctx.output("Norms"), *_settings(ctx), over=ctx.input("Q").rows)


@jit.per_row
def mean_weight_grad(out: In, d_out: In, means: Out, heads: Heads) -> None:
    """For each head, the mean of the weights' gradients under those weights."""
    for head in range(heads.number):
        total = 0.0
        for d in lanes(heads.value_width):
            total += out[head * heads.value_width + d] * d_out[head * heads.value_width + d]
        means[head] = total


@jit.helper
def query_terms(norms: View, means: View, query: int, head: int) -> tuple[float, float, float]:
    return norms[query, 2 * head], norms[query, 2 * head + 1], means[query, head]


@jit.per_row
def attend_grad(
    own: Siblings,
    own_values: Siblings,
    other: Siblings,
    other_values: Siblings,
    d_own: SharedOut,
    d_values: SharedOut,
    norms: Siblings,
    means: Siblings,
    scale: float,
    heads: Heads,
    of_queries: bool,
) -> None:
    """One side is (Q, Out's gradient) and the other (K, V). The products have the same bits as in forward."""
    tile = heads.tile
    start = position() if heads.causal and not of_queries else 0
    stop = min(len(other), position() + tile) if heads.causal and of_queries else len(other)
    for head in range(heads.number if position() % tile == 0 else 0):
        rows = transposed(own, head, heads.key_width, tile)
        values = transposed(own_values, head, heads.value_width, tile)
        total, value_total = zeros(tile * heads.key_width), zeros(tile * heads.value_width)
        for first in range(start, stop, BLOCK):
            count = min(BLOCK, stop - first)
            weights = dots(other, first, count, head, rows, tile)
            d_scores = dots(other_values, first, count, head, values, tile)
            for lane in lanes(tile):
                if of_queries:
                    shift, factor, mean = query_terms(norms, means, own_row(lane), head)
                for o in range(count):
                    if not of_queries:
                        shift, factor, mean = query_terms(norms, means, first + o, head)
                    at, ahead = o * tile + lane, first + o - position()
                    masked = heads.causal and (ahead > lane if of_queries else ahead < lane)
                    weight = exp((weights[at] - shift) * scale) * factor
                    weights[at] = weight = 0.0 if masked else weight
                    d_scores[at] = weight * (d_scores[at] - mean) * scale
            if d_own is not None:
                add_weighted(total, None, d_scores, other, first, count, head, tile)
            if d_values is not None:
                add_weighted(value_total, None, weights, other_values, first, count, head, tile)
        write_tile(total, None, d_own, head, tile)
        write_tile(value_total, None, d_values, head, tile)


@jit.kernel(ops.sequence_attention.grad)
def sequence_attention_grad(ctx: jit.Context) -> None:
    (q, k, v), (scale, heads) = _inputs(ctx), _settings(ctx)
    d_out, means = ctx.grad("Out").reshape(q.rows, v.width), ctx.temporary([q.rows, heads.number], q.dtype)
    mean_weight_grad(ctx.input("Out"), d_out, means, heads)
    common = ctx.input("Norms"), means, scale, heads
    attend_grad(q, d_out, k, v, ctx.grad("Q"), None, *common, True, over=q.rows)
    attend_grad(k, v, q, d_out, ctx.grad("K"), ctx.grad("V"), *common, False, over=k.rows)
