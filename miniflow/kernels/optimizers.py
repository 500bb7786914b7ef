"""Kernels for parameter updates. Their outputs arrive holding the old state, and change in place.

An optimizer is a rule from a gradient and up to two moments to a direction and new moments. The loops
round it, for dense and sparse gradients, are shared. Attributes are compiled in, as `attrs`.
"""

from functools import partial
from math import inf, sqrt
from types import SimpleNamespace
from typing import Any

import numpy as np

from miniflow import jit
from miniflow.core.dtypes import INTS
from miniflow.core.op import Op
from miniflow.jit import In, InOut, Scatter, Shared, SharedOut, finfo, lanes, prefetch, row
from miniflow.jit.language import LOOKAHEAD
from miniflow.jit.standard import copy
from miniflow.jit.tensor import WIDE
from miniflow.kernels.lookup import is_new, merged
from miniflow.ops import optimizers as ops


@jit.helper
def flushed(x: float) -> float:
    """A decaying moment would otherwise stay subnormal for ever, which is slow on many CPUs."""
    return 0.0 if abs(x) < finfo().tiny else x


@jit.helper
def sgd_rule(g: float, m: None, v: None, powers: Any, attrs: Any) -> Any:
    return g, 0.0, 0.0


@jit.helper
def momentum_rule(g: float, m: float, v: None, powers: Any, attrs: Any) -> Any:
    velocity = flushed(attrs.mu * m + g)
    return g + attrs.mu * velocity if attrs.use_nesterov else velocity, velocity, 0.0


@jit.helper
def adagrad_rule(g: float, m: float, v: None, powers: Any, attrs: Any) -> Any:
    squares = m + g * g
    return g / (sqrt(squares) + max(attrs.epsilon, finfo().tiny)), squares, 0.0


@jit.helper
def adam_rule(g: float, m: float, v: float, powers: Any, attrs: Any) -> Any:
    beta1, beta2, root = attrs.beta1, attrs.beta2, sqrt(1.0 - powers[1])
    mean, squares = flushed(beta1 * m + (1.0 - beta1) * g), flushed(beta2 * v + (1.0 - beta2) * g * g)
    epsilon = max(attrs.epsilon * root, finfo().tiny)
    return mean / (sqrt(squares) + epsilon) * (root / (1.0 - powers[0])), mean, squares


@jit.per_element
def step(
    p: float, g: float, m: float, v: float, rate: float, power1: float, power2: float, attrs: Any
) -> Any:
    """The new parameter and moments."""
    decay = attrs.weight_decay
    decaying = p if abs(p) < inf else 0.0  # an infinity, such as a CRF's forbidden move, stays as it is
    direction, first, second = attrs.rule(
        g + decay * decaying if decay and not attrs.decoupled else g, m, v, (power1, power2), attrs
    )
    change = direction + decay * decaying if decay and attrs.decoupled else direction
    return p - rate * change, first, second


@jit.per_element
def step_if(
    due: bool, p: float, g: float, m: float, v: float, rate: float, power1: float, power2: float, attrs: Any
) -> Any:
    new_p, new_m, new_v = step(p, g, m, v, rate, power1, power2, attrs)
    return new_p if due else p, new_m if m is None or due else m, new_v if v is None or due else v


@jit.helper
def at(view: Any, index: int) -> Any:
    return None if view is None else view[index]


@jit.helper
def row_at(view: Any, index: int) -> Any:
    return None if view is None else view.row(index)


@jit.helper
def step_row(p: InOut, g: Any, m: InOut, v: InOut, numbers: Any, attrs: Any) -> None:
    rate, power1, power2 = at(numbers[0], 0), at(numbers[1], 0), at(numbers[2], 0)
    for j in lanes(len(p)):
        p[j], m[j], v[j] = step(
            p[j], 0.0 if g is None else g[j], at(m, j), at(v, j), rate, power1, power2, attrs
        )


@jit.per_row
def step_listed_rows(
    ids: Shared,
    g: In,
    p: SharedOut,
    m: SharedOut,
    v: SharedOut,
    rate: Shared,
    power1: Shared,
    power2: Shared,
    attrs: Any,
) -> None:
    """Update only the rows that the sparse gradient has."""
    id, ahead = ids[row()], ids[min(row() + LOOKAHEAD, len(ids) - 1)]
    for table in p, m, v:
        prefetch(table, ahead)
    if is_new(ids):
        step_row(p.row(id), g, row_at(m, id), row_at(v, id), (rate, power1, power2), attrs)


@jit.per_row
def note_places(ids: Shared, places: SharedOut) -> None:
    """For each row of the table that the sparse gradient has, note where it has it."""
    if is_new(ids):
        places[ids[row()]] = row()


@jit.helper
def is_moving(m: InOut, v: InOut) -> bool:
    total = 0.0
    for j in lanes(len(m)):
        total += abs(m[j]) + (0.0 if v is None else v[j])
    return total != 0.0


