"""The variables that a graph starts from: fed data, constants and parameters."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from miniflow.core.device import to_host
from miniflow.core.dims import Dim, as_dim
from miniflow.core.dtypes import DTYPES, FLOATS, as_array, dtype_name
from miniflow.core.errors import InvalidError, WrongTypeError
from miniflow.core.inference import user_line
from miniflow.core.initializer import Constant, Xavier
from miniflow.core.operands import DEFAULT_DTYPES, append_constant
from miniflow.core.program import current_program
from miniflow.core.tensor import unpacked
from miniflow.core.unnamed import drawn_layer, generated_name
from miniflow.core.values import DISTRIBUTIONS, dense_array, first_value
from miniflow.core.variable import MAX_RANK, Initializer, Parameter, Variable, check_limits


def _checked_shape(name: str | None, shape: Sequence[int], lowest: int) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(
        isinstance(n, Integral) and int(n) >= lowest for n in shape
    ):
        sizes = "sizes, with -1 for any size" if lowest < 0 else "fixed sizes"
        raise InvalidError(f"the shape of {name!r} must be a list of {sizes}, but is {shape!r}")
    sizes_given = tuple(map(int, shape))
    check_limits(repr(name), sizes_given)
    return sizes_given


def data(name: str, shape: Sequence[int], dtype: DTypeLike = "float32", lod_level: int = 0) -> Variable:
    """Declare a feed. A size of -1 is any size."""
    sizes = _checked_shape(name, shape, lowest=-1)
    if not isinstance(lod_level, Integral) or not 0 <= lod_level <= MAX_RANK or (lod_level and not sizes):
        raise InvalidError(f"{name!r} of shape {list(sizes)} cannot have lod_level={lod_level!r}")
    variable = new_feed(name, sizes, dtype_name(dtype), lod_level)
    variable.location = user_line()
    current_program().add(variable, name)
    return variable


def new_feed(name: str, sizes: Sequence[int], dtype: str, lod_level: int) -> Variable:
    """A variable whose open sizes and LoD are bound by feeding it."""
    fed = [Dim(f"the number of sequences in {name!r}")] if lod_level else []
    for level in range(1, lod_level):
        fed.append(Dim(f"level {level} of {name!r}", None, fed[-1]))
    dims = []
    for axis, size in enumerate(sizes):
        parent = fed[-1] if lod_level and not axis else None
        if size < 0 or parent:
            fed.append(Dim(f"axis {axis} of {name!r}", None if size < 0 else size, parent))
        dims.append(fed[-1] if size < 0 or parent else as_dim(size))
    variable = Variable(dims, dtype)
    for dim in fed:
        dim.feed = variable
    return variable


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Variable:
    """A fixed tensor, which is part of the program. Python's numbers give float32, int64 or bool.

    As an operand beside a float variable, it takes that variable's dtype.
    """
    rows, lod = unpacked(value, 0)
    array = to_host(as_array(rows, None if dtype is None else dtype_name(dtype)))
    is_typed = (dtype is not None or hasattr(rows, "dtype")) and array.dtype.name in DTYPES
    if lod:
        raise InvalidError("a constant cannot have a LoD; feed it, or give it one with L.lod_reset")
    own = array.dtype.name if is_typed else DEFAULT_DTYPES[array.dtype.kind]
    return append_constant(current_program(), array, own)


def parameter(
    name: str | None,
    shape: Sequence[int],
    dtype: DTypeLike = "float32",
    init: Initializer | ArrayLike | None = None,
    trainable: bool | None = None,
) -> Parameter:
    """Declare a value that lives in the scope, initialised on first use.

    Declaring a name again gives the same parameter, which is how layers share weights; an `init` or
    `trainable` that is given again must be the same. With no name, the parameter gets one that no other
    program can have. `init` is an array, a number or an initializer; the default is Xavier's for floats
    and zero for the rest. Floats are trainable by default.
    """
    program, sizes, dtype = current_program(), _checked_shape(name, shape, lowest=0), dtype_name(dtype)
    name = generated_name("parameter") if name is None else name
    if trainable and dtype not in FLOATS:
        raise InvalidError(f"only floats can be trainable, but {name!r} is {dtype}")
    given = None if init is None else _initializer(name, init, sizes, dtype)
    if isinstance(known := program.find(name), Parameter):
        if (known.shape, known.dtype) != (sizes, dtype):
            raise InvalidError(f"{known!r} is declared again with shape {list(sizes)} and dtype {dtype}")
        if trainable is not None and bool(trainable) != known.trainable:
            raise InvalidError(f"{known!r} is declared again with trainable={trainable}; leave that out")
        if given is not None and not _starts_alike(known, given):
            raise InvalidError(f"{known!r} is declared again with another init; give only the first")
        return known
    if given is None:
        given = Xavier() if dtype in FLOATS else _initializer(name, 0, sizes, dtype)
    variable = Parameter(sizes, dtype, given, dtype in FLOATS if trainable is None else bool(trainable))
    variable.seed, variable.layer = (program.seed, program.version), drawn_layer(name)
    program.add(variable, name)
    return variable


def _starts_alike(known: Parameter, init: Initializer) -> bool:
    """Functions cannot be compared, as when a helper makes its lambda anew, but their results can."""
    if init is known.init or (type(init) in DISTRIBUTIONS and repr(init) == repr(known.init)):
        return True
    return np.array_equal(first_value(known, known.init), first_value(known, init), equal_nan=True)


def _initializer(name: str, init: Initializer | ArrayLike, shape: tuple[int, ...], dtype: str) -> Initializer:
    if isinstance(init, type):
        raise WrongTypeError(f"the init of {name!r} is a class; make an instance, as in {init.__name__}()")
    if callable(init):
        return init
    value = np.array(to_host(dense_array(name, init, dtype)))
    if value.ndim and value.shape != shape:
        raise InvalidError(f"{name!r} has shape {list(shape)}, but its init has shape {list(value.shape)}")
    return Constant(value)
