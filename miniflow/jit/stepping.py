"""A loop over time: matrix products and launches, repeated on the sequences that have not yet ended.

To the plan, the whole loop is one call. Its kernels have a frame of their own, in which a step of time
changes a single word.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from miniflow.core.dims import Dim
from miniflow.core.dtypes import Array
from miniflow.core.errors import OutOfRangeError
from miniflow.core.lod import Offsets, lengths_of
from miniflow.jit.backend import STATUS, Bound, backend_of
from miniflow.jit.context import Context
from miniflow.jit.launching import Recorder
from miniflow.jit.steps import Group, Launch, Number, Storage, Tensor


@dataclass(frozen=True)
class _Product:
    x: Tensor
    y: Tensor
    out: Tensor
    at_start: bool


class Time:
    """What the steps of a loop over time can use. Their rows are the live sequences, longest first."""

    def __init__(self, ctx: Context, rows: Dim) -> None:
        self.alive = Dim("the number of sequences that have not ended")
        self.step = Dim("the step of time")  # a body gets it as an int, counted from 0
        self.order = ctx.temporary([rows.parent, 3], "int64")  # each one's number, first row and last row
        self._ctx, self._rows = ctx, rows
        self._recorder = Recorder(ctx.device, lambda *_: None)
        self._steps: list[Any] = self._recorder.steps
        ctx.call(partial(_sort, ctx.xp), rows.offsets, self.order, writes=[self.order], harmless=True)

    def state(self, width: Dim, dtype: str) -> Tensor:
        """A temporary with a row for each sequence, in the sorted order."""
        return self._ctx.temporary([self._rows.parent, width], dtype)

    def matmul(self, x: Tensor, y: Tensor, out: Tensor, at_start: bool = True) -> None:
        """In the loop: the live rows of one state, times a matrix. It may leave out step 0."""
        self._steps.append(_Product(x, y, out, at_start))

    @contextmanager
    def loop(self, backwards: bool = False) -> Iterator[None]:
        """Repeat the block's products, and its `per_row` launches, which go `over=alive` and sum nothing."""
        with self._recorder.recording(self._ctx.operation):
            yield
        loop = _Loop(self._ctx, self, self._steps, backwards)
        self._ctx.call(loop.run, self._rows.offsets, *loop.inputs.values(), writes=loop.writes, harmless=True)
        self._steps.clear()


def _sort(xp: Any, offsets: Offsets, order: Array) -> None:
    table = np.empty(order.shape, np.int64)
    shortfall = lengths_of(offsets)
    shortfall = shortfall.max(initial=0) - shortfall
    # On narrow integers, a stable sort is a radix sort.
    table[:, 0] = numbers = shortfall.astype(np.min_scalar_type(offsets[-1])).argsort(kind="stable")
    table[:, 1], table[:, 2] = offsets[numbers], offsets[1:][numbers] - 1
    order[...] = xp.asarray(table)


def _stretches(offsets: Offsets, backwards: bool) -> list[tuple[int, range]]:
    """Runs of steps in which no sequence ends, each with its number of live sequences. Step 0 is alone."""
    ending = np.bincount(lengths_of(offsets), minlength=1)
    alive, start, stretches = len(offsets) - 1 - ending.item(0), 0, []
    for stop in [1, *(ending[2:].nonzero()[0] + 2).tolist()] if alive else ():
        stretches.append((alive, range(stop - 1, start - 1, -1) if backwards else range(start, stop)))
        alive, start = alive - ending.item(stop), stop
    return stretches[::-1] if backwards else stretches


class _Loop:
    def __init__(self, ctx: Context, time: Time, steps: list[Launch | _Product], backwards: bool) -> None:
        self.device, self.backwards = ctx.device, backwards
        self.words = array("q", [0] * STATUS)
        self.slots: dict[object, int] = {}
        self.alive, self.step = self.slot(time.alive), self.slot(time.step)
        self.inputs: dict[object, Any] = {}  # the sizes and tensors that the plan provides
        self.derived: list[tuple[int, Callable[..., int], list[int]]] = []  # sizes that follow from `alive`
        self.writes: list[Tensor] = []
        self.failures: list[tuple[object, str]] = [(None, "")]
        self.backend = backend_of(ctx.device)
        bound = [self.bind(step, time.alive, ctx.check_bounds) for step in steps]
        self.steps: list[Any] = [
            self.backend.tape([step], memoryview(self.words)) if isinstance(step, Bound) else step
            for step in bound
        ]
        self.waits = self.backend.wait()

    def slot(self, source: object) -> int:
        if source not in self.slots:
            self.slots[source] = len(self.words)
            self.words.append(0)
        return self.slots[source]

    def bind(self, step: Launch | _Product, alive: Dim, check_bounds: bool) -> Bound | _Product:
        if isinstance(step, _Product):
            self.inputs |= {tensor: tensor for tensor in (step.x, step.y, step.out)}
            self.writes.append(step.out)
            return step
        group = Group([step])
        lowering = self.backend.lowering(group, self.backend, check_bounds, len(self.failures))
        kernel = lowering.kernel()
        self.failures += lowering.symbols.failures
        self.writes += [operand.tensor for operand in step.operands if operand.role.writes]
        slots = [self.provide(source, alive) for source in lowering.symbols.sources]
        return Bound(group, kernel, self.provide(lowering.chunks, alive), slots)

    def provide(self, source: Any, alive: Dim) -> int:
        """The slot of a kernel's parameter, which every run will fill."""
        if source in self.slots:
            return self.slots[source]
        slot = self.slot(source)
        if isinstance(source, Number):
            self.words[slot] = source.word
        elif isinstance(source, Storage):
            self.inputs[source] = Tensor(source, source.dims)
        elif _follows(source, alive):
            self.derived.append((slot, source.compute, [self.provide(s, alive) for s in source.sources]))
        elif source.size is None:
            self.inputs[source] = source
        else:
            self.words[slot] = source.size
        return slot

    def run(self, offsets: Offsets, *values: Any) -> None:
        words, matmul, now = self.words, self.device.xp.matmul, self.step
        given: dict[Any, Any] = dict(zip(self.inputs, values, strict=True))
        for source, value in given.items():
            if not isinstance(source, Tensor):
                words[self.slots[source]] = value if isinstance(source, Dim) else self.device.address(value)
        steps = [
            (given[s.x], given[s.y], given[s.out], s.at_start) if isinstance(s, _Product) else s
            for s in self.steps
        ]
        words[0] = 0
        for alive, times in _stretches(offsets, self.backwards):
            words[self.alive] = alive
            for slot, compute, sources in self.derived:
                words[slot] = compute(*[words[source] for source in sources])
            calls = [
                step if callable(step) else partial(matmul, step[0][:alive], step[1], out=step[2][:alive])
                for step in steps
                if callable(step) or step[3] or times[0]
            ]
            for words[now] in times:
                for call in calls:
                    call()
        for wait in self.waits:
            wait()
        if words[0]:
            raise OutOfRangeError(self.failures[words[0]][1].format(words[1], words[2]))


def _follows(dim: Any, root: Dim) -> bool:
    return dim is root or any(_follows(source, root) for source in getattr(dim, "sources", ()))
