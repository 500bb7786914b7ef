"""Products of the rows of two sequences."""

from miniflow.core.dims import Dim, agree
from miniflow.core.lod import Lengths, Offsets, length_at
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import rank, same_dtype, twin


def _paired(x_offsets: Offsets, y_offsets: Offsets) -> Lengths:
    for i in range(len(x_offsets) - 1):
        for _ in range(length_at(x_offsets, i)):
            yield length_at(y_offsets, i)


@op
def sequence_matmul(x: Variable, y: Variable) -> Variable:
    """The product of each row of X [N, D] with each row of the same sequence of Y [M, D], as one column.

    A row's products are one sequence, so Out has one more LoD level than X. If only "max" pools read
    them, they are never stored, and memory is linear in the rows, backward too.
    """
    same_dtype(x, y)
    agree(rank(x, 2)[1], rank(y, 2)[1])
    agree(x.rows.parent, y.rows.parent)
    return x.like([Dim.computed(_paired, x.rows.offsets, y.rows.offsets, parent=x.rows), 1])


# Not derived: after a max pool it reads only the pairs that were chosen.
sequence_matmul.grad_maker(twin("X", "Y"))
