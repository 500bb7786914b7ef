"""Kernels for recurrent cells.

A step of time is a matrix product and a gate body, over the sequences still alive. Only the current state
is held in sorted order: the bodies read and write every other tensor at its own rows, so nothing is permuted.
The weights' gradients are single products, after the loop.
"""

from miniflow import jit
from miniflow.core.dims import Dim, product
from miniflow.core.dtypes import Array
from miniflow.jit import In, InOut, Out, Shared, SharedOut, lanes
from miniflow.jit.stepping import Time
from miniflow.kernels.cells import (
    Cell,
    activate,
    bias_grad,
    direction_of,
    first_state,
    gate_input,
    input_grad,
    matrix_of_weight,
    row_at,
    slope,
    state_before,
    unsort_rows,
    zero_state,
)
from miniflow.kernels.linalg import gemm
from miniflow.ops import recurrent as ops


@jit.per_row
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


@jit.per_row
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


def _lstm_cell(ctx: jit.Context) -> Cell:
    return Cell(*(ctx.attr(f"{name}_activation") for name in ("gate", "candidate", "cell")))


@jit.kernel(ops.lstm)
def lstm(ctx: jit.Context) -> None:
    x, has_h0 = ctx.input("Input"), ctx.has_input("H0")
    time = Time(ctx, x.rows)
    state, recurrent = first_state(ctx, time), time.state(x.width, x.dtype)
    tensors = x, *map(ctx.optional, ("Bias", "C0", "Gates", "Hidden", "Cell"))
    with time.loop():
        time.matmul(state, ctx.input("Weight"), recurrent, at_start=has_h0)
        settings = time.step, direction_of(ctx), has_h0, _lstm_cell(ctx)
        lstm_step(time.order, recurrent, state, *tensors, *settings, over=time.alive)


@jit.kernel(ops.lstm.grad)
def lstm_grad(ctx: jit.Context) -> None:
    gates, hidden, d_x = ctx.input("Gates"), ctx.input("Hidden"), input_grad(ctx)
    time = Time(ctx, gates.rows)
    d_state, d_memory, d_gates = (
        zero_state(time, hidden),
        zero_state(time, hidden),
        time.state(d_x.width, d_x.dtype),
    )
    weight = matrix_of_weight(ctx, 0, hidden.width, gates.width, transposed=True)
    previous = ctx.grad("Weight") and ctx.temporary(hidden.dims, hidden.dtype)
    tensors = gates, hidden, *map(ctx.optional, ("Cell", "H0", "C0")), *map(ctx.grad, ("Hidden", "Cell"))
    with time.loop(backwards=True):
        rest = d_x, previous, time.step, direction_of(ctx), _lstm_cell(ctx)
        lstm_step_grad(time.order, d_state, d_memory, d_gates, *tensors, *rest, over=time.alive)
        time.matmul(d_gates, weight, d_state, at_start=bool(ctx.grad("H0")))
    unsort_rows(time.order, d_state, None, ctx.grad("H0"))
    unsort_rows(time.order, d_memory, None, ctx.grad("C0"))
    gemm(ctx, previous, d_x, ctx.grad("Weight"), trans_x=True)
    bias_grad(ctx, d_x)


@jit.per_row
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


@jit.per_row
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


@jit.per_row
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


@jit.per_row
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


def _gru_cell(ctx: jit.Context) -> Cell:
    return Cell(ctx.attr("gate_activation"), ctx.attr("activation"), origin_mode=ctx.attr("origin_mode"))


def _gru_matrices(ctx: jit.Context, d: Dim, transposed: bool) -> tuple[jit.Tensor, jit.Tensor]:
    return matrix_of_weight(ctx, 0, d, product([2, d]), transposed), matrix_of_weight(
        ctx, product([2, d, d]), d, d, transposed
    )


@jit.kernel(ops.gru)
def gru(ctx: jit.Context) -> None:
    x, hidden, has_h0 = ctx.input("Input"), ctx.output("Hidden"), ctx.has_input("H0")
    time, d = Time(ctx, x.rows), hidden.width
    w_gates, w_candidate = _gru_matrices(ctx, d, transposed=False)
    state = first_state(ctx, time)
    for_gates, reset_state, for_candidate = (time.state(width, x.dtype) for width in (w_gates.width, d, d))
    tensors = time.order, x, ctx.optional("Bias"), ctx.output("Gates")
    common = *tensors, time.step, direction_of(ctx), has_h0, _gru_cell(ctx)
    with time.loop():
        time.matmul(state, w_gates, for_gates, at_start=has_h0)
        gru_gates(for_gates, state, reset_state, *common, over=time.alive)
        time.matmul(reset_state, w_candidate, for_candidate, at_start=has_h0)
        gru_update(for_candidate, state, hidden, *common, over=time.alive)


@jit.kernel(ops.gru.grad)
def gru_grad(ctx: jit.Context) -> None:
    hidden, d_x, d_weight, xp = ctx.input("Hidden"), input_grad(ctx), ctx.grad("Weight"), ctx.xp
    time, d = Time(ctx, hidden.rows), hidden.width
    w_gates, w_candidate = _gru_matrices(ctx, d, transposed=True)
    d_state, d_through_gates = zero_state(time, hidden), zero_state(time, hidden)
    d_gates, d_reset_state, d_candidate = (time.state(width, d_x.dtype) for width in (w_gates.rows, d, d))
    previous = d_weight and ctx.temporary([hidden.rows, w_gates.rows], d_x.dtype)  # h, then r * h
    tensors = time.order, ctx.input("Gates"), hidden, ctx.optional("H0"), d_x
    common = *tensors, time.step, direction_of(ctx), _gru_cell(ctx)
    with time.loop(backwards=True):
        gru_update_grad(d_through_gates, d_state, d_candidate, ctx.grad("Hidden"), *common, over=time.alive)
        time.matmul(d_candidate, w_candidate, d_reset_state, at_start=ctx.has_input("H0"))
        gru_gates_grad(d_reset_state, d_state, d_gates, previous, *common, over=time.alive)
        time.matmul(d_gates, w_gates, d_through_gates, at_start=bool(ctx.grad("H0")))
    unsort_rows(time.order, d_state, d_through_gates, ctx.grad("H0"))

    def weight_grad(previous: Array, d_x: Array, d_weight: Array) -> None:
        d, flat = len(d_weight), d_weight.reshape(-1)
        xp.matmul(previous[:, :d].T, d_x[:, : 2 * d], out=flat[: 2 * d * d].reshape(d, 2 * d))
        xp.matmul(previous[:, d:].T, d_x[:, 2 * d :], out=flat[2 * d * d :].reshape(d, d))

    ctx.call(weight_grad, previous, d_x, d_weight, writes=[d_weight], harmless=True)
    bias_grad(ctx, d_x)
