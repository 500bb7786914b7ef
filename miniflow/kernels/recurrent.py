"""Kernels for recurrent cells.

A step of time is a matrix product and a gate helper, over the sequences of a block that are still alive. Only
the current state is held in sorted order: the helpers read and write every other tensor at its own rows, so
nothing is permuted. The weights' gradients are single products, after the loop.
"""

from miniflow import jit
from miniflow.core.dims import Dim, product
from miniflow.jit import In, InOut, Out, Shared, SharedOut, lanes, row
from miniflow.kernels.axes import take_columns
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
from miniflow.kernels.concat import put_rows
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


@jit.helper
def gru_gates(
    recurrent: In,
    state: In,
    reset_state: Out,
    order: In,
    x: Shared,
    bias: Shared,
    gates: SharedOut,
    t: int,
    direction: int,
    has_h0: bool,
    kind: Cell,
) -> None:
    at, d, has_state = row_at(order, t, direction), len(state), has_h0 or t > 0
    for j in lanes(d):
        gates[at, j] = activate(gate_input(x.row(at), bias, recurrent, has_state, j), kind.gate)
        gates[at, d + j] = r = activate(gate_input(x.row(at), bias, recurrent, has_state, d + j), kind.gate)
        reset_state[j] = r * state[j] if has_state else 0.0


@jit.helper
def gru_update(
    recurrent: In,
    state: InOut,
    hidden: SharedOut,
    order: In,
    x: Shared,
    bias: Shared,
    gates: SharedOut,
    t: int,
    direction: int,
    has_h0: bool,
    kind: Cell,
) -> None:
    at, d, has_state = row_at(order, t, direction), len(state), has_h0 or t > 0
    for j in lanes(d):
        h, carried = state[j] if has_state else 0.0, recurrent[j] if has_state else 0.0
        u, c = (
            gates[at, j],
            activate(gate_input(x.row(at), bias, x, False, 2 * d + j) + carried, kind.candidate),
        )
        gates[at, 2 * d + j] = c
        hidden[at, j] = state[j] = u * h + (1.0 - u) * c if kind.origin_mode else (1.0 - u) * h + u * c


@jit.helper
def gru_update_grad(
    d_through_gates: In,
    d_state: InOut,
    d_candidate: Out,
    d_hidden: Shared,
    order: In,
    gates: Shared,
    hidden: Shared,
    h0: Shared,
    d_x: SharedOut,
    t: int,
    direction: int,
    kind: Cell,
) -> None:
    at, d = row_at(order, t, direction), len(d_state)
    for j in lanes(d):
        u, c, h = gates[at, j], gates[at, 2 * d + j], state_before(hidden, h0, order, t, direction, j)
        d_h = d_state[j] + d_through_gates[j] + d_hidden[at, j]
        kept, taken, change = u if kind.origin_mode else 1.0 - u, 1.0 - u if kind.origin_mode else u, c - h
        d_x[at, j] = d_h * (-change if kind.origin_mode else change) * slope(u, kind.gate)
        d_x[at, 2 * d + j] = d_candidate[j] = d_h * taken * slope(c, kind.candidate)
        d_state[j] = d_h * kept


@jit.helper
def gru_gates_grad(
    d_reset_state: In,
    d_state: InOut,
    d_gates: Out,
    previous: SharedOut,
    order: In,
    gates: Shared,
    hidden: Shared,
    h0: Shared,
    d_x: SharedOut,
    t: int,
    direction: int,
    kind: Cell,
) -> None:
    at, d = row_at(order, t, direction), len(d_state)
    for j in lanes(d):
        r, h = gates[at, d + j], state_before(hidden, h0, order, t, direction, j)
        d_reset = d_reset_state[j] if h0 is not None or t > 0 else 0.0
        d_gates[j] = d_x[at, j]
        d_x[at, d + j] = d_gates[d + j] = d_reset * h * slope(r, kind.gate)
        d_state[j] += d_reset * r
        if previous is not None:
            previous[at, j], previous[at, d + j] = h, r * h


@jit.per_row
def gru_block(
    order: Shared,
    size: int,
    w_gates: Shared,
    w_candidate: Shared,
    for_gates: SharedOut,
    reset_state: SharedOut,
    for_candidate: SharedOut,
    state: SharedOut,
    hidden: SharedOut,
    x: Shared,
    bias: Shared,
    gates: SharedOut,
    direction: int,
    has_h0: bool,
    kind: Cell,
) -> None:
    first, end = row() * size, row() * size + 1
    for t in range(steps_of(order, first)):
        end = alive_until(order, size, end, t)
        if has_h0 or t:
            dot_panels(state[first:end], w_gates, for_gates[first:end], state.width)
        for s in range(first, end):
            gru_gates(
                for_gates.row(s),
                state.row(s),
                reset_state.row(s),
                order.row(s),
                x,
                bias,
                gates,
                t,
                direction,
                has_h0,
                kind,
            )
        if has_h0 or t:
            dot_panels(reset_state[first:end], w_candidate, for_candidate[first:end], state.width)
        for s in range(first, end):
            gru_update(
                for_candidate.row(s),
                state.row(s),
                hidden,
                order.row(s),
                x,
                bias,
                gates,
                t,
                direction,
                has_h0,
                kind,
            )


