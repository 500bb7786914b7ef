"""Kernels that rearrange sequences."""

from miniflow import jit
from miniflow.core.dtypes import INTS, Array
from miniflow.ops import sequence_edit as ops


@jit.kernel(ops.sequence_erase, INTS)
def sequence_erase(ctx: jit.Context) -> None:
    xp, out = ctx.xp, ctx.output("Out")

    def erase(ids: Array, tokens: Array, out: Array) -> None:
        out.reshape(-1)[...] = ids[xp.isin(ids, tokens, invert=True)]

    ctx.call(erase, ctx.input("X"), ctx.constant(ctx.attr("tokens"), "int64"), out, writes=[out])
