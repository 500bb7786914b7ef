"""What the translator knows of a view: where its elements lie, and what the body may do with them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from miniflow.core.errors import CompileError
from miniflow.jit.builder import Region
from miniflow.jit.language import InOut, View
from miniflow.jit.tree import INT, ZERO, Buffer, Expr, Tile, apply, cast


class UnwantedError(CompileError):
    """A body asks for the size or the contents of an output that was left out."""


@dataclass(frozen=True)
class Window:
    """`rows` rows and `width` columns from (`top`, `left`) on, in a buffer whose rows are `stride` long."""

    buffer: Buffer
    rows: Expr | None  # None for a single row
    width: Expr
    stride: Expr
    role: type[View] = InOut
    top: Expr = ZERO
    left: Expr = ZERO
    transposed: bool = False
    # The sizes of a row's axes, if it has whole rows of a tensor. A size that a run decides is None.
    axes: tuple[int | None, ...] | None = None

    @property
    def size(self) -> Expr:
        return self.width if self.rows is None else self.rows * self.width

    @property
    def shape(self) -> tuple[Expr, Expr]:
        shape = self.rows or cast(1, INT), self.width
        return shape[::-1] if self.transposed else shape

    @property
    def row_shape(self) -> tuple[Expr, ...]:
        if self.axes is None or len(self.axes) == 1:
            return (self.width,)
        known = math.prod(size for size in self.axes if size is not None)
        if self.axes.count(None) > bool(known):
            raise CompileError("to index a row by its axes, declare the sizes of all but one of them")
        return tuple(
            apply("div", self.width, known) if size is None else cast(size, INT) for size in self.axes
        )

    @property
    def region(self) -> Region:
        return Region(self.buffer, self.top * self.stride + self.left, self.rows, self.width)

    @property
    def tile(self) -> Tile:
        return Tile(self.buffer, self.region.offset, self.stride, self.transposed)

    def row(self, index: Expr) -> Window:
        return replace(self, top=self.top + index, rows=None)


@dataclass(frozen=True)
class Element:
    """A place in a buffer."""

    buffer: Buffer
    index: Expr
    # Its row, its column, and any indices along the row's axes. None if one index ran across several rows.
    coordinates: tuple[Expr, ...] | None
