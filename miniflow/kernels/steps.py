"""What the kernels of loops share.

Sequences are sorted by length, so those still running are always the first few. What a loop holds for each
sequence is put in that order once, and a step sees a prefix of it. Inputs and outputs stay as they are: a
step finds its rows of them by their indices.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from miniflow import jit
from miniflow.compiler.nodes import Loop, Repeat, Running
from miniflow.core.dims import Dim
from miniflow.core.lod import Lengths, Offsets, length_at
from miniflow.jit import In, Out, SeqIn, SeqOut, Shared, SharedOut, length, position, prefetch, row, sequence
from miniflow.jit.standard import ROW_BITS, ROW_MASK
from miniflow.kernels.concat import put
from miniflow.kernels.positions import first_row


@jit.per_row
def take_row(index: In, whole: Shared, out: Out, onward: int | None = None) -> None:
    """In a loop, the next step's row lies `onward` from this one, and is prefetched."""
    if onward is not None:
        prefetch(whole, index[0] + onward)
    put(whole.row(index[0]), 0, out)


@jit.per_row
def put_row(index: In, value: In, whole: SharedOut, onward: int | None = None) -> None:
    if onward is not None:
        prefetch(whole, index[0] + onward)
    put(value, 0, whole.row(index[0]))


@jit.per_row
def rows_of_picked(picked: SeqIn, starts: Shared, index: Out) -> None:
    index[0] = starts[picked[0]] + position()


def _picked_lengths(offsets: Offsets, picked: Offsets) -> Lengths:
    for i in range(len(picked)):
        yield length_at(offsets, picked[i])


def _first_lengths(offsets: Offsets, count: int) -> Lengths:
    for i in range(count):
        yield length_at(offsets, i)


class Selection:
    """Some sequences, by their numbers in `picked`. A value's depth is as in `ops.loops`."""

    def __init__(self, ctx: jit.Context, picked: jit.Tensor) -> None:
        self.ctx, self.picked = ctx, picked
        self._indices: dict[tuple[Dim, int], jit.Tensor] = {}

    def indices(self, rows: Dim, depth: int) -> jit.Tensor:
        """Which of these rows belong to the picked sequences, with a LoD level for each of `depth`."""
        if depth and (rows, depth) not in self._indices:
            above = self.indices(rows.parent, depth - 1)
            own = Dim.computed(_picked_lengths, rows.offsets, above, parent=above.rows)
            first_row(starts := self.ctx.temporary([rows.parent], "int64"), over=rows)
            rows_of_picked(above, starts, indices := self.ctx.temporary([own], "int64"))
            self._indices[rows, depth] = indices
        return self._indices[rows, depth] if depth else self.picked

    def take(self, tensor: jit.Tensor, depth: int = 0) -> jit.Tensor:
        indices = self.indices(tensor.rows, depth)
        take_row(indices, tensor, out := self.ctx.temporary([indices.rows, *tensor.dims[1:]], tensor.dtype))
        return out

    def put(self, taken: jit.Tensor, out: jit.Tensor | None, depth: int = 0) -> None:
        """The reverse of `take`, if each sequence was picked once."""
        if out:
            put_row(self.indices(out.rows, depth), taken, out)


@contextmanager
def repeating(ctx: jit.Context, loop: Loop) -> Iterator[Repeat]:
    """What the block declares is the loop's step."""
    ctx.recorder.nodes.append(loop)
    ctx.recorder.open_loops += 1
    yield (end := Repeat())
    ctx.recorder.open_loops -= 1
    ctx.recorder.nodes.append(end)


@jit.per_sequence
def length_keys(longest: int, key: SeqOut, start: SeqOut) -> None:
    """Keys that sort the longest sequence first, and the row at which each sequence starts."""
    key[0], start[0] = (longest - length()) << ROW_BITS | sequence(), row()


@jit.per_row
def describe(
    key: In, starts: Shared, longest: int, direction: int, number: Out, size: Out, origin: Out
) -> None:
    """Unpack a sorted key into a sequence's number and length. `origin` is one step before its first row."""
    number[0], size[0] = key[0] & ROW_MASK, longest - (key[0] >> ROW_BITS)
    origin[0] = starts[number[0]] + (size[0] if direction < 0 else -1)


@jit.per_row
def row_at(origin: In, time: int, direction: int, index: Out) -> None:
    index[0] = origin[0] + time * direction


def _successor(size: int) -> int:
    return size + 1


def _running(offsets: Offsets, time: int) -> int:
    count = 0
    for i in range(len(offsets) - 1):
        count += length_at(offsets, i) >= time
    return count


class Steps(Selection):
    """A loop along the sequences of `rows`. Step `time` takes each one's row of that number, from 1."""

    def __init__(self, ctx: jit.Context, rows: Dim, reverse: bool, backward: bool = False) -> None:
        longest, self.direction = rows.longest, -1 if reverse else 1
        self.onward = -self.direction if backward else self.direction  # from one step's row to the next one's
        keys, starts, numbers, lengths, origins = (
            ctx.temporary([rows.parent.dense], "int64") for _ in range(5)
        )
        length_keys(longest, keys, starts, over=rows)
        keys = ctx.sorted(keys, longest.derive(_successor, longest))
        describe(keys, starts, longest, self.direction, numbers, lengths, origins)
        super().__init__(ctx, numbers)
        self.time, self._origins = Dim("the number of the step"), origins
        self.count = Dim.computed(_running, rows.offsets, self.time)
        self._running = Running(self.count, lengths, rows)
        self._loop = Loop(self.time, longest, backward, self._running)

    def level(self, taken: Dim, depth: int) -> Dim:
        """How many rows of a tensor from `take` belong to running sequences."""
        if not depth:
            return self.count
        above = self.level(taken.parent, depth - 1)
        return taken.derive(_first_lengths, taken.offsets, above, parent=above)

    def prefix(self, taken: jit.Tensor, depth: int = 0) -> jit.Tensor:
        return taken.reshape(self.level(taken.rows, depth), *taken.dims[1:])

    def temporary(self, like: jit.Tensor, *row: Dim) -> jit.Tensor:
        """A tensor with a row for each running sequence, of the sizes `row` or else as in `like`."""
        return self.ctx.temporary([self.count, *(row or like.dims[1:])], like.dtype)

    @contextmanager
    def each(self, *outputs: jit.Tensor | None) -> Iterator[jit.Tensor]:
        """The block declares the step. It gets the index of the current row of each running sequence.

        The step must write only those rows of `outputs`.
        """
        self._running.stacked.update(output.storage for output in outputs if output)
        with repeating(self.ctx, self._loop):
            row_at(self.prefix(self._origins), self.time, self.direction, at := self.temporary(self._origins))
            yield at
