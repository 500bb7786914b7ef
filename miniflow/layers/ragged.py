"""Layers for sequences."""

from typing import Any

from miniflow.core.dtypes import FLOATS, INTS
from miniflow.core.leaves import parameter
from miniflow.core.program import current_program
from miniflow.core.variable import Variable
from miniflow.layers.dense import Activation, activate, add_bias, layer_name, width_of
from miniflow.ops import padding, sequence_window
from miniflow.ops.axes import cast
from miniflow.ops.basic import fill_constant
from miniflow.ops.sequence import sequence_pool


def sequence_first_step(x: Variable) -> Variable:
    """The first row of each sequence; zeros for an empty one."""
    return sequence_pool(x, "first")


def sequence_last_step(x: Variable) -> Variable:
    """The last row of each sequence; zeros for an empty one."""
    return sequence_pool(x, "last")


def sequence_pad(
    x: Variable, pad_value: Variable | float = 0, maxlen: int | None = None
) -> tuple[Variable, Variable]:
    """[N, ...] as [B, T, ...], and the lengths [B]. T is `maxlen`, or else the longest length.

    `pad_value` is a number, or a variable that holds one number or one row.
    """
    with current_program(x, pad_value):
        dtype = getattr(x, "dtype", "float32")  # the op explains an `x` that is no variable
        if not isinstance(pad_value, Variable):
            pad_value = fill_constant([], pad_value, dtype)
        elif pad_value.dtype in INTS and dtype in FLOATS:
            pad_value = cast(pad_value, dtype)
        return padding.sequence_pad(x, pad_value, -1 if maxlen is None else maxlen)


def sequence_conv(
    x: Variable,
    num_filters: int,
    filter_size: int = 3,
    *,
    padding_start: int | None = None,
    act: Activation = None,
    name: str | None = None,
    init: Any = None,
    bias: Variable | bool = True,
) -> Variable:
    """A convolution that keeps the length of each sequence. The parameters are `<name>.w` and `<name>.b`.

    Row t sees `filter_size` rows from `t + padding_start` on, with zeros outside its sequence. The window
    is centred by default, and `padding_start=1 - filter_size` makes it causal. `bias` is as in `fc`.
    """
    name = layer_name(name, "sequence_conv")
    with current_program(x, bias):
        weights = parameter(f"{name}.w", [filter_size * width_of(x), num_filters], x.dtype, init)
        start = -(filter_size // 2) if padding_start is None else padding_start
        out = sequence_window.sequence_conv(x, weights, filter_size, start)
        return activate(add_bias(out, bias, name), act)
