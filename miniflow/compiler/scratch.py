"""The size of a body's scratch, in terms of its launch's dimensions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from miniflow.compiler.nodes import Launch, Number, Operand
from miniflow.core.dims import ONE, Dim, as_dim, product
from miniflow.jit.tree import Expr
from miniflow.jit.views import Window


@dataclass(frozen=True)
class Term:
    """A size that all items share, times the length of the current sequence in each of some ragged rows."""

    factor: Dim
    lengths: tuple[Dim, ...] = ()


def terms_of(launch: Launch, size: Expr, block_rows: Dim) -> list[Term]:
    """A value of `launch.body.scratch`, as a sum. No block has more than `block_rows` rows."""
    known = {var: Term(ONE, (launch.rows,)) for var in launch.body.item.values() if var.value == "length"}
    for parameter, given in zip(launch.body.parameters, launch.arguments, strict=True):
        if isinstance(parameter, Window) and isinstance(given, Operand):
            known[parameter.width] = Term(given.tensor.width)
            if parameter.rows:
                known[parameter.rows] = _rows_of(launch, given, block_rows)
        elif isinstance(parameter, Expr) and isinstance(given, Number):
            if isinstance(given.value, Dim) or given.value < 0:  # the launch made any other size a Dim
                known[parameter] = Term(given.value if isinstance(given.value, Dim) else as_dim(0))

    def expand(size: Expr) -> list[Term]:
        if not size.args:
            return [Term(as_dim(size.value)) if size.op == "const" else known[size]]
        left, right = map(expand, size.args)
        if size.op != "mul":  # a sum is no less than a maximum
            return left + right
        return [Term(product([a.factor, b.factor]), a.lengths + b.lengths) for a in left for b in right]

    return expand(size)


def _rows_of(launch: Launch, operand: Operand, block_rows: Dim) -> Term:
    rows = operand.tensor.rows
    if operand.role.part == "whole":
        return Term(rows)
    if launch.kind == "block":
        return Term(product([block_rows, launch.repeat]))
    return Term(ONE, (rows if rows.ragged else launch.rows,))


def largest(terms: Iterable[Term]) -> Dim:
    """The most that any one item needs."""
    return total(product([term.factor, *(rows.longest for rows in term.lengths)]) for term in terms)


def total(sizes: Iterable[Dim]) -> Dim:
    return reduce(_plus, sizes)


def _plus(first: Dim, second: Dim) -> Dim:
    if first.size is None or second.size is None:
        return (first if first.size is None else second).derive(_add, first, second)
    return as_dim(first.size + second.size)


def _add(first: int, second: int) -> int:
    return first + second
