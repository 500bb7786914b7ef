"""Attention's forward kernel, whose tiles are of queries. `attention_tiles` explains the scheme."""

from math import exp, inf

from miniflow import jit
from miniflow.jit import Shared, SharedOut, Siblings, View, dot, lanes, length, local, position, row
from miniflow.jit.language import prange
from miniflow.kernels.attention_tiles import (
    FAR,
    Heads,
    Tiling,
    add_visible,
    columns_for,
    dropout_factor,
    fill,
    inputs,
    my_heads,
    of_head,
    settings,
    strip_of,
    transposed,
)
from miniflow.kernels.sequence_matmul import cost_against
from miniflow.kernels.softmax import reciprocal, shift_for
from miniflow.ops import attention as ops


@jit.helper
def mask_and_maximize(
    scores: View, rows: int, low: int, high: int, tops: View, new_tops: View, heads: Heads, tiling: Tiling
) -> None:
    """Mask a lane's scores outside `lane + low` to `lane + high`, and update each strip's maximum."""
    for strip in prange(tiling.strips):
        begin, end = strip_of(len(scores), strip, tiling)
        for left in range(0, rows, tiling.lanes):
            for lane in lanes(left, left + tiling.lanes):
                if heads.back < FAR:
                    for o in range(begin, min(left + tiling.lanes + low, end)):
                        score = scores[o, lane]
                        scores[o, lane] = -inf if o - low < lane else score
                if heads.ahead < FAR:
                    for o in range(max(left + 1 + high, begin), end):
                        score = scores[o, lane]
                        scores[o, lane] = -inf if o - high > lane else score
                top = tops[strip, lane]
                for o in range(begin, end):
                    found = scores[o, lane]
                    top = found if found > top else top  # a NaN shows in the sum anyway
                new_tops[strip, lane] = top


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
    tiling: Tiling,
) -> None:
    """An online softmax: `tops` holds each query's greatest score so far, and `sums` its total weight.

    When a block raises the maximum, `decay` scales down what was summed before. Each strip has its own sums,
    and its own copy of the maxima and of the decay.
    """
    tile, strips, width, at = tiling.tile, tiling.strips, heads.value_width, position() & -tiling.tile
    rows = min(tile, length() - at)
    start, stop = max(at - heads.back, 0), min(len(k), at + rows + heads.ahead)
    top_row, (first_head, end_head) = row() - position() + at, my_heads(at, at + rows, heads.number)
    for head in range(first_head, end_head):
        queries = transposed(of_head(q, at, rows, head, heads.key_width), heads.key_width, tiling)
        scores, new_tops, decay = local(tiling.block, tile), local(strips, tile), local(strips, tile)
        tops, sums = fill(local(strips, tile), strips, -inf), fill(local(strips, tile), strips, 0.0)
        total = fill(local(tile, width), rows, 0.0)
        for first in range(start, stop, tiling.block):
            count = min(tiling.block, stop - first)
            low, high = at - first - heads.back, at - first + heads.ahead
            keys = of_head(k, first, count, head // heads.group, heads.key_width)
            dot(keys, queries, scores[:count, : columns_for(rows, tiling)])
            mask_and_maximize(scores[:count], rows, low, high, tops, new_tops, heads, tiling)
            for strip in prange(strips):
                begin, end = strip_of(count, strip, tiling)
                for left in range(0, rows, tiling.lanes):
                    for lane in lanes(left, left + tiling.lanes):
                        top, added = new_tops[0, lane], 0.0
                        for other in range(1, strips):
                            top = max(top, new_tops[other, lane])
                        shift = shift_for(top)
                        for o in range(begin, end):
                            weight = exp((scores[o, lane] - shift) * scale)
                            added += weight
                            if seed is not None:
                                weight *= dropout_factor(seed, top_row + lane, head, first + o, heads)
                            scores[o, lane] = weight
                        decay[strip, lane] = factor = exp((tops[strip, lane] - shift) * scale)
                        tops[strip, lane], sums[strip, lane] = top, sums[strip, lane] * factor + added
            for i in prange(rows if first > start else 0):
                for d in lanes(width):
                    total[i, d] *= decay[0, i]
            values = of_head(v, first, count, head // heads.group, width)
            add_visible(scores[:count, :rows], True, values, total[:rows], width, (low, high), heads, tiling)
        for i in prange(rows):
            whole = sums[0, i]
            for strip in range(1, strips):
                whole += sums[strip, i]
            norm = reciprocal(whole)
            norms[top_row + i, 2 * head], norms[top_row + i, 2 * head + 1] = shift_for(tops[0, i]), norm
            for d in lanes(width):
                out[top_row + i, head * width + d] = total[i, d] * norm


@jit.kernel(ops.sequence_attention)
def sequence_attention(ctx: jit.Context) -> None:
    q, k, v = inputs(ctx)
    attend(q, k, v, ctx.output("Out"), ctx.output("Norms"), *settings(ctx), over=q.rows, cost=cost_against(k))
