"""What a back end decides about a group: how its rows are cut into chunks and items, and where scratch is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from miniflow.compiler.nodes import Group, Launch, Loop, Task
from miniflow.compiler.scratch import Term, largest
from miniflow.compiler.sums import Sums
from miniflow.compiler.symbols import Symbols
from miniflow.core.dims import Dim
from miniflow.jit.builder import Region
from miniflow.jit.function import helper
from miniflow.jit.language import Shared
from miniflow.jit.standard import ROW_BITS
from miniflow.jit.tensor import Storage
from miniflow.jit.tree import CHUNK, Expr, Routine, apply


@dataclass(frozen=True)
class Item:
    """Rows that a routine takes through all of a group's launches. With an `id`, they count sorted keys."""

    start: Expr
    stop: Expr
    sequence: Expr | None = None  # if they all lie in this one
    whole: bool = False  # whether they are all of it
    sequences: tuple[Expr, Expr] | None = None  # if they are this range of whole sequences
    id: Expr | None = None


class Schedule:
    chunks: Dim
    sums: Sums
    copies_sequence_rows = False  # whether a body works on a local copy of a SeqOut
    rows_at_once = False  # whether an item's rows may run side by side, so that they share no scratch

    def __init__(self, group: Group) -> None:
        self.group = group
        self.symbols = Symbols(group.launches[0].real)
        self.b = self.symbols.builder

    def each_item(self, emit: Callable[[Item], None]) -> None:
        """Build the loop over one chunk's items, with `emit` for the work on each."""
        {"blocks": self.blocks, "sequences": self.sequences, "ids": self.ids}[self.group.items](emit)

    def blocks(self, emit: Callable[[Item], None]) -> None:
        raise NotImplementedError

    def sequences(self, emit: Callable[[Item], None]) -> None:
        raise NotImplementedError

    def ids(self, emit: Callable[[Item], None]) -> None:
        raise NotImplementedError

    def scratch(self, size: Dim, dtype: str) -> Region:
        """A row that is too long for the stack, and that no other chunk uses meanwhile."""
        raise NotImplementedError

    def body_scratch(self, launch: Launch, terms: list[Term], dtype: str, sequence: Expr | None) -> Region:
        """Room for one of a body's `local`s, in the given sequence."""
        return self.scratch(largest(terms), dtype)

    @property
    def largest_block(self) -> Dim:
        """A `per_block` body sees no more rows than this."""
        return self.group.rows

    def item_scratch(self, width: Dim, dtype: str) -> Region | None:
        """Room for all of an item's rows; None to keep them in the whole tensor."""
        return None

    def tasks(self) -> list[Task]:
        """The routine that has been built, and any that must follow it."""
        raise NotImplementedError

    def task(self, routine: Routine, work: Dim) -> Task:
        symbols, written = self.symbols, {*self.group.writes, *self.symbols.temporaries}
        writes = [
            source for source in symbols.parameters if isinstance(source, Storage) and source in written
        ]
        return Task(routine, [*symbols.parameters], self.chunks, work, writes, failures=symbols.failures)

    def steps(self, loop: Loop, block: Dim, emit: Callable[[Item], None]) -> None:
        """A chunk is one `block` of sequences. Its items are those still running, at each step in turn."""
        assert loop.running
        b, symbols = self.b, self.symbols
        whole, size = symbols.whole(loop.running.lengths), symbols.width(block)
        lengths, first = Region(whole.buffer, whole.offset, None, whole.size), b.let(CHUNK * size)
        last, end = b.let(apply("min", first + size, whole.size)), b.variable(first + 1)
        with b.when(apply("lt", first, last)):
            longest = b.load(lengths, first)
            with b.loop(0, longest) as done:
                time = symbols.parameters[loop.time] = b.let(longest - done if loop.backward else done + 1)
                b.assign(end, symbols.call(_running_end, lengths, end, last, time))
                emit(Item(first, b.let(apply("min", end, last))))  # which shows `dot` how few rows it gets
        del symbols.parameters[loop.time]

    def each_id(self, first: Expr, last: Expr, emit: Callable[[Item], None]) -> None:
        """The loop over the runs of one id among these sorted keys."""
        b, keys = self.b, self.keys
        stop = b.variable(first)
        with b.repeat(lambda: apply("lt", stop, last)):
            start = b.let(stop)
            id = b.let(apply("shr", b.load(keys, start), ROW_BITS))
            b.assign(stop, self.symbols.call(end_of_run, keys, start, last, id))
            emit(Item(start, b.let(stop), id=id))

    @property
    def keys(self) -> Region:
        keys = self.symbols.whole(self.group.launches[-1].order[0])
        return Region(keys.buffer, keys.offset, None, keys.size)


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
def _running_end(lengths: Shared, guess: int, last: int, time: int) -> int:
    """Where a block's sequences of at least this length end. Its first one is among them."""
    end = guess
    while end < last and lengths[end] >= time:
        end += 1
    while lengths[end - 1] < time:
        end -= 1
    return end


@helper
def end_of_run(keys: Shared, start: int, last: int, id: int) -> int:
    stop = start + 1
    while stop < last and keys[stop] >> ROW_BITS == id:
        stop += 1
    return stop
