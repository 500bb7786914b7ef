"""Builds the loops that take one item through a group's bodies. They are the same for every device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from miniflow.compiler.nodes import Launch, Number, Operand, Task
from miniflow.compiler.schedule import Item, Schedule, count_below
from miniflow.compiler.scratch import terms_of
from miniflow.compiler.sums import SUM_ROWS
from miniflow.core.dims import ONE
from miniflow.jit import language
from miniflow.jit.builder import Region
from miniflow.jit.inlining import DISCARDED, Argument, inline
from miniflow.jit.standard import ROW_MASK
from miniflow.jit.tensor import MAX_LOCAL, Storage
from miniflow.jit.tree import INT, ZERO, Buffer, Expr, apply, cast, computed_as

Run = list[Launch]  # one body, or per-element ones that share a loop


@dataclass(frozen=True)
class Place:
    """The rows that a body is called on, and what it may ask about them."""

    row: Expr
    stop: Expr | None = None  # None for a single row
    sequence: Expr | None = None
    position: Expr | None = None
    length: Expr | None = None


def lower_group(schedule: Schedule) -> list[Task]:
    schedule.sums.start()
    schedule.each_item(Loops(schedule).item)
    return schedule.tasks()


class Loops:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.group, self.sums = schedule, schedule.group, schedule.sums
        self.symbols, self.b = schedule.symbols, schedule.b
        # A phase is one pass over an item's rows. Within it, each run is a body or a loop of its own.
        self.phases = [_runs(phase) for phase in self.group.phases()]
        self.base = ZERO  # the row that comes first in item scratch
        # Where the group's private values live. The others stay in their tensors.
        self.in_registers: set[Storage] = set()
        self.row_scratch: dict[Storage, Region] = {}
        self.item_scratch: dict[Storage, Region] = {}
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
            if any(o.role.part not in ("own", "siblings") or o.tensor.width is not width for *_, o in uses):
                continue
            if first.shape and all(use[:2] == (p, r) and all(use[2].axes) for use in uses):
                self.in_registers.add(storage)
            elif first.kind == "row" and all(use[0] == p for use in uses) and not self.schedule.rows_at_once:
                if scratch := self.symbols.local(width, storage.dtype):
                    self.row_scratch[storage] = scratch
            elif operand.wide or (self.group.has_blocks and (width.size or MAX_LOCAL) < MAX_LOCAL):
                if scratch := self.schedule.item_scratch(width, storage.dtype):
                    self.item_scratch[storage] = scratch

    def item(self, item: Item) -> None:
        """Where a phase needs whole sequences, an item of several goes through it one at a time."""
        self.base = item.start
        for by_sequence, phases in groupby(
            self.phases, lambda phase: bool(item.sequences) and _by_sequence(phase)
        ):
            with ExitStack() as loop:
                part = item
                if by_sequence and item.sequences:
                    sequence = loop.enter_context(self.b.loop(*item.sequences))
                    part = Item(
                        *self.bounds(self.symbols.offsets(self.group.rows), sequence), sequence, whole=True
                    )
                for phase in phases:
                    self.phase(phase, part)

    def bounds(self, offsets: Region, sequence: Expr) -> tuple[Expr, Expr]:
        return self.b.load(offsets, sequence), self.b.load(offsets, sequence + 1)

    def phase(self, phase: list[Run], item: Item) -> None:
        launches, start, stop = [launch for run in phase for launch in run], item.start, item.stop
        if launches[0].kind != "row":
            with self.sums.block(launches):
                for run in phase:
                    self.run(run, Place(start, stop, item.sequence, length=stop - start))
            return
        with ExitStack() as loops:
            if sums := any(operand.role.sums for launch in launches for operand in launch.operands):
                first = loops.enter_context(self.b.loop(start, apply("max", stop, start + 1), SUM_ROWS))
                loops.enter_context(self.sums.block(launches, (start, first, stop, item.id or item.sequence)))
                start, stop = first, apply("min", first + SUM_ROWS, stop)
            shares_scratch = sums or any(launch.body.locals or launch.body.scratch for launch in launches)
            needs_lod = any(launch.needs_lod for launch in launches)
            parallel = self.schedule.rows_at_once and not shares_scratch
            with self.each_row(needs_lod, start, stop, item, parallel) as place:
                for run in phase:
                    self.run(run, place)

    @contextmanager
    def each_row(
        self, needs_lod: bool, first: Expr, last: Expr, item: Item, parallel: bool
    ) -> Iterator[Place]:
        """Open the loop over some rows. If they span sequences, it keeps track of the current one."""
        b, rows, sequence = self.b, self.group.rows, item.sequence
        offsets = self.symbols.offsets(rows) if needs_lod else None
        if offsets and not (sequence or item.id):
            count = self.symbols.size(rows.parent)
            sequence = b.variable(self.symbols.call(count_below, offsets, count, first + 1, 0) - 1)
        with b.loop(first, last, parallel=parallel) as row:
            if item.id:
                row = b.let(apply("and", b.load(self.schedule.keys, row), ROW_MASK))
                sequence = (
                    b.load(self.symbols.whole(self.group.launches[-1].order[1]), row) if offsets else None
                )
            if not (offsets and sequence):
                yield Place(row)
                return
            if sequence.mutable:
                with b.repeat(lambda: apply("le", b.load(offsets, sequence + 1), row)):
                    b.assign(sequence, sequence + 1)
            start, stop = (item.start, item.stop) if item.whole else self.bounds(offsets, sequence)
            yield Place(row, None, b.let(sequence), row - start, stop - start)

    def run(self, run: Run, place: Place) -> None:
        with self.symbols.if_it_runs(run[0]):
            self.b.real = run[0].real
            if run[0].shape:
                self.elements(run, place)
            elif run[0].repeat > 1 and place.stop is None:
                with self.b.loop(0, run[0].repeat) as within:
                    self.body(run[0], place, within)
            else:
                self.body(run[0], place, ZERO)

    def body(self, launch: Launch, place: Place, within: Expr) -> None:
        """Inline a body. If a row of the launch holds several of the body's, `within` says which."""
        arguments, copies = list[Argument](), []
        for given in launch.arguments:
            if not isinstance(given, Operand):
                arguments.append(self.symbols.number(given) if given else None)
                continue
            region = self.region(launch, given, place)
            if launch.repeat > 1 and given.role.part == "own":
                width = cast(region.width.constant // launch.repeat, INT)
                region = Region(
                    region.buffer,
                    region.offset + width * within,
                    region.rows and region.rows * launch.repeat,
                    width,
                )
            # A body may update its sequence's row many times, which is quicker in registers.
            if given.role is language.SeqOut and self.schedule.copies_sequence_rows and not given.discarded:
                if local := self.symbols.local(given.tensor.width, given.storage.dtype):
                    copies.append((local, region))
                    region = local
            arguments.append(region)
        row = place.row * launch.repeat + within
        answers = {"row": row, "sequence": place.sequence, "position": place.position, "length": place.length}
        self.inline(launch, arguments, answers)
        for local, region in copies:
            self.b.copy(local, region)

    def inline(self, launch: Launch, arguments: list, answers: dict[str, Expr | None]) -> list[Expr | None]:
        body = launch.body
        given: dict[Expr | Buffer, Region | Expr] = {
            v: a for v in body.item.values() if (a := answers.get(v.value))
        }
        for buffer, size in body.scratch.items():
            terms = terms_of(launch, size, self.schedule.largest_block)
            given[buffer] = self.schedule.body_scratch(launch, terms, buffer.dtype, answers.get("sequence"))
        code = partial(self.symbols.failure_code, self.group.launches.index(launch))
        return inline(self.b, body, arguments, given, code)

    def region(self, launch: Launch, operand: Operand, place: Place) -> Region:
        """The memory that a body sees of an operand here."""
        tensor, part, row, stop = operand.tensor, operand.role.part, place.row, place.stop
        if operand.role.sums:
            return self.sums.parts[launch, operand]
        if operand.discarded:
            whole = Region(DISCARDED, ZERO, ZERO, self.symbols.width(tensor.width))
        elif tensor.storage in self.row_scratch:
            return self.row_scratch[tensor.storage]
        elif scratch := self.item_scratch.get(tensor.storage):
            if part == "siblings" and place.sequence:
                row, stop = self.bounds(self.symbols.offsets(tensor.rows), place.sequence)
            return (
                scratch.row(row - self.base)
                if stop is None
                else replace(scratch.row(row - self.base), rows=stop - row)
            )
        else:
            whole = self.symbols.whole(tensor)
        if part == "whole":
            return whole
        if part == "sequence" and place.sequence:
            return whole.row(place.sequence)
        other_lod = launch.kind == "sequence" and tensor.rows.ragged and tensor.rows is not self.group.rows
        if place.sequence and (part == "siblings" or other_lod):
            return whole.part(*self.bounds(self.symbols.offsets(tensor.rows), place.sequence))
        return whole.row(row) if stop is None else whole.part(row, stop)

    def elements(self, run: Run, place: Place) -> None:
        """Loops over the axes of a row, or one across several rows. Bodies pass values in registers."""
        b, sizes = self.b, [*map(self.symbols.width, run[0].shape)]
        uses = [(launch, o) for launch in run for o in launch.operands if o.storage not in self.in_registers]
        regions = {use: self.region(*use, place) for use in uses}
        # An output that lacks an outer axis is summed along it, in memory.
        adds = {(launch, o) for launch, o in uses if o.role.writes and (o.role.sums or not all(o.axes[:-1]))}
        for use in (use for use in uses if use in adds and not use[1].role.sums):
            b.zero(regions[use])

        def spreads(operand: Operand) -> bool:
            """Whether it has an element for each lane."""
            return (
                operand.role.part == "own" if place.stop else operand.axes[-1] and run[0].shape[-1] is not ONE
            )

        with ExitStack() as loops:
            outer = [loops.enter_context(b.loop(0, size)) for size in sizes[:-1]]

            def start_of(axes: tuple[bool, ...], first: Expr = ZERO) -> Expr:
                for index, size, along in zip([*outer, ZERO], sizes, axes, strict=True):
                    first = first * size + index if along else first
                return first

            at = {use: replace(r, offset=r.offset + start_of(use[1].axes)) for use, r in regions.items()}
            values = {
                use: b.load(at[use], 0) for use in uses if not spreads(use[1]) and not use[1].role.writes
            }
            narrow = [use for use in uses if use[1].role.writes and not spreads(use[1])]
            totals = {use: b.variable(cast(0, computed_as(use[1].storage.dtype))) for use in narrow}
            computed: dict[Storage, Expr] = {}

            def write(use: tuple[Launch, Operand], index: Expr, value: Expr) -> None:
                b.store(at[use], index, b.load(at[use], index) + value if use in adds else value)

            def read(launch: Launch, given: Operand | Number | None) -> Argument:
                if not isinstance(given, Operand):
                    return self.symbols.number(given) if given else None
                use = launch, given
                value = computed.get(given.storage) or values.get(use) or b.load(at[use], index)
                if given.role.part == "own" and all(given.axes):  # so that LLVM finds what bodies share
                    computed[given.storage] = value
                return value

            with b.lanes(0, (place.stop - place.row) * sizes[0] if place.stop else sizes[-1]) as index:
                element = start_of((True,) * len(sizes), place.row) + index
                for launch in run:
                    arguments = [read(launch, given) for given in launch.arguments]
                    results = self.inline(launch, arguments, {"element": element})
                    for output, result in zip(launch.results, results, strict=True):
                        if not (output and result):
                            continue
                        if (launch, output) in totals:
                            b.reduce(totals[launch, output], "add", result)
                        elif (launch, output) in at:
                            write((launch, output), index, result)
                        if not output.role.sums and all(output.axes):
                            computed[output.storage] = result
            for use, total in totals.items():
                write(use, ZERO, total)


def _by_sequence(phase: list[Run]) -> bool:
    return any(launch.needs_whole_sequences for run in phase for launch in run)


def _runs(phase: list[Launch]) -> list[Run]:
    runs: list[Run] = []
    for launch in phase:
        if runs and _continues(runs[-1], launch):
            runs[-1].append(launch)
        else:
            runs.append([launch])
    return runs


def _continues(run: Run, launch: Launch) -> bool:
    """Whether a per-element launch can share the loop of those before it."""
    if not launch.shape or (launch.shape, launch.when) != (run[0].shape, run[0].when):
        return False
    # What is summed along an axis is complete only when the loops end; what is repeated is read before them.
    for earlier in (operand for other in run for operand in other.operands):
        for later in launch.operands:
            if earlier.storage is later.storage and (earlier.role.writes or later.role.writes):
                if not all(earlier.axes + later.axes):
                    return False
    return True
