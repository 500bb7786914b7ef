"""Connectionist temporal classification (CTC): labelling frames whose alignment is unknown."""

from typing import Annotated

from pydantic import Field

from miniflow.core.dims import Dim, agree, as_dim, check
from miniflow.core.errors import OutOfRangeError
from miniflow.core.inference import side_outputs
from miniflow.core.lod import given_lengths
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import column, integers, rank, same_dtype, twin

ClassId = Annotated[int, Field(ge=0, lt=2**63)]


def _check_blank(blank: int, classes: int) -> None:
    if blank >= classes:
        raise OutOfRangeError(f"blank {blank} is not one of {classes} classes, counted from 0")


def _frames(logits: Variable, blank: int) -> Dim:
    same_dtype(logits)
    frames, classes = rank(logits, 2)
    check(_check_blank, as_dim(blank), classes)
    return frames


@op(outputs=["Loss"], no_grad=["Labels"])
def ctc_loss(logits: Variable, labels: Variable, blank: ClassId = 0) -> Variable:
    """The negative log-probability of each sequence's labels, summed over their alignments, as [B, 1].

    Logits is [N, C], with a row for each frame; the op applies the softmax, and -inf forbids a class. Labels
    is [M] or [M, 1], with as many sequences and without `blank`. Labels that have no alignment, such as more
    than there are frames, cost inf and give zero gradients.
    """
    frames = _frames(logits, blank)
    integers(labels)
    side_outputs(Normalizer=logits.like([frames, 2]))
    return logits.like([agree(frames.parent, column(labels).parent), 1])


# Not derived: the forward-backward algorithm, in a range that cannot overflow.
ctc_loss.grad_maker(twin("Logits", "Labels", "Normalizer", "Loss"))


@op(no_grad=True)
def ctc_greedy_decoder(logits: Variable, blank: ClassId = 0) -> Variable:
    """Each frame's `argmax`, with repeats merged and then blanks dropped, as ragged int64 ids [M].

    Logits is [N, C]. A sequence of only blanks stays, empty. Also outputs the Length of each.
    """
    sequences = _frames(logits, blank).parent
    side_outputs(Length=(length := logits.like([sequences], dtype="int64")))
    return logits.like([Dim.computed(given_lengths, length, parent=sequences)], dtype="int64")
