"""Layers that own a weight matrix."""

from collections.abc import Sequence
from typing import Any

from miniflow.core.errors import InvalidError
from miniflow.core.initializer import Normal
from miniflow.core.leaves import generated_name, parameter
from miniflow.core.program import append_op, current_program
from miniflow.core.variable import Variable
from miniflow.ops.lookup import lookup_table


def width_of(x: Variable) -> int:
    """The size of the last axis, which a layer needs now in order to size its weights."""
    if not isinstance(x, Variable) or len(x.shape) < 2 or x.shape[-1] < 0:
        raise InvalidError(f"expected a variable with rows of a fixed width, but got {x!r}")
    return x.shape[-1]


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
    bias: bool = True,
) -> Variable:
    """`act(x @ w + b)` over the last axis. The parameters are `<name>.w` and `<name>.b`."""
    name = name or generated_name("fc")
    with current_program(x):
        out = x @ parameter(f"{name}.w", [width_of(x), size], x.dtype, init)
        return activate(out + parameter(f"{name}.b", [size], x.dtype, 0) if bias else out, act)


def embedding(
    ids: Variable,
    size: Sequence[int],
    padding_idx: int | None = None,
    *,
    name: str | None = None,
    init: Any = None,
    dtype: str = "float32",
) -> Variable:
    """Rows of a new table of shape `size`, named `name`. By default it starts from N(0, 1)."""
    with current_program(ids):
        table = parameter(
            name or generated_name("embedding"), size, dtype, Normal() if init is None else init
        )
        return lookup_table(table, ids, -1 if padding_idx is None else padding_idx)
