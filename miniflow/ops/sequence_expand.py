"""Ops that repeat rows or sequences, as often as another variable's LoD says."""

from miniflow.core.dims import Dim, agree
from miniflow.core.errors import InvalidError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.lod import Lengths, Offsets, length_at
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import twin
from miniflow.ops.sequence import sequence_pool


@op(no_grad=["Y"])
def sequence_expand_as(x: Variable, y: Variable) -> Variable:
    """Row i of X, once for each row of Y's sequence i. The result has Y's LoD."""
    agree(x.rows, y.rows.parent)
    return x.like(rows=y.rows)


@sequence_expand_as.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": sequence_pool(g.grad(), "sum")}


def _repeated(offsets: Offsets, copies: Offsets) -> Lengths:
    for i in range(len(offsets) - 1):
        for _copy in range(length_at(copies, i)):
            yield length_at(offsets, i)


def _copies_within(copies: Offsets, groups: Offsets) -> Lengths:
    for i in range(len(groups) - 1):
        yield copies[groups[i + 1]] - copies[groups[i]]


@op(no_grad=["Y"])
def sequence_expand(x: Variable, y: Variable, ref_level: int = -1) -> Variable:
    """Sequence i of X, repeated whole as many times as entry i of Y's level `ref_level` is long.

    Each copy is a sequence of its own, and stays within X's outer levels. A dense X has its rows
    repeated, and gives a dense result.
    """
    _ = y.rows.parent
    if not -y.lod_level <= ref_level < y.lod_level:
        raise InvalidError(f"{y!r} has no level {ref_level}")
    copies = y.rows.levels[ref_level]
    if not x.lod_level:
        agree(x.rows, copies.parent)
        return x.like(rows=copies.dense)
    originals, sequences = x.rows.parent, copies.dense
    agree(originals.dense, copies.parent.dense)
    if originals.ragged:
        sequences = Dim.computed(_copies_within, copies.offsets, originals.offsets, parent=originals.parent)
    return x.like(rows=Dim.computed(_repeated, x.rows.offsets, copies.offsets, parent=sequences))


# Not derived: it sums the copies with compensation, in one pass.
sequence_expand.grad_maker(twin("Y"))
