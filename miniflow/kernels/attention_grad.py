"""Attention's gradient, which computes the weights again. `attention_tiles` explains the scheme.

One pass has tiles of keys. A second, with tiles of queries, gives Q's gradient unless the first can.
"""

from math import exp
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
from miniflow.jit.language import prange
from miniflow.jit.standard import copy
from miniflow.kernels.attention_tiles import (
    FAR,
    Heads,
    Tiling,
    add_visible,
    columns_for,
    dropout_factor,
    inputs,
    my_heads,
    of_head,
    settings,
    strip_of,
    transposed,
)
from miniflow.kernels.positions import first_row
from miniflow.kernels.sequence_matmul import cost_against
from miniflow.ops import attention as ops

LONG = 512  # rows of a sequence that is worth a second pass, to spread it over more threads


@jit.per_row
def mean_weight_grad(out: In, d_out: In, means: Out, heads: Heads) -> None:
    """For each head, the mean of the weights' gradients under those weights."""
    for head in prange(heads.number):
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
        for i in prange(count):
            for d in lanes(width):
                x[first + i, head * width + d] = 0.0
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
    tiling: Tiling,
    of_queries: bool,
) -> None:
    """One pass of the gradient: each tile of its own side meets the other side in blocks.

    With `of_queries` its own side is Q and Out's gradient, and the other is K and V; otherwise they swap.
    With `by_tile`, each tile of each head is an item of work. Otherwise one item takes all tiles of a head,
    so it can also add to `d_other` without a race.
    """
    tile, key_width, value_width = tiling.tile, heads.key_width, heads.value_width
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
            own_tile = transposed(keys, key_width, tiling)
            value_tile = transposed(of_head(own_values, at, rows, own_head, value_width), value_width, tiling)
            total = totals(d_own, top_row, rows, own_head, key_width, is_first)
            value_total = totals(d_values, top_row, rows, own_head, value_width, is_first)
            weights, d_scores = local(tiling.block, tile), local(tiling.block, tile)
            for first in range(start, stop, tiling.block):
                count, low, high = min(tiling.block, stop - first), at - first - back, at - first + ahead
                block = of_head(other, first, count, other_head, key_width)
                value_block = of_head(other_values, first, count, other_head, value_width)
                dot(block, own_tile, weights[:count, : columns_for(rows, tiling)])
                dot(value_block, value_tile, d_scores[:count, : columns_for(rows, tiling)])
                for strip in prange(tiling.strips):
                    strip_start, strip_stop = strip_of(count, strip, tiling)
                    for left in range(0, rows, tiling.lanes):
                        for lane in lanes(left, left + tiling.lanes):
                            if of_queries:
                                terms = query_terms(norms, means, min(at + lane, end - 1), head)
                            for o in range(strip_start, strip_stop):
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
                band, shares, slopes = (low, high), weights[:count, :rows], d_scores[:count, :rows]
                if d_own is not None:
                    add_visible(slopes, True, block, total, key_width, band, heads, tiling)
                if d_values is not None:
                    add_visible(shares, True, value_block, value_total, value_width, band, heads, tiling)
                if d_other is not None and not by_tile:
                    d_block = of_head(d_other, other_start[0] + first, count, other_head, key_width)
                    add_visible(slopes, False, keys, d_block, key_width, (-high, -low), heads, tiling)


def _is_dominant(longest: int, rows: int, heads: int) -> int:
    """Whether one head of one sequence is so much of the work that it must be shared."""
    return longest > LONG and 3 * longest > rows * heads


@jit.kernel(ops.sequence_attention.grad)
def sequence_attention_grad(ctx: jit.Context) -> None:
    q, k, v = inputs(ctx)
    seed, scale, heads, tiling = settings(ctx)
    out, d_q, d_k, d_v = ctx.input("Out"), ctx.grad("Q"), ctx.grad("K"), ctx.grad("V")
    d_out, means = ctx.grad("Out").reshape(*out.dims), ctx.temporary([q.rows, heads.number], q.dtype)
    mean_weight_grad(out, d_out, means, heads)

    # On a CPU the first pass also gives Q's gradient, unless a run finds that it must share out the tiles.
    # A GPU always shares them out, since it needs more items than there are heads.
    two_passes = starts = None
    if d_q and ctx.on_host:
        two_passes = k.rows.derive(_is_dominant, k.rows.longest, k.rows, as_dim(heads.number // heads.group))
        copy(0.0, out=d_q)
    if two_passes or seed:
        first_row(starts := ctx.temporary([q.rows.parent], "int64"), over=q.rows)

    common = ctx.input("Norms"), means, seed, scale, heads, tiling
    by_keys = k, v, q, d_out, d_k, d_v, two_passes and d_q, starts, two_passes or True
    by_queries = q, d_out, k, v, d_q, None, None, None, True
    attend_grad(*by_keys, *common, of_queries=False, over=k.rows, cost=cost_against(q))
    attend_grad(*by_queries, *common, of_queries=True, over=q.rows, cost=cost_against(k), when=two_passes)
