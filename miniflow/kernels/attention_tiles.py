"""What attention and its gradient share. They work in tiles, so no matrix of scores is ever stored.

A tile of one sequence's rows meets the other side's rows a block at a time. Each row of the tile has a lane,
so a softmax needs no sum across lanes. On a GPU, each warp also takes a strip of the block. The bodies are
launched for each row, and the rows share out the tiles and heads, so a long sequence spreads over threads.

Norms keeps, for each query and head, the largest product and the reciprocal of the softmax's sum.
"""

from dataclasses import dataclass
from typing import Any

from miniflow import jit
from miniflow.jit import View, dot, lanes, local, position
from miniflow.jit.language import prange
from miniflow.kernels.random import random_word, seed_of
from miniflow.kernels.softmax import reciprocal

FAR = 2**56  # positions: further than any two are apart


@dataclass(frozen=True)
class Tiling:
    tile: int  # rows of the launch's own side
    lanes: int  # of these, that one `lanes` loop takes
    block: int  # rows of the other side
    strips: int  # of a block, that run side by side
    on_host: bool = False


ON_HOST = Tiling(64, 16, 96, 1, True)
# With heads up to 128 wide, a tile's scores and its weighted values fit a thread block's shared memory.
ON_GPU = {"float32": Tiling(32, 32, 64, 8), "float64": Tiling(16, 16, 64, 8)}


@dataclass(frozen=True)
class Heads:
    """The constants that attention's bodies are compiled with."""

    number: int  # of query heads
    group: int  # of these, that share one head of keys and values
    key_width: int
    value_width: int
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
def columns_for(rows: int, tiling: Tiling) -> int:
    """How many columns of scores a tile of so many rows gets. A CPU fills its last vector."""
    return (rows + tiling.lanes - 1) & -tiling.lanes if tiling.on_host else rows


@jit.helper
def transposed(x: View, width: int, tiling: Tiling) -> View:
    """The transpose of a tile.

    A CPU copies it, and repeats the last row to fill a vector. A GPU's `dot` makes its own copy.
    """
    if not tiling.on_host:
        return x.T
    out, columns = local(width, tiling.tile), columns_for(len(x), tiling)
    for first in range(0, columns, tiling.lanes):
        for lane in lanes(tiling.lanes):
            for d in range(width):
                out[d, first + lane] = x[min(first + lane, len(x) - 1), d]
    return out[:, :columns]


@jit.helper
def strip_of(count: int, strip: int, tiling: Tiling) -> tuple[int, int]:
    """Where a strip begins and ends, in a block of `count` rows."""
    if tiling.strips == 1:
        return 0, count
    return count * strip // tiling.strips, count * (strip + 1) // tiling.strips


@jit.helper
def fill(x: View, rows: int, value: float) -> View:
    for i in prange(rows):
        for j in lanes(x.width):
            x[i, j] = value
    return x


@jit.helper
def all_finite(x: View, width: int, tiling: Tiling) -> bool:
    """Zero times an infinity or a NaN is NaN, which shows in the sum."""
    spoilt = 0.0
    if tiling.on_host:
        for j in lanes(width):
            for k in range(len(x)):
                spoilt += x[k, j] * 0.0
    else:  # a thread block has more lanes than a row has numbers
        for e in lanes(len(x) * width):
            spoilt += x[e // max(width, 1), e % max(width, 1)] * 0.0
    return spoilt == 0.0


@jit.helper
def add_visible(
    weights: View,
    flipped: bool,
    values: View,
    out: View,
    width: int,
    band: tuple[int, int],
    heads: Heads,
    tiling: Tiling,
) -> None:
    """`out += weights @ values`, where row i sees the values from `i + band[0]` to `i + band[1]`, inclusive.

    The other weights are zero, but zero times a NaN or an infinity would still show it. `flipped` weights
    have a column for each row of `out`.
    """
    low, high = band
    hides = heads.masked and (high < len(values) or low + len(out) > 0)
    if hides and not all_finite(values, width, tiling):
        for i in prange(len(out)):
            for d in lanes(width):
                for k in range(max(i + low, 0), min(i + high + 1, len(values))):
                    out[i, d] += (weights[k, i] if flipped else weights[i, k]) * values[k, d]
    else:
        dot(weights.T if flipped else weights, values, out, add=True)


def settings(ctx: jit.Context) -> tuple[jit.Tensor | None, float, Heads, Tiling]:
    """The seed, if any weight is to be dropped; the scale; the heads; and the tiles."""
    q, k, v = map(ctx.input, "QKV")
    number, probability = ctx.attr("num_heads"), 0.0 if ctx.is_test else ctx.attr("dropout_prob")
    shared = ctx.attr("num_kv_heads") or number
    key_width = (q.width.size or k.width.size or 0) // number
    back = min((ctx.attr("window") or FAR + 1) - 1, FAR)
    ahead = 0 if ctx.attr("causal") else back
    widths = key_width, (v.width.size or 0) // shared
    seed, flips = seed_of(ctx) if probability else (None, 0)
    heads = Heads(number, number // shared, *widths, back, ahead, ahead < FAR, probability, flips)
    return seed, ctx.attr("scale") or key_width**-0.5, heads, ON_HOST if ctx.on_host else ON_GPU[q.dtype]


def inputs(ctx: jit.Context) -> tuple[jit.Tensor, jit.Tensor, jit.Tensor]:
    """Q, K and V. V may have come without a LoD, so it takes K's."""
    q, k, v = map(ctx.input, "QKV")
    return q, k, v.reshape(k.rows, v.width)
