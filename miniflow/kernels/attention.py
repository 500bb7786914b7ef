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
from miniflow.core.dims import Dim, as_dim, product
from miniflow.jit import (
    In,
    Out,
    SeqIn,
    SeqOut,
    SharedOut,
    Siblings,
    View,
    dot,
    lanes,
    length,
    local,
    position,
    row,
)
from miniflow.jit.standard import copy
from miniflow.kernels.softmax import reciprocal, shift_for
from miniflow.ops import attention as ops

BLOCK = 96  # rows of the other side
LANES = 16  # rows of a tile that one `lanes` loop takes
LONG = 512  # rows of a sequence that is worth a second backward pass, to spread it over more threads


@dataclass(frozen=True)
class Heads:
    """What a body is compiled for."""

    number: int
    key_width: int
    value_width: int
    tile: int
    causal: bool


@jit.helper
def my_heads(start: int, stop: int, heads: int) -> tuple[int, int]:
    """The range of heads that falls to this row, when positions `start` to `stop` share them evenly."""
    place, rows = position() - start, stop - start
    return place * heads // max(rows, 1), (place + 1) * heads // max(rows, 1)


@jit.helper
def of_head(x: Any, first: int, count: int, head: int, width: int) -> Any:
    return None if x is None else x[first : first + count, head * width : (head + 1) * width]


@jit.helper
def transposed(x: View, width: int, tile: int) -> View:
    """Some rows as columns, filled up to a whole number of lanes with copies of the last."""
    out, columns = local(width, tile), (len(x) + LANES - 1) & -LANES
    for first in range(0, columns, LANES):
        for lane in lanes(LANES):
            for d in range(width):
                out[d, first + lane] = x[min(first + lane, len(x) - 1), d]
    return out[:, :columns]


@jit.helper
def fill(x: View, rows: int, value: float) -> View:
    for i in range(rows):
        for j in lanes(x.width):
            x[i, j] = value
    return x


@jit.helper
def add_visible(weights: View, values: View, out: View, diagonal: int, lower: bool, causal: bool) -> None:
    """`out += weights @ values`, where row i sees the values up to `i + diagonal`, or from there on.

    The other weights are zero, but zero times a NaN or an infinity would still show it.
    """
    spoilt = 0.0
    if causal and (diagonal < len(values) if lower else diagonal + len(out) > 0):
        for j in lanes(values.width):
            for k in range(len(values)):
                spoilt += values[k, j] * 0.0
    if causal and spoilt != 0.0:
        for i in range(len(out)):
            edge = min(max(i + diagonal + lower, 0), len(values))
            start, stop = 0 if lower else edge, edge if lower else len(values)
            dot(weights[i : i + 1, start:stop], values[start:stop], out[i : i + 1], add=True)
    else:
        dot(weights, values, out, add=True)


@jit.per_row
def attend(
    q: Siblings, k: Siblings, v: Siblings, out: SharedOut, norms: SharedOut, scale: float, heads: Heads
) -> None:
    tile, at = heads.tile, position() & -heads.tile
    rows, stop = min(tile, length() - at), min(len(k), at + tile) if heads.causal else len(k)
    top_row, (first_head, end_head) = row() - position() + at, my_heads(at, at + rows, heads.number)
    for head in range(first_head, end_head):
        queries = transposed(of_head(q, at, rows, head, heads.key_width), heads.key_width, tile)
        total, scores = fill(local(tile, heads.value_width), rows, 0.0), local(BLOCK, tile)
        tops, sums, decay = fill(local(1, tile), 1, -inf), fill(local(1, tile), 1, 0.0), local(tile)
        for first in range(0, stop, BLOCK):
            count = min(BLOCK, stop - first)
            dot(of_head(k, first, count, head, heads.key_width), queries, scores[:count, : queries.width])
            for left in range(0, rows, LANES):
                for lane in lanes(left, left + LANES):
                    top, added = tops[lane], 0.0
                    if heads.causal:
                        for o in range(max(at + left + 1 - first, 0), count):
                            score = scores[o, lane]
                            scores[o, lane] = -inf if first + o - at > lane else score
                    for o in range(count):
                        found = scores[o, lane]
                        top = found if found > top else top  # a NaN shows in the sum anyway
                    shift = shift_for(top)
                    for o in range(count):
                        scores[o, lane] = weight = exp((scores[o, lane] - shift) * scale)
                        added += weight
                    decay[lane] = exp((tops[lane] - shift) * scale)
                    tops[lane], sums[lane] = top, sums[lane] * decay[lane] + added
            for i in range(rows if first else 0):
                for d in lanes(heads.value_width):
                    total[i, d] *= decay[i]
            values = of_head(v, first, count, head, heads.value_width)
            add_visible(scores[:count, :rows].T, values, total[:rows], at - first, True, heads.causal)
        for i in range(rows):
            factor = reciprocal(sums[i])
            norms[top_row + i, 2 * head], norms[top_row + i, 2 * head + 1] = shift_for(tops[i]), factor
            for d in lanes(heads.value_width):
                out[top_row + i, head * heads.value_width + d] = total[i, d] * factor


