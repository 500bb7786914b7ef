"""A linear-chain conditional random field over each sequence of the last LoD level."""

from miniflow.core.dims import Dim, agree, check, product
from miniflow.core.errors import InvalidError
from miniflow.core.inference import side_outputs
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import column, integers, rank, same_dtype, twin


def _check_tags(tags: int, rows: int, columns: int) -> None:
    if not tags or (rows, columns) != (tags + 2, tags):
        found = f"[N, {tags}] and [{rows}, {columns}]"
        raise InvalidError(f"expected Emission [N, K] and Transition [K + 2, K] with K > 0, but got {found}")


def _rows(emission: Variable, transition: Variable, label: Variable | None) -> Dim:
    same_dtype(emission, transition)
    rows, tags = rank(emission, 2)
    _ = rows.parent
    check(_check_tags, tags, *rank(transition, 2))
    if label is not None:
        integers(label)
        agree(rows, column(label))
    return rows


@op(outputs=["LogLikelihood"], no_grad=["Label"])
def linear_chain_crf(emission: Variable, transition: Variable, label: Variable) -> Variable:
    """Each sequence's negative log-likelihood, [B, 1]: a cost to minimise. An empty sequence costs 0.

    Emission is [N, K] and Label [N] or [N, 1]. Row 0 of Transition [K + 2, K] scores the first tag, row 1
    the last, and `Transition[2 + i, j]` tag i followed by tag j. A score of -inf forbids its choice.
    """
    rows = _rows(emission, transition, label)
    side_outputs(Trellis=emission.like([rows, product([3, emission.dims[1]])]))
    return emission.like([rows.parent, 1])


# Not derived: the forward-backward algorithm, in a range that cannot overflow.
linear_chain_crf.grad_maker(twin("Transition", "Label", "Trellis"))


@op(outputs=["ViterbiPath"], no_grad=True)
def crf_decoding(emission: Variable, transition: Variable, label: Variable | None = None) -> Variable:
    """The best tags under `linear_chain_crf`'s scores, as int64 [N, 1]. The lower tag wins a tie.

    With Label, the result is instead 1 where the best tag is the label, and 0 elsewhere.
    """
    return emission.like([_rows(emission, transition, label), 1], dtype="int64")
