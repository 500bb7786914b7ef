"""Variable: a tensor in a program, assigned once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from miniflow.core.dims import Dim, as_dim
from miniflow.core.dtypes import FLOATS, dtype_name
from miniflow.core.errors import InvalidError, WrongTypeError

if TYPE_CHECKING:
    from miniflow.core.program import Operation, Program

Initializer = Callable[[tuple[int, ...], np.random.Generator], Any]

MAX_RANK = 32
MAX_ELEMENTS = 2**56


def check_limits(what: str, shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_RANK or math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        limits = f"a tensor has at most {MAX_RANK} axes and 2**56 elements"
        raise InvalidError(f"{limits}, but {what} is {list(shape)}")


def grad_var_name(name: str) -> str:
    """The name of a variable's gradient, and of a slot's gradient in a grad op."""
    return f"{name}@GRAD"


class Variable:
    """Fed data, a parameter or an op's output. Only the leading dimension may be ragged."""

    __array_ufunc__ = None  # so that a NumPy number on the left defers to the operators below

    program: Program  # set, with the name, when the variable joins one

    def __init__(self, dims: Iterable[Dim | int], dtype: str) -> None:
        self.dims = tuple(as_dim(dim).dense if axis else as_dim(dim) for axis, dim in enumerate(dims))
        self.dtype = dtype_name(dtype)
        self.name = ""
        self.location = ""  # for a feed: the user's line that declared it
        self.producer: Operation | None = None
        self.updates: Variable | None = None  # for an op's output: the state that it replaces

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes known while building; -1 for the others."""
        return tuple(-1 if dim.size is None else dim.size for dim in self.dims)

    @property
    def rows(self) -> Dim:
        if not self.dims:
            raise InvalidError(f"expected an input with rows, but {self.name!r} is 0-D")
        return self.dims[0]

    @property
    def lod_level(self) -> int:
        return len(self.dims[0].levels) if self.dims else 0

    def like(
        self,
        dims: Iterable[Dim | int] | None = None,
        *,
        rows: Dim | int | None = None,
        dtype: str | None = None,
    ) -> Variable:
        """In an op's body: an output like this variable, but for what is given."""
        dims = self.dims if dims is None else tuple(dims)
        return Variable(dims if rows is None else (rows, *dims[1:]), dtype or self.dtype)

    def updated(self) -> Variable:
        """In an op's body: an output that replaces this parameter when the step commits."""
        output = self.like()
        output.updates = self
        return output

    def named(self, name: str) -> Self:
        """Rename this variable, to feed or fetch it by that name."""
        self.program.rename(self, name)
        return self

    def __repr__(self) -> str:
        lod = f", lod_level={self.lod_level}" if self.lod_level else ""
        return f"{type(self).__name__}({self.name!r}, {list(self.shape)}, {self.dtype!r}{lod})"

    def __bool__(self) -> bool:
        return True

    def __float__(self) -> NoReturn:
        raise WrongTypeError(f"{self!r} has no value while the graph is built; fetch it with Executor.run")

    def _apply(self, op: str, inputs: dict[str, Variable], **attrs: object) -> Variable:
        return self.program.active().append_op(op, inputs, attrs)["Out"]

    def _arithmetic(self, op: str, x: Variable | float, y: Variable | float) -> Variable:
        operands = {}
        for slot, operand in (("X", x), ("Y", y)):
            if not isinstance(operand, Variable):
                if not isinstance(operand, Real if self.dtype in FLOATS else Integral):
                    kind = "numbers" if self.dtype in FLOATS else "integers"
                    raise WrongTypeError(f"{self!r} combines with variables and {kind}, not with {operand!r}")
                operand = self._apply("fill_constant", {}, shape=(), value=operand, dtype=self.dtype)
            operands[slot] = operand
        return self._apply(f"elementwise_{op}", operands)

    def _affine(self, op: str, x: Variable | float, y: Variable | float) -> Variable:
        """Adding, subtracting or multiplying by a number is one `scale` op."""
        number = y if x is self else x
        if not isinstance(number, Real) or self.dtype not in FLOATS:
            return self._arithmetic(op, x, y)
        number = float(number)
        difference = (1.0, -number) if x is self else (-1.0, number)
        scale, bias = {"add": (1.0, number), "sub": difference, "mul": (number, 0.0)}[op]
        return self._apply("scale", {"X": self}, scale=scale, bias=bias)

    def __add__(self, other: Variable | float) -> Variable:
        return self._affine("add", self, other)

    def __radd__(self, other: float) -> Variable:
        return self._affine("add", other, self)

    def __sub__(self, other: Variable | float) -> Variable:
        return self._affine("sub", self, other)

    def __rsub__(self, other: float) -> Variable:
        return self._affine("sub", other, self)

    def __mul__(self, other: Variable | float) -> Variable:
        return self._affine("mul", self, other)

    def __rmul__(self, other: float) -> Variable:
        return self._affine("mul", other, self)

    def __truediv__(self, other: Variable | float) -> Variable:
        return self._arithmetic("div", self, other)

    def __rtruediv__(self, other: float) -> Variable:
        return self._arithmetic("div", other, self)

    def __matmul__(self, other: Variable) -> Variable:
        return self._apply("matmul", {"X": self, "Y": other})

    def __neg__(self) -> Variable:
        return self * -1


class Parameter(Variable):
    """A variable whose value lives in a scope from run to run."""

    def __init__(self, dims: Iterable[Dim | int], dtype: str, init: Initializer, trainable: bool) -> None:
        super().__init__(dims, dtype)
        self.init = init
        self.trainable = trainable
        self.seed: tuple[int, ...] = ()  # of the generator that `init` draws from
