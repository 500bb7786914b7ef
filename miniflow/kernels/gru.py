"""The GRU's kernels. `cells` explains how recurrent cells run."""

from miniflow import jit
from miniflow.core.dims import product
from miniflow.jit import In, InOut, Out, Shared, SharedOut, lanes
from miniflow.kernels.axes import take_columns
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
from miniflow.kernels.concat import put_rows
from miniflow.kernels.elementwise import add
from miniflow.kernels.products import gemm
from miniflow.ops import recurrent as ops


@jit.per_row
def gru_gates(
    at: In, recurrent: In, state: In, reset_state: Out, x: Shared, bias: Shared, gates: SharedOut, kind: Cell
) -> None:
    t, d = at[0], len(state)
    for j in lanes(d):
        gates[t, j] = activate(gate_input(x.row(t), bias, j) + recurrent[j], kind.gate)
        gates[t, d + j] = r = activate(gate_input(x.row(t), bias, d + j) + recurrent[d + j], kind.gate)
        reset_state[j] = r * state[j]


@jit.per_row
def gru_update(
    at: In,
    recurrent: In,
    state: InOut,
    x: Shared,
    bias: Shared,
    gates: SharedOut,
    hidden: SharedOut,
    kind: Cell,
) -> None:
    t, d = at[0], len(state)
    for j in lanes(d):
        u, h = gates[t, j], state[j]
        gates[t, 2 * d + j] = c = activate(
            gate_input(x.row(t), bias, 2 * d + j) + recurrent[j], kind.candidate
        )
        hidden[t, j] = state[j] = u * h + (1.0 - u) * c if kind.origin_mode else (1.0 - u) * h + u * c


@jit.per_row
def gru_update_grad(
    at: In,
    d_through_gates: In,
    d_state: InOut,
    d_candidate: Out,
    d_hidden: Shared,
    h0: In,
    gates: Shared,
    hidden: Shared,
    d_x: SharedOut,
    time: int,
    direction: int,
    kind: Cell,
) -> None:
    t, d = at[0], len(d_state)
    for j in lanes(d):
        u, c, h = gates[t, j], gates[t, 2 * d + j], state_before(hidden, h0, t, time, direction, j)
        d_h = d_state[j] + d_through_gates[j] + d_hidden[t, j]
        kept, taken, change = u if kind.origin_mode else 1.0 - u, 1.0 - u if kind.origin_mode else u, c - h
        d_x[t, j] = d_h * (-change if kind.origin_mode else change) * slope(u, kind.gate)
        d_x[t, 2 * d + j] = d_candidate[j] = d_h * taken * slope(c, kind.candidate)
        d_state[j] = d_h * kept


@jit.per_row
def gru_gates_grad(
    at: In,
    d_reset_state: In,
    d_state: InOut,
    d_gates: Out,
    previous: SharedOut,
    h0: In,
    gates: Shared,
    hidden: Shared,
    d_x: SharedOut,
    time: int,
    direction: int,
    kind: Cell,
) -> None:
    t, d = at[0], len(d_state)
    for j in lanes(d):
        r, h = gates[t, d + j], state_before(hidden, h0, t, time, direction, j)
        d_gates[j] = d_x[t, j]
        d_x[t, d + j] = d_gates[d + j] = d_reset_state[j] * h * slope(r, kind.gate)
        d_state[j] += d_reset_state[j] * r
        if previous is not None:
            previous[t, j], previous[t, d + j] = h, r * h


def _gru_cell(ctx: jit.Context) -> Cell:
    return Cell(ctx.attr("gate_activation"), ctx.attr("activation"), origin_mode=ctx.attr("origin_mode"))


@jit.kernel(ops.gru)
def gru(ctx: jit.Context) -> None:
    hidden, gates, kind = ctx.output("Hidden"), ctx.output("Gates"), _gru_cell(ctx)
    steps, d, given = CellSteps(ctx, hidden), hidden.width, (ctx.input("Input"), ctx.optional("Bias"))
    w_gates, w_candidate, state = steps.matrix(2), steps.matrix(1, skipped=2), steps.prefix(steps.state("H0"))
    with steps.each(gates, hidden) as at:
        recurrent, reset_state = steps.multiply(state, w_gates, product([2, d])), steps.temporary(hidden)
        gru_gates(at, recurrent, state, reset_state, *given, gates, kind)
        gru_update(at, steps.multiply(reset_state, w_candidate, d), state, *given, gates, hidden, kind)


@jit.kernel(ops.gru.grad)
def gru_grad(ctx: jit.Context) -> None:
    hidden, d_x, d_weight = ctx.input("Hidden"), input_grad(ctx), ctx.grad("Weight")
    steps, d, both = CellSteps(ctx, hidden, backward=True), hidden.width, product([2, hidden.width])
    w_gates, w_candidate = steps.matrix(2), steps.matrix(1, skipped=2)
    parts = steps.state(), steps.state()  # of the state's gradient: the second comes through the gates
    previous = d_weight and ctx.temporary([hidden.rows, both], d_x.dtype)  # h, then r * h
    shared = steps.initial("H0"), ctx.input("Gates"), hidden, d_x, steps.time, steps.direction, _gru_cell(ctx)
    with steps.each(d_x, previous) as at:
        d_state, d_through_gates = map(steps.prefix, parts)
        d_candidate, d_gates = steps.temporary(hidden), steps.temporary(hidden, both)
        gru_update_grad(at, d_through_gates, d_state, d_candidate, ctx.grad("Hidden"), *shared)
        gru_gates_grad(at, steps.multiply(d_candidate, w_candidate, d), d_state, d_gates, previous, *shared)
        steps.multiply(d_gates, w_gates, d_through_gates)
    add(*parts, out=(d_h0 := ctx.temporary(parts[0].dims, d_x.dtype)))
    steps.put(d_h0, ctx.grad("H0"))
    bias_grad(ctx, d_x)
    # Weight holds the gates' matrix, and then the candidate's.
    for first, start, width, place in ((0, 0, both, 0), (d, both, d, 2)) if d_weight else ():
        state, d_part = (ctx.temporary([hidden.rows, size], d_x.dtype) for size in (d, width))
        take_columns(previous, state, first)
        take_columns(d_x, d_part, start)
        gemm(ctx, state, d_part, total := ctx.temporary([d, width], d_x.dtype), trans_x=True)
        put_rows(total.reshape(width, d), product([place, d]), d_weight.reshape(product([3, d]), d))