@jit.per_row
def gru_block_grad(
    order: Shared,
    size: int,
    w_gates: Shared,
    w_candidate: Shared,
    d_state: SharedOut,
    d_through_gates: SharedOut,
    d_gates: SharedOut,
    d_reset_state: SharedOut,
    d_candidate: SharedOut,
    previous: SharedOut,
    d_hidden: Shared,
    gates: Shared,
    hidden: Shared,
    h0: Shared,
    d_x: SharedOut,
    direction: int,
    kind: Cell,
) -> None:
    first, end = row() * size, row() * size + 1
    for t in range(steps_of(order, first) - 1, -1, -1):
        end = alive_until(order, size, end, t)
        for s in range(first, end):
            gru_update_grad(
                d_through_gates.row(s),
                d_state.row(s),
                d_candidate.row(s),
                d_hidden,
                order.row(s),
                gates,
                hidden,
                h0,
                d_x,
                t,
                direction,
                kind,
            )
        if h0 is not None or t:
            dot_panels(d_candidate[first:end], w_candidate, d_reset_state[first:end], d_candidate.width)
        for s in range(first, end):
            gru_gates_grad(
                d_reset_state.row(s),
                d_state.row(s),
                d_gates.row(s),
                previous,
                order.row(s),
                gates,
                hidden,
                h0,
                d_x,
                t,
                direction,
                kind,
            )
        if h0 is not None or t:
            dot_panels(d_gates[first:end], w_gates, d_through_gates[first:end], d_gates.width)


def _gru_cell(ctx: jit.Context) -> Cell:
    return Cell(ctx.attr("gate_activation"), ctx.attr("activation"), origin_mode=ctx.attr("origin_mode"))


def _gru_panels(ctx: jit.Context, d: Dim, transposed: bool) -> tuple[jit.Tensor, jit.Tensor]:
    weight, shape = ctx.input("Weight"), (d, product([2, d]))
    w_gates = packed(ctx, weight, *(shape[::-1] if transposed else shape), transposed)
    return w_gates, packed(ctx, weight, d, d, transposed, start=product(shape))


@jit.kernel(ops.gru)
def gru(ctx: jit.Context) -> None:
    x, hidden = ctx.input("Input"), ctx.output("Hidden")
    blocks, d = Blocks(ctx, x.rows, ctx.input("Weight")), hidden.width
    states = *(blocks.state(width, x.dtype) for width in (product([2, d]), d, d)), first_state(ctx, blocks)
    tensors = hidden, x, ctx.optional("Bias"), ctx.output("Gates")
    settings = direction_of(ctx), ctx.has_input("H0"), _gru_cell(ctx)
    gru_block(
        blocks.order, blocks.size, *_gru_panels(ctx, d, False), *states, *tensors, *settings, **blocks.launch
    )


@jit.kernel(ops.gru.grad)
def gru_grad(ctx: jit.Context) -> None:
    hidden, d_x, d_weight = ctx.input("Hidden"), input_grad(ctx), ctx.grad("Weight")
    blocks, d = Blocks(ctx, hidden.rows, ctx.input("Weight")), hidden.width
    both = product([2, d])
    d_state, d_through_gates = zero_state(blocks, hidden), zero_state(blocks, hidden)
    states = d_state, d_through_gates, *(blocks.state(width, d_x.dtype) for width in (both, d, d))
    previous = d_weight and ctx.temporary([hidden.rows, both], d_x.dtype)  # h, then r * h
    tensors = previous, ctx.grad("Hidden"), ctx.input("Gates"), hidden, ctx.optional("H0"), d_x
    settings = direction_of(ctx), _gru_cell(ctx)
    gru_block_grad(
        blocks.order, blocks.size, *_gru_panels(ctx, d, True), *states, *tensors, *settings, **blocks.launch
    )
    unsort_rows(blocks.order, d_state, d_through_gates, ctx.grad("H0"))
    bias_grad(ctx, d_x)
    # Weight holds the gates' matrix, and then the candidate's.
    for first, start, width, place in ((0, 0, both, 0), (d, both, d, 2)) if d_weight else ():
        state, d_part = (ctx.temporary([hidden.rows, size], d_x.dtype) for size in (d, width))
        take_columns(previous, state, first)
        take_columns(d_x, d_part, start)
        gemm(ctx, state, d_part, total := ctx.temporary([d, width], d_x.dtype), trans_x=True)
        put_rows(total.reshape(width, d), product([place, d]), d_weight.reshape(product([3, d]), d))
