"""Proves that the iterations of a `lanes` loop touch different elements. A loop without proof runs serially.

Each index is written as a polynomial in the loop's variable and in other variables. Like the compiled code,
the proof takes indices to be in bounds: so two elements differ if their rows do, or their columns.
"""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence

from miniflow.jit import tree
from miniflow.jit.polynomial import Polynomial, Term
from miniflow.jit.printer import show_expr
from miniflow.jit.tree import INT, Buffer, Expr
from miniflow.jit.views import Element


def _is_multiple(term: Term, factor: int, of: dict[Term, int]) -> bool:
    """Whether a term is a whole multiple of a polynomial of one term."""
    return len(of) == 1 and all(not factor % f and not Counter(t) - Counter(term) for t, f in of.items())


class _Proof:
    def __init__(self, loop: tree.Lanes, definitions: Mapping[Expr, Expr]) -> None:
        self.loop, self.definitions = loop, definitions
        self.inner = {statement.var for statement in tree.walk(loop.body) if hasattr(statement, "var")}
        self.unknowns: dict[tuple[str, int | None], Expr] = {}
        self.count = self.polynomial(loop.stop - loop.start, 0)

    def polynomial(self, expr: Expr, side: int) -> Polynomial:
        """`side` numbers the two accesses. A value that changes in the loop is another unknown for each."""
        if expr.op == "const" or expr is self.loop.var:
            return Polynomial.of(expr)
        if expr.op == "ramp":
            return self.polynomial(expr.args[0], side)
        if expr.op in ("add", "sub", "mul") and expr.dtype == INT:
            return getattr(operator, expr.op)(*(self.polynomial(arg, side) for arg in expr.args))
        if defined := self.definitions.get(expr):  # outside the loop, a variable may have changed since
            if expr in self.inner or not any(part.mutable for part in tree.parts_of(defined)):
                return self.polynomial(defined, side)
        changes = any(part in self.inner or part is self.loop.var for part in tree.parts_of(expr))
        key = show_expr(expr), side if changes else None
        return Polynomial.of(self.unknowns.setdefault(key, Expr("var", (), INT)))

    def apart(self, first: Expr, second: Expr) -> bool:
        """Whether these indices can be equal only within one iteration."""
        one, other = self.polynomial(first, 0), self.polynomial(second, 1)
        slope = one.slope(self.loop.var)
        if slope.unknowns or slope != other.slope(self.loop.var):
            return False
        step, gap = dict(slope.terms).get((), 0), dict((one - other).terms)
        if not step:
            return gap.keys() == {()}
        # They are equal where `step * (i - j) + gap` is 0, and i and j are less than `count` apart.
        reach = dict((self.count * slope).terms)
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
