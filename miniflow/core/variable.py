"""Variable: a tensor in a program, assigned once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from miniflow.core.dims import Dim, as_dim
from miniflow.core.dtypes import dtype_name
from miniflow.core.errors import InvalidError
from miniflow.core.operators import Operators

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


class Variable(Operators):
    """Fed data, a parameter or an op's output. Only the leading dimension may be ragged."""

    __slots__ = ("__dict__", "__weakref__", "program")  # an alias shares all but the program

    program: Program  # set, with the name, when the variable joins one

    def __init__(self, dims: Iterable[Dim | int], dtype: str) -> None:
        self.dims = tuple(as_dim(dim).dense if axis else as_dim(dim) for axis, dim in enumerate(dims))
        self.dtype = dtype_name(dtype)
        # A bool, or an integer computed from bools and numbers alone: it takes the dtype of what it meets.
        self.weak = self.dtype == "bool"
        # A float32 computed from such values alone: where it meets a float64, it is computed again as one.
        self.weak_float = False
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
    def ndim(self) -> int:
        return len(self.dims)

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
        """In an op's body: an output like this variable, except for the arguments that are given."""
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
        """An alias of this variable. Ops on the alias are appended to `clone`."""
        alias = object.__new__(ParameterAlias if isinstance(self, Parameter) else Alias)
        alias.__dict__, alias.program = self.__dict__, clone
        return alias

    def __repr__(self) -> str:
        lod = f", lod_level={self.lod_level}" if self.lod_level else ""
        return f"{type(self.original).__name__}({self.name!r}, {list(self.shape)}, {self.dtype!r}{lod})"


def same_type(value: object, variable: Variable) -> bool:
    """Whether `value` is a variable with the same dtype and the very same dimensions."""
    return isinstance(value, Variable) and (value.dims, value.dtype) == (variable.dims, variable.dtype)


class Parameter(Variable):
    """A variable whose value lives in a scope from run to run."""

    def __init__(self, dims: Iterable[Dim | int], dtype: str, init: Initializer, trainable: bool) -> None:
        super().__init__(dims, dtype)
        self.init = init
        self.trainable = trainable
        self.seed: tuple[int, ...] = ()  # of the generator that `init` draws from
        self.layer = ""  # the generated name that its own started with when it was declared, if any
        self.stored = False  # whether a scope or a file has a value under its name


class Alias(Variable):
    """A variable that a clone shares with its source, as `clone.var(name)` gives it."""

    def __hash__(self) -> int:
        return hash(self.original)


class ParameterAlias(Alias, Parameter):
    pass
