"""A kernel's parameters: the sizes, addresses and numbers that it takes from the frame."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from miniflow.core.dims import Dim, OffsetsOf
from miniflow.core.errors import CompileError
from miniflow.core.program import Operation
from miniflow.jit.backend import Backend
from miniflow.jit.builder import Builder, Span
from miniflow.jit.expressions import is_number
from miniflow.jit.steps import MAX_LOCAL, WIDE, Launch, Number, Storage, Tensor
from miniflow.jit.tree import INT, Buffer, Expr, apply, cast

Source = Dim | OffsetsOf | Storage | Number
ZERO = cast(0, INT)


class Symbols:
    def __init__(self, backend: Backend, checked: bool, first_code: int) -> None:
        self.builder = Builder(backend.maths, backend.sum_block, checked, self._failure)
        self.parameters: list[Any] = []
        self.sources: list[Source] = []  # one for each parameter
        self.failures: list[tuple[Operation | None, str]] = []  # by code, from `first_code` on
        self.launch: Launch  # the one being emitted
        self._first_code = first_code
        self._known: dict[object, Any] = {}

    def enter(self, launch: Launch) -> None:
        self.launch, self.builder.real = launch, launch.real

    def _parameter(self, source: Source, dtype: str) -> Any:
        key = id(source) if isinstance(source, Number) else source  # equal numbers must not shape the code
        if key not in self._known:
            pointer = isinstance(source, Storage | OffsetsOf)
            self._known[key] = Buffer(self.builder.name("p"), dtype) if pointer else self.builder.var(dtype)
            self.parameters.append(self._known[key])
            self.sources.append(source)
        return self._known[key]

    def _failure(self, message: str) -> Expr:
        self.failures.append((self.launch.operation if hasattr(self, "launch") else None, message))
        if "code" not in self._known:
            self._known["code"] = self.number(Number(self._first_code, INT))
        return self._known["code"] + (len(self.failures) - 1)

    def size(self, dim: Dim) -> Expr:
        return self._parameter(dim, INT)

    def width(self, dim: Dim) -> Expr:
        """A constant where that pays: for wide rows and the usual narrow ones. Others share one build."""
        is_constant = dim.size is not None and (dim.size % 4 == 0 or not 1 < dim.size < WIDE)
        return cast(dim.size or 0, INT) if is_constant else self.size(dim)

    def number(self, number: Number) -> Expr:
        if isinstance(number.value, Dim):
            return cast(self.size(number.value), number.dtype)
        return self._parameter(number, number.dtype)

    def if_it_runs(self, launch: Launch) -> AbstractContextManager[object]:
        if not launch.when:
            return nullcontext()
        return self.builder.when(apply("ne" if launch.when[1] else "eq", self.size(launch.when[0]), 0))

    def offsets(self, dim: Dim) -> Span:
        return Span(self._parameter(dim.offsets, INT), ZERO, None, self.size(dim.parent) + 1)

    def whole(self, tensor: Tensor) -> Span:
        buffer = self._parameter(tensor.storage, tensor.dtype)
        return Span(buffer, ZERO, self.size(tensor.rows), self.width(tensor.width))

    def temporary(self, dims: Iterable[Dim | int], dtype: str) -> Span:
        """Memory that only this kernel uses."""
        return self.whole(Tensor.new(dims, dtype))

    def local(self, size: Dim, dtype: str) -> Span | None:
        """A row in the kernel's own memory, if its size allows."""
        if size.size is None or size.size > MAX_LOCAL:
            return None
        return self.builder.local(WIDE if 1 < size.size < WIDE else size.size, dtype, self.width(size))

    def shaped_like(self, span: Span, tensor: Tensor) -> Span:
        return replace(span, rows=self.size(tensor.rows), width=self.width(tensor.width))

    def results(self, returned: Any) -> tuple[Any, ...]:
        """What a per-element body returned, checked against its outputs."""
        values = returned if isinstance(returned, tuple) else (returned,)
        pairs = zip(values, self.launch.results, strict=False)
        if len(values) != len(self.launch.results) or not all(is_number(v) for v, output in pairs if output):
            name, count = self.launch.body.name, len(self.launch.results)
            raise CompileError(f"{name} must return a number for each of the {count} tensors in out=")
        return values
