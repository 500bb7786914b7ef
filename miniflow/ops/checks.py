"""Checks that many ops make on their inputs and attributes."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from miniflow.core.dims import ONE, Dim, agree, product
from miniflow.core.dtypes import FLOATS, INTS, as_array, dtype_name
from miniflow.core.errors import InvalidError, WrongTypeError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.inference import refuse_mistake
from miniflow.core.variable import Variable

Frozen = AfterValidator(tuple)  # for a list attribute
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Probability = Annotated[float, Field(ge=0, le=1)]
Ints = Annotated[Sequence[int], Frozen]
DType = Annotated[str, BeforeValidator(dtype_name)]


def same_dtype(*variables: Variable | None, among: Sequence[str] = FLOATS) -> None:
    given = [variable for variable in variables if variable is not None]
    if given[0].dtype not in among or any(variable.dtype != given[0].dtype for variable in given):
        found = ", ".join(f"{variable.name!r} is {variable.dtype}" for variable in given)
        raise WrongTypeError(
            f"expected {' or '.join(among)}{', all the same' * (len(given) > 1)}, but {found}"
        )


def integers(variable: Variable) -> None:
    same_dtype(variable, among=INTS)


def one_element(variable: Variable) -> None:
    agree(product(variable.dims), 1)


def fits(value: float, dtype: str) -> None:
    """Refuse a number that an integer or bool dtype cannot hold."""
    as_array(float(value) if dtype in FLOATS else value, dtype)


def rank(variable: Variable, *allowed: int) -> tuple[Dim, ...]:
    """The variable's dimensions, if it has one of these numbers of them."""
    if len(variable.dims) not in allowed:
        raise InvalidError(f"expected {' or '.join(map(str, allowed))} axes, but got {variable!r}")
    return variable.dims


def column(variable: Variable) -> Dim:
    """The rows of a variable of shape [N] or [N, 1]."""
    if len(variable.dims) not in (1, 2) or variable.shape[1:] not in ((), (1,), (-1,)):
        raise InvalidError(f"expected shape [N] or [N, 1], but got {variable!r}")
    agree(ONE, *variable.dims[1:])
    return variable.rows


def same_shape(first: Variable, *others: Variable, start: int = 0) -> tuple[Dim, ...]:
    """The dimensions, from axis `start` on, that these variables must share."""
    for other in others:
        sizes = zip(first.shape[start:], other.shape[start:], strict=False)
        if len(other.dims) != len(first.dims) or any(a != b and -1 not in (a, b) for a, b in sizes):
            raise InvalidError(f"the shapes of {first!r} and {other!r} must agree{' after the rows' * start}")
    return tuple(agree(*dims) for dims in zip(*(v.dims[start:] for v in (first, *others)), strict=True))


def broadcast(first: Sequence[Dim], *others: Sequence[Dim]) -> tuple[Dim, ...]:
    """NumPy's broadcast of shapes. Only a size that is fixed at 1 stretches."""
    return tuple(reduce(_broadcast_pair, others, first))


def _broadcast_pair(first: Sequence[Dim], second: Sequence[Dim]) -> Sequence[Dim]:
    count = max(len(first), len(second))
    shorter, longer = sorted((first, second), key=len)
    if 0 < len(shorter) < count and shorter[0].ragged:
        rows = longer[0]  # these may be the same rows, unless their number is fixed and differs
        if rows.ragged or rows.size in (None, shorter[0].size):
            refuse_mistake(
                f"the shapes {list(first)} and {list(second)} would pair each row with the rows of all "
                "sequences; give the inputs the same number of axes, as with x[:, None]"
            )
    padded = [(ONE,) * (count - len(shape)) + tuple(shape) for shape in (first, second)]
    dims = []
    for pair in zip(*padded, strict=True):
        sized = [dim for dim in pair if dim.size != 1] or pair
        if len({dim.size for dim in sized} - {None}) > 1:
            raise InvalidError(f"the shapes {list(first)} and {list(second)} do not broadcast")
        dims.append(agree(*sized))
    return tuple(dims)


def axis_of(variable: Variable, axis: int) -> int:
    """An axis counted from the front."""
    if not -len(variable.dims) <= axis < len(variable.dims):
        raise InvalidError(f"{variable!r} has no axis {axis}")
    return axis % len(variable.dims)


def axis_within_rows(variable: Variable, axis: int, instead: str | None = None) -> int:
    """Like `axis_of`, but refuses the rows of a LoD. The error suggests the op `instead`."""
    if (axis := axis_of(variable, axis)) == 0 and variable.lod_level:
        ragged = f"{instead} to work on each sequence, or " if instead else ""
        raise InvalidError(
            f"axis 0 of {variable!r} runs across its sequences; use {ragged}L.drop_lod(x) to mean all the "
            "rows of the batch"
        )
    return axis


def twin(*reads: str) -> Callable[[GradContext], Grads]:
    """The usual grad-op maker: it appends one `<type>_grad` op, which reads these forward slots."""
    return lambda g: g.grad_op(wrt=g.wanted, reads=reads)
