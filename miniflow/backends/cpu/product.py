"""`dot` on the CPU, written in the kernel language. One routine for each float type serves every shape.

A tile of the result stays in registers while the depth goes by: each iteration loads one row of `b`, and
multiplies it by one number from each of the tile's rows of `a`. Rows past the edge repeat the last one, and a
tile that would reach past the last column starts earlier instead, so that no access needs a mask.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from miniflow.backends.cpu.intrinsics import VECTOR_BYTES, distance
from miniflow.backends.cpu.sparse_product import by_nonzeros, skipping_pays
from miniflow.jit.body import NumberType, ViewType, simplified, translate
from miniflow.jit.function import helper
from miniflow.jit.language import InOut, View, lanes, local, prefetch
from miniflow.jit.tree import INT, Routine

ROWS = 6  # of most tiles
PANEL_BYTES = 16384  # of the part of `b` that all rows of `a` meet in turn; it stays in the first cache
PACE = 8  # numbers to prefetch for each row of `b`, at most: a cache line for a pair
SIX, THREE, TWO, ONE, FOUR = (tuple(range(n)) for n in (ROWS, 3, 2, 1, 4))


@dataclass(frozen=True)
class Tiling:
    width: int  # of most tiles
    tiles: tuple[tuple[Any, int], ...]  # the rows and the width of every kind, narrowest first
    long: int  # the width of a tile of one row
    depth: int  # of a panel
    vector: int  # the numbers in a register
    counts: tuple[int, ...]  # of the registers that may hold a row of a sparse product


# A matrix is (view, start, step from row to row, step from column to column).


@helper
def multiply(a: Any, b: Any, depth: int, last_row: int, rows: Any, width: int, ahead: Any = None) -> View:
    """The products of some rows of `a` and `width` columns of `b`.

    With `ahead`, a start and a step in `b`, the depth is even, and each pair of iterations prefetches there.
    """
    totals = local(len(rows) * width)
    for j in lanes(len(totals)):
        totals[j] = 0.0
    together = ONE if ahead is None else TWO
    for first in range(0, depth, len(together)):
        if ahead is not None:
            prefetch(b[0][ahead[0] + first * ahead[1] :], 0)
        line = local(width)
        for k in together:
            for j in lanes(width):
                line[j] = b[0][b[1] + (first + k) * b[2] + j]
            for r in rows:
                x = a[0][a[1] + min(r, last_row) * a[2] + (first + k) * a[3]]
                for j in lanes(width):
                    totals[r * width + j] += x * line[j]
    return totals


@helper
def tile(
    a: Any,
    b: Any,
    out: Any,
    depth: int,
    last_row: int,
    adds: bool,
    rows: Any,
    width: int,
    skip: int,
    ahead: Any = None,
) -> None:
    """The first `skip` columns belong to the tile before, which has already added to them."""
    totals = multiply(a, b, depth, last_row, rows, width, ahead)
    if adds:
        for r in rows:
            if r <= last_row:
                for j in lanes(width):
                    new = -0.0 if float(j) < float(skip) else totals[r * width + j]
                    out[0][out[1] + r * out[2] + j] += new
    else:
        for r in rows:
            if r <= last_row:
                for j in lanes(width):
                    out[0][out[1] + r * out[2] + j] = totals[r * width + j]


@helper
def column_of_tiles(
    a: Any, b: Any, out: Any, rows: int, depth: int, adds: bool, tall: Any, width: int, skip: int
) -> None:
    for first in range(0, rows, len(tall)):
        left, right = (a[0], a[1] + first * a[2], a[2], a[3]), (out[0], out[1] + first * out[2], out[2])
        if len(tall) < ROWS or rows - first > len(THREE):
            tile(left, b, right, depth, rows - first - 1, adds, tall, width, skip)
        else:
            tile(left, b, right, depth, rows - first - 1, adds, THREE, width, skip)


@helper
def streaming_tiles(a: Any, b: Any, out: Any, rows: int, depth: int, adds: bool, width: int) -> None:
    """For a `b` that was packed beforehand, and so is followed in memory by the panel that is needed next.

    Each tile prefetches a part of that one, so that the weights of a large model load at an even pace.
    """
    pace = min((width - 1) // max((rows + ROWS - 1) // ROWS, 1) + 1, PACE)
    for first in range(0, rows, ROWS):
        left, right = (a[0], a[1] + first * a[2], a[2], 1), (out[0], out[1] + first * out[2], out[2])
        ahead = b[1] + depth * (width + first // ROWS * pace), pace
        tile(left, (b[0], b[1], width), right, depth, rows - first - 1, adds, SIX, width, 0, ahead)


@helper
def narrow_tiles(a: Any, b: Any, out: Any, rows: int, depth: int, adds: bool, width: int, count: int) -> None:
    """Only `count` of the `width` columns of `b` belong to the result."""
    spilled = local(ROWS * width)
    for first in range(0, rows, ROWS):
        totals = multiply((a[0], a[1] + first * a[2], a[2], a[3]), b, depth, rows - first - 1, SIX, width)
        for j in lanes(len(totals)):
            spilled[j] = totals[j]
        for r in range(min(ROWS, rows - first)):
            at = out[1] + (first + r) * out[2]
            for j in range(count):
                out[0][at + j] = out[0][at + j] + spilled[r * width + j] if adds else spilled[r * width + j]


@helper
def pack(b: Any, depth: int, columns: int, panel: View, width: int, narrowest: int) -> None:
    """Copy some columns of `b` into rows of `width`. If they are too few, the last one repeats."""
    if b[3] == 1 and columns >= width:
        for k in range(depth):
            for first in range(0, width, narrowest):
                for j in lanes(narrowest):
                    panel[k * width + first + j] = b[0][b[1] + k * b[2] + first + j]
    else:
        for j in range(0, width, len(FOUR)):
            for k in range(depth):
                for c in FOUR:
                    panel[k * width + j + c] = b[0][b[1] + k * b[2] + min(j + c, columns - 1) * b[3]]


@helper
def by_tiles(
    a: Any, b: Any, out: Any, shape: Any, adds: bool, panel: View, packs: bool, tiling: Tiling
) -> None:
    rows, columns, depth = shape
    done, narrowest = 0, tiling.tiles[0][1]
    while done < columns:
        # The narrowest kind that takes all that is left; or else the widest that fits, up to the usual.
        width, left = narrowest, columns - done
        for kind in tiling.tiles[1:]:
            if width < left and kind[1] <= columns and (kind[1] <= tiling.width or left <= kind[1]):
                width = kind[1]
        width = tiling.long if rows == 1 and left >= tiling.long and not packs else width
        start = max(min(done, columns - width), 0)
        corner, stride = b[1] + start * b[3], b[2]
        if packs:
            pack((b[0], corner, b[2], b[3]), depth, columns - start, panel, width, narrowest)
            corner, stride = distance(b[0], panel), width  # so that one copy of the tiles' code serves both
        right, result = (b[0], corner, stride), (out[0], out[1] + start, out[2])
        if columns < narrowest:
            narrow_tiles(a, right, result, rows, depth, adds, narrowest, columns)
        elif width == tiling.long:
            tile(a, right, result, depth, 0, adds, ONE, tiling.long, done - start)
        else:
            streams = columns == stride == tiling.width and a[3] == 1 and not packs and not depth & 1
            top = (rows + 2) // ROWS * ROWS if streams else 0  # the rest fit in a lower tile
            streaming_tiles(a, right, result, min(top, rows), depth, adds, tiling.width)
            lower, rest = (a[0], a[1] + top * a[2], a[2], a[3]), (out[0], result[1] + top * out[2], out[2])
            for kind in tiling.tiles:
                if width == kind[1]:
                    column_of_tiles(
                        lower, right, rest, rows - top, depth, adds, kind[0], kind[1], done - start
                    )
        done = start + width


@helper
def inner_products(a: Any, b: Any, out: Any, shape: Any, adds: bool, tall: bool) -> None:
    """For an `a` and a `b` that both run along the depth: six sums at a time, or for one row four."""
    rows, columns, depth = shape
    downs, acrosses = (TWO, THREE) if tall else (ONE, FOUR)
    for column in range(0, columns, len(acrosses)):
        b0, b1, b2, b3 = (
            b[1] + column * b[3],
            b[1] + min(column + 1, columns - 1) * b[3],
            b[1] + min(column + 2, columns - 1) * b[3],
            b[1] + min(column + 3, columns - 1) * b[3],
        )
        for row in range(0, rows, len(downs)):
            a0, a1 = a[1] + row * a[2], a[1] + min(row + 1, rows - 1) * a[2]
            s0 = s1 = s2 = s3 = s4 = s5 = 0.0
            for k in lanes(depth):
                x, y0, y1, y2 = a[0][a0 + k], b[0][b0 + k], b[0][b1 + k], b[0][b2 + k]
                s0 += x * y0
                s1 += x * y1
                s2 += x * y2
                s3 += a[0][a1 + k] * y0 if tall else x * b[0][b3 + k]
                s4 += a[0][a1 + k] * y1 if tall else 0.0
                s5 += a[0][a1 + k] * y2 if tall else 0.0
            for r in downs:
                for c in acrosses:
                    if row + r < rows and column + c < columns:
                        at, total = (
                            out[1] + (row + r) * out[2] + column + c,
                            (s0, s1, s2, s3, s4, s5)[3 * r + c],
                        )
                        out[0][at] = out[0][at] + total if adds else total


@helper
def product(a: Any, b: Any, out: Any, shape: Any, adds: bool, tiling: Tiling) -> None:
    rows, columns, depth = shape
    narrowest, along_depth = tiling.tiles[0][1], a[3] == 1 and b[2] == 1 and depth >= 16
    if along_depth and rows == 1:
        inner_products(a, b, out, shape, adds, False)
    elif along_depth and (8 * rows < depth or 4 * columns < narrowest) and rows * depth < 2**16:
        inner_products(a, b, out, shape, adds, True)
    elif skipping_pays(a, b, shape, tiling.vector, tiling.counts):
        by_nonzeros(a, b, out, shape, adds, tiling.vector, tiling.counts)
    else:
        first, panel = 0, local(tiling.depth, tiling.tiles[-1][1])
        # Rows of `b` that lie far apart evict each other: many rows of `a` get a copy, and few a short step.
        far = b[2] > 8 * tiling.width or (b[2] > tiling.width and not b[2] & 127)
        unaligned = ((b[1] - distance(b[0], panel)) | b[2]) & (tiling.vector - 1) != 0
        gains = (far and rows > 4 * ROWS) or (unaligned and rows >= 8 * ROWS)
        packs = b[3] != 1 or columns < narrowest or gains
        step = 32 if b[2] > 256 and not packs else tiling.depth
        layers = max((depth + step - 1) // max(step, 1), 1)
        step = (
            ((depth - 1) // max(layers, 1) + 8) & -8 if layers > 1 else step
        )  # alike, so that each prefetches the next
        while first < max(depth, 1):
            left, right = (a[0], a[1] + first * a[3], a[2], a[3]), (b[0], b[1] + first * b[2], b[2], b[3])
            layer = rows, columns, min(step, depth - first)
            by_tiles(left, right, out, layer, adds or first > 0, panel, packs, tiling)
            first += step


@helper
def entry(
    a: View,
    a_stride: int,
    b: View,
    b_stride: int,
    out: View,
    out_stride: int,
    a_transposed: int,
    b_transposed: int,
    adds: int,
    rows: int,
    columns: int,
    depth: int,
    tiling: Tiling,
) -> None:
    left = a, 0, 1 if a_transposed else a_stride, a_stride if a_transposed else 1
    right = b, 0, 1 if b_transposed else b_stride, b_stride if b_transposed else 1
    if rows > 0:
        product(left, right, (out, 0, out_stride), (rows, columns, depth), adds != 0, tiling)


def routine(dtype: str, tile_bytes: int) -> Routine:
    """It takes its parameters as `Emitter.dot` gives them."""
    size = np.dtype(dtype).itemsize
    if tile_bytes > VECTOR_BYTES:  # a tile has up to 24 sums, and a sparse panel up to 32 KiB
        tiles, long, vector, most = [(SIX, width) for width in (32, 64, 128, 192, 256)], 512, 64, 8
    else:
        tiles, long, vector, most = [(SIX, 32), (SIX, 64), (FOUR, 96)], 256, 32, 13
    tiling = Tiling(
        tile_bytes // size,
        tuple((rows, width // size) for rows, width in tiles),
        long // size,
        max(PANEL_BYTES // tile_bytes, 64),
        vector // size,
        tuple(range(3, most + 1)),
    )
    view, number = ViewType(InOut, dtype, 2**62, one_row=True), NumberType(INT)
    body = simplified(translate(entry, [view, number] * 3 + [number] * 6 + [tiling], dtype))  # type: ignore[arg-type]
    return body.routine
