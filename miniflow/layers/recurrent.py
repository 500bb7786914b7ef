"""Recurrent layers."""

from typing import Any

from miniflow.core.errors import InvalidError
from miniflow.core.leaves import parameter
from miniflow.core.program import current_program
from miniflow.core.variable import Variable
from miniflow.layers.dense import layer_name, weight, width_of
from miniflow.ops.recurrent import Activation, gru, lstm


def _cell_parameters(input: Variable, gates: int, name: str, init: Any) -> tuple[Variable, Variable]:
    columns = width_of(input)
    return (
        parameter(f"{name}.w", [columns // gates, columns], input.dtype, init),
        weight(f"{name}.b", [1, columns], input.dtype, 0),
    )


def dynamic_gru(
    input: Variable,
    size: int,
    *,
    is_reverse: bool = False,
    gate_activation: Activation = "sigmoid",
    candidate_activation: Activation = "tanh",
    h_0: Variable | None = None,
    origin_mode: bool = False,
    name: str | None = None,
    init: Any = None,
) -> Variable:
    """`gru` with a state of width `size`, and new parameters `<name>.w` and `<name>.b`.

    `input` is already projected to `3 * size` columns, as by `fc(x, 3 * size, bias=False)`.
    """
    if width_of(input) != 3 * size:
        raise InvalidError(
            f"dynamic_gru needs an input of 3 * size columns, but got size={size} and {input!r}"
        )
    with current_program(input, h_0):
        matrix, bias = _cell_parameters(input, 3, layer_name(name, "gru"), init)
        return gru(input, matrix, bias, h_0, candidate_activation, gate_activation, is_reverse, origin_mode)


def dynamic_lstm(
    input: Variable,
    size: int,
    h_0: Variable | None = None,
    c_0: Variable | None = None,
    *,
    is_reverse: bool = False,
    gate_activation: Activation = "sigmoid",
    cell_activation: Activation = "tanh",
    candidate_activation: Activation = "tanh",
    name: str | None = None,
    init: Any = None,
) -> tuple[Variable, Variable]:
    """`lstm` with new parameters `<name>.w` and `<name>.b`. Returns the hidden states and the cells.

    As in Paddle, `size` is four times the state's width. `input` is already projected to `size` columns,
    as by `fc(x, size, bias=False)`.
    """
    if width_of(input) != size or size % 4:
        wanted = "an input of `size` columns, which is four times the state's width"
        raise InvalidError(f"dynamic_lstm needs {wanted}, but got size={size} and {input!r}")
    with current_program(input, h_0, c_0):
        matrix, bias = _cell_parameters(input, 4, layer_name(name, "lstm"), init)
        activations = gate_activation, cell_activation, candidate_activation
        return lstm(input, matrix, bias, h_0, c_0, is_reverse, *activations)
