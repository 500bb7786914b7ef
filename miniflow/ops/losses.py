"""Losses."""

from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import same_dtype, same_shape, twin


@op
def rank_loss(label: Variable, left: Variable, right: Variable) -> Variable:
    """RankNet's loss for pairs: `log(1 + exp(o)) - Label * o`, where `o = Left - Right`.

    Label is 1 where Left should rank higher, 0 where Right should, and 0.5 for a tie.
    """
    same_dtype(label, left, right)
    return left.like(same_shape(left, right, label))


rank_loss.grad_maker(twin("Label", "Left", "Right"))
