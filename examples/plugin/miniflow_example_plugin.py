"""A miniflow plugin: one op, with its gradient, its kernels for both devices and its samples."""

import miniflow as mf
from miniflow import jit
from miniflow.testing import Sample, Value, floats, ragged, reference


@mf.op
def sequence_center(x: mf.Variable) -> mf.Variable:
    """Subtract from each row the mean row of its sequence."""
    _ = x.rows.parent  # refuses an input without a LoD
    return x.like()


@sequence_center.grad_maker
def _(g: mf.GradContext) -> mf.Grads:
    return {"X": sequence_center(g.grad())}  # the op is its own transpose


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
