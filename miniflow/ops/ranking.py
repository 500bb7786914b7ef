"""Ops for ranking, in which each sequence is one list of scores, of shape [N] or [N, 1]."""

from typing import Annotated

from pydantic import Field

from miniflow.core.dims import Dim, agree, as_dim
from miniflow.core.dtypes import NUMBERS
from miniflow.core.inference import side_outputs
from miniflow.core.lod import Lengths, Offsets, length_at
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import column, same_dtype, twin


@op
def sequence_log_softmax(x: Variable) -> Variable:
    """The logarithm of `sequence_softmax`, without its underflow. Scores that are all -inf stay so."""
    same_dtype(x)
    _ = x.rows.parent
    return x.like()


# Not derived: it need not find the maximum again.
sequence_log_softmax.grad_maker(twin("Out"))


def _at_most(offsets: Offsets, k: int) -> Lengths:
    for i in range(len(offsets) - 1):
        yield min(length_at(offsets, i), k)


@op(outputs=["Out", "Indices"])
def sequence_topk(x: Variable, k: Annotated[int, Field(ge=0, lt=2**63)]) -> tuple[Variable, Variable]:
    """Each sequence's `k` largest values, largest first, and their int64 positions within it.

    A shorter sequence gives all that it has. Ties keep their order, and NaN counts as the largest.
    """
    same_dtype(x, among=NUMBERS)
    rows = Dim.computed(_at_most, column(x).offsets, as_dim(k), parent=x.rows.parent)
    return x.like(rows=rows), x.like(rows=rows, dtype="int64")


@op(no_grad=["Label"])
def sequence_rank_loss(score: Variable, label: Variable, normalize: bool = False) -> Variable:
    """RankNet's loss for each list, [B, 1], in memory linear in the rows.

    It sums `log(1 + exp(Score[j] - Score[i]))` over the pairs with `Label[i] > Label[j]`; `normalize` takes
    their mean instead. A list with no such pair gives 0. Also outputs Pairs, the number of them.
    """
    same_dtype(score)
    lists = agree(column(score), column(label)).parent
    side_outputs(Pairs=score.like([lists, 1], dtype="int64"))
    return score.like([lists, 1])


# Not derived: it uses the loss's exact derivative, and writes rows in parallel.
sequence_rank_loss.grad_maker(twin("Score", "Label", "Pairs"))
