"""Ops that combine a tensor across the ranks of an MPI job. All ranks must run them, in the same order."""

from collections.abc import Sequence

import numpy as np

from miniflow.core.dims import Dim
from miniflow.core.dtypes import DTYPES, NUMBERS
from miniflow.core.grad import GradContext, Grads
from miniflow.core.inference import side_outputs
from miniflow.core.lod import offsets_of
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import axis_of, same_dtype, twin


@op
def all_gather(x: Variable) -> Variable:
    """The rows of X on all ranks, in rank order, with their LoDs joined. In a test clone: X.

    Each row's gradient is summed over the ranks, and goes to the rank that the row came from.
    Also outputs the joined Count of the outermost level, and each level's Lengths.
    """
    count = Variable([], "int64")
    rows = Dim.computed(np.ndarray.item, count)
    side_outputs(Count=count)
    for level in range(len(x.rows.levels)):
        side_outputs(**{f"Lengths{level}": (lengths := Variable([rows], "int64"))})
        rows = Dim.computed(offsets_of, lengths, parent=rows)
    return x.like(rows=rows)


all_gather.grad_maker(twin())


@op(no_grad=True)
def row_offset(x: Variable) -> Variable:
    """Where this rank's rows start in `all_gather(X)`, as a 0-D int64. In a test clone: 0."""
    _ = x.rows
    return Variable([], "int64")


@op
def per_rank(x: Variable) -> Variable:
    """X, marked so that `data_parallel` lets ops mix its rows, and see only this rank's."""
    return x.like()


@per_rank.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": g.grad()}


@op(no_grad=True)
def c_padding(x: Variable, axis: int) -> Variable:
    """The zeros that, joined to X along `axis`, make it as long as on any rank. Also outputs their Count."""
    dims = list(x.dims)
    side_outputs(Count=(count := Variable([], "int64")))
    dims[axis_of(x, axis)] = Dim.computed(np.ndarray.item, count)
    return x.like(dims)


@op
def c_allreduce_sum(x: Variable) -> Variable:
    """The sum of X over all ranks."""
    same_dtype(x, among=NUMBERS)
    return x.like()


@c_allreduce_sum.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": c_allreduce_sum(g.grad())}


@op(no_grad=["Batch"])
def c_allreduce_mean(x: Variable, batch: Variable) -> Variable:
    """The mean of X over all ranks, each weighted by the size of its Batch; NaN if all of those are empty.

    If X is a mean over Batch, this is the mean over the joined batch.
    """
    same_dtype(x)
    same_dtype(batch, among=DTYPES)
    return x.like()


c_allreduce_mean.grad_maker(twin("Batch"))


@op(no_grad=True)
def c_average_gradients(x: Sequence[Variable], after: Sequence[Variable] | None = None) -> Variable:
    """The mean of each X over all ranks: the first as Out, and the others as the list Rest.

    Dense tensors travel together in one bucket. Sparse gradients travel as rows, and stay sparse.
    After is not read; every run of this op runs the collectives that After needs.
    """
    same_dtype(*x)
    if len(x) > 1:
        side_outputs(Rest=tuple(other.like() for other in x[1:]))  # type: ignore[arg-type]
    return x[0].like()


@op(no_grad=True)
def c_sync_state(x: Sequence[Variable]) -> Variable:
    """Give each parameter in X rank 0's value, if any rank's is new or was assigned since the last run.

    Alone among ops it changes state ahead of the commit, so it must come first. Out is empty.
    """
    return Variable([0], "int64")
