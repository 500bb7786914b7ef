"""Variable: a tensor in a program, assigned once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from numbers import Integral, Number, Real
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from miniflow.core.dims import Dim, as_dim
from miniflow.core.dtypes import FLOATS, dtype_name
from miniflow.core.errors import InvalidError, MiniflowError, WrongTypeError

if TYPE_CHECKING:
    from miniflow.core.program import Operation, Program

Initializer = Callable[[tuple[int, ...], np.random.Generator], Any]

MAX_RANK = 32
MAX_ELEMENTS = 2**56

_FINDING = "To look for a variable among others, use `is` or a set: `in` on a list compares elements"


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

    __slots__ = ("__dict__", "__weakref__", "program")  # an alias shares all but the program

    program: Program  # set, with the name, when the variable joins one

    def __init__(self, dims: Iterable[Dim | int], dtype: str) -> None:
        self.dims = tuple(as_dim(dim).dense if axis else as_dim(dim) for axis, dim in enumerate(dims))
        self.dtype = dtype_name(dtype)
        # A bool, or an integer computed from bools and numbers alone: it takes the dtype of what it meets.
        self.weak = self.dtype == "bool"
        self.original = self  # differs for an alias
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

    def seen_from(self, clone: Program) -> Variable:
        """This variable, such that what is built on it goes into `clone`."""
        alias = object.__new__(ParameterAlias if isinstance(self, Parameter) else Alias)
        alias.__dict__, alias.program = self.__dict__, clone
        return alias

    def __repr__(self) -> str:
        lod = f", lod_level={self.lod_level}" if self.lod_level else ""
        return f"{type(self.original).__name__}({self.name!r}, {list(self.shape)}, {self.dtype!r}{lod})"

    def __bool__(self) -> bool:
        if self.dtype == "bool":
            raise WrongTypeError(
                f"{self!r} is neither true nor false while the graph is built; multiply by it, or combine "
                f"it with &, | and ~. {_FINDING}"
            )
        return True

    def __float__(self) -> NoReturn:
        raise WrongTypeError(f"{self!r} has no value while the graph is built; fetch it with Executor.run")

    def _apply(self, op: str, inputs: dict[str, Variable], **attrs: object) -> Variable:
        return self.program.active(*inputs.values()).append_op(op, inputs, attrs)["Out"]

    def _operand(self, value: object) -> Variable:
        """A number beside this variable, as a constant of its dtype."""
        if isinstance(value, Variable):
            return value
        number = value.item() if isinstance(value, np.generic) else value
        fractions = self.weak or self.dtype in FLOATS
        if not isinstance(number, Real if fractions else Integral):
            kind = "numbers" if fractions else "integers"
            raise WrongTypeError(f"{self!r} combines with variables and {kind}, not with {value!r}")
        own = "bool" if isinstance(number, bool) else "int64" if isinstance(number, Integral) else "float32"
        constant = self._apply(
            "fill_constant", {}, shape=(), value=number, dtype=own if self.weak else self.dtype
        )
        constant.weak = self.weak and own != "float32"
        return constant

    def _binary(self, op: str, x: object, y: object) -> Variable:
        return self._apply(op, {"X": self._operand(x), "Y": self._operand(y)})

    def _equality(self, op: str, other: object) -> Variable:
        """What holds no numbers, such as None or a name, is left to Python, which finds it unequal."""
        if not (isinstance(other, Variable | Number | list | tuple) or hasattr(other, "__array__")):
            return NotImplemented
        try:
            return self._binary(op, self, other)
        except MiniflowError as error:
            if isinstance(other, Variable):
                error.add_note(_FINDING)
            raise

    def _affine(self, op: str, x: Variable | float, y: Variable | float) -> Variable:
        """Adding, subtracting or multiplying by a number is one `scale` op."""
        number = y if x is self else x
        if not isinstance(number, Real) or self.dtype not in FLOATS:
            return self._binary(f"elementwise_{op}", x, y)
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
        return self._binary("elementwise_div", self, other)

    def __rtruediv__(self, other: float) -> Variable:
        return self._binary("elementwise_div", other, self)

    def __matmul__(self, other: Variable) -> Variable:
        return self._apply("matmul", {"X": self, "Y": other})

    def __neg__(self) -> Variable:
        return self * -1

    __hash__ = object.__hash__  # sets and dicts go by identity, not by `==`

    def __eq__(self, other: object) -> Variable:  # type: ignore[override]
        if isinstance(other, Variable) and other is not self and other.original is self.original:
            return True  # type: ignore[return-value]  # so that sets and dicts take an alias for its original
        return self._equality("equal", other)

    def __ne__(self, other: object) -> Variable:  # type: ignore[override]
        return self._equality("not_equal", other)

    def __lt__(self, other: Variable | float) -> Variable:
        return self._binary("less_than", self, other)

    def __le__(self, other: Variable | float) -> Variable:
        return self._binary("less_equal", self, other)

    def __gt__(self, other: Variable | float) -> Variable:
        return self._binary("greater_than", self, other)

    def __ge__(self, other: Variable | float) -> Variable:
        return self._binary("greater_equal", self, other)

    def __and__(self, other: Variable | bool) -> Variable:
        return self._binary("logical_and", self, other)

    def __or__(self, other: Variable | bool) -> Variable:
        return self._binary("logical_or", self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Variable:
        return self._apply("logical_not", {"X": self})


class Parameter(Variable):
    """A variable whose value lives in a scope from run to run."""

    def __init__(self, dims: Iterable[Dim | int], dtype: str, init: Initializer, trainable: bool) -> None:
        super().__init__(dims, dtype)
        self.init = init
        self.trainable = trainable
        self.seed: tuple[int, ...] = ()  # of the generator that `init` draws from
        self.stored = False  # whether a scope or a file has a value under its name


class Alias(Variable):
    """A variable that a clone shares with its source, as `clone.var(name)` gives it."""

    def __hash__(self) -> int:
        return hash(self.original)


class ParameterAlias(Alias, Parameter):
    pass
