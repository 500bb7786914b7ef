"""How a group's work is spread over the CPU's threads: a few large chunks, each a loop over items."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from miniflow.backends.cpu import pool
from miniflow.backends.cpu.prefetching import fill_queue
from miniflow.backends.cpu.product import ROWS
from miniflow.backends.cpu.tape import THREAD_WORK
from miniflow.compiler.nodes import Group, Source, Task
from miniflow.compiler.schedule import Item, Schedule, count_below
from miniflow.compiler.sums import Accumulator, Sums
from miniflow.core.dims import ONE, Dim, as_dim, product
from miniflow.jit.builder import Builder, Region
from miniflow.jit.function import helper
from miniflow.jit.language import LOOKAHEAD, InTurn, Scatter, Shared, Sum
from miniflow.jit.standard import ROW_BITS, ROW_MASK
from miniflow.jit.tensor import MAX_LOCAL, WIDE
from miniflow.jit.tree import CHUNK, CHUNKS, INT, WORKER, ZERO, Buffer, Expr, Routine, apply, cast

MAX_CHUNKS = 64
PLAIN_TERMS = 2048  # that a `lanes` loop adds without compensation
BLOCK_ELEMENTS = 8192  # a block of rows holds about this many of its widest value, to stay in the first cache
PRODUCT_ELEMENTS = 2**17  # and with products, about this many of all its values, to stay in the second
PARTIAL_ELEMENTS = 2**19  # in all chunks' totals of a group's products
LOOP_ROWS = 8 * ROWS  # the most sequences that one thread takes through a loop together


def _work(rows: int, sequences: int, per_row: int, when: int, runs_if: int) -> int:
    return (rows + sequences) * per_row if (when != 0) == (runs_if != 0) else 0


def _chunks(work: int, rows: int, sequences: int, least_rows: int, when: int, runs_if: int) -> int:
    chunks = max(1, min(work // THREAD_WORK, (rows + sequences) // max(least_rows, 1), MAX_CHUNKS))
    return chunks if (when != 0) == (runs_if != 0) else 0


def _product_chunks(work: int, rows: int, sequences: int, partials: int) -> int:
    """A power of two, which threads share evenly. Each chunk must repay its totals, if it has any."""
    most = min(work // THREAD_WORK, rows // (2 * ROWS), sequences, MAX_CHUNKS)
    if partials:
        most = min(most, max(PARTIAL_ELEMENTS // max(partials, 1), 4))
    chunks = 1
    while 2 * chunks <= most and (chunks < 2 or rows >= (16 * chunks if partials else 48) * 2 * chunks):
        chunks *= 2
    return chunks


def _sum_chunks(work: int) -> int:
    return max(1, min(work // THREAD_WORK, 8))


def _scratch_rows(longest: int, block: int) -> int:
    return longest + block


def _loop_block(sequences: int, least_blocks: int) -> int:
    """Whole tiles of `dot`, but enough blocks that threads can even out their lengths."""
    tiles = (sequences + ROWS * least_blocks - 1) // (ROWS * least_blocks)
    return ROWS // 2 if sequences <= 2 * ROWS else min(tiles * ROWS, LOOP_ROWS)


def _loop_chunks(sequences: int, block: int) -> int:
    return (sequences + block - 1) // block


class CpuSchedule(Schedule):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.copies_sequence_rows = not any(launch.body.effects.can_fail for launch in group.launches)
        self.work, self.chunks = _work_and_chunks(group)
        if group.loop:
            self.loop_block = group.rows.derive(_loop_block, group.rows, as_dim(_least_blocks(group)))
            self.chunks = group.rows.derive(_loop_chunks, group.rows, self.loop_block)
        self.sums = Sums(self.symbols, group, self.chunks)
        widths = {o.storage: o.tensor.width.size or 0 for o in group.operands if o.role.part == "own"}
        if group.loop:
            self.block_rows = LOOP_ROWS
        elif group.has_blocks:
            self.block_rows = min(max(PRODUCT_ELEMENTS // max(sum(widths.values()), 1) // 24, 4), 8) * 24
        else:
            widest = max((width for width in widths.values() if WIDE <= width <= MAX_LOCAL), default=1)
            self.block_rows = max(min(BLOCK_ELEMENTS // widest, 1024), 8)

    def scratch(self, size: Dim, dtype: str) -> Region:
        return self.symbols.temporary([pool.threads(), size], dtype).row(WORKER)

    @property
    def largest_block(self) -> Dim:
        rows = as_dim(self.block_rows)
        if self.group.items != "sequences":
            return rows
        longest = self.group.rows.longest
        return longest.derive(_scratch_rows, longest, rows) if self.group.has_blocks else longest

    def item_scratch(self, width: Dim, dtype: str) -> Region | None:
        if self.group.items == "ids":
            return None
        scratch = self.scratch(product([self.largest_block, width]), dtype)
        return replace(scratch, width=self.symbols.width(width))

    def share(self, total: Expr) -> list[Expr]:
        """This chunk's part of `total` things."""
        return [self.b.let(apply("div", total * (CHUNK + end), CHUNKS)) for end in (0, 1)]

    def blocks(self, emit: Callable[[Item], None]) -> None:
        if self.group.loop:
            self.steps(self.group.loop, self.loop_block, emit)
            return
        b, rows = self.b, self.symbols.size(self.group.rows)
        flat = any(launch.kind == "flat" for launch in self.group.launches)
        unit = ROWS if self.group.has_blocks else 16 if flat else 1  # whole tiles, or aligned vectors
        first, last = (
            b.let(apply("min", bound * unit, rows))
            for bound in self.share(apply("div", rows + (unit - 1), unit))
        )
        with b.loop(first, last, self.block_rows) as start:
            stop = b.let(apply("min", start + self.block_rows, last))
            self.queue_next_block(stop)
            emit(Item(start, stop))

    def queue_next_block(self, start: Expr) -> None:
        """Have this block's products prefetch the next one's wide rows, in the order of their use."""
        group = self.group
        own = {o.storage: o.tensor for o in group.operands if o.role.part == "own" and not o.discarded}
        wide = [
            t for storage, t in own.items() if storage not in group.private and (t.width.size or 0) >= WIDE
        ]
        if group.has_blocks and wide:
            stop = self.b.let(apply("min", start + self.block_rows, self.symbols.size(group.rows)))
            fill_queue(self.b, [self.symbols.whole(tensor).part(start, stop) for tensor in wide])

    def sequences(self, emit: Callable[[Item], None]) -> None:
        """Chunks get equal shares of rows plus sequences, however the lengths fall."""
        b, symbols, rows = self.b, self.symbols, self.group.rows
        offsets, count = symbols.offsets(rows), symbols.size(rows.parent)
        first, last = (
            symbols.call(count_below, offsets, count, n, 1) for n in self.share(symbols.size(rows) + count)
        )
        if self.group.has_blocks:  # an item is as many sequences as fill a block
            end = b.variable(first)
            with b.repeat(lambda: apply("lt", end, last)):
                begin = b.let(end)
                start = b.load(offsets, begin)
                b.assign(end, symbols.call(_block_end, offsets, begin, last, start + self.block_rows))
                self.queue_next_block(stop := b.load(offsets, end))
                emit(Item(start, stop, sequences=(begin, b.let(end))))
            return
        with b.loop(first, last) as sequence:
            start, stop = b.load(offsets, sequence), b.load(offsets, sequence + 1)
            if any(o.tensor.width is not ONE for o in self.group.operands if o.role.part == "own"):
                emit(Item(start, stop, sequence, whole=True))
                return
            # A sequence of one number would cost mostly its loops, so it gets a copy without them.
            with b.when(apply("eq", stop - start, 1)) as single:
                only = b.let(apply("and", start, 2**62 - 1))  # so that LLVM knows that no sum overflows
                emit(Item(only, only + 1, sequence, whole=True))
            with b.into(single.otherwise):
                emit(Item(start, stop, sequence, whole=True))

    def ids(self, emit: Callable[[Item], None]) -> None:
        """A chunk takes the runs of one id that begin in its share of the sorted keys."""
        b, keys = self.b, self.keys

        def prefetching(item: Item) -> None:
            ahead = apply("shr", b.load(keys, apply("min", item.stop + LOOKAHEAD, keys.size - 1)), ROW_BITS)
            for target in (o.tensor for o in self.group.operands if o.role is Scatter):
                b.prefetch(self.symbols.whole(target).row(ahead))
            emit(item)

        first, last = (self.symbols.call(_next_run, keys, bound) for bound in self.share(keys.size))
        self.each_id(first, last, prefetching)

    def tasks(self) -> list[Task]:
        b, symbols = self.b, self.symbols
        b.split_long_sums(b.block, PLAIN_TERMS)
        own = {o.storage: o.tensor for o in self.group.operands if o.role.part in ("own", "siblings")}
        row = ZERO
        for storage in (storage for storage in own if storage not in self.group.private):
            row += symbols.width(own[storage].width) * np.dtype(storage.dtype).itemsize
        footprint = row * symbols.size(self.group.rows)
        routine = Routine([*symbols.parameters.values()], b.locals, b.block, footprint=footprint)
        return [self.task(routine, self.work), *map(self.joining, self.sums.whole)]

    def joining(self, sum: Accumulator) -> Task:
        """The task that adds up the chunks' totals of a Sum."""
        tensor, (when, runs_if) = sum.operand.tensor, sum.launch.when or (ONE, True)
        work = self.chunks.derive(_work, self.chunks, as_dim(0), tensor.size, when, as_dim(runs_if))
        sources: list[Source] = [
            sum.storage,
            tensor.storage,
            tensor.size,
            product([sum.planes, tensor.size]),
            self.chunks,
            work,
        ]
        return Task(
            _joining_routine(tensor.dtype), sources, work.derive(_sum_chunks, work), work, [tensor.storage]
        )


