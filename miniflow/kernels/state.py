"""Kernels for state other than an optimizer's."""

from miniflow import jit
from miniflow.core.dtypes import DTYPES
from miniflow.jit.standard import copy
from miniflow.ops import state as ops


@jit.kernel(ops.assign, DTYPES)
def assign(ctx: jit.Context) -> None:
    copy(ctx.input("Value"), out=ctx.output("Out"))


@jit.per_element
def towards(x: float, value: float, rate: float) -> float:
    return x + rate * (value - x)


@jit.kernel(ops.moving_average)
def moving_average(ctx: jit.Context) -> None:
    towards(ctx.output("Out"), ctx.input("Value"), ctx.input("Rate").reshape(), out=ctx.output("Out"))


@jit.kernel(ops.if_training)
def if_training(ctx: jit.Context) -> None:
    ctx.alias("Out", ctx.input("Y" if ctx.is_test else "X"))
