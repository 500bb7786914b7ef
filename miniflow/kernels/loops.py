"""The kernel of `scan`. It declares its step's operations between the two ends of a loop."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from miniflow import jit
from miniflow.core.dims import Dim
from miniflow.core.dtypes import DTYPES
from miniflow.core.program import flatten
from miniflow.core.variable import Variable
from miniflow.jit import Out, Shared, row
from miniflow.jit.standard import copy
from miniflow.kernels.concat import put
from miniflow.kernels.random import random_word
from miniflow.kernels.steps import Steps, put_row, take_row
from miniflow.ops import loops as ops


@jit.per_element
def seed_of_step(seed: int, time: int) -> int:
    return random_word(seed, 2 * time) << 30 ^ random_word(seed, 2 * time + 1)


def slot(ctx: jit.Context, name: str) -> list[jit.Tensor]:
    """The inputs in a slot that may be absent."""
    return ctx.inputs(name) if ctx.has_input(name) else []


def seeds_at(ctx: jit.Context, time: Dim) -> list[jit.Tensor]:
    """The seeds for the step's random ops, which differ at each `time`."""
    seeds = [ctx.temporary(seed.dims, seed.dtype) for seed in slot(ctx, "Seed")]
    for given, seed in zip(slot(ctx, "Seed"), seeds, strict=True):
        seed_of_step(given, time, out=seed)
    return seeds


def declare_step(
    ctx: jit.Context,
    step: ops.Step,
    tensors: dict[Variable, jit.Tensor],
    wanted: Iterable[Variable],
    before: Callable[[Variable], None] = lambda _: None,
    after: Callable[[Variable], None] = lambda _: None,
) -> None:
    """Declare the operations that compute `wanted`.

    `before` is called on each input of an operation before it is declared, and `after` on each output.
    """
    operations, reached = step.program.needed(wanted)
    sized_by = {source for dim in reached if isinstance(dim, Dim) for source in dim.sources}
    for variable in step.program.feeds:
        if variable in sized_by:  # a size depends on it, though no operation may read it
            before(variable)
    for operation in operations:
        for variable in flatten(operation.inputs):
            before(variable)
        ctx.recorder.inline(operation, tensors, reached)
        for variable in flatten(operation.outputs):
            after(variable)


@jit.kernel(ops.scan, DTYPES)
def scan(ctx: jit.Context) -> None:
    body, xs = ctx.attr("step"), ctx.inputs("X")
    depths = [*ctx.attr("init_depths"), *ctx.attr("outer_depths")]
    rows = max((x.rows for x in xs), key=lambda dim: dim.ragged)
    steps, count = Steps(ctx, rows, ctx.attr("reverse"), ctx.attr("backward")), len(slot(ctx, "Init"))
    held = []  # the states and the outer values, in the loop's order
    for index, (given, depth) in enumerate(zip(slot(ctx, "Init") + slot(ctx, "Outer"), depths, strict=True)):
        if depth is not None:
            held.append(steps.take(given, depth))
        else:  # all sequences share it; the loop overwrites a state, so that needs a copy
            held.append(_copied(ctx, given) if index < count else given)
    seen = [t if depth is None else steps.prefix(t, depth) for t, depth in zip(held, depths, strict=True)]

    step = ops.Step(steps.count, lambda own, depth: steps.level(steps.indices(own, depth).rows, depth))
    values = step.call(body, ops.scan_inputs(ctx.operation.inputs, ctx.operation.attrs))
    inputs, results = ([values[name] for name in names] for names in (body.inputs, body.results))
    unread = dict(zip(inputs[count:], xs, strict=False))
    slots: dict[Variable, list[str]] = defaultdict(list)
    for index, result in enumerate(results[count:]):
        slots[result].append(f"Out{index}")
    for name in ctx.operation.inference.side_outputs:
        slots[values[name.removeprefix("Saved.")]].append(name)

    with steps.each(*(ctx.output(name) for names in slots.values() for name in names)) as at:
        others = inputs[:count] + inputs[count + len(xs) :]
        tensors = dict(zip(others, seen + seeds_at(ctx, steps.time), strict=True))
        stacked: dict[jit.Tensor, jit.Tensor] = {}

        # Rows are read just before their first use and written just after, while they are in registers.
        def read(variable: Variable) -> None:
            if x := unread.pop(variable, None):
                tensors[variable] = steps.temporary(x)
                take_row(at, x, tensors[variable], steps.onward)

        def write(variable: Variable) -> None:
            for name in slots.pop(variable, ()):
                read(variable)
                if (value := tensors[variable]) in stacked:
                    ctx.alias(name, stacked[value])
                else:
                    put_row(at, value, stacked.setdefault(value, ctx.output(name)), steps.onward)

        for variable in inputs:
            write(variable)
        declare_step(ctx, step, tensors, [*results, *slots], read, write)
        for result in results[:count]:
            read(result)
        _carry(ctx, [tensors[result] for result in results[:count]], seen[:count])

    for index, (state, depth) in enumerate(zip(held[:count], depths, strict=False)):
        if depth is None:
            ctx.alias(f"Final{index}", state)
        else:
            steps.put(state, ctx.output(f"Final{index}"), depth)


def _copied(ctx: jit.Context, tensor: jit.Tensor) -> jit.Tensor:
    copy(tensor, out=(duplicate := ctx.temporary(tensor.dims, tensor.dtype)))
    return duplicate


def _carry(ctx: jit.Context, values: list[jit.Tensor], states: Sequence[jit.Tensor]) -> None:
    """Give the states their next values. A value that is an earlier state is copied before that changes."""
    for index, value in enumerate(values):
        if any(value.storage is state.storage for state in states[:index]):
            values[index] = _copied(ctx, value)
    for value, state in zip(values, states, strict=True):
        if value.storage is not state.storage:
            copy(value, out=state)


@jit.per_row
def own_or_only_row(x: Shared, out: Out) -> None:
    put(x.row(row() if len(x) > 1 else 0), 0, out)


@jit.kernel(ops.broadcast_rows, DTYPES)
def broadcast_rows(ctx: jit.Context) -> None:
    if ops.may_be_one_row(ctx.operation.inputs["X"]):
        own_or_only_row(ctx.input("X"), ctx.output("Out"))
    else:
        ctx.alias("Out", ctx.input("X"))


def _is_one(rows: int) -> int:
    return rows == 1


@jit.kernel(ops.broadcast_rows.grad)
def broadcast_rows_grad(ctx: jit.Context) -> None:
    d_out, d_x = ctx.grad("Out"), ctx.grad("X")
    if not ops.may_be_one_row(ctx.operation.outputs["X@GRAD"]):
        ctx.alias("X@GRAD", d_out)
    elif d_x.rows.size == 1:
        copy(d_out, out=d_x)
    else:
        single = d_x.rows.derive(_is_one, d_x.rows)
        copy(d_out, out=d_x.reshape(1, *d_out.dims[1:]), when=single)
        copy(d_out, out=d_x.reshape(*d_out.dims), unless=single)
