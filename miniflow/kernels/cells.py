"""What the kernels of the built-in recurrent cells share.

They run on the same loop as `scan`. A step is a product and a body for the gates, which gets in `at` the row
of the inputs and outputs that its sequence has reached. The weights' gradients are single products, after
the loop.
"""

from dataclasses import dataclass
from typing import Any

from miniflow import jit
from miniflow.core.dims import Dim, product
from miniflow.jit import In, Out, Shared, View, lanes
from miniflow.jit.standard import copy
from miniflow.kernels import activations
from miniflow.kernels.axes import take_rows
from miniflow.kernels.panels import dot_panels, packed
from miniflow.kernels.products import gemm
from miniflow.kernels.steps import Steps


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
def gate_input(x: View, bias: Any, j: int) -> float:
    return x[j] if bias is None else x[j] + bias[j]


@jit.helper
def state_before(states: View, initial: Any, at: int, time: int, direction: int, j: int) -> float:
    if initial is None:
        return states[at - direction, j] if time > 1 else 0.0
    return states[at - direction, j] if time > 1 else initial[j]


@jit.per_block
def multiply_state(x: In, panels: Shared, out: Out, time: int, has_h0: bool) -> None:
    """Without H0 the first step's product is zero, and its gradient is of no use."""
    if has_h0 or time > 1:
        dot_panels(x, panels, out, x.width)
    else:
        for i in lanes(out.size):
            out[i] = 0.0


class CellSteps(Steps):
    def __init__(self, ctx: jit.Context, hidden: jit.Tensor, backward: bool = False) -> None:
        super().__init__(ctx, hidden.rows, ctx.attr("is_reverse"), backward)
        self.hidden, self.backward = hidden, backward

    def state(self, slot: str | None = None) -> jit.Tensor:
        """A row for each sequence: from this input if there is one, and else zeros."""
        if slot and self.ctx.has_input(slot):
            return self.take(self.ctx.input(slot))
        copy(0.0, out=(state := self.ctx.temporary([self.picked.rows, self.hidden.width], self.hidden.dtype)))
        return state

    def initial(self, slot: str) -> jit.Tensor | None:
        """The running sequences' rows of an optional input."""
        return self.prefix(self.state(slot)) if self.ctx.has_input(slot) else None

    def matrix(self, gates: int, skipped: int = 0) -> jit.Tensor:
        """For `multiply`: the matrix of so many gates, which Weight holds after that of `skipped` others."""
        ctx, weight, d = self.ctx, self.ctx.input("Weight"), self.hidden.width
        shape, first = (d, product([gates, d])), product([skipped, d])
        if ctx.on_host:
            depth, columns = shape[::-1] if self.backward else shape
            return packed(ctx, weight, depth, columns, self.backward, start=product([first, d]))
        if skipped:
            rows = weight.reshape(weight.width, d)
            take_rows(rows, weight := ctx.temporary(shape[::-1], weight.dtype), first)
        return weight.reshape(*shape)

    def multiply(self, x: jit.Tensor, matrix: jit.Tensor, out: jit.Tensor | Dim) -> jit.Tensor:
        """The running sequences' rows times a matrix, transposed in backward. `out` may be only a width."""
        out = self.temporary(x, out) if isinstance(out, Dim) else out
        if self.ctx.on_host:
            cost = (matrix.size.size or 2**14) // 4 + 1
            multiply_state(x, matrix, out, self.time, self.ctx.has_input("H0"), cost=cost)
        else:
            gemm(self.ctx, x, matrix, out, trans_y=self.backward)
        return out


def input_grad(ctx: jit.Context) -> jit.Tensor:
    """Every other gradient is made from Input's, so it is needed even where it is not wanted."""
    gates = ctx.input("Gates")
    return ctx.grad("Input") or ctx.temporary(gates.dims, gates.dtype)


def bias_grad(ctx: jit.Context, d_x: jit.Tensor) -> None:
    if d_bias := ctx.grad("Bias"):
        copy(d_x, out=d_bias.reshape(1, d_x.width))
