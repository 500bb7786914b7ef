"""The operators and methods by which a variable behaves as a NumPy array. Each appends ops."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Number, Real
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from miniflow.core.dtypes import FLOATS, dtype_name
from miniflow.core.errors import InvalidError, MiniflowError, WrongTypeError
from miniflow.core.indexing import getitem
from miniflow.core.operands import (
    Operand,
    append_constant,
    apply,
    apply_exactly,
    binary,
    converted,
    is_variable,
    operands,
    power,
)

if TYPE_CHECKING:
    from miniflow.core.variable import Variable

Axis: TypeAlias = int | Sequence[int] | None

_FINDING = "To look for a variable among others, use `is` or a set: `in` on a list compares elements"


class Operators:
    """The base class of Variable."""

    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy array on the left defers to the operators below
    __iter__ = None  # or Python would iterate by `x[0]`, `x[1]` and so on, without end

    def __array_function__(self: Any, function: Any, types: object, args: object, kwargs: object) -> Any:
        """Without this NumPy takes a variable for a scalar object, and `np.dot(x, w)` builds `x * w`."""
        if function in (np.shape, np.ndim):
            return getattr(self, function.__name__)
        raise WrongTypeError(
            f"np.{function.__name__} needs values, but {self!r} has none while the graph is built; use the "
            "variable's methods, or miniflow.layers"
        )

    def __bool__(self: Any) -> bool:
        if self.dtype == "bool":
            raise WrongTypeError(
                f"{self!r} is neither true nor false while the graph is built; use L.where, or combine "
                f"it with &, | and ~. {_FINDING}"
            )
        return True

    def __float__(self) -> NoReturn:
        raise WrongTypeError(f"{self!r} has no value while the graph is built; fetch it with Executor.run")

    def __add__(self, other: Operand) -> Variable:
        return _affine("add", self, other)

    def __radd__(self, other: Operand) -> Variable:
        return _affine("add", other, self)

    def __sub__(self, other: Operand) -> Variable:
        return _affine("sub", self, other)

    def __rsub__(self, other: Operand) -> Variable:
        return _affine("sub", other, self)

    def __mul__(self, other: Operand) -> Variable:
        return _affine("mul", self, other)

    def __rmul__(self, other: Operand) -> Variable:
        return _affine("mul", other, self)

    def __truediv__(self, other: Operand) -> Variable:
        return binary("elementwise_div", self, other, fractions=True)

    def __rtruediv__(self, other: Operand) -> Variable:
        return binary("elementwise_div", other, self, fractions=True)

    def __floordiv__(self, other: Operand) -> Variable:
        return binary("elementwise_floordiv", self, other)

    def __rfloordiv__(self, other: Operand) -> Variable:
        return binary("elementwise_floordiv", other, self)

    def __mod__(self, other: Operand) -> Variable:
        return binary("elementwise_mod", self, other)

    def __rmod__(self, other: Operand) -> Variable:
        return binary("elementwise_mod", other, self)

    def __pow__(self, other: Operand) -> Variable:
        return power(self, other)

    def __rpow__(self, other: Operand) -> Variable:
        return power(other, self)

    def __matmul__(self, other: Variable | np.ndarray) -> Variable:
        return binary("matmul", self, other)

    def __rmatmul__(self, other: np.ndarray) -> Variable:
        return binary("matmul", other, self)

    def __neg__(self) -> Variable:
        return self * -1

    def __pos__(self: Any) -> Variable:
        return self

    def __abs__(self: Any) -> Variable:
        return self if self.dtype == "bool" else apply("abs", {"X": self})

    __hash__ = object.__hash__  # sets and dicts go by identity, not by `==`

    def __eq__(self: Any, other: object) -> Variable:  # type: ignore[override]
        if is_variable(other) and other is not self and other.original is self.original:
            return True  # type: ignore[return-value]  # so that sets and dicts take an alias for its original
        return _equality("equal", self, other)

    def __ne__(self, other: object) -> Variable:  # type: ignore[override]
        return _equality("not_equal", self, other)

    def __lt__(self, other: Operand) -> Variable:
        return _compare("less_than", self, other)

    def __le__(self, other: Operand) -> Variable:
        return _compare("less_equal", self, other)

    def __gt__(self, other: Operand) -> Variable:
        return _compare("greater_than", self, other)

    def __ge__(self, other: Operand) -> Variable:
        return _compare("greater_equal", self, other)

    def __and__(self, other: Operand) -> Variable:
        return binary("logical_and", self, other)

    def __or__(self, other: Operand) -> Variable:
        return binary("logical_or", self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self: Any) -> Variable:
        return apply("logical_not", {"X": self})

    def __getitem__(self: Any, key: object) -> Variable:
        return getitem(self, key)

    @property
    def T(self: Any) -> Variable:
        """The axes in reverse order. That drops a LoD, unless there is only one axis."""
        return apply_exactly("transpose", self, perm=[*reversed(range(self.ndim))])

    def reshape(self: Any, *shape: int | Sequence[int]) -> Variable:
        """NumPy's `reshape`. A first size of `x.shape[0]`, even -1, keeps the rows, which a LoD needs."""
        sizes: Any = shape[0] if len(shape) == 1 and np.ndim(shape[0]) else shape
        if 0 in sizes:  # to the op, a 0 copies a size
            return _empty(self, sizes)
        keeps_rows = self.ndim and tuple(sizes[:1]) == self.shape[:1] and -1 in sizes[1:]
        out = apply_exactly("reshape", self, shape=[0, *sizes[1:]] if keeps_rows else sizes)
        if out.lod_level != self.lod_level:
            raise InvalidError(
                f"reshaping {self!r} to {list(sizes)} changes its rows, and would lose the LoD; use "
                "L.sequence_reshape to keep the sequences, or L.drop_lod(x) to mean the whole batch"
            )
        return out

    def astype(self: Any, dtype: DTypeLike) -> Variable:
        if self.weak_float and dtype_name(dtype) == "float64":
            return converted(self.program.active(), self, "float64")
        return apply("cast", {"X": self}, dtype=dtype)

    def sum(self: Any, axis: Axis = None, keepdims: bool = False) -> Variable:
        widened = self if self.dtype in (*FLOATS, "int64") else apply_exactly("cast", self, dtype="int64")
        return _reduce("reduce_sum", widened, axis, keepdims)

    def mean(self, axis: Axis = None, keepdims: bool = False) -> Variable:
        return _reduce("reduce_mean", operands(self, fractions=True)[0], axis, keepdims)

    def max(self: Any, axis: Axis = None, keepdims: bool = False) -> Variable:
        return _reduce("reduce_max", self, axis, keepdims)

    def min(self: Any, axis: Axis = None, keepdims: bool = False) -> Variable:
        return _reduce("reduce_min", self, axis, keepdims)


