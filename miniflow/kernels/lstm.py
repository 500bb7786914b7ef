"""The LSTM's kernels. `cells` explains how recurrent cells run."""

from miniflow import jit
from miniflow.jit import In, InOut, Out, Shared, SharedOut, lanes, row
from miniflow.kernels.cells import (
    Blocks,
    Cell,
    activate,
    alive_until,
    bias_grad,
    direction_of,
    first_state,
    gate_input,
    input_grad,
    row_at,
    slope,
    state_before,
    steps_of,
    unsort_rows,
    zero_state,
)
from miniflow.kernels.products import dot_panels, gemm, packed
from miniflow.ops import recurrent as ops


@jit.helper
def lstm_step(
    order: In,
    recurrent: In,
    state: Out,
    x: Shared,
    bias: Shared,
    c0: Shared,
    gates: SharedOut,
    hidden: SharedOut,
    cell: SharedOut,
    t: int,
    direction: int,
    has_h0: bool,
    kind: Cell,
) -> None:
    at, d, has_state = row_at(order, t, direction), len(state), has_h0 or t > 0
    for j in lanes(d):
        g = activate(gate_input(x.row(at), bias, recurrent, has_state, j), kind.candidate)
        i = activate(gate_input(x.row(at), bias, recurrent, has_state, d + j), kind.gate)
        f = activate(gate_input(x.row(at), bias, recurrent, has_state, 2 * d + j), kind.gate)
        o = activate(gate_input(x.row(at), bias, recurrent, has_state, 3 * d + j), kind.gate)
        gates[at, j], gates[at, d + j], gates[at, 2 * d + j], gates[at, 3 * d + j] = g, i, f, o
        cell[at, j] = c = f * state_before(cell, c0, order, t, direction, j) + i * g
        hidden[at, j] = state[j] = o * activate(c, kind.output)


@jit.helper
def lstm_step_grad(
    order: In,
    d_state: In,
    d_memory: InOut,
    d_gates: Out,
    gates: Shared,
    hidden: Shared,
    cell: Shared,
    h0: Shared,
    c0: Shared,
    d_hidden: Shared,
    d_cell: Shared,
    d_x: SharedOut,
    previous: SharedOut,
    t: int,
    direction: int,
    kind: Cell,
) -> None:
    at, d = row_at(order, t, direction), len(d_state)
    for j in lanes(d):
        g, i, f, o = gates[at, j], gates[at, d + j], gates[at, 2 * d + j], gates[at, 3 * d + j]
        shown, d_h = activate(cell[at, j], kind.output), d_state[j] + d_hidden[at, j]
        d_c = d_memory[j] + d_h * o * slope(shown, kind.output) + (0.0 if d_cell is None else d_cell[at, j])
        d_f = d_c * state_before(cell, c0, order, t, direction, j)
        d_x[at, j] = d_gates[j] = d_c * i * slope(g, kind.candidate)
        d_x[at, d + j] = d_gates[d + j] = d_c * g * slope(i, kind.gate)
        d_x[at, 2 * d + j] = d_gates[2 * d + j] = d_f * slope(f, kind.gate)
        d_x[at, 3 * d + j] = d_gates[3 * d + j] = d_h * shown * slope(o, kind.gate)
        d_memory[j] = d_c * f
        if previous is not None:
            previous[at, j] = state_before(hidden, h0, order, t, direction, j)


@jit.per_row
def lstm_block(
    order: Shared,
    size: int,
    weight: Shared,
    recurrent: SharedOut,
    state: SharedOut,
    x: Shared,
    bias: Shared,
    c0: Shared,
    gates: SharedOut,
    hidden: SharedOut,
    cell: SharedOut,
    direction: int,
    has_h0: bool,
    kind: Cell,
) -> None:
    first, end = row() * size, row() * size + 1
    for t in range(steps_of(order, first)):
        end = alive_until(order, size, end, t)
        if has_h0 or t:
            dot_panels(state[first:end], weight, recurrent[first:end], state.width)
        for s in range(first, end):
            lstm_step(
                order.row(s),
                recurrent.row(s),
                state.row(s),
                x,
                bias,
                c0,
                gates,
                hidden,
                cell,
                t,
                direction,
                has_h0,
                kind,
            )


@jit.per_row
def lstm_block_grad(
    order: Shared,
    size: int,
    weight: Shared,
    d_state: SharedOut,
    d_memory: SharedOut,
    d_gates: SharedOut,
    gates: Shared,
    hidden: Shared,
    cell: Shared,
    h0: Shared,
    c0: Shared,
    d_hidden: Shared,
    d_cell: Shared,
    d_x: SharedOut,
    previous: SharedOut,
    direction: int,
    kind: Cell,
) -> None:
    first, end = row() * size, row() * size + 1
    for t in range(steps_of(order, first) - 1, -1, -1):
        end = alive_until(order, size, end, t)
        for s in range(first, end):
            lstm_step_grad(
                order.row(s),
                d_state.row(s),
                d_memory.row(s),
                d_gates.row(s),
                gates,
                hidden,
                cell,
                h0,
                c0,
                d_hidden,
                d_cell,
                d_x,
                previous,
                t,
                direction,
                kind,
            )
        if h0 is not None or t:
            dot_panels(d_gates[first:end], weight, d_state[first:end], d_gates.width)


def _lstm_cell(ctx: jit.Context) -> Cell:
    return Cell(*(ctx.attr(f"{name}_activation") for name in ("gate", "candidate", "cell")))


@jit.kernel(ops.lstm)
def lstm(ctx: jit.Context) -> None:
    x, weight = ctx.input("Input"), ctx.input("Weight")
    blocks, panels = (
        Blocks(ctx, x.rows, weight),
        packed(ctx, weight, ctx.output("Hidden").width, x.width, False),
    )
    states = blocks.state(x.width, x.dtype), first_state(ctx, blocks)
    tensors = x, *map(ctx.optional, ("Bias", "C0", "Gates", "Hidden", "Cell"))
    settings = direction_of(ctx), ctx.has_input("H0"), _lstm_cell(ctx)
    lstm_block(blocks.order, blocks.size, panels, *states, *tensors, *settings, **blocks.launch)


@jit.kernel(ops.lstm.grad)
def lstm_grad(ctx: jit.Context) -> None:
    gates, hidden, weight, d_x = ctx.input("Gates"), ctx.input("Hidden"), ctx.input("Weight"), input_grad(ctx)
    blocks, panels = Blocks(ctx, gates.rows, weight), packed(ctx, weight, gates.width, hidden.width, True)
    d_state, d_memory = zero_state(blocks, hidden), zero_state(blocks, hidden)
    states = d_state, d_memory, blocks.state(d_x.width, d_x.dtype)
    previous = ctx.grad("Weight") and ctx.temporary(hidden.dims, hidden.dtype)
    tensors = gates, hidden, *map(ctx.optional, ("Cell", "H0", "C0")), *map(ctx.grad, ("Hidden", "Cell"))
    rest = d_x, previous, direction_of(ctx), _lstm_cell(ctx)
    lstm_block_grad(blocks.order, blocks.size, panels, *states, *tensors, *rest, **blocks.launch)
    unsort_rows(blocks.order, d_state, None, ctx.grad("H0"))
    unsort_rows(blocks.order, d_memory, None, ctx.grad("C0"))
    gemm(ctx, previous, d_x, ctx.grad("Weight"), trans_x=True)
    bias_grad(ctx, d_x)
