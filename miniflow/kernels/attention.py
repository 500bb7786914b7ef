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
from miniflow.core.dims import as_dim
from miniflow.jit import (
    In,
    Out,
    SeqIn,
    Shared,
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
from miniflow.kernels.positions import first_row
from miniflow.kernels.random import random_word, seed_of
from miniflow.kernels.sequence_matmul import cost_against
from miniflow.kernels.softmax import reciprocal, shift_for
from miniflow.ops import attention as ops

BLOCK = 96  # rows of the other side
LANES = 16  # rows of a tile that one `lanes` loop takes
LONG = 512  # rows of a sequence that is worth a second backward pass, to spread it over more threads
FAR = 2**56  # positions: further than any two are apart


@dataclass(frozen=True)
class Heads:
    """What a body is compiled for."""

    number: int  # of query heads
    group: int  # of these, that share one head of keys and values
    key_width: int
    value_width: int
    tile: int
    back: int  # how many positions before its own a query sees
    ahead: int  # and after it
    masked: bool  # whether either is limited
    dropout_prob: float
    flips: int  # in dropout's seed


@jit.helper
def dropout_factor(seed: View, query: int, head: int, key: int, heads: Heads) -> float:
    """What dropout multiplies a weight by. `query` is a row of the whole batch, and `key` a position."""
    word = random_word(seed[0] ^ heads.flips, (query * heads.number + head) << 32 | key)
    return 0.0 if word < int(heads.dropout_prob * 2**32) else reciprocal(1.0 - heads.dropout_prob)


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
def add_visible(weights: View, values: View, out: View, low: int, high: int, masked: bool) -> None:
    """`out += weights @ values`, where row i sees the values from `i + low` to `i + high`, both included.

    The other weights are zero, but zero times a NaN or an infinity would still show it.
    """
    spoilt = 0.0
    if masked and (high < len(values) or low + len(out) > 0):
        for j in lanes(values.width):
            for k in range(len(values)):
                spoilt += values[k, j] * 0.0
    if masked and spoilt != 0.0:
        for i in range(len(out)):
            start, stop = min(max(i + low, 0), len(values)), min(max(i + high + 1, 0), len(values))
            dot(weights[i : i + 1, start:stop], values[start:stop], out[i : i + 1], add=True)
    else:
        dot(weights, values, out, add=True)


@jit.helper
def hide(scores: View, count: int, left: int, lane: int, low: int, high: int, heads: Heads) -> None:
    """Mask a lane's scores outside `lane + low` to `lane + high`. Its loop's first lane is `left`."""
    if heads.back < FAR:
        for o in range(min(left + LANES + low, count)):
            score = scores[o, lane]
            scores[o, lane] = -inf if o - low < lane else score
    if heads.ahead < FAR:
        for o in range(max(left + 1 + high, 0), count):
            score = scores[o, lane]
            scores[o, lane] = -inf if o - high > lane else score


@jit.per_row
def attend(
    q: Siblings,
    k: Siblings,
    v: Siblings,
    out: SharedOut,
    norms: SharedOut,
    seed: Shared,
    scale: float,
    heads: Heads,
) -> None:
    tile, at = heads.tile, position() & -heads.tile
    rows = min(tile, length() - at)
    start, stop = max(at - heads.back, 0), min(len(k), at + rows + heads.ahead)
    top_row, (first_head, end_head) = row() - position() + at, my_heads(at, at + rows, heads.number)
    for head in range(first_head, end_head):
        queries = transposed(of_head(q, at, rows, head, heads.key_width), heads.key_width, tile)
        total, scores = fill(local(tile, heads.value_width), rows, 0.0), local(BLOCK, tile)
        tops, sums, decay = fill(local(1, tile), 1, -inf), fill(local(1, tile), 1, 0.0), local(tile)
        for first in range(start, stop, BLOCK):
            count, low, high = min(BLOCK, stop - first), at - first - heads.back, at - first + heads.ahead
            keys = of_head(k, first, count, head // heads.group, heads.key_width)
            dot(keys, queries, scores[:count, : queries.width])
            for left in range(0, rows, LANES):
                for lane in lanes(left, left + LANES):
                    top, added = tops[lane], 0.0
                    hide(scores, count, left, lane, low, high, heads)
                    for o in range(count):
                        found = scores[o, lane]
                        top = found if found > top else top  # a NaN shows in the sum anyway
                    shift = shift_for(top)
                    for o in range(count):
                        weight = exp((scores[o, lane] - shift) * scale)
                        added += weight
                        if seed is not None:
                            weight *= dropout_factor(seed, top_row + lane, head, first + o, heads)
                        scores[o, lane] = weight
                    decay[lane] = exp((tops[lane] - shift) * scale)
                    tops[lane], sums[lane] = top, sums[lane] * decay[lane] + added
            for i in range(rows if first > start else 0):
                for d in lanes(heads.value_width):
                    total[i, d] *= decay[i]
            values = of_head(v, first, count, head // heads.group, heads.value_width)
            add_visible(scores[:count, :rows].T, values, total[:rows], low, high, heads.masked)
        for i in range(rows):
            factor = reciprocal(sums[i])
            norms[top_row + i, 2 * head], norms[top_row + i, 2 * head + 1] = shift_for(tops[i]), factor
            for d in lanes(heads.value_width):
                out[top_row + i, head * heads.value_width + d] = total[i, d] * factor


def _settings(ctx: jit.Context) -> tuple[jit.Tensor | None, float, Heads]:
    """The seed, if any weight is to be dropped; the scale; and the heads."""
    q, k, v = map(ctx.input, "QKV")
    number, probability = ctx.attr("num_heads"), 0.0 if ctx.is_test else ctx.attr("dropout_prob")
    shared = ctx.attr("num_kv_heads") or number
    key_width = (q.width.size or k.width.size or 0) // number
    back = min((ctx.attr("window") or FAR + 1) - 1, FAR)
    ahead = 0 if ctx.attr("causal") else back
    widths, tile = (key_width, (v.width.size or 0) // shared), 64 if ctx.on_host else LANES
    seed, flips = seed_of(ctx) if probability else (None, 0)
    heads = Heads(number, number // shared, *widths, tile, back, ahead, ahead < FAR, probability, flips)
    return seed, ctx.attr("scale") or key_width**-0.5, heads


def _inputs(ctx: jit.Context) -> tuple[jit.Tensor, jit.Tensor, jit.Tensor]:
    """Q, K and V. V may have come without a LoD, so it takes K's."""
    q, k, v = map(ctx.input, "QKV")
    return q, k, v.reshape(k.rows, v.width)


@jit.kernel(ops.sequence_attention)
def sequence_attention(ctx: jit.Context) -> None:
    q, k, v = _inputs(ctx)
    attend(
        q, k, v, ctx.output("Out"), ctx.output("Norms"), *_settings(ctx), over=q.rows, cost=cost_against(k)
    )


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
def totals(x: Any, first: int, count: int, head: int, width: int, are_new: bool) -> Any:
    """A head's part of some rows of a gradient. New ones start from zero."""
    if x is not None and are_new:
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
    seed: Shared,
    scale: float,
    heads: Heads,
    of_queries: bool,
) -> None:
    """One side is (K, V) and the other (Q, Out's gradient).

    Unless the work is shared `by_tile`, one row takes all tiles of a head, and also adds to `d_other`.
    """
    tile, key_width, value_width, masked = heads.tile, heads.key_width, heads.value_width, heads.masked
    back, ahead = (heads.back, heads.ahead) if of_queries else (heads.ahead, heads.back)
    own_group, other_group = (1, heads.group) if of_queries else (heads.group, 1)
    begin = position() & -tile if by_tile else 0
    end = min(begin + tile, length()) if by_tile else length()
    first_head, end_head = my_heads(begin, end, heads.number // own_group)
    for head in range(first_head * own_group, end_head * own_group):
        own_head, other_head, is_first = head // own_group, head // other_group, head % own_group == 0
        for at in range(begin, end, tile):
            rows, top_row = min(tile, end - at), row() - position() + at
            start, stop = max(at - back, 0), min(len(other), at + rows + ahead)
            keys = of_head(own, at, rows, own_head, key_width)
            own_tile = transposed(keys, key_width, tile)
            value_tile = transposed(of_head(own_values, at, rows, own_head, value_width), value_width, tile)
            total = totals(d_own, top_row, rows, own_head, key_width, is_first)
            value_total = totals(d_values, top_row, rows, own_head, value_width, is_first)
            weights, d_scores = local(BLOCK, tile), local(BLOCK, tile)
            for first in range(start, stop, BLOCK):
                count, low, high = min(BLOCK, stop - first), at - first - back, at - first + ahead
                block = of_head(other, first, count, other_head, key_width)
                value_block = of_head(other_values, first, count, other_head, value_width)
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
                            kept = 1.0
                            if seed is not None:
                                query = top_row + lane if of_queries else other_start[0] + first + o
                                key = first + o if of_queries else at + lane
                                kept = dropout_factor(seed, query, head, key, heads)
                            hidden = (back < FAR and o - low < lane) or (ahead < FAR and o - high > lane)
                            weight = exp(min(weights[o, lane] - shift, 0.0) * scale) * factor
                            d_score = weight * (d_scores[o, lane] * kept - mean) * scale
                            weights[o, lane] = 0.0 if hidden else weight * kept
                            d_scores[o, lane] = 0.0 if hidden else d_score
                if d_own is not None:
                    add_visible(d_scores[:count, :rows].T, block, total, low, high, masked)
                if d_values is not None:
                    add_visible(weights[:count, :rows].T, value_block, value_total, low, high, masked)
                if d_other is not None and not by_tile:
                    d_block = of_head(d_other, other_start[0] + first, count, other_head, key_width)
                    add_visible(d_scores[:count, :rows], keys, d_block, -high, -low, masked)


def _is_dominant(longest: int, rows: int, heads: int) -> int:
    """Whether one head of one sequence is so much of the work that it must be shared."""
    return longest > LONG and 3 * longest > rows * heads


@jit.kernel(ops.sequence_attention.grad)
def sequence_attention_grad(ctx: jit.Context) -> None:
    (q, k, v), (seed, scale, heads), (d_q, d_k, d_v) = _inputs(ctx), _settings(ctx), map(ctx.grad, "QKV")
    out, means = ctx.input("Out"), ctx.temporary([q.rows, heads.number], q.dtype)
    mean_weight_grad(out, d_out := ctx.grad("Out").reshape(*out.dims), means, heads)
    common, starts, by_tile = (ctx.input("Norms"), means, seed, scale, heads), None, None
    if d_q and ctx.on_host:  # a GPU always needs more items than there are heads
        by_tile = k.rows.derive(_is_dominant, k.rows.longest, k.rows, as_dim(heads.number // heads.group))
        copy(0.0, out=d_q)
    if by_tile or seed:
        first_row(starts := ctx.temporary([q.rows.parent], "int64"), over=q.rows)
    attend_grad(
        k,
        v,
        q,
        d_out,
        d_k,
        d_v,
        by_tile and d_q,
        starts,
        by_tile or True,
        *common,
        False,
        over=k.rows,
        cost=cost_against(q),
    )
    attend_grad(
        q,
        d_out,
        k,
        v,
        d_q,
        None,
        None,
        None,
        True,
        *common,
        True,
        over=q.rows,
        cost=cost_against(k),
        when=by_tile,
    )
