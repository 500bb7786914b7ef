"""`dot` on the CPU, written in the kernel language. One routine for each float type serves every shape.

A tile of the result stays in registers while the depth goes by: each iteration loads one row of `b`, and
multiplies it by one number from each of the tile's rows of `a`. Rows past the edge repeat the last one, and a
tile that would reach past the last column starts earlier instead, so that only narrow results need a mask.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from miniflow.backends.cpu.intrinsics import VECTOR_BYTES, distance
from miniflow.jit.body import NumberType, ViewType, simplified, translate
from miniflow.jit.function import helper
from miniflow.jit.language import InOut, View, lanes, local
from miniflow.jit.tree import INT, Routine

ROWS = 6  # of a tile
PANEL_BYTES = 16384  # of the part of `b` that all rows of `a` meet in turn; it stays in the first cache
SIX, THREE, TWO, ONE, FOUR = (tuple(range(n)) for n in (ROWS, 3, 2, 1, 4))


@dataclass(frozen=True)
class Tiling:
    widths: tuple[int, ...]  # of tiles, widest first
    long: int  # the width of a tile of one row
    depth: int  # of a panel


# A matrix is (view, start, step from row to row, step from column to column).


@helper
def multiply(a: Any, b: Any, depth: int, last_row: int, rows: Any, width: int, count: Any) -> View:
    """The products of some rows of `a` and `width` columns of `b`. With a `count`, only so many exist."""
    totals = local(len(rows) * width)
    for j in lanes(len(totals)):
        totals[j] = 0.0
    for k in range(depth):
        line = local(width)
        for j in lanes(width):
            line[j] = b[0][b[1] + k * b[2] + j] if count is None or j < count else 0.0
        for r in rows:
            x = a[0][a[1] + min(r, last_row) * a[2] + k * a[3]]
            for j in lanes(width):
                totals[r * width + j] += x * line[j]
    return totals


@helper
def tile(
    a: Any, b: Any, out: Any, depth: int, last_row: int, adds: bool, rows: Any, width: int, skip: int
) -> None:
    """The first `skip` columns belong to the tile before."""
    totals = multiply(a, b, depth, last_row, rows, width, None)
    if adds or skip:
        for r in rows:
            if r <= last_row:
                for j in lanes(width):
                    old = out[0][out[1] + r * out[2] + j]
                    new = old + totals[r * width + j] if adds else totals[r * width + j]
                    out[0][out[1] + r * out[2] + j] = old if j < skip else new
    else:
        for r in rows:
            if r <= last_row:
                for j in lanes(width):
                    out[0][out[1] + r * out[2] + j] = totals[r * width + j]


@helper
def column_of_tiles(
    a: Any, b: Any, out: Any, rows: int, depth: int, adds: bool, width: int, skip: int
) -> None:
    for first in range(0, rows, ROWS):
        left, right = (a[0], a[1] + first * a[2], a[2], a[3]), (out[0], out[1] + first * out[2], out[2])
        if rows - first > len(THREE):
            tile(left, b, right, depth, rows - first - 1, adds, SIX, width, skip)
        else:
            tile(left, b, right, depth, rows - first - 1, adds, THREE, width, skip)


@helper
def narrow_tiles(a: Any, b: Any, out: Any, rows: int, depth: int, adds: bool, width: int, count: int) -> None:
    spilled = local(ROWS * width)
    for first in range(0, rows, ROWS):
        totals = multiply(
            (a[0], a[1] + first * a[2], a[2], a[3]), b, depth, rows - first - 1, SIX, width, count
        )
        for j in lanes(len(totals)):
            spilled[j] = totals[j]
        for r in range(min(ROWS, rows - first)):
            at = out[1] + (first + r) * out[2]
            for j in range(count):
                out[0][at + j] = out[0][at + j] + spilled[r * width + j] if adds else spilled[r * width + j]


@helper
def by_tiles(
    a: Any, b: Any, out: Any, rows: int, columns: int, depth: int, adds: bool, tiling: Tiling
) -> None:
    """For a `b` whose rows are contiguous."""
    done, narrowest = 0, tiling.widths[-1]
    while done < columns:
        width, left = narrowest, columns - done
        for wider in tiling.widths[-2::-1]:
            width = (
                wider
                if wider <= columns and 4 * left > (2 if wider == 2 * narrowest else 3) * wider
                else width
            )
        width = tiling.long if rows == 1 and left >= tiling.long else width
        start = min(done, columns - width) if columns >= narrowest else 0
        right, result = (b[0], b[1] + start, b[2]), (out[0], out[1] + start, out[2])
        if columns < narrowest:
            narrow_tiles(a, right, result, rows, depth, adds, narrowest, columns)
        elif rows == 1 and width == tiling.long:
            tile(a, right, result, depth, 0, adds, ONE, tiling.long, done - start)
        else:
            for each in tiling.widths:
                if width == each:
                    column_of_tiles(a, right, result, rows, depth, adds, each, done - start)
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
def pack(b: Any, depth: int, columns: int, panel: View, width: int) -> None:
    """Copy some columns of `b` into rows of `width`."""
    if b[3] == 1 and columns == width:
        for k in range(depth):
            for j in lanes(width):
                panel[k * width + j] = b[0][b[1] + k * b[2] + j]
    else:
        for j in range(0, columns, len(FOUR)):
            for k in range(depth):
                for c in FOUR:
                    panel[k * width + j + c] = b[0][b[1] + k * b[2] + min(j + c, columns - 1) * b[3]]


@helper
def product(a: Any, b: Any, out: Any, shape: Any, adds: bool, tiling: Tiling) -> None:
    rows, columns, depth = shape
    widest, along_depth = tiling.widths[0], a[3] == 1 and b[2] == 1 and depth >= 16
    if along_depth and rows == 1:
        inner_products(a, b, out, shape, adds, False)
    elif along_depth and (8 * rows < depth or 4 * columns < tiling.widths[-1]) and rows * depth < 2**16:
        inner_products(a, b, out, shape, adds, True)
    else:
        # Rows of `b` that lie far apart evict each other: many rows of `a` get a copy, and few a short step.
        far = b[2] > 8 * widest or (b[2] > widest and not b[2] & 127)
        packs = b[3] != 1 or (far and rows > 4 * ROWS and columns >= widest)
        step = 32 if b[2] > 256 and not packs else tiling.depth
        first, panel = 0, local(tiling.depth * widest)
        while first < max(depth, 1):
            deep, column = min(step, depth - first), 0
            while column < columns:
                count = min(widest, columns - column) if packs else columns
                start, stride = b[1] + first * b[2] + column * b[3], b[2]
                if packs:
                    pack((b[0], start, b[2], b[3]), deep, count, panel, widest)
                    start, stride = (
                        distance(b[0], panel),
                        widest,
                    )  # so that one copy of the tiles' code serves both
                left, result = (a[0], a[1] + first * a[3], a[2], a[3]), (out[0], out[1] + column, out[2])
                by_tiles(left, (b[0], start, stride), result, rows, count, deep, adds or first > 0, tiling)
                column += count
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
    widths = [width // size for width in (256, 128, 64, 32) if width <= tile_bytes]
    long = (2 if tile_bytes > VECTOR_BYTES else 4) * widths[0]
    tiling = Tiling(tuple(widths), long, max(PANEL_BYTES // tile_bytes, 64))
    view, number = ViewType(InOut, dtype, 2**62, one_row=True), NumberType(INT)
    body = simplified(translate(entry, [view, number] * 3 + [number] * 6 + [tiling], dtype))  # type: ignore[arg-type]
    return body.routine