@jit.per_row
def step_all_rows(
    place: In,
    sums: Shared,
    p: InOut,
    m: InOut,
    v: InOut,
    rate: Shared,
    power1: Shared,
    power2: Shared,
    attrs: Any,
) -> None:
    """One pass over the table, with no dense gradient. A row whose moments are all zero is left as it is."""
    if place[0] >= 0:
        step_row(p, sums.row(place[0]), m, v, (rate, power1, power2), attrs)
    elif attrs.weight_decay or is_moving(m, v):
        step_row(p, None, m, v, (rate, power1, power2), attrs)


@jit.per_row
def sgd_rows(grad: In, rate: Shared, param: Scatter) -> None:
    factor = -rate[0]
    for j in lanes(len(grad)):
        param[j] += factor * grad[j]


@jit.per_row
def sgd_unique_rows(ids: Shared, grad: In, rate: Shared, param: SharedOut) -> None:
    """No id occurs twice, so the rows need not be sorted first."""
    prefetch(param, ids[min(row() + LOOKAHEAD, len(ids) - 1)])
    factor, target = -rate[0], param.row(ids[row()])
    for j in lanes(len(grad)):
        target[j] += factor * grad[j]


def _condition(ctx: jit.Context) -> jit.Tensor | None:
    return ctx.input("When").reshape() if ctx.has_input("When") else None


def update(ctx: jit.Context, op: Op, rule: Any, *moments: str, has_momentum: bool = False) -> None:
    """Declare an update. With `has_momentum`, the rule moves a row even when its gradient is zero."""
    param, grad = ctx.output("ParamOut"), ctx.input("Grad")
    attrs = SimpleNamespace(rule=rule, decoupled=False)
    for name in op.attributes:
        value = ctx.attr(name)  # rounded as Adam's powers are, or its bias corrections would not match
        setattr(attrs, name, np.array(value, param.dtype).item() if isinstance(value, float) else value)
    m, v, *_ = *map(ctx.output, moments), None, None
    given = map(ctx.optional, ("LearningRate", "Beta1Pow", "Beta2Pow"))
    numbers = [number and number.reshape() for number in given]
    rows, due = ctx.sparse(grad), _condition(ctx)
    moves_all_rows = not attrs.lazy and (has_momentum or attrs.weight_decay)
    if due or not rows or (moves_all_rows and param.narrow):
        # Flatten rows that end in a partial vector, since its masked store would stall the next row's load.
        dims = [param.size] if (param.width.size or 0) % WIDE else param.dims
        p, g, first, second = (tensor and tensor.reshape(*dims) for tensor in (param, grad, m, v))
        (partial(step_if, due) if due else step)(p, g, first, second, *numbers, attrs, out=(p, first, second))
    elif moves_all_rows:
        ids, sums = merged(ctx, rows, param)
        copy(-1, out=(places := ctx.temporary([param.rows], "int32")))
        note_places(ids, places, over=ids.rows)
        step_all_rows(places, sums, param, m, v, *numbers, attrs)
    elif rule is sgd_rule and not attrs.weight_decay:  # it is linear, so repeated ids need no merging
        for ids, values in rows.parts:
            if ids in rows.without_repeats:
                sgd_unique_rows(ids, values, numbers[0], param)
            else:
                sgd_rows(values, numbers[0], param, ids=ids)
    else:
        step_listed_rows(*merged(ctx, rows, param), param, m, v, *numbers, attrs)


@jit.kernel(ops.sgd)
def sgd(ctx: jit.Context) -> None:
    update(ctx, ops.sgd, sgd_rule)


@jit.kernel(ops.momentum)
def momentum(ctx: jit.Context) -> None:
    update(ctx, ops.momentum, momentum_rule, "VelocityOut", has_momentum=True)


@jit.kernel(ops.adagrad)
def adagrad(ctx: jit.Context) -> None:
    update(ctx, ops.adagrad, adagrad_rule, "MomentOut")


@jit.per_element
def next_power(power: float, beta: float, due: bool | None) -> float:
    return power * beta if due is None or due else power


@jit.kernel(ops.adam)
def adam(ctx: jit.Context) -> None:
    update(ctx, ops.adam, adam_rule, "Moment1Out", "Moment2Out", has_momentum=True)
    for slot, beta in (("Beta1PowOut", "beta1"), ("Beta2PowOut", "beta2")):
        next_power(ctx.output(slot), ctx.attr(beta), _condition(ctx), out=ctx.output(slot))


@jit.per_element
def successor(count: int, due: bool | None) -> int:
    return count + 1 if due is None or due else count


@jit.kernel(ops.increment, INTS)
def increment(ctx: jit.Context) -> None:
    successor(ctx.output("Out"), _condition(ctx), out=ctx.output("Out"))
