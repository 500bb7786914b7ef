"""The parameters and the scratch of a derived body, collected while it is built."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from miniflow.jit import language
from miniflow.jit.body import Body
from miniflow.jit.builder import Builder, Region
from miniflow.jit.derive.ssa import NotDerivedError
from miniflow.jit.scratch import Bound
from miniflow.jit.tensor import MAX_LOCAL
from miniflow.jit.tree import INT, ZERO, Block, Buffer, Expr, apply, cast, rebuilt
from miniflow.jit.views import Window

Kind = Literal["before", "after", "incoming", "gradient", "saved"]


@dataclass(frozen=True)
class Source:
    """What a parameter of a derived body gets.

    `index` counts the forward body's parameters and then its results. Such an argument has contents "before"
    and "after" the forward launch; their gradients are the "gradient" to compute, and the "incoming" one.
    For "saved", it counts the tensors that the forward body fills for the derived one.
    """

    kind: Kind
    index: int


@dataclass
class MarkedBuilder(Builder):
    """Puts a mark in every name, to keep new names apart from those of the forward body."""

    mark: str = ""

    def name(self, prefix: str) -> str:
        return super().name(f"{prefix}{self.mark}")


class Interface:
    def __init__(self, body: Body, b: Builder) -> None:
        self.body, self.b = body, b
        self.parameters: dict[Source, Window | Expr] = {}
        self.scratch = dict(body.scratch)
        self.prologue: Block = []
        self.refusals: dict[Buffer, NotDerivedError] = {}  # raised only if the buffer proves to be needed
        self.indices: dict[Buffer, list[int]] = {}  # a tensor that is passed twice is one buffer
        self.sizes: dict[Expr, Bound] = {}
        for index, parameter in enumerate(body.parameters):
            if isinstance(parameter, Window):
                self.indices.setdefault(parameter.buffer, []).append(index)
                sizes = (size for size in (parameter.rows, parameter.width) if size and size.op == "var")
                self.sizes |= {size: Bound(size, True) for size in sizes}
            elif parameter and parameter.dtype == INT:
                self.sizes[parameter] = Bound(parameter, False)
        if length := body.item.get(language.length):
            self.sizes |= {
                body.item[q]: Bound(length, True)
                for q in (language.length, language.position)
                if q in body.item
            }

    def index(self, buffer: Buffer) -> int:
        """The index of the parameter that writes a buffer, or else of the first that reads it."""
        return max(self.indices[buffer], key=lambda index: self._window(index).role.writes)

    def window(self, buffer: Buffer) -> Window | None:
        return self._window(self.index(buffer)) if buffer in self.indices else None

    def _window(self, index: int) -> Window:
        return self.body.parameters[index]  # type: ignore[return-value]

    def add(self, kind: Kind, buffer: Buffer, role: type[language.View] | None = None) -> Buffer:
        """A parameter with the shape of the forward one. Without a role, it is read."""
        source, window = Source(kind, self.index(buffer)), self._window(self.index(buffer))
        if source not in self.parameters:
            reader = language.In if window.role is language.Scatter else _READER[window.role.part]
            same = kind == "before" and not window.role.writes
            new = buffer if same else Buffer(self.b.name(f"{buffer.name}_{kind}"), buffer.dtype)
            self.parameters[source] = replace(window, buffer=new, role=role or reader)
        return self.parameters[source].buffer  # type: ignore[union-attr]

    def bound(self, buffer: Buffer) -> Expr:
        """The most elements that a buffer has, in the terms of `Body.scratch`."""
        window = self.window(buffer)
        return window.size if window else self.scratch.get(buffer) or cast(buffer.size or 0, INT)

    def count(self, bound: Expr) -> Expr:
        """A bound's value in the body. As for the allocation, a negative parameter counts as 0."""
        return rebuilt(bound, lambda size: size if self.sizes[size].natural else apply("max", size, 0))

    def region(self, buffer: Buffer) -> Region:
        """All of a local or of a parameter of the derived body, as one row."""
        sizes = {p.buffer: p.size for p in self.parameters.values() if isinstance(p, Window)}
        return Region(buffer, ZERO, None, sizes.get(buffer) or self.count(self.bound(buffer)))

    def local(self, bound: Expr, dtype: str) -> Buffer:
        if bound.op == "const" and bound.value <= MAX_LOCAL:
            return self.b.local(bound.value, dtype).buffer
        self.scratch[buffer := Buffer(self.b.name("scratch"), dtype)] = bound
        return buffer

    def initialize(self, buffer: Buffer, source: Buffer | None = None) -> None:
        """Have the body start by filling a buffer with another, or with zeros."""
        b = self.b
        in_lanes, b.in_lanes = b.in_lanes, False
        with b.into(self.prologue):
            if source:
                b.copy(self.region(source), self.region(buffer))
            else:
                b.zero(self.region(buffer))
        b.in_lanes = in_lanes


_READER = {
    "own": language.In,
    "sequence": language.SeqIn,
    "siblings": language.Siblings,
    "whole": language.Shared,
}
