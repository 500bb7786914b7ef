"""`dot` for an `a` with many zeros, as after ReLU or in the gradient of a maximum: it skips them.

One row of the result stays in registers, and gets a row of `b` for each nonzero of `a`. That takes a load for
every multiplication, so a panel of `b` is first copied, aligned, into the first cache. A bit mask for each
row of `a` says where its nonzeros are.
"""

from typing import Any

from miniflow.backends.cpu.intrinsics import NONZERO_BITS, nonzeros, trailing_zeros
from miniflow.backends.cpu.matrices import (
    Matrix,
    element,
    is_row_major,
    put,
    row_major,
    starting_at,
    transposed,
)
from miniflow.jit.function import helper
from miniflow.jit.language import View, lanes, local

DEPTH = 64  # of a panel: the bits of a mask
MASKS = 512  # rows that share one copy of a panel
SAMPLES = 4


@helper
def skipping_pays(a: Matrix, shape: Any, vector: int, counts: Any) -> bool:
    """Costs are counted in vector multiplications. A panel has one of `counts` vectors in a row."""
    rows, columns, depth = shape
    pays = depth >= NONZERO_BITS and rows >= 8 and columns > (counts[0] - 1) * vector
    if pays:
        vectors, panels = panels_of(columns, vector, counts[-1])
        deep = depth / ((depth + DEPTH - 1) // DEPTH)
        # Under eight sums, each waits for its own last addition.
        for_nonzeros = density(a, rows, depth) * (max(vectors, 8 * panels) + 2 * panels)
        pays = for_nonzeros + (2 * vectors + 30 * panels) / deep + 3 * vectors / rows < 0.9 * vectors
    return pays


@helper
def density(a: Matrix, rows: int, depth: int) -> float:
    """The share of nonzeros in a few lines of `a`, as it is stored."""
    view, start, row_stride, column_stride = a
    lines, stride, length = rows, row_stride, min(depth, 256)
    if not is_row_major(a):
        lines, stride, length = depth, column_stride, min(rows, 256)
    found = 0.0
    for sample in range(SAMPLES):
        line = (2 * sample + 1) * lines // (2 * SAMPLES)
        for j in lanes(length):
            found += 1.0 if view[start + line * stride + j] != 0.0 else 0.0
    return found / (SAMPLES * length)


@helper
def panels_of(columns: int, vector: int, most: int) -> tuple[int, int]:
    """The vectors in a row of the result, and the panels that they are cut into."""
    vectors = (columns + vector - 1) // vector
    return vectors, (vectors + most - 1) // most


@helper
def find_nonzeros(a: Matrix, rows: int, depth: int, masks: View) -> None:
    view, start, row_stride, _ = a
    if is_row_major(a):
        for i in range(rows):
            mask = 0
            for k in range(0, depth, NONZERO_BITS):
                first = min(k, depth - NONZERO_BITS)
                mask |= nonzeros(view, start + i * row_stride + first) << (first & 63)
            masks[i] = mask
    else:
        for i in lanes(rows):
            bits = 0
            for k in range(depth - 1, -1, -1):
                bits = 2 * bits + (element(row_major(transposed(a)), k, i) != 0.0)
            masks[i] = bits


@helper
def multiply_panel(
    a: Matrix,
    b: Matrix,
    out: Matrix,
    shape: Any,
    adds: bool,
    masks: View,
    panel: View,
    vector: int,
    width: int,
) -> None:
    """The last vector of a row starts at column `last`, so it may overlap the one before it."""
    rows, columns, depth = shape
    last, whole, totals = columns - vector, width - vector, local(width)
    for j in lanes(width):
        totals[j] = 0.0
    for k in range(depth):
        for j in lanes(whole):
            panel[k * width + j] = element(b, k, j)
        for j in lanes(vector):
            panel[k * width + whole + j] = element(b, k, last + j)
        for j in lanes(width):
            totals[j] += 0.0 * panel[k * width + j]
    # Zero times an infinity or a NaN is NaN, so a panel that holds one skips nothing.
    flaws = 0.0
    for j in lanes(width):
        flaws += totals[j]
    forced = 0 if flaws == 0.0 else (2 << (depth - 1 & 63)) - 1
    for i in range(rows):
        for j in lanes(width):
            totals[j] = 0.0
        mask = masks[i] | forced
        while mask:
            k = trailing_zeros(mask)
            mask &= mask - 1
            x = element(a, i, k)
            for j in lanes(width):
                totals[j] += x * panel[k * width + j]
        if adds:
            for j in lanes(whole):
                totals[j] += element(out, i, j)
            for j in lanes(vector):
                totals[whole + j] += element(out, i, last + j)
        for j in lanes(whole):
            put(out, i, j, totals[j])
        for j in lanes(vector):
            put(out, i, last + j, totals[whole + j])


@helper
def by_nonzeros(a: Matrix, b: Matrix, out: Matrix, shape: Any, adds: bool, vector: int, counts: Any) -> None:
    rows, columns, depth = shape
    masks, panel = local(MASKS, dtype="int64"), local(DEPTH, counts[-1] * vector)
    (vectors, panels), layers = panels_of(columns, vector, counts[-1]), (depth + DEPTH - 1) // DEPTH
    for first in range(0, rows, MASKS):
        tall = min(MASKS, rows - first)
        for layer in range(layers):
            top = layer * depth // max(layers, 1)
            deep = (layer + 1) * depth // max(layers, 1) - top
            left = starting_at(a, first, top)
            find_nonzeros(left, tall, deep, masks)
            for number in range(panels):
                start = number * vectors // max(panels, 1) * vector
                end = (number + 1) * vectors // max(panels, 1) * vector
                right, result = starting_at(b, top, start), starting_at(out, first, start)
                part, onto = (tall, min(end, columns) - start, deep), adds or layer > 0
                for count in counts:
                    if end - start == count * vector:
                        multiply_panel(left, right, result, part, onto, masks, panel, vector, count * vector)
