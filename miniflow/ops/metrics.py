"""Measures of a ranking. Each sequence is one list, and Score and Label are [N] or [N, 1].

A result is relevant if its label is above 0. Tied scores give the mean over all their orders, so the order
of the rows cannot flatter a model. A NaN in a list makes its measure NaN.
"""

from typing import Annotated

from pydantic import Field

from miniflow.core.dims import agree
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import column, same_dtype


def _one_for_each_list(score: Variable, label: Variable) -> Variable:
    same_dtype(score)
    return score.like([agree(column(score), column(label)).parent, 1])


@op(no_grad=True)
def ndcg(
    score: Variable, label: Variable, k: Annotated[int, Field(ge=1, lt=2**63)] | None = None
) -> Variable:
    """Each list's normalised discounted cumulative gain at `k`, [B, 1]; 0 if nothing is relevant.

    A relevant result among the best `k` scores, by default all, gains `(2**Label - 1) / log2(1 + rank)`.
    """
    return _one_for_each_list(score, label)


@op(no_grad=True)
def reciprocal_rank(score: Variable, label: Variable) -> Variable:
    """One over the rank of each list's best-scored relevant result, [B, 1]; 0 if there is none."""
    return _one_for_each_list(score, label)


@op(no_grad=True)
def auc(score: Variable, label: Variable) -> Variable:
    """Each list's area under the ROC curve, [B, 1]; 0.5 if all or none of it is relevant.

    This is the chance that a relevant result is scored above one that is not.
    """
    return _one_for_each_list(score, label)
