"""What the kernels of recurrent cells share. `order` is a sequence's row of `Blocks.order`.

A step of time is a matrix product and a gate helper, over the sequences of a block that are still alive. Only
the current state is held in sorted order: the helpers read and write every other tensor at its own rows, so
nothing is permuted. The weights' gradients are single products, after the loop.
"""

from dataclasses import dataclass
from typing import Any

from miniflow import jit
from miniflow.core.dims import Dim, as_dim, product
from miniflow.jit import In, Out, SeqOut, Shared, SharedOut, View, lanes, length, row, sequence
from miniflow.jit.standard import ROW_BITS, ROW_MASK, copy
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


@jit.per_sequence
def length_keys(longest: int, key: SeqOut, start: SeqOut) -> None:
    key[0], start[0] = (longest - length()) << ROW_BITS | sequence(), row()


@jit.per_row
def describe_sequence(key: In, starts: Shared, longest: int, order: Out) -> None:
    number = key[0] & ROW_MASK
    order[0], order[1] = number, starts[number]
    order[2] = starts[number] + longest - (key[0] >> ROW_BITS) - 1


def _successor(size: int) -> int:
    return size + 1


def _block_size(sequences: int, least_blocks: int) -> int:
    """Whole tiles of `dot`, but enough blocks that threads can even out their lengths."""
    return 3 if sequences <= 12 else min((sequences + 6 * least_blocks - 1) // (6 * least_blocks), 8) * 6


def _block_count(sequences: int, size: int) -> int:
    return (sequences + size - 1) // size


class Blocks:
    """The sequences, longest first, in blocks. One thread takes a block through all steps of time."""

    def __init__(self, ctx: jit.Context, rows: Dim, weight: jit.Tensor) -> None:
        self.ctx, self.sequences, longest = ctx, rows.parent, rows.longest
        keys, starts = (ctx.temporary([self.sequences], "int64") for _ in range(2))
        self.order = ctx.temporary([self.sequences, 3], "int64")  # each one's number, first row and last row
        length_keys(longest, keys, starts, over=rows)
        ctx.sort(keys, longest.derive(_successor, longest))
        describe_sequence(keys, starts, longest, self.order)
        least_blocks = 256 if not ctx.on_host else 8 if (weight.size.size or 0) <= 2**17 else 4
        self.size = self.sequences.derive(_block_size, self.sequences, as_dim(least_blocks))
        count = self.sequences.derive(_block_count, self.sequences, self.size)
        self.launch = {"over": count, "cost": product([longest, weight.size])}

    def state(self, width: Dim, dtype: str) -> jit.Tensor:
        """A temporary with a row for each sequence, in the sorted order."""
        return self.ctx.temporary([self.sequences, width], dtype)


@jit.helper
def steps_of(order: View, place: int) -> int:
    return order[place, 2] - order[place, 1] + 1


@jit.helper
def alive_until(order: View, size: int, guess: int, t: int) -> int:
    """Where the sequences of this block that reach step t end. The first one does."""
    end, last = guess, min((row() + 1) * size, len(order))
    while end < last and steps_of(order, end) > t:
        end += 1
    while steps_of(order, end - 1) <= t:
        end -= 1
    return end


def direction_of(ctx: jit.Context) -> int:
    return -1 if ctx.attr("is_reverse") else 1


def first_state(ctx: jit.Context, blocks: Blocks) -> jit.Tensor:
    """Memory for the hidden state. Without H0 it is undefined, and step 0 does not read it."""
    hidden = ctx.output("Hidden")
    state = blocks.state(hidden.width, hidden.dtype)
    if ctx.has_input("H0"):
        sort_rows(blocks.order, ctx.input("H0"), state)
    return state


def zero_state(blocks: Blocks, like: jit.Tensor) -> jit.Tensor:
    copy(0.0, out=(state := blocks.state(like.width, like.dtype)))
    return state


def input_grad(ctx: jit.Context) -> jit.Tensor:
    """Every other gradient is made from Input's, so it is needed even where it is not wanted."""
    gates = ctx.input("Gates")
    return ctx.grad("Input") or ctx.temporary(gates.dims, gates.dtype)


def bias_grad(ctx: jit.Context, d_x: jit.Tensor) -> None:
    if d_bias := ctx.grad("Bias"):
        copy(d_x, out=d_bias.reshape(1, d_x.width))
