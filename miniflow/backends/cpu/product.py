"""`dot` on the CPU, written in the kernel language. One routine for each float type serves every shape.

A tile of the result stays in registers while the depth goes by: each iteration loads one row of `b`, and
multiplies it by one number from each of the tile's rows of `a`. Rows past the edge repeat the last one, and a
tile that would reach past the last column starts earlier instead, so that no access needs a mask.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from miniflow.backends.cpu.intrinsics import VECTOR_BYTES, address, prefetch_line
from miniflow.backends.cpu.sparse_product import by_nonzeros, skipping_pays
from miniflow.backends.cpu.prefetching import plan_prefetches
from miniflow.jit.body import NumberType, ViewType, simplified, translate
from miniflow.jit.function import helper
from miniflow.jit.language import InOut, View, lanes, local
from miniflow.jit.tree import INT, Routine

ROWS = 6  # of most tiles
SIX, THREE, TWO, ONE, FOUR = (tuple(range(n)) for n in (ROWS, 3, 2, 1, 4))


@dataclass(frozen=True)
class Tiling:
    width: int  # of most tiles
    tiles: tuple[tuple[Any, int], ...]  # the rows and the width of every kind, narrowest first
    long: int  # the width of a tile of one row
    depth: int  # of a panel: the part of `b` that all rows of `a` meet in turn
    size: int  # of a number, in bytes
    vector: int  # the numbers in a register
    counts: tuple[int, ...]  # of the registers that may hold a row of a sparse product


# A matrix is (view, start, step from row to row, step from column to column); where its columns are known
# to be adjacent, the last is left out. A tile's `rows` are a tuple, so that loops over them are unrolled.


@helper
def multiply(a: Any, b: Any, depth: int, last_row: int, rows: Any, width: int, ahead: Any = None) -> View:
    """The products of some rows of `a` and `width` columns of `b`.

    With `ahead`, an address and a step, each iteration also prefetches there.
    """
    totals, line = local(len(rows) * width), local(width)
    for j in lanes(len(totals)):
        totals[j] = 0.0
    for k in range(depth):
        if ahead is not None:
            prefetch_line(ahead[0] + k * ahead[1])
        for j in lanes(width):
            line[j] = b[0][b[1] + k * b[2] + j]
        for r in rows:
            x = a[0][a[1] + min(r, last_row) * a[2] + k * a[3]]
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
    a: Any, b: Any, out: Any, rows: int, depth: int, adds: bool, kind: Any, skip: int, ahead: Any
) -> None:
    tall, width = kind
    at, step = ahead
    for first in range(0, rows, len(tall)):
        left, right = (a[0], a[1] + first * a[2], a[2], a[3]), (out[0], out[1] + first * out[2], out[2])
        if len(tall) < ROWS or rows - first > len(THREE):
            tile(left, b, right, depth, rows - first - 1, adds, tall, width, skip, (at, step))
            at += depth * step
        else:
            tile(left, b, right, depth, rows - first - 1, adds, THREE, width, skip)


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
def next_width(columns: int, left: int, tiling: Tiling) -> int:
    """Of the narrowest kind of tile that takes all `left` columns; or else the widest that fits, up to the usual.

    A tile that is one register wide is slow, so the one before it makes room for two where it can.
    """
    width = tiling.tiles[0][1]
    for kind in tiling.tiles[1:]:
        if width < left and kind[1] <= columns and (kind[1] <= tiling.width or left <= kind[1]):
            width = kind[1]
    return width - tiling.vector if 3 * tiling.vector <= width < left <= width + tiling.vector else width


@helper
def by_tiles(
    a: Any, b: Any, out: Any, shape: Any, adds: bool, panel: View, packs: bool, queue: int, tiling: Tiling
) -> None:
    rows, columns, depth = shape
    done, narrowest = 0, tiling.tiles[0][1]
    # A `b` that was packed beforehand is followed in memory by the panel that is needed next.
    following = depth * columns * tiling.size if columns == b[2] == tiling.width and not packs else 0
    while done < columns:
        is_long = rows == 1 and columns - done >= tiling.long and not packs
        width = tiling.long if is_long else next_width(columns, columns - done, tiling)
        start = max(min(done, columns - width), 0)
        corner, stride = b[1] + start * b[3], b[2]
        if packs:
            pack((b[0], corner, b[2], b[3]), depth, columns - start, panel, width, narrowest)
            # The panel is reached through `b`, so that one copy of the tiles' code serves both.
            corner, stride = (address(panel, 0) - address(b[0], 0)) // tiling.size, width
        right, result = (b[0], corner, stride), (out[0], out[1] + start, out[2])
        if columns < narrowest:
            narrow_tiles(a, right, result, rows, depth, adds, narrowest, columns)
        elif is_long:
            tile(a, right, result, depth, 0, adds, ONE, tiling.long, done - start)
        else:
            iterations = (rows + len(THREE) - 1) // ROWS * depth
            ahead = plan_prefetches(queue, iterations, address(b[0], corner) + following, following)
            for kind in tiling.tiles:
                if width == kind[1]:
                    column_of_tiles(a, right, result, rows, depth, adds, kind, done - start, ahead)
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
def product(a: Any, b: Any, out: Any, shape: Any, adds: bool, queue: int, tiling: Tiling) -> None:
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
        unaligned = (address(b[0], b[1]) // tiling.size | b[2]) & (tiling.vector - 1) != 0
        gains = (far and rows > 4 * ROWS) or (unaligned and rows >= 8 * ROWS)
        packs = b[3] != 1 or columns < narrowest or gains
        step = 32 if b[2] > 256 and not packs else tiling.depth
        layers = max((depth + step - 1) // max(step, 1), 1)
        if layers > 1:  # layers of equal depth, so that each prefetches the whole of the next
            step = ((depth - 1) // max(layers, 1) + 8) & -8
        while first < max(depth, 1):
            left, right = (a[0], a[1] + first * a[3], a[2], a[3]), (b[0], b[1] + first * b[2], b[2], b[3])
            layer = rows, columns, min(step, depth - first)
            by_tiles(left, right, out, layer, adds or first > 0, panel, packs, queue, tiling)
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
    queue: int,
    tiling: Tiling,
) -> None:
    left = a, 0, 1 if a_transposed else a_stride, a_stride if a_transposed else 1
    right = b, 0, 1 if b_transposed else b_stride, b_stride if b_transposed else 1
    if rows > 0:
        product(left, right, (out, 0, out_stride), (rows, columns, depth), adds != 0, queue, tiling)


def routine(dtype: str, tile_bytes: int) -> Routine:
    """It takes its parameters as `Emitter.dot` gives them."""
    size = np.dtype(dtype).itemsize
    # Widths are in bytes. A tile has up to 24 sums, and a panel up to 32 KiB.
    if tile_bytes > VECTOR_BYTES:
        tiles = [(SIX, 32), (SIX, 64), (SIX, 128), (SIX, 192), (SIX, 256)]
        long, depth, vector, most = 512, 128, 64, 8
    else:
        tiles = [(SIX, 32), (SIX, 64), (FOUR, 96)]
        long, depth, vector, most = 256, 256, 32, 13
    tiling = Tiling(
        tile_bytes // size,
        tuple((rows, width // size) for rows, width in tiles),
        long // size,
        depth,
        size,
        vector // size,
        tuple(range(3, most + 1)),
    )
    view, number = ViewType(InOut, dtype, 2**62, one_row=True), NumberType(INT)
    body = simplified(translate(entry, [view, number] * 3 + [number] * 7 + [tiling], dtype))  # type: ignore[arg-type]
    return body.routine
