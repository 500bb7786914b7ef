"""The kernel for rotary position encoding."""

from functools import partial

import numpy as np

from miniflow import jit
from miniflow.core.dims import as_dim
from miniflow.jit import In, Out, Shared, lanes, position, row
from miniflow.ops import rotary as ops


def turn_table(base: float, positions: int, width: int) -> np.ndarray:
    """For each position, the cosines of its angles and then their sines."""
    angles = np.arange(positions)[:, None] / base ** (np.arange(0, width, 2) / max(width, 1))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


@jit.per_row
def rotate(x: In, table: Shared, out: Out, is_ragged: bool, interleaved: bool, inverse: bool) -> None:
    turns, half = table.row(position() if is_ragged else row() % max(len(table), 1)), table.width // 2
    for head in range(len(x) // max(table.width, 1)):
        for k in lanes(half):
            first = head * table.width + (2 * k if interleaved else k)
            second = first + (1 if interleaved else half)
            cos, sin = turns[k], -turns[half + k] if inverse else turns[half + k]
            out[first], out[second] = x[first] * cos - x[second] * sin, x[first] * sin + x[second] * cos


@jit.kernel(ops.rotary_encoding)
def rotary_encoding(ctx: jit.Context) -> None:
    x, out = ctx.input("X"), ctx.output("Out")
    positions, axis = (x.rows.longest, 1) if x.rows.ragged else (x.dims[1], 2)
    width = as_dim((x.dims[-1].size or 0) // ctx.attr("num_heads"))
    table = ctx.table(partial(turn_table, ctx.attr("base")), positions, width, x.dtype)
    interleaved, inverse = ctx.attr("interleaved"), ctx.attr("inverse")
    rotate(x.as_rows(axis), table, out.as_rows(axis), x.rows.ragged, interleaved, inverse)
