"""A miniflow plugin: one op, with its kernel and its samples. Its gradient is derived."""

import miniflow as mf
from miniflow import jit
from miniflow.testing import Sample, Value, floats, ragged, reference


@mf.op
def sequence_center(x: mf.Variable) -> mf.Variable:
    """Subtract from each row the mean row of its sequence."""
    _ = x.rows.parent  # refuses an input without a LoD
    return x.like()


@jit.per_sequence
def center(x: jit.In, out: jit.Out) -> None:
    for j in jit.lanes(x.width):
        total = 0.0
        for t in range(len(x)):
            total += x[t, j]
        for t in range(len(x)):
            out[t, j] = x[t, j] - total / len(x)


@jit.kernel(sequence_center)
def kernel(ctx: jit.Context) -> None:
    center(ctx.input("X"), ctx.output("Out"))


@reference(sequence_center, Sample(ragged(floats(7, 3))))
def centered(x: Value) -> mf.LoDTensor:
    return x.map(lambda rows: rows - rows.mean(axis=0))
