"""Integer expressions as polynomials, so that indices can be compared however they were written."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product

from miniflow.jit.tree import INT, Expr, cast

Term = tuple[Expr, ...]  # a product of unknowns; the empty one is 1


@dataclass(frozen=True)
class Polynomial:
    terms: frozenset[tuple[Term, int]]  # each with its factor, which is not 0

    @staticmethod
    def summing(terms: Iterable[tuple[Iterable[Expr], int]]) -> Polynomial:
        total: dict[Term, int] = {}
        for unknowns, factor in terms:
            term = tuple(sorted(unknowns, key=id))
            total[term] = total.get(term, 0) + factor
        return Polynomial(frozenset(item for item in total.items() if item[1]))

    @staticmethod
    def of(expr: Expr | int, definitions: Mapping[Expr, Expr] = {}) -> Polynomial:
        """Whatever is not a constant, a sum, a difference or a product counts as an unknown."""
        expr = definitions.get(expr, expr) if isinstance(expr, Expr) else cast(expr, INT)
        if expr.op == "ramp":
            return Polynomial.of(expr.args[0], definitions)
        if expr.op in ("add", "sub", "mul"):
            return getattr(operator, expr.op)(*(Polynomial.of(arg, definitions) for arg in expr.args))
        return Polynomial.summing([((), expr.value) if expr.op == "const" else ((expr,), 1)])

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial.summing([*self.terms, *other.terms])

    def __sub__(self, other: Polynomial) -> Polynomial:
        return Polynomial.summing([*self.terms, *((term, -factor) for term, factor in other.terms)])

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial.summing((s + t, a * b) for (s, a), (t, b) in product(self.terms, other.terms))

    @property
    def unknowns(self) -> list[Expr]:
        return [unknown for term, _ in self.terms for unknown in term]

    @property
    def typical(self) -> int:
        """Its value if all unknowns are large. This only suggests an order, which is then proved."""
        return sum(factor * 2 ** (32 * len(term)) for term, factor in self.terms)

    def is_multiple_of(self, other: Polynomial) -> bool:
        """Whether it is the other times a constant, and not 0."""
        times = self.typical // (other.typical or 1)
        return times != 0 and self == other * Polynomial.of(times)

    def slope(self, var: Expr) -> Polynomial:
        """The terms with this variable, divided by it."""
        found = ((term, factor, term.index(var)) for term, factor in self.terms if var in term)
        return Polynomial.summing((term[:at] + term[at + 1 :], factor) for term, factor, at in found)
