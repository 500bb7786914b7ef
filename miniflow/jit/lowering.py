"""Lowers a group of launches to one kernel: the loops round their bodies, the same for every device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from miniflow.core.dims import ONE, Dim
from miniflow.jit import language
from miniflow.jit.backend import Backend
from miniflow.jit.body import helper
from miniflow.jit.builder import Span
from miniflow.jit.language import Shared
from miniflow.jit.steps import Group, Launch, Number, Operand, Storage
from miniflow.jit.sums import SUM_ROWS, Sums
from miniflow.jit.symbols import Symbols
from miniflow.jit.translate import inline
from miniflow.jit.tree import CHUNK, CHUNKS, INT, LOOKAHEAD, WORKER, Expr, Kernel, apply, cast, computed_as

BLOCK_ELEMENTS = 8192  # a block of rows holds about this many, so that it stays in the first cache

Item = dict[object, Expr]  # what `row()` and its like give


@helper
def count_below(values: Shared, count: int, limit: int, slope: int) -> int:
    """How many of the first `count` have `values[i] + slope * i < limit`, by bisection."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        below = values[middle] + slope * middle < limit
        low, high = middle + 1 if below else low, high if below else middle
    return low


@helper
def next_run(keys: Shared, start: int) -> int:
    """The first position from `start` on at which a new id begins."""
    found = start
    if 0 < start < len(keys):
        found = count_below(keys, len(keys), keys[start - 1] | 0xFFFFFFFF, 0)
    return found


