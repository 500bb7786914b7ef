"""The LSTM's kernels. `cells` explains how recurrent cells run."""

from miniflow import jit
from miniflow.jit import In, InOut, Out, Shared, SharedOut, lanes
from miniflow.kernels.cells import (
    Cell,
    CellSteps,
    activate,
    bias_grad,
    gate_input,
    input_grad,
    slope,
    state_before,
)
from miniflow.kernels.products import gemm
from miniflow.ops import recurrent as ops


@jit.per_row
def lstm_step(
    at: In,
    recurrent: In,
    state: Out,
    memory: InOut,
    x: Shared,
    bias: Shared,
    gates: SharedOut,
    hidden: SharedOut,
    cell: SharedOut,
    kind: Cell,
) -> None:
    t, d = at[0], len(state)
    for j in lanes(d):
        g = activate(gate_input(x.row(t), bias, j) + recurrent[j], kind.candidate)
        i = activate(gate_input(x.row(t), bias, d + j) + recurrent[d + j], kind.gate)
        f = activate(gate_input(x.row(t), bias, 2 * d + j) + recurrent[2 * d + j], kind.gate)
        o = activate(gate_input(x.row(t), bias, 3 * d + j) + recurrent[3 * d + j], kind.gate)
        gates[t, j], gates[t, d + j], gates[t, 2 * d + j], gates[t, 3 * d + j] = g, i, f, o
        cell[t, j] = memory[j] = c = f * memory[j] + i * g
        hidden[t, j] = state[j] = o * activate(c, kind.output)


@jit.per_row
def lstm_step_grad(
    at: In,
    d_state: In,
    d_memory: InOut,
    d_gates: Out,
    h0: In,
    c0: In,
    gates: Shared,
    hidden: Shared,
    cell: Shared,
    d_hidden: Shared,
    d_cell: Shared,
    d_x: SharedOut,
    previous: SharedOut,
    time: int,
    direction: int,
    kind: Cell,
) -> None:
    t, d = at[0], len(d_state)
    for j in lanes(d):
        g, i, f, o = gates[t, j], gates[t, d + j], gates[t, 2 * d + j], gates[t, 3 * d + j]
        shown, d_h = activate(cell[t, j], kind.output), d_state[j] + d_hidden[t, j]
        d_c = d_memory[j] + d_h * o * slope(shown, kind.output) + (0.0 if d_cell is None else d_cell[t, j])
        d_f = d_c * state_before(cell, c0, t, time, direction, j)
        d_x[t, j] = d_gates[j] = d_c * i * slope(g, kind.candidate)
        d_x[t, d + j] = d_gates[d + j] = d_c * g * slope(i, kind.gate)
        d_x[t, 2 * d + j] = d_gates[2 * d + j] = d_f * slope(f, kind.gate)
        d_x[t, 3 * d + j] = d_gates[3 * d + j] = d_h * shown * slope(o, kind.gate)
        d_memory[j] = d_c * f
        if previous is not None:
            previous[t, j] = state_before(hidden, h0, t, time, direction, j)


def _lstm_cell(ctx: jit.Context) -> Cell:
    return Cell(*(ctx.attr(f"{name}_activation") for name in ("gate", "candidate", "cell")))


@jit.kernel(ops.lstm)
def lstm(ctx: jit.Context) -> None:
    x, hidden = ctx.input("Input"), ctx.output("Hidden")
    steps = CellSteps(ctx, hidden)
    weight = steps.matrix(4)
    state, memory = (steps.prefix(steps.state(slot)) for slot in ("H0", "C0"))
    outputs = ctx.output("Gates"), hidden, ctx.output("Cell")
    with steps.each(*outputs) as at:
        recurrent = steps.multiply(state, weight, x.width)
        lstm_step(at, recurrent, state, memory, x, ctx.optional("Bias"), *outputs, _lstm_cell(ctx))


@jit.kernel(ops.lstm.grad)
def lstm_grad(ctx: jit.Context) -> None:
    gates, hidden, d_x = ctx.input("Gates"), ctx.input("Hidden"), input_grad(ctx)
    steps = CellSteps(ctx, hidden, backward=True)
    weight = steps.matrix(4)
    d_h0, d_c0, initial = steps.state(), steps.state(), [*map(steps.initial, ("H0", "C0"))]
    previous = ctx.grad("Weight") and ctx.temporary(hidden.dims, hidden.dtype)
    with steps.each(d_x, previous) as at:
        d_state, d_memory, d_gates = steps.prefix(d_h0), steps.prefix(d_c0), steps.temporary(gates)
        known = gates, hidden, ctx.input("Cell"), ctx.grad("Hidden"), ctx.grad("Cell")
        settings = steps.time, steps.direction, _lstm_cell(ctx)
        lstm_step_grad(at, d_state, d_memory, d_gates, *initial, *known, d_x, previous, *settings)
        steps.multiply(d_gates, weight, d_state)
    steps.put(d_h0, ctx.grad("H0"))
    steps.put(d_c0, ctx.grad("C0"))
    gemm(ctx, previous, d_x, ctx.grad("Weight"), trans_x=True)
    bias_grad(ctx, d_x)