def _settings(ctx: jit.Context) -> tuple[float, Heads]:
    q, k, v = map(ctx.input, "QKV")
    number = ctx.attr("num_heads")
    key_width, value_width = ((size or 0) // number for size in (q.width.size or k.width.size, v.width.size))
    heads = Heads(number, key_width, value_width, 64 if ctx.on_host else LANES, ctx.attr("causal"))
    return ctx.attr("scale") or key_width**-0.5, heads


def _inputs(ctx: jit.Context) -> tuple[jit.Tensor, jit.Tensor, jit.Tensor]:
    """Q, K and V. V may have come without a LoD, so it takes K's."""
    q, k, v = map(ctx.input, "QKV")
    return q, k, v.reshape(k.rows, v.width)


def _cost(other: jit.Tensor) -> Dim:
    """Of a row that meets the longest sequence of the other side."""
    return product([other.rows.longest, other.width])


@jit.kernel(ops.sequence_attention)
def sequence_attention(ctx: jit.Context) -> None:
    q, k, v = _inputs(ctx)
    attend(q, k, v, ctx.output("Out"), ctx.output("Norms"), *_settings(ctx), over=q.rows, cost=_cost(k))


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


@jit.helper
def zeroed(x: Any, first: int, count: int, head: int, width: int) -> Any:
    if x is not None:
        for i in range(first, first + count):
            for d in lanes(width):
                x[i, head * width + d] = 0.0
    return of_head(x, first, count, head, width)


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
    by_tile: int,
    norms: Siblings,
    means: Siblings,
    scale: float,
    heads: Heads,
    of_queries: bool,
) -> None:
    """One side is (K, V) and the other (Q, Out's gradient).

    Unless the work is shared `by_tile`, one row takes all tiles of a head, and also adds to `d_other`.
    """
    tile, key_width, value_width, causal = heads.tile, heads.key_width, heads.value_width, heads.causal
    begin = position() & -tile if by_tile else 0
    end = min(begin + tile, length()) if by_tile else length()
    first_head, end_head = my_heads(begin, end, heads.number)
    for head in range(first_head, end_head):
        for at in range(begin, end, tile):
            start, rows = at if causal and not of_queries else 0, min(tile, end - at)
            stop = min(len(other), at + tile) if causal and of_queries else len(other)
            keys = of_head(own, at, rows, head, key_width)
            own_tile = transposed(keys, key_width, tile)
            value_tile = transposed(of_head(own_values, at, rows, head, value_width), value_width, tile)
            total = zeroed(d_own, row() - position() + at, rows, head, key_width)
            value_total = zeroed(d_values, row() - position() + at, rows, head, value_width)
            weights, d_scores = local(BLOCK, tile), local(BLOCK, tile)
            for first in range(start, stop, BLOCK):
                count = min(BLOCK, stop - first)
                block = of_head(other, first, count, head, key_width)
                value_block = of_head(other_values, first, count, head, value_width)
                dot(block, own_tile, weights[:count, : own_tile.width])
                dot(value_block, value_tile, d_scores[:count, : own_tile.width])
                for left in range(0, rows, LANES):
                    for lane in lanes(left, left + LANES):
                        if of_queries:
                            terms = query_terms(norms, means, min(at + lane, end - 1), head)
                        for o in range(count):
                            shift, factor, mean = (
                                terms if of_queries else query_terms(norms, means, first + o, head)
                            )
                            ahead = first + o - at
                            masked = causal and (ahead > lane if of_queries else ahead < lane)
                            weight = exp(min(weights[o, lane] - shift, 0.0) * scale) * factor
                            d_score = weight * (d_scores[o, lane] - mean) * scale
                            weights[o, lane], d_scores[o, lane] = (
                                0.0 if masked else weight,
                                0.0 if masked else d_score,
                            )
                if d_own is not None:
                    add_visible(d_scores[:count, :rows].T, block, total, at - first, of_queries, causal)
                if d_values is not None:
                    add_visible(
                        weights[:count, :rows].T, value_block, value_total, at - first, of_queries, causal
                    )
                if d_other is not None and not by_tile:
                    d_block = of_head(d_other, other_start[0] + first, count, head, key_width)
                    add_visible(d_scores[:count, :rows], keys, d_block, first - at, True, causal)


@jit.per_sequence
def first_row(start: SeqOut) -> None:
    start[0] = row()


def _is_dominant(longest: int, rows: int, heads: int) -> int:
    """Whether one head of one sequence is so much of the work that it must be shared."""
    return longest > LONG and 3 * longest > rows * heads


@jit.kernel(ops.sequence_attention.grad)
def sequence_attention_grad(ctx: jit.Context) -> None:
    (q, k, v), (scale, heads), (d_q, d_k, d_v) = _inputs(ctx), _settings(ctx), map(ctx.grad, "QKV")
    d_out, means = ctx.grad("Out").reshape(q.rows, v.width), ctx.temporary([q.rows, heads.number], q.dtype)
    mean_weight_grad(ctx.input("Out"), d_out, means, heads)
    common, starts, by_tile = (ctx.input("Norms"), means, scale, heads), None, None
    if d_q and ctx.on_host:  # a GPU always needs more items than there are heads
        by_tile = k.rows.derive(_is_dominant, k.rows.longest, k.rows, as_dim(heads.number))
        copy(0.0, out=d_q)
        first_row(starts := ctx.temporary([q.rows.parent], "int64"), over=q.rows)
    attend_grad(
        k,
        v,
        q,
        d_out,
        d_k,
        d_v,
        starts and d_q,
        starts,
        by_tile or True,
        *common,
        False,
        over=k.rows,
        cost=_cost(q),
    )
    attend_grad(
        q, d_out, k, v, d_q, None, None, None, True, *common, True, over=q.rows, cost=_cost(k), when=by_tile
    )