class Lowering:
    sums_type = Sums

    def __init__(self, group: Group, backend: Backend, checked: bool, first_code: int) -> None:
        self.group = group
        self.backend = backend
        self.symbols = Symbols(backend, checked, first_code)
        self.b = self.symbols.builder
        self.b.real = group.launches[0].real
        self.chunks = backend.chunks(group)
        self.sums = self.sums_type(self.symbols, group, self.chunks)
        self.by_sequence = group.items == "sequences"
        widest = max(
            (operand.tensor.width.size or 0 for operand in group.operands if operand.wide), default=1
        )
        self.block_rows = max(min(BLOCK_ELEMENTS // widest, 1024), 8)
        self.phases = [_runs(phase) for phase in group.phases()]
        self.in_registers: set[Storage] = set()
        self.row_scratch: dict[Storage, Span] = {}
        self.item_scratch: dict[Storage, Span] = {}
        self.place_private_values()

    def place_private_values(self) -> None:
        """Keep each value that the group has to itself in the smallest place that its users share."""
        users: dict[Storage, list[tuple[int, int, Operand]]] = {}
        for p, phase in enumerate(self.phases):
            for r, run in enumerate(phase):
                for operand in (
                    o for launch in run for o in launch.operands if o.storage in self.group.private
                ):
                    users.setdefault(operand.storage, []).append((p, r, operand))
        for storage, uses in users.items():
            p, r, operand = uses[0]
            first, width = self.phases[p][r][0], operand.tensor.width
            if any(o.role.part != "own" or o.tensor.width is not width for *_, o in uses):
                continue
            if first.width is width and all(use[:2] == (p, r) for use in uses):
                self.in_registers.add(storage)
            elif first.kind == "row" and all(use[0] == p for use in uses):
                if scratch := self.symbols.local(width, storage.dtype):
                    self.row_scratch[storage] = scratch
            elif self.backend.workers and operand.wide:
                rows = self.group.rows.longest if self.by_sequence else self.block_rows
                scratch = self.symbols.temporary([self.backend.workers, rows, width], storage.dtype)
                self.item_scratch[storage] = replace(scratch.row(WORKER), width=self.symbols.width(width))

    def kernel(self) -> Kernel:
        self.sums.start()
        {"blocks": self.blocks, "sequences": self.sequences, "ids": self.ids}[self.group.items]()
        with self.b.into([]) as finish:
            self.sums.finish()
        footprint = self.footprint()
        return Kernel(list(self.symbols.parameters), self.b.locals, self.b.block, finish, footprint=footprint)

    def footprint(self) -> Expr:
        own = {o.storage: o.tensor for o in self.group.operands if o.role.part == "own"}
        row = cast(0, INT)
        for storage, tensor in own.items():
            if storage not in self.group.private:
                row += self.symbols.width(tensor.width) * np.dtype(storage.dtype).itemsize
        return row * self.symbols.size(self.group.rows)

    def share(self, total: Expr) -> list[Expr]:
        """This chunk's part of `total` things."""
        return [self.b.let(apply("div", total * (CHUNK + end), CHUNKS)) for end in (0, 1)]

    def call(self, function: Any, *arguments: Any) -> Any:
        return inline(self.b, function, arguments, {})

    def blocks(self) -> None:
        rows = self.symbols.size(self.group.rows)
        has_spans = any(launch.kind == "span" for launch in self.group.launches)
        unit = 16 if has_spans else 1  # keeps their vectors aligned
        units = apply("div", rows + (unit - 1), unit)
        first, last = (self.b.let(apply("min", bound * unit, rows)) for bound in self.share(units))
        with self.b.loop(first, last, self.block_rows) as start:
            self.item(start, self.b.let(apply("min", start + self.block_rows, last)))

    def sequences(self) -> None:
        """Chunks get equal shares of rows plus sequences, however the lengths fall."""
        rows = self.group.rows
        offsets, count = self.symbols.offsets(rows), self.symbols.size(rows.parent)
        first, last = (
            self.call(count_below, offsets, count, b, 1) for b in self.share(self.symbols.size(rows) + count)
        )
        with self.b.loop(first, last) as sequence:
            start, stop = self.b.load(offsets, sequence), self.b.load(offsets, sequence + 1)
            if any(o.tensor.width is not ONE for o in self.group.operands if o.role.part == "own"):
                self.item(start, stop, sequence)
                return
            # A sequence of one number would cost mostly its loops, so it gets a copy without them.
            with self.b.when(apply("eq", stop - start, 1)) as single:
                self.item(start, start + 1, sequence)
            with self.b.into(single.otherwise):
                self.item(start, stop, sequence)

    def ids(self) -> None:
        """Items are runs of one id in the sorted keys. A chunk takes those that begin in its share."""
        b, keys = self.b, self.symbols.whole(self.group.launches[-1].order[0])
        first, last = (self.call(next_run, keys, bound) for bound in self.share(keys.size))
        stop = b.variable(first)
        with b.repeat(lambda: apply("lt", stop, last)):
            start = b.let(stop)
            self.sums.id = b.let(apply("shr", b.load(keys, start), 32))
            b.assign(stop, self.call(end_of_run, keys, start, last, self.sums.id))
            ahead = apply("shr", b.load(keys, apply("min", stop + LOOKAHEAD, keys.size - 1)), 32)
            for target in (o.tensor for o in self.group.operands if o.role is language.Scatter):
                b.prefetch(self.symbols.whole(target).row(ahead))
            self.item(start, b.let(stop))

    def item(self, start: Expr, stop: Expr, sequence: Expr | None = None) -> None:
        item: Item = {language.row: start}
        if sequence:
            item |= {language.sequence: sequence, language.length: stop - start}
        for phase in self.phases:
            launches = [launch for run in phase for launch in run]
            if launches[0].kind != "row":
                with self.sums.block(launches, item):
                    for run in phase:
                        self.run(run, item, start, stop)
                continue
            with (
                self.b.loop(start, apply("max", stop, start + 1), SUM_ROWS) as first,
                self.sums.block(launches, item, (start, first, stop)),
                self.each_row(launches, first, apply("min", first + SUM_ROWS, stop), item) as row,
            ):
                for run in phase:
                    self.run(run, row, start, None)

    @contextmanager
    def each_row(self, launches: list[Launch], first: Expr, last: Expr, item: Item) -> Iterator[Item]:
        b, rows = self.b, self.group.rows
        offsets = self.symbols.offsets(rows) if any(launch.needs_lod for launch in launches) else None
        sequence = item.get(language.sequence)
        if offsets and self.group.items == "blocks":
            sequence = b.variable(
                self.call(count_below, offsets, self.symbols.size(rows.parent), first + 1, 0) - 1
            )
        with b.loop(first, last) as row:
            if self.group.items == "ids":
                keys, *sequence_of = map(
                    self.symbols.whole, self.group.launches[-1].order[: 2 if offsets else 1]
                )
                row = b.let(apply("and", b.load(keys, row), 0xFFFFFFFF))
                sequence = b.load(sequence_of[0], row) if offsets else None
            if not (offsets and sequence):
                yield {language.row: row}
                return
            if self.by_sequence:
                start, length = item[language.row], item[language.length]
            else:
                if sequence.mutable:
                    with b.repeat(lambda: apply("le", b.load(offsets, sequence + 1), row)):
                        b.assign(sequence, sequence + 1)
                start = b.load(offsets, sequence)
                length = b.load(offsets, sequence + 1) - start
            known: Item = {
                language.sequence: b.let(sequence),
                language.position: row - start,
                language.length: length,
            }
            yield {language.row: row, **known}

    def run(self, run: list[Launch], item: Item, start: Expr, stop: Expr | None) -> None:
        """Emit one body, or several per-element ones in one loop. Without `stop`, for a single row."""
        with self.symbols.if_it_runs(run[0]):
            self.symbols.enter(run[0])
            if run[0].width:
                self.elements(run, item, start, stop)
            else:
                self.body(run[0], item, start, stop)

    def body(self, launch: Launch, item: Item, start: Expr, stop: Expr | None) -> None:
        """A body may update its sequence's row many times, so on the CPU it gets a local one instead."""
        arguments = [self.argument(argument, item, start, stop) for argument in launch.arguments]
        copies = []
        for index, given in enumerate(
            launch.arguments if self.backend.workers and not self.b.checked else ()
        ):
            is_row = isinstance(given, Operand) and given.role is language.SeqOut
            if is_row and (local := self.symbols.local(given.tensor.width, given.storage.dtype)):
                copies.append((local, arguments[index]))
                arguments[index] = local
        inline(self.b, launch.body, arguments, item)
        for local, row in copies:
            self.b.copy(local, row)

    def argument(self, argument: Any, item: Item, start: Expr, stop: Expr | None) -> Any:
        if isinstance(argument, Number):
            return self.symbols.number(argument)
        if not isinstance(argument, Operand):
            return argument
        return replace(self.span(argument, item, start, stop), role=argument.role)

    def span(self, operand: Operand, item: Item, start: Expr, stop: Expr | None) -> Span:
        storage, part, row = operand.storage, operand.role.part, item[language.row]
        if operand.role.sums:
            return self.sums.parts[operand]
        if storage in self.row_scratch:
            return self.row_scratch[storage]
        if scratch := self.item_scratch.get(storage):
            return scratch.row(row - start) if stop is None else replace(scratch, rows=stop - start)
        whole = self.symbols.whole(operand.tensor)
        if part == "whole":
            return whole
        if part == "sequence":
            return whole.row(item[language.sequence])
        if part == "siblings" or (self.symbols.launch.kind == "sequence" and operand.tensor.rows.ragged):
            offsets, sequence = self.symbols.offsets(operand.tensor.rows), item[language.sequence]
            return whole.part(self.b.load(offsets, sequence), self.b.load(offsets, sequence + 1))
        return whole.row(row) if stop is None else whole.part(start, stop)

    def elements(self, run: list[Launch], item: Item, start: Expr, stop: Expr | None) -> None:
        """One loop over a row or a span of rows. Values pass from body to body in registers."""
        b, width = self.b, run[0].width
        assert width

        def spread(operand: Operand) -> bool:
            own_span = stop is not None and operand.role.part == "own"
            return own_span or operand.tensor.width is not ONE

        operands = [operand for launch in run for operand in launch.operands]
        spans = {o: self.span(o, item, start, stop) for o in operands if o.storage not in self.in_registers}
        values = {o: b.load(span, 0) for o, span in spans.items() if not spread(o) and not o.role.writes}
        narrow = [operand for operand in spans if operand.role.writes and not spread(operand)]
        totals = {o: b.variable(cast(0, computed_as(o.storage.dtype))) for o in narrow}
        columns = self.symbols.width(width)
        computed: dict[Storage, Expr] = {}
        with b.lanes(0, columns if stop is None else (stop - start) * columns) as index:
            for launch in run:
                self.symbols.enter(launch)
                arguments = []
                for given in launch.arguments:
                    if not isinstance(given, Operand):
                        arguments.append(self.argument(given, item, start, stop))
                    else:
                        arguments.append(
                            computed.get(given.storage) or values.get(given) or b.load(spans[given], index)
                        )
                results = inline(
                    b, launch.body, arguments, {language.element: item[language.row] * columns + index}
                )
                for output, result in zip(launch.results, self.symbols.results(results), strict=True):
                    if output is None:
                        continue
                    result = b.let(cast(result, computed_as(output.storage.dtype)))
                    if output in totals:
                        b.reduce(totals[output], "add", result)
                    elif output.role.sums:
                        b.store(spans[output], index, b.load(spans[output], index) + result)
                    else:
                        computed[output.storage] = result
                        if output in spans:
                            b.store(spans[output], index, result)
        for output, total in totals.items():
            b.store(spans[output], 0, b.load(spans[output], 0) + total if output.role.sums else total)


@helper
def end_of_run(keys: Shared, start: int, last: int, id: int) -> int:
    stop = start + 1
    while stop < last and keys[stop] >> 32 == id:
        stop += 1
    return stop


def _runs(phase: list[Launch]) -> list[list[Launch]]:
    """Split a phase into single bodies, and runs of per-element ones that can share a loop."""
    runs: list[list[Launch]] = []
    for launch in phase:
        if runs and _continues(runs[-1], launch):
            runs[-1].append(launch)
        else:
            runs.append([launch])
    return runs


def _continues(run: list[Launch], launch: Launch) -> bool:
    width: Dim | None = launch.width
    if not width or width is not run[0].width or launch.when != run[0].when:
        return False
    # A result that is summed across the row is complete only when the loop ends.
    narrow = {o.storage for earlier in run for o in earlier.results if o and o.tensor.width is not width}
    return narrow.isdisjoint(launch.reads)
