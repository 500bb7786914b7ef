"""A routine's parameters: the sizes, addresses and numbers that it takes from the frame."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from miniflow.compiler.nodes import FirstFailure, Launch, Number, Source
from miniflow.core.dims import Dim, OffsetsOf
from miniflow.jit.body import Body, NumberType, ViewType, simplified, translate
from miniflow.jit.builder import Builder, Region
from miniflow.jit.function import Function
from miniflow.jit.inlining import inline
from miniflow.jit.language import Shared
from miniflow.jit.tensor import MAX_LOCAL, Storage, Tensor
from miniflow.jit.tree import INT, ZERO, Buffer, Expr, Value, apply, cast


@cache
def _helper_body(function: Function, types: tuple[ViewType | NumberType, ...]) -> Body:
    return simplified(translate(function, types))


class Symbols:
    def __init__(self, real: str) -> None:
        self.builder = Builder(real)
        self.parameters: dict[Source, Any] = {}  # a variable or a buffer for each source
        self.temporaries: list[Storage] = []  # that only this routine uses
        self.failures: list[tuple[int, str]] = []

    def _parameter(self, source: Source, dtype: str) -> Any:
        if source not in self.parameters:
            b, pointer = self.builder, isinstance(source, Storage | OffsetsOf)
            self.parameters[source] = Buffer(b.name("p"), dtype) if pointer else b.var(dtype)
        return self.parameters[source]

    def failure_code(self, launch: int, message: str) -> Expr:
        self.failures.append((launch, message))
        return self._parameter(FirstFailure(), INT) + (len(self.failures) - 1)

    def size(self, dim: Dim) -> Expr:
        return self._parameter(dim, INT)

    def width(self, dim: Dim) -> Expr:
        """The code is specialised to a width that is fixed, but never to a number of rows."""
        return self.size(dim) if dim.size is None else cast(dim.size, INT)

    def number(self, number: Number) -> Expr:
        if isinstance(number.value, Dim):
            return cast(self.size(number.value), number.dtype)
        return self._parameter(number, number.dtype)

    def if_it_runs(self, launch: Launch) -> AbstractContextManager[object]:
        if not launch.when:
            return nullcontext()
        return self.builder.when(apply("ne" if launch.when[1] else "eq", self.size(launch.when[0]), 0))

    def offsets(self, dim: Dim) -> Region:
        return Region(self._parameter(dim.offsets, INT), ZERO, None, self.size(dim.parent) + 1)

    def whole(self, tensor: Tensor) -> Region:
        buffer = self._parameter(tensor.storage, tensor.dtype)
        return Region(buffer, ZERO, self.size(tensor.rows), self.width(tensor.width))

    def temporary(self, dims: Iterable[Dim | int], dtype: str) -> Region:
        """Memory that only this routine uses."""
        self.temporaries.append((tensor := Tensor.new(dims, dtype)).storage)
        return self.whole(tensor)

    def local(self, size: Dim, dtype: str) -> Region | None:
        """A row on the thread's stack, if its size allows."""
        return None if size.size is None or size.size > MAX_LOCAL else self.builder.local(size.size, dtype)

    def call(self, function: Any, *arguments: Region | Value) -> Expr:
        """Inline a helper that takes integers and rows of them, and returns one."""
        given = [a if isinstance(a, Region) else self.builder.typed(a) for a in arguments]
        types = (
            ViewType(Shared, INT, None, True) if isinstance(a, Region) else NumberType(INT) for a in given
        )
        (result,) = inline(self.builder, _helper_body(function, (*types,)), given)
        assert result
        return result
