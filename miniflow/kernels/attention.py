"""Kernels for attention, in tiles: no matrix of scores is ever stored.

A tile of one sequence's rows meets the other side's rows a block at a time. Each row of the tile has a lane,
so a softmax needs no sum across lanes. Forward, the tile is queries; backward, it is keys. The bodies are
launched for each row, and the rows share out the tiles and heads, so a long sequence spreads over threads.

Norms keeps, for each query and head, the largest product and the reciprocal of the softmax's sum.
"""

from dataclasses import dataclass
from math import exp, inf
from typing import Any

from miniflow import jit
from miniflow.jit import (
    In,
    Out,
    SeqIn,
    SeqOut,
    SharedOut,
    Siblings,
    View,
    lanes,
    length,
    local,
    position,
    row,
)
from miniflow.jit.launching import copy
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
def my_heads(start: int, stop: int, heads: int) -> tuple[int, int]:
    """The range of heads that falls to this row, when positions `start` to `stop` share them evenly."""
    return (position() - start) * heads // (stop - start), (position() + 1 - start) * heads // (stop - start)


@jit.helper
def transposed(x: View, at: int, head: int, width: int, tile: int) -> View:
    """One head of the tile at position `at`, as [width, tile]. Lanes past the end repeat the last row."""
    out = local(width * tile)
    for lane in lanes(tile):
        start = min(at + lane, len(x) - 1) * x.width + head * width
        for d in range(width):
            out[d * tile + lane] = x[start + d]
    return out


@jit.helper
def filled(size: int, value: float) -> View:
    out = local(size)
    for i in lanes(size):
        out[i] = value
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
def add_to_tile(
    total: View, rows: int, decay: Any, weights: View, other: View, first: int, count: int, head: int
) -> None:
    """`total = decay * total + weights.T @ block`, on the first `rows` of a total of [tile, width]."""
    tile = len(weights) // BLOCK
    width = len(total) // tile
    for own in range(0, rows, 8):
        starts = own, own + 1, own + 2, own + 3, own + 4, own + 5, own + 6, own + 7
        for d in lanes(width):
            start = first * other.width + head * width + d
            sums = eight_dots(weights, starts, tile, other, start, other.width, count)
            for r in EIGHT:
                at = (own + r) * width + d
                total[at] = (total[at] if decay is None else total[at] * decay[own + r]) + sums[r]


@jit.helper
def add_to_block(
    out: View, first: int, count: int, weights: View, own: View, at: int, head: int, heads: Heads
) -> None:
    """`out += weights @ tile`, on `count` rows from `first`."""
    tile, column, rows = heads.tile, head * heads.key_width, min(heads.tile, len(own) - at)
    for o in range(0, count, 8):
        starts = eight_starts(o * tile, tile, (count - 1) * tile)
        for d in lanes(heads.key_width):
            sums = eight_dots(weights, starts, 1, own, at * own.width + column + d, own.width, rows)
            for r in EIGHT:
                if o + r < count:
                    out[first + o + r, column + d] += sums[r]


@jit.helper
def write_tile(total: View, factors: Any, out: View, at: int, head: int, tile: int) -> None:
    width = len(total) // tile
    for own in range(min(tile, length() - at)):
        factor = 1.0 if factors is None else factors[own]
        for d in lanes(width):
            out[row() - position() + at + own, head * width + d] = total[own * width + d] * factor


