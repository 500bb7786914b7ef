"""Ops for state other than an optimizer's. Like every update, they change the scope when the step commits."""

from miniflow.core.dtypes import DTYPES
from miniflow.core.errors import InvalidError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.basic import fill_like
from miniflow.ops.checks import broadcast, one_element, same_dtype, same_shape


@op(no_grad=True)
def assign(x: Variable, value: Variable) -> Variable:
    """Value, broadcast to X's shape, as the new value of X. The other ops of the step see the old one."""
    same_dtype(x, value, among=DTYPES)
    if tuple(dim.size for dim in broadcast(x.dims, value.dims)) != tuple(dim.size for dim in x.dims):
        raise InvalidError(f"{value!r} does not broadcast to the shape of {x!r}")
    return x.updated()


@op(no_grad=True)
def moving_average(x: Variable, value: Variable, rate: Variable) -> Variable:
    """`X + Rate * (Value - X)`, as the new value of X. Several in one step take effect in turn."""
    same_dtype(x, value, rate)
    same_shape(x, value)
    one_element(rate)
    return x.updated()


@op
def if_training(x: Variable, y: Variable) -> Variable:
    """X; in a test clone, Y."""
    same_dtype(x, y)
    return x.like(same_shape(x, y))


@if_training.grad_maker
def _(g: GradContext) -> Grads:
    zeros = fill_like(g.grad(), 0)
    sides = {"X": (g.grad(), zeros), "Y": (zeros, g.grad())}
    return {slot: if_training(*sides[slot]) for slot in g.wanted}
