"""Layers that own parameters."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from miniflow.core.errors import InvalidError, OutOfRangeError, WrongTypeError
from miniflow.core.initializer import Normal
from miniflow.core.leaves import parameter
from miniflow.core.program import append_op, current_program
from miniflow.core.unnamed import generated_name
from miniflow.core.variable import Variable
from miniflow.ops import normalization, random
from miniflow.ops.lookup import lookup_table
from miniflow.ops.optimizers import increment


def width_of(x: Variable) -> int:
    """The size of the last axis, which a layer needs now in order to size its weights."""
    if not isinstance(x, Variable) or len(x.shape) < 2 or x.shape[-1] < 0:
        raise InvalidError(f"expected a variable with rows of a fixed width, but got {x!r}")
    return x.shape[-1]


def layer_name(name: str | None, stem: str) -> str:
    if name is not None and not (isinstance(name, str) and name):
        raise WrongTypeError(f"a name must be a non-empty string, but is {name!r}")
    return name or generated_name(stem)


def weight(name: str, shape: Sequence[int], dtype: str, default: Any, init: Any = None) -> Variable:
    """A layer's parameter. The layer's `default` start gives way to `init`, and to an earlier declaration."""
    is_new = current_program().find(name) is None
    return parameter(name, shape, dtype, default if init is None and is_new else init)


def add_bias(x: Variable, bias: Variable | bool | None, name: str) -> Variable:
    """Add a variable to each row; for True the parameter `<name>.b`, and for False nothing."""
    width = x.shape[-1]
    if isinstance(bias, Variable):
        if bias.shape not in ((width,), (1, width)):
            raise InvalidError(f"expected a bias of shape [{width}], but got {bias!r}")
        return x + bias
    if not isinstance(bias, bool | np.bool_ | None):
        raise WrongTypeError(f"bias must be True, False or a variable, but is {bias!r}")
    return x + weight(f"{name}.b", [width], x.dtype, 0) if bias else x


def activate(x: Variable, act: str | None) -> Variable:
    """Apply the op of this name, such as "relu"."""
    return x if act is None else append_op(act, {"X": x})["Out"]


def fc(
    x: Variable,
    size: int,
    act: str | None = None,
    *,
    name: str | None = None,
    init: Any = None,
    bias: Variable | bool = True,
) -> Variable:
    """`act(x @ w + b)` over the last axis. The parameters are `<name>.w` and `<name>.b`.

    `bias` may also be False, or a variable to use as `b`.
    """
    name = layer_name(name, "fc")
    with current_program(x, bias):
        out = x @ parameter(f"{name}.w", [width_of(x), size], x.dtype, init)
        return activate(add_bias(out, bias, name), act)


def embedding(
    ids: Variable,
    size: Sequence[int],
    padding_idx: int | None = None,
    *,
    name: str | None = None,
    init: Any = None,
    dtype: str = "float32",
) -> Variable:
    """Rows of a new table of shape `size`, named `name`. By default it starts from N(0, 1).

    The id `padding_idx` reads zeros and trains nothing. A negative one counts from the table's end.
    """
    with current_program(ids):
        table = weight(layer_name(name, "embedding"), size, dtype, Normal(), init)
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


def dropout(x: Variable, dropout_prob: float = 0.5) -> Variable:
    """Zero each element with this probability, and scale the rest up to keep the mean. In a test clone: `x`.

    Each step draws a new mask. The masks follow from the program's seed and a counter in the scope.
    """
    with current_program(x) as program:
        start = np.random.default_rng([program.seed, program.version]).integers(2**62)
        seed = parameter(generated_name("dropout_seed"), [], "int64", start)
        out = random.dropout(x, seed, dropout_prob)
        if not program.for_test:
            increment(seed)
        return out
