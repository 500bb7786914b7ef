"""The Levenshtein distance between sequences of ids."""

from miniflow.core.dims import agree
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import column, integers


@op(no_grad=True)
def edit_distance(a: Variable, b: Variable) -> Variable:
    """The fewest insertions, deletions and substitutions that turn each sequence of A into that of B.

    Both are ids of shape [N] or [N, 1], with equally many sequences. The result is float32 [B, 1].
    """
    integers(a)
    integers(b)
    return a.like([agree(column(a).parent, column(b).parent), 1], dtype="float32")