def _work_and_chunks(group: Group) -> tuple[Dim, Dim]:
    """A group's work, and the number of its chunks."""
    rows, operands = group.rows, group.operands
    widths = [operand.tensor.width for operand in operands if operand.role.part != "whole"]
    width = max(widths, key=lambda dim: (dim.size is None, dim.size), default=ONE)
    # A narrow row costs about as much as a full vector, unless a loop runs across rows.
    if (
        any(launch.kind != "flat" for launch in group.launches)
        and width.size is not None
        and width.size < WIDE
    ):
        width = as_dim(WIDE)
    per_row = product([width, min(len(operands), 8) // 2 + 1])
    if stated := [product([launch.cost, launch.repeat]) for launch in group.launches if launch.cost]:
        known = [dim.size for dim in (per_row, *stated) if dim.size is not None]
        per_row = as_dim(sum(known)) if len(known) > len(stated) else stated[0]
    sequences = rows.parent if group.items == "sequences" else as_dim(0)
    conditions = {launch.when for launch in group.launches}
    when, runs_if = (len(conditions) == 1 and conditions.pop()) or (ONE, True)
    all_rows = group.loop.running.rows if group.loop and group.loop.running else rows
    work = rows.derive(_work, all_rows, sequences, per_row, when, as_dim(runs_if))
    if any(operand.role is InTurn for operand in operands):
        return work, ONE
    if group.has_blocks:
        partials = as_dim(sum(o.tensor.size.size or 0 for o in operands if o.role is Sum))
        return work, rows.derive(
            _product_chunks, work, rows, sequences if sequences.size != 0 else rows, partials
        )
    least_rows = as_dim(8 if any(operand.role.sums for operand in operands) else 1)
    return work, rows.derive(_chunks, work, rows, sequences, least_rows, when, as_dim(runs_if))


def _least_blocks(group: Group) -> int:
    """Every block of a loop reads its matrices at every step, so larger ones call for fewer blocks."""
    matrices = [o.tensor for n in group.launches if n.kind == "block" for o in n.operands if o.role is Shared]
    return 8 if max((matrix.size.size or 0 for matrix in matrices), default=0) <= 2**17 else 4


@cache
def _joining_routine(dtype: str) -> Routine:
    b = Builder(dtype if dtype.startswith("float") else "float64")
    totals, out = (Region(Buffer(name, dtype), ZERO, None, ZERO) for name in ("totals", "out"))
    size, stride, count, work = (b.var(INT) for _ in range(4))
    first, last = (
        apply("min", apply("div", (size + 15) * (CHUNK + end), CHUNKS * 16) * 16, size) for end in (0, 1)
    )
    with b.when(work), b.lanes(first, last) as j:
        total = b.variable(b.load(totals, j))
        carry = b.variable(cast(0, total.dtype))
        with b.loop(1, count) as chunk:
            b.add_compensated(total, carry, b.load(totals, chunk * stride + j))
        b.store(out, j, total)
    return Routine([totals.buffer, out.buffer, size, stride, count, work], [], b.block)


@helper
def _next_run(keys: Shared, start: int) -> int:
    """The first position from `start` on at which a new id begins."""
    return count_below(keys, len(keys), keys[start - 1] | ROW_MASK, 0) if 0 < start < len(keys) else start


@helper
def _block_end(offsets: Shared, begin: int, last: int, limit: int) -> int:
    """The first sequence after `begin` that starts at row `limit` or later, or else `last`."""
    end = begin + 1
    while end < last and offsets[end] < limit:
        end += 1
    return end
