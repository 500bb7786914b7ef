"""Proves that the iterations of a `lanes` loop touch different elements. A loop without proof runs serially.

Each index is written as a polynomial in the loop's variable and in other variables. Like the compiled code,
the proof takes indices to be in bounds: so two elements differ if their rows do, or their columns.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from typing import TypeAlias

from miniflow.jit import tree
from miniflow.jit.printer import show_expr
from miniflow.jit.tree import INT, Buffer, Expr
from miniflow.jit.views import Element

Polynomial: TypeAlias = dict[tuple[str, ...], int]  # the factor of each product of unknowns
_OWN = "'"  # marks an unknown that may have another value at each access


def _sum(first: Polynomial, second: Polynomial, sign: int = 1) -> Polynomial:
    terms = {term: first.get(term, 0) + sign * second.get(term, 0) for term in {*first, *second}}
    return {term: factor for term, factor in terms.items() if factor}


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for (left, a), (right, b) in product(first.items(), second.items()):
        total = _sum(total, {tuple(sorted(left + right)): a * b})
    return total


def _is_multiple(term: tuple[str, ...], factor: int, of: Polynomial) -> bool:
    """Whether a term is a whole multiple of a polynomial of one term."""
    return len(of) == 1 and all(not factor % f and not Counter(t) - Counter(term) for t, f in of.items())


class _Proof:
    def __init__(self, loop: tree.Lanes, definitions: Mapping[Expr, Expr]) -> None:
        self.loop, self.definitions = loop, definitions
        self.inner = {statement.var for statement in tree.walk(loop.body) if hasattr(statement, "var")}
        self.count = self.polynomial(loop.stop - loop.start, 0)

    def polynomial(self, expr: Expr, side: int) -> Polynomial:
        """`side` tells the unknowns of one access from those of the other."""
        if expr.op == "const":
            return {(): int(expr.value)} if expr.value else {}
        if expr.op == "ramp":
            return self.polynomial(expr.args[0], side)
        if expr.op in ("add", "sub", "mul") and expr.dtype == INT:
            left, right = (self.polynomial(arg, side) for arg in expr.args)
            return (
                _product(left, right)
                if expr.op == "mul"
                else _sum(left, right, 1 if expr.op == "add" else -1)
            )
        if defined := self.definitions.get(expr):  # outside the loop, a variable may have changed since
            if expr in self.inner or not any(part.mutable for part in tree.parts_of(defined)):
                return self.polynomial(defined, side)
        changes = any(part in self.inner or part is self.loop.var for part in tree.parts_of(expr))
        return {(show_expr(expr) + (_OWN * (side + 1) if changes and expr is not self.loop.var else ""),): 1}

    def apart(self, first: Expr, second: Expr) -> bool:
        """Whether these can be equal only within one iteration."""
        one, other = self.polynomial(first, 0), self.polynomial(second, 1)
        variable = (self.loop.var.value,)
        step, other_step = one.pop(variable, 0), other.pop(variable, 0)
        if step != other_step or any(variable[0] in term for term in (*one, *other)):
            return False
        gap = _sum(one, other, -1)
        if not step:
            return gap.keys() == {()}
        # They are equal where `step * (i - j) + gap` is 0, and i and j are less than `count` apart.
        reach = _product(self.count, {(): step})
        if all(_is_multiple(term, factor, reach) for term, factor in gap.items()):
            return True
        if gap.get((), 0) % step and not any(factor % step for term, factor in gap.items() if term):
            return True
        least = min(map(abs, gap.values()))
        return reach.keys() == {()} and least >= abs(reach[()]) and not any(f % least for f in gap.values())

    def collide(self, first: Element, second: Element) -> bool:
        if first.coordinates and second.coordinates:
            if any(map(self.apart, first.coordinates, second.coordinates)):
                return False
        return not self.apart(first.index, second.index)


def may_collide(
    loop: tree.Lanes,
    touched: Sequence[tuple[Element, bool]],
    definitions: Mapping[Expr, Expr],
    aliases: Mapping[Buffer, object],
) -> bool:
    """`touched` says of each access whether it writes. Buffers with the same alias may overlap."""
    proof = _Proof(loop, definitions)
    for written in (element for element, writes in touched if writes):
        for other, _ in touched:
            if other.buffer == written.buffer:
                if proof.collide(written, other):
                    return True
            elif aliases.get(other.buffer, other.buffer) == aliases.get(written.buffer, written.buffer):
                return True
    return False
