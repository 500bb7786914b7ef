"""Kernels for arithmetic. An output smaller than the inputs receives a sum, which undoes a broadcast."""

from collections.abc import Sequence

from miniflow import jit
from miniflow.core.dtypes import FLOATS, NUMBERS
from miniflow.core.op import Op
from miniflow.jit.function import Function
from miniflow.jit.standard import copy
from miniflow.ops import elementwise as ops


@jit.per_element
def add(x: float, y: float) -> float:
    return x + y


@jit.per_element
def subtract(x: float, y: float) -> float:
    return x - y


@jit.per_element
def multiply(x: float, y: float) -> float:
    return x * y


@jit.per_element
def divide(x: float, y: float) -> float:
    return x / y


def register_binary(op: Op, body: Function, dtypes: Sequence[str]) -> None:
    jit.kernel(op, dtypes)(lambda ctx: body(ctx.input("X"), ctx.input("Y"), out=ctx.output("Out")))


register_binary(ops.elementwise_add, add, NUMBERS)
register_binary(ops.elementwise_sub, subtract, NUMBERS)
register_binary(ops.elementwise_mul, multiply, NUMBERS)
register_binary(ops.elementwise_div, divide, FLOATS)


def pass_gradient(ctx: jit.Context, slot: str) -> None:
    """Give a slot the output's gradient, summed over the axes along which the slot was broadcast."""
    d_out, d_x = ctx.grad("Out"), ctx.grad(slot)
    if d_x and d_x.dims == d_out.dims:
        ctx.alias(f"{slot}@GRAD", d_out)
    else:
        copy(d_out, out=d_x)


@jit.kernel(ops.elementwise_add.grad)
def add_grad(ctx: jit.Context) -> None:
    pass_gradient(ctx, "X")
    pass_gradient(ctx, "Y")


@jit.kernel(ops.elementwise_sub.grad)
def subtract_grad(ctx: jit.Context) -> None:
    pass_gradient(ctx, "X")
    multiply(ctx.grad("Out"), -1.0, out=ctx.grad("Y"))


@jit.kernel(ops.elementwise_mul.grad)
def multiply_grad(ctx: jit.Context) -> None:
    multiply(ctx.grad("Out"), ctx.input("Y"), out=ctx.grad("X"))
    multiply(ctx.grad("Out"), ctx.input("X"), out=ctx.grad("Y"))


@jit.per_element
def divisor_grad(d_out: float, out: float, y: float) -> float:
    return -d_out * out / y


@jit.kernel(ops.elementwise_div.grad)
def divide_grad(ctx: jit.Context) -> None:
    divide(ctx.grad("Out"), ctx.input("Y"), out=ctx.grad("X"))
    divisor_grad(ctx.grad("Out"), ctx.input("Out"), ctx.input("Y"), out=ctx.grad("Y"))


@jit.per_element
def affine(x: float, scale: float, bias: float, bias_after_scale: bool) -> float:
    return x * scale + bias if bias_after_scale else (x + bias) * scale


def scaled_rows(ctx: jit.Context, rows: jit.SparseRows, factor: float | jit.Tensor) -> jit.SparseRows:
    parts = [(ids, ctx.temporary(values.dims, values.dtype)) for ids, values in rows.parts]
    for (_, values), (_, scaled) in zip(rows.parts, parts, strict=True):
        multiply(values, factor, out=scaled)
    return jit.SparseRows(tuple(parts), rows.distinct)


@jit.kernel(ops.scale)
def scale(ctx: jit.Context) -> None:
    x, out, factor, bias = ctx.input("X"), ctx.output("Out"), ctx.attr("scale"), ctx.attr("bias")
    if bias:
        affine(x, factor, bias, ctx.attr("bias_after_scale"), out=out)
    elif rows := ctx.sparse(x):
        ctx.set_sparse(out, scaled_rows(ctx, rows, factor))
    else:
        multiply(x, factor, out=out)
