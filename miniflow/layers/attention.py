"""Attention, and the Transformer's encoder."""

from contextlib import nullcontext
from numbers import Integral
from typing import Any, Literal

from miniflow.core.errors import InvalidError
from miniflow.core.initializer import Normal
from miniflow.core.program import current_program
from miniflow.core.variable import Variable
from miniflow.layers.dense import Activation, fc, layer_name, layer_norm, weight, width_of
from miniflow.layers.random import dropout, seed_counter
from miniflow.ops import attention
from miniflow.ops.lookup import lookup_table
from miniflow.ops.positions import sequence_positions
from miniflow.ops.rotary import rotary_encoding
from miniflow.ops.sequence import add_position_encoding


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < 1:
            raise InvalidError(f"{name} must be a whole number from 1 up, but is {count!r}")


def sequence_attention(
    q: Variable,
    k: Variable,
    v: Variable,
    num_heads: int = 1,
    causal: bool = False,
    scale: float | None = None,
    *,
    num_kv_heads: int | None = None,
    window: int | None = None,
    dropout_prob: float = 0.0,
) -> Variable:
    """`softmax(scale * q @ k.T) @ v` for each head, from sequence i of `q` to sequence i of `k` and `v`.

    This is the op of the same name, with a counter for its dropout, which a test clone leaves out.
    """
    with seed_counter("attention", q, k, v) if dropout_prob else nullcontext() as seed:
        return attention.sequence_attention(
            q, k, v, num_heads, causal, scale, num_kv_heads, window, seed, dropout_prob
        )


def multi_head_attention(
    x: Variable,
    num_heads: int,
    memory: Variable | None = None,
    *,
    causal: bool = False,
    num_kv_heads: int | None = None,
    window: int | None = None,
    dropout_prob: float = 0.0,
    rotary: bool = False,
    name: str | None = None,
) -> Variable:
    """Attention from each sequence of `x` to itself, or to the same sequence of `memory`.

    It owns four `fc` layers: `<name>.q`, `<name>.k`, `<name>.v` and `<name>.out`. They have `x`'s width, or
    for keys and values `num_kv_heads / num_heads` of it. `rotary` puts queries and keys through
    `rotary_encoding`. The other options are those of `sequence_attention`.
    """
    name, width, memory = layer_name(name, "attention"), width_of(x), x if memory is None else memory
    kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    _check_counts(num_heads=num_heads, num_kv_heads=kv_heads)
    with current_program(x, memory):
        q = fc(x, width, name=f"{name}.q")
        k, v = (fc(memory, width * kv_heads // num_heads, name=f"{name}.{role}") for role in "kv")
        if rotary:
            q, k = rotary_encoding(q, num_heads), rotary_encoding(k, kv_heads)
        mixed = sequence_attention(
            q, k, v, num_heads, causal, num_kv_heads=num_kv_heads, window=window, dropout_prob=dropout_prob
        )
        return fc(mixed, width, name=f"{name}.out")


def transformer_encoder_layer(
    x: Variable,
    num_heads: int,
    hidden_size: int | None = None,
    *,
    act: Activation = "relu",
    dropout_prob: float = 0.0,
    attention_dropout_prob: float = 0.0,
    causal: bool = False,
    num_kv_heads: int | None = None,
    window: int | None = None,
    rotary: bool = False,
    norm_first: bool = False,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Variable:
    """Self-attention, then two `fc` layers of `hidden_size` (by default four times the width) between them.

    Each of the two blocks goes through dropout and is added to its input. `layer_norm`, with `epsilon`,
    follows the sum, or with `norm_first` precedes the block. The parameters are under `<name>.attention`,
    `.norm1`, `.fc1`, `.fc2` and `.norm2`.
    """
    name, width = layer_name(name, "encoder_layer"), width_of(x)

    def attend(x: Variable) -> Variable:
        return multi_head_attention(
            x,
            num_heads,
            causal=causal,
            num_kv_heads=num_kv_heads,
            window=window,
            dropout_prob=attention_dropout_prob,
            rotary=rotary,
            name=f"{name}.attention",
        )

    def feed_forward(x: Variable) -> Variable:
        hidden = fc(x, 4 * width if hidden_size is None else hidden_size, act, name=f"{name}.fc1")
        return fc(hidden, width, name=f"{name}.fc2")

    for block, norm in (attend, f"{name}.norm1"), (feed_forward, f"{name}.norm2"):
        change = block(layer_norm(x, epsilon=epsilon, name=norm) if norm_first else x)
        x = x + (dropout(change, dropout_prob) if dropout_prob else change)
        x = x if norm_first else layer_norm(x, epsilon=epsilon, name=norm)
    return x


def transformer_encoder(
    x: Variable,
    num_layers: int,
    num_heads: int,
    hidden_size: int | None = None,
    *,
    positions: Literal["sinusoidal", "learned", "rotary"] | None = "sinusoidal",
    max_length: int | None = None,
    name: str | None = None,
    **options: Any,
) -> Variable:
    """Layers `<name>.0`, `<name>.1` and so on, which take the `options`, over rows that know their positions.

    "sinusoidal" is `add_position_encoding`. "learned" adds a row of the table `<name>.positions`, which has
    `max_length` rows; a longer sequence is an error. "rotary" turns each layer's queries and keys.
    """
    _check_counts(num_layers=num_layers)
    name = layer_name(name, "encoder")
    if (positions == "learned") != (max_length is not None):
        raise InvalidError('positions="learned" needs a max_length, and no other positions take one')
    if "rotary" in options:
        raise InvalidError('for rotary layers, pass positions="rotary"')
    if positions == "sinusoidal":
        x = add_position_encoding(x)
    elif max_length is not None:
        with current_program(x):
            table = weight(f"{name}.positions", [max_length, width_of(x)], x.dtype, Normal(std=0.02))
            x = x + lookup_table(table, sequence_positions(x, max_length))
    elif positions not in ("rotary", None):
        raise InvalidError(
            f'positions must be "sinusoidal", "learned", "rotary" or None, but is {positions!r}'
        )
    for index in range(num_layers):
        x = transformer_encoder_layer(
            x, num_heads, hidden_size, rotary=positions == "rotary", name=f"{name}.{index}", **options
        )
    return x
