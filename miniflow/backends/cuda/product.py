"""The sizes of the tiles in which a team computes a `dot`. The code is in `product.cuh`.

They follow from the most rows and columns that the product can have.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from miniflow.jit import tree
from miniflow.jit.tree import Expr

MAX_ROWS, MAX_COLUMNS = 128, 256  # of a tile
UNBOUNDED = 64  # rows or columns of a tile, where the product may have any number
MAX_TALL = 8  # rows that a thread keeps in registers, 16 bytes of each
DEEP, MAX_PARTS = 128, 8  # from this depth on, a small tile is worth splitting among so many parts of a team
MAX_STAGE = 18_000  # bytes of shared memory for the operands' slices
MAX_CHOICES = 8  # minima and maxima that a bound looks into


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int  # of a slice
    tall: int  # a thread's rows
    wide: int  # and its columns
    parts: int  # of the team, that share out a slice's depth
    single: bool  # whether one tile always covers the product
    itemsize: int

    @property
    def stage_bytes(self) -> int:
        slices = self.depth * ((self.rows + self.columns) * self.itemsize + 2 * 16)
        return max(slices, self.parts * self.rows * self.columns * self.itemsize * (self.parts > 1))


def tilings(block: tree.Block, team: int) -> dict[int, Tiling]:
    """For each `dot`, by its id."""
    statements = [*tree.walk(block)]
    if not (dots := [statement for statement in statements if isinstance(statement, tree.Dot)]):
        return {}
    assigns = [s for s in statements if isinstance(s, tree.Assign) and s.var.dtype == tree.INT]
    lets = {
        s.var: s.value for s in assigns if not any(part.mutable for part in tree.parts_of(s.var, s.value))
    }
    return {id(dot): _tiling(dot, team, lets) for dot in dots}


def stage_bytes(tilings: Mapping[int, Tiling]) -> int:
    """A kernel's products take turns in one piece of shared memory."""
    return max((tiling.stage_bytes for tiling in tilings.values()), default=0)


def _extent(bound: float, most: int) -> int:
    return min(UNBOUNDED if bound == math.inf else 1 << max(int(bound) - 1, 0).bit_length(), most)


def _tiling(dot: tree.Dot, team: int, lets: Mapping[Expr, Expr]) -> Tiling:
    assert team > 32, "a product needs a thread block to itself"
    most_rows, most_columns, most_depth = (upper_bound(n, lets) for n in (dot.rows, dot.columns, dot.depth))
    rows, columns = _extent(most_rows, MAX_ROWS), _extent(most_columns, MAX_COLUMNS)
    itemsize = np.dtype(dot.out.buffer.dtype).itemsize
    vector = 16 // itemsize
    while rows * columns > team * MAX_TALL * vector:
        rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
    spare = team * min(rows, 2) * vector // (rows * columns)  # parts, if each thread held two vectors
    parts = min(max(spare, 1), MAX_PARTS) if DEEP <= most_depth < math.inf else 1
    columns = max(columns, team // parts // rows)
    each, single = rows * columns * parts // team, most_rows <= rows and most_columns <= columns
    wide = max(min(1 << each.bit_length() // 2, vector, columns), each // rows)
    depths = [depth for depth in (32, 16, 8) if depth <= max(_extent(most_depth, 32), 8)]
    choices = (Tiling(rows, columns, depth, each // wide, wide, parts, single, itemsize) for depth in depths)
    return next(tiling for tiling in choices if tiling.stage_bytes <= MAX_STAGE or tiling.depth == 8)


def upper_bound(size: Expr, lets: Mapping[Expr, Expr]) -> float:
    """Infinity if none is found. The terms of a sum may cancel, as in `min(first + 16, n) - first`."""

    def add(terms: Counter[Expr | None], expr: Expr, factor: int) -> Counter[Expr | None]:
        """`terms` has the factor of each unknown, and under None a constant."""
        if expr in lets:
            add(terms, lets[expr], factor)
        elif expr.op in ("add", "sub"):
            add(add(terms, expr.args[0], factor), expr.args[1], factor if expr.op == "add" else -factor)
        elif expr.op == "mul" and expr.args[1].op == "const":
            add(terms, expr.args[0], factor * expr.args[1].value)
        elif expr.op == "const":
            terms[None] += factor * expr.value
        else:
            terms[expr] += factor
        return terms

    def bound(terms: Counter[Expr | None], budget: int) -> float:
        unknowns = [expr for expr, factor in terms.items() if expr and factor]
        choices = [expr for expr in unknowns if expr.op in ("min", "max")]
        if not (choices and budget):
            return math.inf if unknowns else terms[None]
        # Where both arguments must be bounded, split first: the other choices may then suit each case.
        choice = min(choices, key=lambda expr: (expr.op == "min") == (terms[expr] > 0))
        factor = terms.pop(choice)
        cases = [bound(add(terms.copy(), arg, factor), budget - 1) for arg in choice.args]
        return min(cases) if (choice.op == "min") == (factor > 0) else max(cases)

    return bound(add(Counter(), size, 1), MAX_CHOICES)
