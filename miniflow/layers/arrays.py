"""NumPy's functions on variables. Operands may be numbers or NumPy arrays too, as for the operators."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from miniflow.core import operands as core
from miniflow.core.errors import InvalidError, WrongTypeError
from miniflow.core.leaves import constant
from miniflow.core.operands import Operand
from miniflow.core.program import current_program
from miniflow.core.variable import Parameter, Variable
from miniflow.ops import arithmetic, indexing, state
from miniflow.ops.checks import axis_within_rows
from miniflow.ops.concat import concat


def _operands(*values: object, fractions: bool = False) -> list[Variable]:
    return core.operands(*values, fractions=fractions, program=current_program(*values))


def _variable(value: Any) -> Variable:
    return value if isinstance(value, Variable) else constant(value)


def where(condition: Operand, x: Operand, y: Operand) -> Variable:
    """`x` where a bool is true, and `y` elsewhere. The side that is not taken gets a gradient of 0."""
    with current_program(condition, x, y):
        x, y = _operands(x, y)
        out = arithmetic.where(_variable(condition), x, y)
    out.weak |= x.weak and y.weak
    return out


def maximum(x: Operand, y: Operand) -> Variable:
    """The greater of the two; NaN if either is. In a tie, `x` gets the gradient."""
    return arithmetic.elementwise_max(*_operands(x, y))


def minimum(x: Operand, y: Operand) -> Variable:
    """The lesser of the two; NaN if either is. In a tie, `x` gets the gradient."""
    return arithmetic.elementwise_min(*_operands(x, y))


def pow(x: Operand, y: Operand) -> Variable:
    """`x ** y`."""
    return core.power(x if isinstance(x, Variable) or isinstance(y, Variable) else constant(x), y)


def abs(x: Operand) -> Variable:
    """The absolute value. The gradient at 0 is 0."""
    return _variable(x).__abs__()


def sign(x: Operand) -> Variable:
    """-1, 0 or 1; NaN for NaN."""
    return arithmetic.sign(_variable(x))


def floor(x: Operand) -> Variable:
    """The greatest whole number that is at most `x`, in the same dtype."""
    return arithmetic.floor(_variable(x))


def sin(x: Operand) -> Variable:
    """The sine, of radians."""
    return arithmetic.sin(*_operands(x, fractions=True))


def erf(x: Operand) -> Variable:
    """The error function."""
    return arithmetic.erf(*_operands(x, fractions=True))


def log1p(x: Operand) -> Variable:
    """`log(1 + x)`, accurate for small `x` too."""
    return arithmetic.log1p(*_operands(x, fractions=True))


def isnan(x: Operand) -> Variable:
    """True where `x` is NaN."""
    x = _variable(x)
    return x != x


def split(x: Variable, sections: int | Sequence[int], axis: int = 0) -> list[Variable]:
    """NumPy's `split`: that many equal parts, or the parts between the listed positions."""
    axis = axis_within_rows(x := _variable(x), axis, "L.sequence_slice")
    cuts: Any = sections
    if isinstance(sections, Integral):
        size, count = x.shape[axis], int(sections)
        if count < 1 or size < 0 or size % count:
            raise InvalidError(f"cannot split axis {axis} of {x!r} into {sections} parts of one fixed size")
        cuts = [size // count * part for part in range(1, count)]
    elif not isinstance(sections, Sequence | np.ndarray):
        raise WrongTypeError(f"expected a number of parts or a list of positions, but got {sections!r}")
    return [x[*[slice(None)] * axis, start:stop] for start, stop in pairwise([None, *cuts, None])]


def stack(xs: Sequence[Operand], axis: int = 0) -> Variable:
    """NumPy's `stack`: tensors of one shape, along a new axis. Behind the rows, that keeps the LoD."""
    if not isinstance(xs, Sequence) or not xs:
        raise WrongTypeError(f"expected a list of variables to stack, but got {xs!r}")
    parts = _operands(*xs)
    if len({part.ndim for part in parts}) > 1:
        raise InvalidError(f"the shapes of {', '.join(map(repr, parts))} must agree")
    if not -parts[0].ndim - 1 <= axis <= parts[0].ndim:
        raise InvalidError(f"a stack of {parts[0]!r} has no axis {axis}")
    if (axis := axis % (parts[0].ndim + 1)) == 0:
        for part in (part for part in parts if part.lod_level):
            axis_within_rows(part, 0, "axis=1")
    return concat([part[*[slice(None)] * axis, None] for part in parts], axis)


def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Variable:
    """NumPy's `take_along_axis`, but that a negative index is an error, as any id outside its axis is."""
    with current_program(x, indices):
        return indexing.take_along_axis(_variable(x), _variable(indices), axis)


def scatter_add(x: Operand, index: Operand, updates: Operand) -> Variable:
    """What NumPy's `add.at(x, index, updates)` would leave in `x`: ids name rows, and may repeat."""
    with current_program(x, index, updates):
        x, updates = _operands(x, updates)
        return indexing.scatter_add(x, _variable(index), updates)


def assign(parameter: Variable, value: Operand) -> Variable:
    """Give a parameter a new value at the end of every run, and return that value. A test clone does not.

    The other ops of the run see the old value.
    """
    if not isinstance(parameter, Parameter):
        raise WrongTypeError(f"only a parameter can be assigned, but got {parameter!r}; see mf.parameter")
    with current_program(parameter, value):
        if not isinstance(value, Variable):
            value = constant(value, parameter.dtype)
        elif (promoted := _operands(parameter, value)[1]).dtype == parameter.dtype:
            value = promoted
        return state.assign(parameter, value)
