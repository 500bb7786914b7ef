"""`dot` on the CPU, written in the kernel language. One routine for each float type serves every shape.

A tile of the result stays in registers while the depth goes by: each iteration loads one row of `b`, and
multiplies it by one number from each of the tile's rows of `a`. Rows past the edge repeat the last one, and a
tile that would reach past the last column starts earlier instead, so that no access needs a mask.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from miniflow.backends.cpu.intrinsics import VECTOR_BYTES, address, prefetch_line
from miniflow.backends.cpu.matrices import (
    Matrix,
    element,
    is_row_major,
    put,
    row_major,
    starting_at,
    transposed,
)
from miniflow.backends.cpu.prefetching import plan_prefetches
from miniflow.backends.cpu.sparse_product import by_nonzeros, skipping_pays
from miniflow.jit.body import NumberType, ViewType, simplified, translate
from miniflow.jit.function import helper
from miniflow.jit.language import InOut, View, lanes, local
from miniflow.jit.tree import INT, Routine

ROWS = 6  # of most tiles
# The rows of a tile are given as a tuple, since a loop over a tuple is unrolled.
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


@helper
def multiply(
    a: Matrix, b: Matrix, depth: int, last_row: int, rows: Any, width: int, ahead: Any = None
) -> View:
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
            line[j] = element(b, k, j)
        for r in rows:
            x = element(a, min(r, last_row), k)
            for j in lanes(width):
                totals[r * width + j] += x * line[j]
    return totals


@helper
def store_tile(
    totals: View, out: Matrix, last_row: int, adds: bool, rows: Any, width: int, skip: int
) -> None:
    """The first `skip` columns belong to the tile before, which has already added to them."""
    if adds:
        for r in rows:
            if r <= last_row:
                for j in lanes(width):
                    new = -0.0 if float(j) < float(skip) else totals[r * width + j]
                    put(out, r, j, element(out, r, j) + new)
    else:
        for r in rows:
            if r <= last_row:
                for j in lanes(width):
                    put(out, r, j, totals[r * width + j])


@helper
def column_of_tiles(
    a: Matrix, b: Matrix, out: Matrix, rows: int, depth: int, adds: bool, kind: Any, skip: int, ahead: Any
) -> None:
    tall, width = kind
    at, step = ahead
    for first in range(0, rows, len(tall)):
        left, result, last_row = starting_at(a, first, 0), starting_at(out, first, 0), rows - first - 1
        if len(tall) < ROWS or last_row >= len(THREE):
            totals = multiply(left, b, depth, last_row, tall, width, (at, step))
            store_tile(totals, result, last_row, adds, tall, width, skip)
            at += depth * step
        else:
            fewer = multiply(left, b, depth, last_row, THREE, width)
            store_tile(fewer, result, last_row, adds, THREE, width, skip)


@helper
def narrow_tiles(a: Matrix, b: Matrix, out: Matrix, shape: Any, adds: bool, width: int) -> None:
    """For a result that has fewer columns than the narrowest tile's `width`."""
    rows, columns, depth = shape
    spilled = local(ROWS * width)  # indexed at run time, which would keep the totals out of registers
    for first in range(0, rows, ROWS):
        totals = multiply(starting_at(a, first, 0), b, depth, rows - first - 1, SIX, width)
        for j in lanes(len(totals)):
            spilled[j] = totals[j]
        for r in range(min(ROWS, rows - first)):
            for j in range(columns):
                total = spilled[r * width + j]
                put(out, first + r, j, element(out, first + r, j) + total if adds else total)


@helper
def pack(b: Matrix, depth: int, columns: int, panel: View, width: int, narrowest: int) -> None:
    """Copy some columns of `b` into rows of `width`. If they are too few, the last one repeats."""
    if is_row_major(b) and columns >= width:
        for k in range(depth):
            for first in range(0, width, narrowest):
                for j in lanes(narrowest):
                    panel[k * width + first + j] = element(row_major(b), k, first + j)
    else:
        for j in range(0, width, len(FOUR)):
            for k in range(depth):
                for c in FOUR:
                    panel[k * width + j + c] = element(b, k, min(j + c, columns - 1))


@helper
def next_width(columns: int, left: int, tiling: Tiling) -> int:
    """The narrowest tile that takes all `left` columns; or else the widest that fits, up to the usual one.

    A tile that is one register wide is slow, so the one before it makes room for two where it can.
    """
    width = tiling.tiles[0][1]
    for kind in tiling.tiles[1:]:
        if width < left and kind[1] <= columns and (kind[1] <= tiling.width or left <= kind[1]):
            width = kind[1]
    return width - tiling.vector if 3 * tiling.vector <= width < left <= width + tiling.vector else width