def _affine(op: str, x: Any, y: Any) -> Variable:
    """Adding, subtracting or multiplying by a number is one `scale` op."""
    variable, number = (x, y) if is_variable(x) else (y, x)
    if not isinstance(number, Real) or variable.dtype not in FLOATS:
        return binary(f"elementwise_{op}", x, y)
    number = float(number)
    difference = (1.0, -number) if variable is x else (-1.0, number)
    scale, bias = {"add": (1.0, number), "sub": difference, "mul": (number, 0.0)}[op]
    return apply("scale", {"X": variable}, scale=scale, bias=bias)


def _compare(op: str, x: Any, other: object) -> Variable:
    if isinstance(other, int) and x.dtype not in FLOATS:
        limits = np.iinfo("int64" if x.weak else x.dtype)
        if not limits.min <= other <= limits.max:  # out of range, so it compares as an infinity does
            other = np.inf if other > 0 else -np.inf
    return binary(op, x, other)


def _equality(op: str, x: object, other: object) -> Variable:
    """`==` or `!=`. A value that holds no numbers, such as None, is unequal by Python's rules."""
    if not (is_variable(other) or isinstance(other, Number | list | tuple) or hasattr(other, "__array__")):
        return NotImplemented
    try:
        return _compare(op, x, other)
    except MiniflowError as error:
        if is_variable(other):
            error.add_note(_FINDING)
        raise


def _empty(x: Variable, sizes: Sequence[int]) -> Variable:
    if 0 not in x.shape or min(sizes) < 0 or x.lod_level:
        raise InvalidError(
            f"cannot reshape {x!r} to {list(sizes)}; for a 0 that copies a size, use L.reshape"
        )
    return append_constant(x.program.active(), np.empty(sizes), x.dtype)


def _reduce(op: str, x: Variable, axis: Axis, keepdims: bool) -> Variable:
    if isinstance(axis, Sequence) and not axis:
        return x
    if not x.ndim and axis in (0, -1) and op != "reduce_mean":  # as NumPy allows
        return x
    if x.dtype == "bool":  # its maximum and minimum are bools too
        return _reduce(op, x.astype("int32"), axis, keepdims).astype("bool")
    return apply_exactly(op, x, dim=axis, keep_dim=keepdims)
