"""Ops that reorder, shorten or recut the sequences of the last LoD level."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from miniflow.core.dims import Dim, agree, as_dim, check, product
from miniflow.core.dtypes import as_array
from miniflow.core.errors import InvalidError, OutOfRangeError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.inference import refuse_mistake, side_outputs
from miniflow.core.lod import Lengths, Offsets, bad_offsets, cuts, given_lengths, integer_levels, length_at
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import Ints, column, integers, twin

Count = Annotated[int, Field(ge=1, lt=2**31)]
Tokens = Annotated[Sequence[int] | set[int], AfterValidator(lambda tokens: tuple(sorted(set(tokens))))]


def one_each(sequences: Dim, *variables: Variable) -> Dim:
    """Demand columns of integers with an entry for each sequence. Returns the number of sequences."""
    for variable in variables:
        integers(variable)
    return agree(sequences, *map(column, variables))


@op(outputs=["Y"])
def sequence_reverse(x: Variable) -> Variable:
    """The rows of each sequence, last first."""
    _ = x.rows.parent
    return x.like()


@sequence_reverse.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": sequence_reverse(g.grad("Y"))}


def _sliced(starts: np.ndarray, counts: np.ndarray, offsets: Offsets) -> Lengths:
    for i in range(len(counts)):
        start, count, length = starts[i], counts[i], length_at(offsets, i)
        if start < 0 or not 0 <= count <= length - start:
            raise OutOfRangeError(
                f"cannot take {count} rows from offset {start} of sequence {i}, which has {length}"
            )
        yield count


@op(no_grad=["Offset", "Length"])
def sequence_slice(x: Variable, offset: Variable, length: Variable) -> Variable:
    """`Length[i]` rows of sequence i, from its row `Offset[i]` on. Both have shape [B] or [B, 1]."""
    one_each(x.rows.parent, offset, length)
    return x.like(rows=Dim.computed(_sliced, offset, length, x.rows.offsets, parent=x.rows.parent))


# Not derived: it writes rows in parallel, where a derived one takes a sequence at a time.
sequence_slice.grad_maker(twin("Offset"))


@op(no_grad=True)
def sequence_erase(x: Variable, tokens: Tokens) -> Variable:
    """The ids that are not among `tokens`. An emptied sequence stays. Also outputs the new Length of each."""
    integers(x)
    as_array(tokens, "int64")
    sequences = column(x).parent
    side_outputs(Length=(length := x.like([sequences], dtype="int64")))
    return x.like(rows=Dim.computed(given_lengths, length, parent=sequences))


def _recut(offsets: Offsets, width: int, new_width: int) -> Lengths:
    for i in range(len(offsets) - 1):
        size = length_at(offsets, i) * width
        if size % new_width:
            raise InvalidError(f"sequence {i} has {size} elements, which do not make rows of {new_width}")
        yield size // new_width


@op
def sequence_reshape(x: Variable, new_dim: Count) -> Variable:
    """The elements of each sequence, in rows of `new_dim`. Every sequence must divide evenly."""
    width, new_width = product(x.dims[1:]), as_dim(new_dim)
    recut = Dim.computed(_recut, x.rows.offsets, width, new_width, parent=x.rows.parent)
    return x.like([x.rows if width is new_width else recut, new_dim])


def _between(offsets: np.ndarray, rows: int) -> Lengths:
    if not len(offsets) or offsets[0] != 0 or offsets[len(offsets) - 1] != rows:
        raise bad_offsets(offsets, rows)
    for i in range(len(offsets) - 1):
        if offsets[i + 1] < offsets[i]:
            raise bad_offsets(offsets, rows)
        yield length_at(offsets, i)


def _gaps(offsets: int) -> int:
    return max(offsets - 1, 0)


@op(no_grad=["Y"])
def lod_reset(x: Variable, y: Variable | None = None, target_lod: Ints | None = None) -> Variable:
    """X's values with another LoD: all of Y's, a dense Y's values as offsets, or the offsets `target_lod`."""
    if y is not None and target_lod:
        refuse_mistake("give the new LoD as y or as target_lod, not as both")
    if y is not None and y.lod_level:
        agree(x.rows.dense, y.rows.dense)
        return x.like(rows=y.rows)
    if y is not None:
        integers(y)
        return x.like(rows=Dim.computed(_between, y, x.rows, parent=Dim.computed(_gaps, column(y))))
    if not target_lod:
        raise InvalidError("give the new LoD as y or as target_lod")
    (offsets,) = integer_levels([target_lod])

    def check_rows(rows: int, covered: int) -> None:
        if rows != covered:
            raise bad_offsets(offsets, rows)

    check(check_rows, x.rows, as_dim(offsets[-1] if cuts(offsets, offsets[-1]) else -1))
    return x.like(rows=Dim.computed(lambda: offsets, parent=as_dim(len(offsets) - 1)))