@helper
def by_tiles(
    a: Matrix, b: Matrix, out: Matrix, shape: Any, adds: bool, packs: bool, queue: int, tiling: Tiling
) -> None:
    """One layer of the depth. With `packs`, each column of tiles first copies its part of `b`."""
    rows, columns, depth = shape
    view, origin, row_stride, column_stride = b
    panel, done, narrowest = local(tiling.depth, tiling.tiles[-1][1]), 0, tiling.tiles[0][1]
    # A `b` that was packed beforehand is followed in memory by the panel that is needed next.
    following = depth * columns * tiling.size if columns == row_stride == tiling.width and not packs else 0
    while done < columns:
        is_long = rows == 1 and columns - done >= tiling.long and not packs
        width = tiling.long if is_long else next_width(columns, columns - done, tiling)
        start = max(min(done, columns - width), 0)
        corner, stride = origin + start * column_stride, row_stride
        if packs:
            pack(starting_at(b, 0, start), depth, columns - start, panel, width, narrowest)
            # The panel is reached through `b`'s view, so that one copy of the tiles' code serves both.
            corner, stride = (address(panel, 0) - address(view, 0)) // tiling.size, width
        right, result = (view, corner, stride, 1), starting_at(out, 0, start)
        if columns < narrowest:
            narrow_tiles(a, right, result, shape, adds, narrowest)
        elif is_long:
            totals = multiply(a, right, depth, 0, ONE, tiling.long)
            store_tile(totals, result, 0, adds, ONE, tiling.long, done - start)
        else:
            iterations = (rows + len(THREE) - 1) // ROWS * depth
            ahead = plan_prefetches(queue, iterations, address(view, corner) + following, following)
            for kind in tiling.tiles:
                if width == kind[1]:
                    column_of_tiles(a, right, result, rows, depth, adds, kind, done - start, ahead)
        done = start + width


@helper
def by_layers(a: Matrix, b: Matrix, out: Matrix, shape: Any, adds: bool, queue: int, tiling: Tiling) -> None:
    """Cut the depth into layers, so that the part of `b` that a column of tiles reads stays in cache."""
    rows, columns, depth = shape
    view, start, row_stride, _ = b
    # Rows of `b` that lie far apart evict each other: many rows of `a` get a copy, and few get thin layers.
    far = row_stride > 8 * tiling.width or (row_stride > tiling.width and not row_stride & 127)
    unaligned = (address(view, start) // tiling.size | row_stride) & (tiling.vector - 1) != 0
    gains = (far and rows > 4 * ROWS) or (unaligned and rows >= 8 * ROWS)
    packs = not is_row_major(b) or columns < tiling.tiles[0][1] or gains
    first, step = 0, 32 if row_stride > 256 and not packs else tiling.depth
    layers = max((depth + step - 1) // max(step, 1), 1)
    if layers > 1:  # of equal depth, so that each prefetches the whole of the next
        step = ((depth - 1) // max(layers, 1) + 8) & -8
    while first < max(depth, 1):
        left, right = starting_at(a, 0, first), starting_at(b, first, 0)
        layer = rows, columns, min(step, depth - first)
        by_tiles(left, right, out, layer, adds or first > 0, packs, queue, tiling)
        first += step


@helper
def inner_products(a: Matrix, b: Matrix, out: Matrix, shape: Any, adds: bool, tall: bool) -> None:
    """For an `a` and a `b` that both run along the depth: 2 by 3 sums at a time if `tall`, or else 1 by 4."""
    rows, columns, depth = shape
    left, right = row_major(a), row_major(transposed(b))
    downs, acrosses = (TWO, THREE) if tall else (ONE, FOUR)
    for c0 in range(0, columns, len(acrosses)):
        c1, c2, c3 = min(c0 + 1, columns - 1), min(c0 + 2, columns - 1), min(c0 + 3, columns - 1)
        for r0 in range(0, rows, len(downs)):
            r1 = min(r0 + 1, rows - 1)
            s0 = s1 = s2 = s3 = s4 = s5 = 0.0
            for k in lanes(depth):
                x = element(left, r0, k)
                y0, y1, y2 = element(right, c0, k), element(right, c1, k), element(right, c2, k)
                s0 += x * y0
                s1 += x * y1
                s2 += x * y2
                s3 += element(left, r1, k) * y0 if tall else x * element(right, c3, k)
                s4 += element(left, r1, k) * y1 if tall else 0.0
                s5 += element(left, r1, k) * y2 if tall else 0.0
            for r in downs:
                for c in acrosses:
                    if r0 + r < rows and c0 + c < columns:
                        total = (s0, s1, s2, s3, s4, s5)[3 * r + c]
                        put(out, r0 + r, c0 + c, element(out, r0 + r, c0 + c) + total if adds else total)


@helper
def product(a: Matrix, b: Matrix, out: Matrix, shape: Any, adds: bool, queue: int, tiling: Tiling) -> None:
    rows, columns, depth = shape
    along_depth = is_row_major(a) and is_row_major(transposed(b)) and depth >= 16
    too_small_to_pack = 8 * rows < depth or 4 * columns < tiling.tiles[0][1]
    if along_depth and rows == 1:
        inner_products(a, b, out, shape, adds, False)
    elif along_depth and too_small_to_pack and rows * depth < 2**16:
        inner_products(a, b, out, shape, adds, True)
    elif is_row_major(b) and skipping_pays(a, shape, tiling.vector, tiling.counts):
        by_nonzeros(a, row_major(b), out, shape, adds, tiling.vector, tiling.counts)
    else:
        by_layers(a, b, out, shape, adds, queue, tiling)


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
        product(left, right, (out, 0, out_stride, 1), (rows, columns, depth), adds != 0, queue, tiling)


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
