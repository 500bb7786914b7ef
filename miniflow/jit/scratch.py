"""`jit.local`: where scratch lives, and a bound on its size that is known before the body runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from miniflow.core.dtypes import NUMBERS
from miniflow.core.errors import CompileError
from miniflow.jit.builder import Builder
from miniflow.jit.tensor import MAX_LOCAL
from miniflow.jit.tree import BOOL, INT, ZERO, Buffer, Expr, apply, cast
from miniflow.jit.views import Window

MAX_SCRATCH = 2**24  # elements of one `local` of constant size


class Bound(NamedTuple):
    """What is known of an integer before the body runs."""

    # An upper bound, made of sums and products of constants and of the body's sizes, none of them negative.
    most: Expr | None
    natural: bool  # it is not negative


def bound_of(value: Expr, sizes: Mapping[Expr, Bound], definitions: Mapping[Expr, Expr]) -> Bound:
    """`sizes` has the bounds that need no proof."""
    if value in sizes:
        return sizes[value]
    if value in definitions:
        return bound_of(definitions[value], sizes, definitions)
    if value.op == "const":
        return Bound(cast(max(value.value, 0), INT), value.value >= 0)
    if value.op == "cast" and value.args[0].dtype == BOOL:
        return Bound(cast(1, INT), True)
    if value.dtype != INT or len(value.args) < 2:
        return Bound(None, False)
    left, right = (bound_of(arg, sizes, definitions) for arg in value.args[-2:])
    either, both = left.natural or right.natural, left.natural and right.natural
    if value.op == "min":
        known = [side.most for side in (left, right) if side.most]
        return Bound(min(known, key=lambda most: most.op != "const", default=None), both)
    if value.op in ("add", "max", "select"):
        return Bound(
            left.most and right.most and left.most + right.most, either if value.op == "max" else both
        )
    if value.op == "mul" and either:
        return Bound(left.most and right.most and left.most * right.most, both)
    if value.op in ("sub", "div", "shr") and right.natural:
        return Bound(left.most, left.natural and value.op != "sub")
    if value.op == "and" and either:
        return left if left.natural and left.most else right if right.natural else left
    return Bound(None, False)


def allocate(
    b: Builder, shape: list[Expr], dtype: Any, sizes: Mapping[Expr, Bound], scratch: dict[Buffer, Expr]
) -> Window:
    """A row or a matrix: on the stack if it is small, else in `scratch`, with the most that it can hold."""
    dtype = {None: b.real, float: b.real, int: INT, bool: BOOL}.get(dtype, dtype)
    if dtype not in (*NUMBERS, BOOL):
        raise CompileError(f"the dtype of `local` is int, float, bool or a dtype's name, not {dtype!r}")
    if b.in_lanes:
        raise CompileError("`local` cannot be inside `lanes`")
    count, extents = cast(1, INT), []
    for size in shape:
        most, natural = bound_of(size, sizes, b.definitions)
        if size.dtype != INT or not most or (size.constant or 0) < 0:
            raise CompileError(
                "`local` takes constants, the sizes of views, `length()` and integer parameters, "
                "or sums and products of them; bound any other size with `min`"
            )
        count *= most
        extents.append(b.let(size if natural else apply("max", size, ZERO)))
    if (count.constant or 0) > MAX_SCRATCH:
        raise CompileError("`local` takes constants up to 2**24 elements in all")
    if count.op == "const" and count.value <= (MAX_LOCAL if len(shape) == 1 else 16 * MAX_LOCAL):
        buffer = b.local(count.value, dtype).buffer
    else:
        scratch[buffer := Buffer(b.name("scratch"), dtype)] = count
    return Window(buffer, extents[0] if len(shape) == 2 else None, extents[-1], extents[-1])
