"""The GRU's kernels. `cells` explains how recurrent cells run."""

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
