"""Sequence models: recurrent cells, the CRF, attention and the Transformer's encoder."""

from numbers import Integral
from typing import Any

from miniflow.core.errors import InvalidError
from miniflow.core.leaves import parameter
from miniflow.core.program import current_program
from miniflow.core.variable import Variable
from miniflow.layers.dense import fc, layer_name, layer_norm, weight, width_of
from miniflow.layers.random import dropout
from miniflow.ops.attention import sequence_attention
from miniflow.ops.recurrent import Activation, gru, lstm
from miniflow.ops.sequence import add_position_encoding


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


def multi_head_attention(
    x: Variable,
    num_heads: int,
    memory: Variable | None = None,
    *,
    causal: bool = False,
    name: str | None = None,
) -> Variable:
    """Attention from each sequence of `x` to itself, or to the same sequence of `memory`.

    It owns four `fc` layers of `x`'s width: `<name>.q`, `<name>.k`, `<name>.v` and `<name>.out`.
    """
    name, width, memory = layer_name(name, "attention"), width_of(x), x if memory is None else memory
    with current_program(x, memory):
        q = fc(x, width, name=f"{name}.q")
        k, v = fc(memory, width, name=f"{name}.k"), fc(memory, width, name=f"{name}.v")
        return fc(sequence_attention(q, k, v, num_heads, causal), width, name=f"{name}.out")


def transformer_encoder_layer(
    x: Variable,
    num_heads: int,
    hidden_size: int | None = None,
    *,
    act: str = "relu",
    dropout_prob: float = 0.0,
    causal: bool = False,
    norm_first: bool = False,
    name: str | None = None,
) -> Variable:
    """Self-attention, then two `fc` layers of `hidden_size` (by default four times the width) between them.

    Each of the two blocks goes through dropout and is added to its input. `layer_norm` follows the sum, or
    with `norm_first` precedes the block. The parameters are under `<name>.attention`, `.norm1`, `.fc1`,
    `.fc2` and `.norm2`.
    """
    name, width = layer_name(name, "encoder_layer"), width_of(x)

    def attend(x: Variable) -> Variable:
        return multi_head_attention(x, num_heads, causal=causal, name=f"{name}.attention")

    def feed_forward(x: Variable) -> Variable:
        hidden = fc(x, 4 * width if hidden_size is None else hidden_size, act, name=f"{name}.fc1")
        return fc(hidden, width, name=f"{name}.fc2")

    for block, norm in (attend, f"{name}.norm1"), (feed_forward, f"{name}.norm2"):
        change = block(layer_norm(x, name=norm) if norm_first else x)
        x = x + (dropout(change, dropout_prob) if dropout_prob else change)
        x = x if norm_first else layer_norm(x, name=norm)
    return x


def transformer_encoder(
    x: Variable,
    num_layers: int,
    num_heads: int,
    hidden_size: int | None = None,
    *,
    name: str | None = None,
    **options: Any,
) -> Variable:
    """`add_position_encoding`, then layers `<name>.0`, `<name>.1` and so on, which take the `options`."""
    if not isinstance(num_layers, Integral) or num_layers < 1:
        raise InvalidError(f"num_layers must be a whole number from 1 up, but is {num_layers!r}")
    name, x = layer_name(name, "encoder"), add_position_encoding(x)
    for index in range(num_layers):
        x = transformer_encoder_layer(x, num_heads, hidden_size, name=f"{name}.{index}", **options)
    return x
