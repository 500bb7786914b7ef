"""The variables that no op makes: fed data and parameters."""

import re
import secrets
from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from miniflow.core.device import to_host
from miniflow.core.dims import Dim, as_dim
from miniflow.core.dtypes import FLOATS, as_array, dtype_name
from miniflow.core.errors import InvalidError, MiniflowError
from miniflow.core.inference import user_line
from miniflow.core.initializer import Constant, Xavier
from miniflow.core.program import current_program
from miniflow.core.tensor import unpacked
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
    fed = [Dim(f"the number of sequences in {name!r}")] if lod_level else []
    for level in range(1, lod_level):
        fed.append(Dim(f"level {level} of {name!r}", None, fed[-1]))
    dims = []
    for axis, size in enumerate(sizes):
        parent = fed[-1] if lod_level and not axis else None
        if size < 0 or parent:
            fed.append(Dim(f"axis {axis} of {name!r}", None if size < 0 else size, parent))
        dims.append(fed[-1] if size < 0 or parent else as_dim(size))
    variable = Variable(dims, dtype_name(dtype))
    variable.location = user_line()
    for dim in fed:
        dim.feed = variable
    current_program().add(variable, name)
    return variable


def parameter(
    name: str | None,
    shape: Sequence[int],
    dtype: DTypeLike = "float32",
    init: Initializer | ArrayLike | None = None,
    trainable: bool = True,
) -> Parameter:
    """Declare a value that lives in the scope, initialised on first use.

    Declaring a name again gives the same parameter, which is how layers share weights. With no name,
    the parameter gets one that no other program can have. `init` is an array, a number or an
    initializer; the default is Xavier's for floats and zero for the rest.
    """
    program, sizes, dtype = current_program(), _checked_shape(name, shape, lowest=0), dtype_name(dtype)
    name = generated_name("parameter") if name is None else name
    if isinstance(known := program.find(name), Parameter):
        if (known.shape, known.dtype) != (sizes, dtype):
            raise InvalidError(f"{known!r} is declared again with shape {list(sizes)} and dtype {dtype}")
        return known
    if init is None:
        init = Xavier() if dtype in FLOATS else 0
    variable = Parameter(sizes, dtype, _initializer(name, init, sizes, dtype), trainable and dtype in FLOATS)
    variable.seed = (program.seed, program.version)
    program.add(variable, name)
    return variable


def generated_name(stem: str) -> str:
    """A name for state that is unique across programs, processes and saved files."""
    return f"{stem}_{secrets.token_hex(6)}"


def given_name(name: str) -> str:
    """A name without the part that `generated_name` drew, which differs from process to process."""
    return re.sub("_[0-9a-f]{12}", "", name)


def _initializer(name: str, init: Initializer | ArrayLike, shape: tuple[int, ...], dtype: str) -> Initializer:
    if callable(init):
        return init
    try:
        value = np.array(to_host(as_array(unpacked(init, 0)[0], dtype)))
    except MiniflowError as error:
        raise error.at(f"init of {name!r}") from None
    if value.ndim and value.shape != shape:
        raise InvalidError(f"{name!r} has shape {list(shape)}, but its init has shape {list(value.shape)}")
    return Constant(value)
