"""`dot` for an `a` with many zeros, as after ReLU or in the gradient of a maximum: it skips them.

One row of the result stays in registers, and gets a row of `b` for each nonzero of `a`. That takes a load for
every multiplication, so a panel of `b` is first copied, aligned, into the first cache. A bit mask for each
row of `a` says where its nonzeros are. Matrices are given as in product.py.
"""

from typing import Any

from miniflow.backends.cpu.intrinsics import NONZERO_BITS, nonzeros, trailing_zeros
from miniflow.jit.function import helper
from miniflow.jit.language import View, lanes, local

DEPTH = 64  # of a panel: the bits of a mask
MASKS = 512  # rows that share one copy of a panel
SAMPLES = 4


@helper
def skipping_pays(a: Any, b: Any, shape: Any, vector: int, counts: Any) -> bool:
    """Costs are counted in vector multiplications. A panel has one of `counts` vectors in a row."""
    rows, columns, depth = shape
    pays = b[3] == 1 and depth >= NONZERO_BITS and rows >= 8 and columns > (counts[0] - 1) * vector
    if pays:
        vectors, panels = panels_of(columns, vector, counts[-1])
        deep = depth / ((depth + DEPTH - 1) // DEPTH)
        # Under eight sums, each waits for its own last addition.
        for_nonzeros = density(a, rows, depth) * (max(vectors, 8 * panels) + 2 * panels)
        pays = for_nonzeros + (2 * vectors + 30 * panels) / deep + 3 * vectors / rows < 0.9 * vectors
    return pays


@helper
def density(a: Any, rows: int, depth: int) -> float:
    """The share of nonzeros in a few lines of `a`, as it is stored."""
    along = a[3] == 1
    lines, stride, length = (
        rows if along else depth,
        a[2] if along else a[3],
        min(depth if along else rows, 256),
    )
    found = 0.0
    for sample in range(SAMPLES):
        start = a[1] + (2 * sample + 1) * lines // (2 * SAMPLES) * stride
        for j in lanes(length):
            found += 1.0 if a[0][start + j] != 0.0 else 0.0
    return found / (SAMPLES * length)


@helper
def panels_of(columns: int, vector: int, most: int) -> tuple[int, int]:
    """The vectors in a row of the result, and the panels that they are cut into."""
    vectors = (columns + vector - 1) // vector
    return vectors, (vectors + most - 1) // most


@helper
def find_nonzeros(a: Any, rows: int, depth: int, masks: View) -> None:
    if a[3] == 1:
        for i in range(rows):
            mask = 0
            for k in range(0, depth, NONZERO_BITS):
                first = min(k, depth - NONZERO_BITS)
                mask |= nonzeros(a[0], a[1] + i * a[2] + first) << (first & 63)
            masks[i] = mask
    else:
        for i in lanes(rows):
            bits = 0
            for k in range(depth - 1, -1, -1):
                bits = 2 * bits + (a[0][a[1] + k * a[3] + i] != 0.0)
            masks[i] = bits


@helper
def multiply_panel(
    a: Any, b: Any, out: Any, shape: Any, adds: bool, masks: View, panel: View, vector: int, width: int
) -> None:
    """The last vector of a row starts at column `last`, so it may overlap the one before it."""
    rows, columns, depth = shape
    last, whole, totals = columns - vector, width - vector, local(width)
    for j in lanes(width):
        totals[j] = 0.0
    for k in range(depth):
        for j in lanes(whole):
            panel[k * width + j] = b[0][b[1] + k * b[2] + j]
        for j in lanes(vector):
            panel[k * width + whole + j] = b[0][b[1] + k * b[2] + last + j]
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
        mask, at = masks[i] | forced, out[1] + i * out[2]
        while mask:
            k = trailing_zeros(mask)
            mask &= mask - 1
            x = a[0][a[1] + i * a[2] + k * a[3]]
            for j in lanes(width):
                totals[j] += x * panel[k * width + j]
        if adds:
            for j in lanes(whole):
                totals[j] += out[0][at + j]
            for j in lanes(vector):
                totals[whole + j] += out[0][at + last + j]
        for j in lanes(whole):
            out[0][at + j] = totals[j]
        for j in lanes(vector):
            out[0][at + last + j] = totals[whole + j]


@helper
def by_nonzeros(a: Any, b: Any, out: Any, shape: Any, adds: bool, vector: int, counts: Any) -> None:
    rows, columns, depth = shape
    masks, panel = local(MASKS, dtype="int64"), local(DEPTH, counts[-1] * vector)
    (vectors, panels), layers = panels_of(columns, vector, counts[-1]), (depth + DEPTH - 1) // DEPTH
    for first in range(0, rows, MASKS):
        tall = min(MASKS, rows - first)
        for layer in range(layers):
            top = layer * depth // max(layers, 1)
            deep = (layer + 1) * depth // max(layers, 1) - top
            left = a[0], a[1] + first * a[2] + top * a[3], a[2], a[3]
            find_nonzeros(left, tall, deep, masks)
            for number in range(panels):
                start, end = (
                    number * vectors // max(panels, 1) * vector,
                    (number + 1) * vectors // max(panels, 1) * vector,
                )
                right = b[0], b[1] + top * b[2] + start, b[2]
                result = out[0], out[1] + first * out[2] + start, out[2]
                part, onto = (tall, min(end, columns) - start, deep), adds or layer > 0
                for count in counts:
                    if end - start == count * vector:
                        multiply_panel(left, right, result, part, onto, masks, panel, vector, count * vector)
