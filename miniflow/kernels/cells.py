"""What the kernels of recurrent cells share. `order` is a sequence's row of `Time.order`."""

from dataclasses import dataclass
from typing import Any

from miniflow import jit
from miniflow.core.dims import Dim
from miniflow.jit import In, Out, Shared, SharedOut, View, lanes, row
from miniflow.jit.launching import copy
from miniflow.jit.stepping import Time
from miniflow.kernels import activations


@dataclass(frozen=True)
class Cell:
    """What a body is compiled for: the names of its activations, and the GRU's mode."""

    gate: str
    candidate: str
    output: str = "identity"
    origin_mode: bool = False


ACTIVATIONS = {
    "sigmoid": (activations.sigmoid, activations.sigmoid_grad),
    "tanh": (activations.tanh, activations.tanh_grad),
    "relu": (activations.relu, activations.relu_grad),
}


@jit.helper
def activate(x: float, name: str) -> float:
    return x if name == "identity" else ACTIVATIONS[name][0](x)


@jit.helper
def slope(out: float, name: str) -> float:
    return 1.0 if name == "identity" else ACTIVATIONS[name][1](1.0, out)


@jit.helper
def row_at(order: View, t: int, direction: int) -> int:
    """The row that a sequence reaches at step t."""
    return order[1 if direction > 0 else 2] + t * direction


@jit.helper
def state_before(states: View, initial: Any, order: View, t: int, direction: int, j: int) -> float:
    if initial is None:
        return states[row_at(order, t - 1, direction), j] if t else 0.0
    return states[row_at(order, t - 1, direction), j] if t else initial[order[0], j]


@jit.helper
def gate_input(x: View, bias: Any, recurrent: View, has_state: bool, j: int) -> float:
    return (x[j] if bias is None else x[j] + bias[j]) + (recurrent[j] if has_state else 0.0)


@jit.per_row
def sort_rows(order: In, given: Shared, state: Out) -> None:
    for j in lanes(len(state)):
        state[j] = given[order[0], j]


@jit.per_row
def unsort_rows(order: In, first: In, second: In, out: SharedOut) -> None:
    for j in lanes(len(first)):
        out[order[0], j] = first[j] if second is None else first[j] + second[j]


@jit.per_row
def take_matrix(weight: Shared, out: Out, start: int) -> None:
    for j in lanes(len(out)):
        out[j] = weight[start + row() * len(out) + j]


@jit.per_row
def take_transposed(weight: Shared, out: SharedOut, start: int) -> None:
    """Every 16th row does the next 15 too, which come from the same cache lines."""
    for j in lanes(out.width if row() % 16 == 0 else 0):
        for i in range(row(), min(row() + 16, len(out))):
            out[i, j] = weight[start + j * len(out) + i]


def matrix_of_weight(
    ctx: jit.Context, start: Dim | int, rows: Dim, columns: Dim, transposed: bool
) -> jit.Tensor:
    """A copy of the matrix that begins at this element of Weight. BLAS is slow on small transposed views."""
    weight = ctx.input("Weight")
    out = ctx.temporary([columns, rows] if transposed else [rows, columns], weight.dtype)
    (take_transposed if transposed else take_matrix)(weight, out, start, over=out.rows)
    return out


def direction_of(ctx: jit.Context) -> int:
    return -1 if ctx.attr("is_reverse") else 1


def first_state(ctx: jit.Context, time: Time) -> jit.Tensor:
    """Memory for the hidden state. Without H0 it is undefined, and step 0 does not read it."""
    hidden = ctx.output("Hidden")
    state = time.state(hidden.width, hidden.dtype)
    if ctx.has_input("H0"):
        sort_rows(time.order, ctx.input("H0"), state)
    return state


def zero_state(time: Time, like: jit.Tensor) -> jit.Tensor:
    copy(0.0, out=(state := time.state(like.width, like.dtype)))
    return state


def input_grad(ctx: jit.Context) -> jit.Tensor:
    """Every other gradient is made from Input's, so it is needed even where it is not wanted."""
    gates = ctx.input("Gates")
    return ctx.grad("Input") or ctx.temporary(gates.dims, gates.dtype)


def bias_grad(ctx: jit.Context, d_x: jit.Tensor) -> None:
    if d_bias := ctx.grad("Bias"):
        copy(d_x, out=d_bias.reshape(1, d_x.width))
