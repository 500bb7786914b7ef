"""Layers that own parameters."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from miniflow.core.dtypes import FLOATS
from miniflow.core.errors import InvalidError, OutOfRangeError, WrongTypeError
from miniflow.core.initializer import Normal
from miniflow.core.leaves import parameter
from miniflow.core.operands import Operand
from miniflow.core.program import append_op, current_program, flatten
from miniflow.core.unnamed import generated_name
from miniflow.core.variable import Variable
from miniflow.layers.arrays import where
from miniflow.ops import normalization
from miniflow.ops.checks import same_dtype
from miniflow.ops.lookup import lookup_table

Activation: TypeAlias = str | Callable[[Variable], Variable] | None


def width_of(x: Variable) -> int:
    """The size of the last axis, which a layer needs now in order to size its weights."""
    if not isinstance(x, Variable) or len(x.shape) < 2 or x.shape[-1] < 0:
        raise InvalidError(f"expected a variable with rows of a fixed width, but got {x!r}")
    return x.shape[-1]


def layer_name(name: str | None, stem: str) -> str:
    if name is not None and not (isinstance(name, str) and name):
        raise WrongTypeError(f"a name must be a non-empty string, but is {name!r}")
    return name or generated_name(stem)


def weight(
    name: str, shape: Sequence[int], dtype: str, default: Any, init: Any = None, trainable: bool | None = None
) -> Variable:
    """A layer's parameter. The layer's `default` start gives way to `init`, and to an earlier declaration."""
    is_new = current_program().find(name) is None
    return parameter(name, shape, dtype, default if init is None and is_new else init, trainable)


def per_column(
    x: Variable, given: Variable | bool | None, role: str, name: str, start: float
) -> Variable | None:
    """A value for each column of `x`: the given variable, for True the parameter `name`, for False None."""
    if isinstance(given, Variable):
        if given.shape not in ((x.shape[-1],), (1, x.shape[-1]), (-1,)):
            raise InvalidError(f"expected a {role} of shape [{x.shape[-1]}], but got {given!r}")
        same_dtype(x, given)
        return given
    if not isinstance(given, bool | np.bool_ | None):
        raise WrongTypeError(f"{role} must be True, False or a variable, but is {given!r}")
    return weight(name, [width_of(x)], x.dtype, start) if given else None


def add_bias(x: Variable, bias: Variable | bool | None, name: str) -> Variable:
    """Add a variable to each row; for True the parameter `<name>.b`, and for False nothing."""
    row = per_column(x, bias, "bias", f"{name}.b", 0)
    return x + row if row else x


def activate(x: Variable, act: Activation) -> Variable:
    """Apply a function, or the op of this name, such as "relu"."""
    if act is None:
        return x
    if isinstance(act, str):
        return flatten(append_op(act, {"X": x}))[0]
    if not callable(act) or not isinstance(out := act(x), Variable):
        raise WrongTypeError(
            f"act must be an op's name or a function that returns a variable, but is {act!r}"
        )
    return out


def fc(
    x: Variable,
    size: int,
    act: Activation = None,
    *,
    name: str | None = None,
    init: Any = None,
    bias: Variable | bool = True,
) -> Variable:
    """`act(x @ w + b)` over the last axis. The parameters are `<name>.w` and `<name>.b`.

    `act` is a function, or an op's name. `bias` may also be False, or a variable to use as `b`.
    """
    name = layer_name(name, "fc")
    width = width_of(x)
    if not (x.weak or x.dtype in FLOATS):
        raise WrongTypeError(f"fc takes floats or a mask, but got {x!r}; cast it, or embed ids")
    with current_program(x, bias):
        out = x @ parameter(f"{name}.w", [width, size], "float32" if x.weak else x.dtype, init)
        return activate(add_bias(out, bias, name), act)


def embedding(
    ids: Variable,
    size: Sequence[int],
    padding_idx: int | None = None,
    *,
    name: str | None = None,
    init: Any = None,
    dtype: str = "float32",
    trainable: bool | None = None,
) -> Variable:
    """Rows of a new table of shape `size`, named `name`. By default it starts from N(0, 1).

    The id `padding_idx` reads zeros and trains nothing. A negative one counts from the table's end.
    With `trainable=False`, optimizers leave the table alone.
    """
    with current_program(ids):
        table = weight(layer_name(name, "embedding"), size, dtype, Normal(), init, trainable)
        if isinstance(padding_idx, Integral) and padding_idx < 0:
            if padding_idx < -(rows := table.rows.size or 0):
                raise OutOfRangeError(f"padding_idx {padding_idx} is outside a table of {rows} rows")
            padding_idx += rows
        return lookup_table(table, ids, -1 if padding_idx is None else padding_idx)


def layer_norm(
    x: Variable,
    scale: Variable | bool | None = True,
    bias: Variable | bool | None = True,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
    *,
    name: str | None = None,
) -> Variable:
    """Normalise over the axes from `begin_norm_axis` on (-1 for the last alone), then scale and shift.

    `scale` and `bias` may each be a variable, False, or True for a parameter `<name>.scale` or `<name>.bias`.
    """
    name = layer_name(name, "layer_norm")

    def owned(given: Variable | bool | None, role: str, init: float) -> Variable | None:
        if given is not True:
            return None if given is False else given
        width_of(x)
        if -1 in (sizes := x.shape[begin_norm_axis:]):
            raise InvalidError(f"the axes of {x!r} from begin_norm_axis={begin_norm_axis} on must be fixed")
        return weight(f"{name}.{role}", [math.prod(sizes)], x.dtype, init)

    with current_program(x, scale, bias):
        return normalization.layer_norm(
            x, owned(scale, "scale", 1), owned(bias, "bias", 0), begin_norm_axis, epsilon
        )


def prelu(
    x: Variable, slope: Operand | None = None, *, name: str | None = None, init: Any = None
) -> Variable:
    """`x` where it is above 0, and `slope * x` elsewhere.

    By default `slope` is the parameter `<name>.slope`, with an entry for each column that starts at 0.25.
    """
    with current_program(x, slope):
        if slope is None:
            slope = weight(f"{layer_name(name, 'prelu')}.slope", [width_of(x)], x.dtype, 0.25, init)
        elif name is not None or init is not None:
            raise InvalidError("`name` and `init` are for a new slope, but a slope is given")
        return where(x > 0, x, slope * x)
