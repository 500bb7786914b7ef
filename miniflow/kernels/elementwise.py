"""Kernels for arithmetic."""

from collections.abc import Sequence

from miniflow import jit
from miniflow.core.dtypes import FLOATS, NUMBERS
from miniflow.core.op import Op
from miniflow.jit.function import Function
from miniflow.ops import elementwise as ops


def register_elementwise(op: Op, body: Function, dtypes: Sequence[str] = FLOATS) -> None:
    """The body takes the op's inputs, and then its attributes."""

    @jit.kernel(op, dtypes)
    def kernel(ctx: jit.Context) -> None:
        body(*map(ctx.input, op.slots), *map(ctx.attr, op.attributes), out=ctx.output("Out"))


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


register_elementwise(ops.elementwise_add, add, NUMBERS)
register_elementwise(ops.elementwise_sub, subtract, NUMBERS)
register_elementwise(ops.elementwise_mul, multiply, NUMBERS)
register_elementwise(ops.elementwise_div, divide)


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