@jit.per_row
def attend(
    q: Siblings, k: Siblings, v: Siblings, out: SharedOut, norms: SharedOut, scale: float, heads: Heads
) -> None:
    tile, at = heads.tile, position() & -heads.tile
    rows, stop = min(tile, length() - at), min(len(k), at + tile) if heads.causal else len(k)
    first_head, end_head = my_heads(at, at + rows, heads.number)
    for head in range(first_head, end_head):
        queries, total = transposed(q, at, head, heads.key_width, tile), filled(tile * heads.value_width, 0.0)
        tops, sums, decay = filled(tile, -inf), filled(tile, 0.0), local(tile)
        for first in range(0, stop, BLOCK):
            count = min(BLOCK, stop - first)
            weights = dots(k, first, count, head, queries, tile)
            for lane in lanes(tile):
                top, added = tops[lane], 0.0
                if heads.causal:
                    for o in range(max(at + 1 - first, 0), count):
                        product = weights[o * tile + lane]
                        weights[o * tile + lane] = -inf if first + o - at > lane else product
                for o in range(count):
                    product = weights[o * tile + lane]
                    top = product if product > top else top  # a NaN shows in the sum anyway
                shift = shift_for(top)
                for o in range(count):
                    weights[o * tile + lane] = weight = exp((weights[o * tile + lane] - shift) * scale)
                    added += weight
                decay[lane] = exp((tops[lane] - shift) * scale)
                tops[lane], sums[lane] = top, sums[lane] * decay[lane] + added
            add_to_tile(total, rows, decay, weights, v, first, count, head)
        for lane in lanes(rows):
            norms[row() - position() + at + lane, 2 * head] = shift_for(tops[lane])
            norms[row() - position() + at + lane, 2 * head + 1] = sums[lane] = reciprocal(sums[lane])
        write_tile(total, sums, out, at, head, tile)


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
    d_other: SharedOut,
    other_start: SeqIn,
    norms: Siblings,
    means: Siblings,
    scale: float,
    heads: Heads,
    of_queries: bool,
) -> None:
    """One side is (K, V) and the other (Q, Out's gradient). The products have the same bits as in forward.

    All tiles add to `d_other`, so where it is given, one row takes a head's tiles in turn.
    """
    tile = heads.tile
    begin = position() & -tile if d_other is None else 0
    end = min(begin + tile, length()) if d_other is None else length()
    first_head, end_head = my_heads(begin, end, heads.number)
    for head in range(first_head, end_head):
        for at in range(begin, end, tile):
            start, rows = at if heads.causal and not of_queries else 0, min(tile, end - at)
            stop = min(len(other), at + tile) if heads.causal and of_queries else len(other)
            own_tile = transposed(own, at, head, heads.key_width, tile)
            values = transposed(own_values, at, head, heads.value_width, tile)
            total, value_total = filled(len(own_tile), 0.0), filled(len(values), 0.0)
            for first in range(start, stop, BLOCK):
                count = min(BLOCK, stop - first)
                weights = dots(other, first, count, head, own_tile, tile)
                d_scores = dots(other_values, first, count, head, values, tile)
                for lane in lanes(tile):
                    if of_queries:
                        shift, factor, mean = query_terms(norms, means, min(at + lane, end - 1), head)
                    for o in range(count):
                        if not of_queries:
                            shift, factor, mean = query_terms(norms, means, first + o, head)
                        i, ahead = o * tile + lane, first + o - at
                        masked = heads.causal and (ahead > lane if of_queries else ahead < lane)
                        weight = exp((weights[i] - shift) * scale) * factor
                        weights[i] = weight = 0.0 if masked else weight
                        d_scores[i] = weight * (d_scores[i] - mean) * scale
                if d_own is not None:
                    add_to_tile(total, rows, None, d_scores, other, first, count, head)
                if d_values is not None:
                    add_to_tile(value_total, rows, None, weights, other_values, first, count, head)
                if d_other is not None:
                    add_to_block(d_other, other_start[0] + first, count, d_scores, own, at, head, heads)
            write_tile(total, None, d_own, at, head, tile)
            write_tile(value_total, None, d_values, at, head, tile)


@jit.per_sequence
def first_row(start: SeqOut) -> None:
    start[0] = row()


@jit.kernel(ops.sequence_attention.grad)
def sequence_attention_grad(ctx: jit.Context) -> None:
    (q, k, v), (scale, heads), (d_q, d_k, d_v) = _inputs(ctx), _settings(ctx), map(ctx.grad, "QKV")
    d_out, means = ctx.grad("Out").reshape(q.rows, v.width), ctx.temporary([q.rows, heads.number], q.dtype)
    mean_weight_grad(ctx.input("Out"), d_out, means, heads)
    common, starts = (ctx.input("Norms"), means, scale, heads), None
    if d_q and ctx.device.kind == "cpu":
        copy(0.0, out=d_q)
        first_row(starts := ctx.temporary([q.rows.parent], "int64"), over=q.rows)
    else:  # a GPU needs more items than there are heads, so Q's gradient gets a pass and tiles of its own
        attend_grad(q, d_out, k, v, d_q, None, None, None, *common, True, over=q.rows)
    attend_grad(k, v, q, d_out, d_k, d_v, starts and d_q, starts, *common, False, over=k.rows)
