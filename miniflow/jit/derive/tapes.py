"""Tapes: memory with a place for a value in each iteration of some loops.

The backward pass computes most forward values again. It cannot do so for a value that was read from memory
and then overwritten, so it first runs the forward code, which records those. A loop's results are small and
costly to compute again, so where they fit a tensor the forward launch itself saves them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from miniflow.jit import language, tree
from miniflow.jit.builder import Region
from miniflow.jit.derive.footprints import written_once
from miniflow.jit.derive.form import Form
from miniflow.jit.derive.interface import Interface, Source
from miniflow.jit.derive.ssa import Carry, Loop, NotDerivedError, Read, Write, loops_in, refusal, walk
from miniflow.jit.polynomial import Polynomial
from miniflow.jit.scratch import Bound, bound_of
from miniflow.jit.tensor import MAX_LOCAL
from miniflow.jit.tree import INT, ZERO, Block, Buffer, Expr, apply, cast, is_float
from miniflow.jit.views import Window

ONE = cast(1, INT)


@dataclass(frozen=True)
class Place:
    buffer: Buffer
    index: Expr  # in terms of the SSA form


class Tapes:
    def __init__(self, form: Form, interface: Interface, kind: str, saves: bool) -> None:
        self.form, self.interface, self.kind, self.saves = form, interface, kind, saves
        self.saved: dict[Buffer, tuple[Window, Expr]] = {}  # as the forward body writes it, and its size
        self.writes: dict[Buffer, list[Write]] = defaultdict(list)
        for access in form.accesses:
            if isinstance(access, Write):
                self.writes[access.buffer].append(access)
        self.once = {buffer for buffer in self.writes if self._is_written_once(buffer)}
        self._before: dict[int, list[tuple[Buffer, Block]]] = defaultdict(list)  # by the id of a statement
        self._after: dict[int, list[tuple[Buffer, Block]]] = defaultdict(list)
        self._places: dict[object, Place | None] = {}
        self.extents: dict[Loop, Expr | None] = {}
        sizes = dict(interface.sizes)
        for loop in (step for step in walk(form.steps) if isinstance(step, Loop)):
            self.extents[loop] = self._extent(loop, sizes) if loop.counted else None

    def _is_written_once(self, buffer: Buffer) -> bool:
        windows = [self.form.body.parameters[index] for index in self.interface.indices.get(buffer, ())]
        had_values = any(w.role.reads and w.role is not language.SharedOut for w in windows)  # type: ignore[union-attr]
        writes = self.writes[buffer]
        return not had_values and not any(write.adds for write in writes) and written_once(self.form, writes)

    def _extent(self, loop: Loop, sizes: dict[Expr, Bound]) -> Expr | None:
        """An upper bound on a loop's iterations, if there is one. Adds its variable's bound to `sizes`."""
        definitions = self.form.definitions
        low, high = (loop.start, loop.stop) if loop.step > 0 else (loop.stop + 1, loop.start + 1)
        terms = (Polynomial.of(high, definitions) - Polynomial.of(low, definitions)).terms
        sides = [ZERO, ZERO]  # the positive terms, and the negative ones
        # The order must be the same in every process, since it shapes the code and so its name in the cache.
        for unknowns, factor in sorted(
            ((sorted(term, key=repr), factor) for term, factor in terms), key=repr
        ):
            sides[factor < 0] += _product([cast(abs(factor), INT), *unknowns])
        sizes[loop.var] = Bound(
            bound_of(high, sizes, definitions).most, bound_of(low, sizes, definitions).natural
        )
        most = bound_of(sides[0] - sides[1], sizes, definitions).most
        return cast(-(-most.value // abs(loop.step)), INT) if most and most.op == "const" else most

    def new(self, dtype: str, loops: Sequence[Loop], each: Expr = ONE) -> Place:
        """Scratch with `each` elements for each iteration."""
        buffer = self.interface.local(self._size(loops) * each, dtype)
        for loop in (loop for loop in loops if not self.extents[loop]):
            self.interface.refusals[buffer] = refusal(
                loop.origin.where,
                "a value must be kept from each iteration of this loop, and their number has no known bound",
                "Loop over `range(min(n, limit))`, with a constant or the size of a view as the limit",
            )
        return Place(buffer, self._index(loops) * self.interface.count(each))

    def _size(self, loops: Iterable[Loop]) -> Expr:
        return _product(self.extents[loop] or ONE for loop in loops)

    def _index(self, loops: Sequence[Loop], in_tree: bool = False) -> Expr:
        """The number of the current iteration of these loops, in the SSA form's variables or `in_tree`.

        A `lanes` loop counts last, so that its lanes get consecutive places.
        """
        index = ZERO
        for loop in sorted((loop for loop in loops if loop.counted), key=lambda loop: loop.lanes):
            var, start = (loop.origin.var, loop.origin.start) if in_tree else (loop.var, loop.start)  # type: ignore[union-attr]
            done = var - start if loop.step > 0 else start - var
            done = done if abs(loop.step) == 1 else apply("div", done, abs(loop.step))
            index = index * self.interface.count(self.extents[loop] or ONE) + done
            index = tree.ramp(index) if loop.lanes else index
        return index

    def _record(self, place: Place, loops: Sequence[Loop], after: tree.Statement, var: Expr) -> Place:
        store = tree.Store(place.buffer, self._index(loops, in_tree=True), var)
        self._after[id(after)].append((place.buffer, [store]))
        return place

    def of_read(self, read: Read) -> Place:
        """Where the backward pass finds what a read gave."""
        if read not in self._places:
            self._places[read] = self._place_of(read)
        return self._places[read]  # type: ignore[return-value]

    def _place_of(self, read: Read) -> Place:
        buffer, interface, loops = read.buffer, self.interface, read.loops
        window, writes = interface.window(buffer), self.writes.get(buffer, [])
        if window and not writes:
            return Place(interface.add("before", buffer), read.index)
        outside = [loop for loop in loops if any(loop in write.path for write in writes)]
        later = self.form.accesses[self.form.accesses.index(read) :]
        is_final = not outside and not any(write in later for write in writes)
        if is_final or (buffer in self.once and not (window and window.role.reads)):
            return Place(interface.add("after", buffer) if window else buffer, read.index)
        inside = loops[len(outside) :]
        if read.var and (len(inside) < 2 or any(loop.lanes for loop in outside)):
            return self._record(self.new(read.var.dtype, loops), loops, read.origin, read.origin.var)  # type: ignore[union-attr]
        # Its elements are read many times between changes, so a copy of the buffer is the smaller tape.
        b, whole = interface.b, interface.region(buffer)
        place = self.new(buffer.dtype, outside, interface.bound(buffer))
        in_lanes, b.in_lanes = b.in_lanes, False
        with b.into([]) as copy:
            b.copy(whole, Region(place.buffer, self._index(outside, True) * whole.width, None, whole.width))
        b.in_lanes = in_lanes
        self._before[id(inside[0].origin if inside else read.origin)].append((place.buffer, copy))
        return Place(place.buffer, place.index + read.index)

    def of_result(self, loop: Loop, carry: Carry) -> Place | None:
        """Where the backward pass finds a loop's result. None if it runs the loop again."""
        if carry not in self._places:
            loops, dtype = loops_in(loop.path), carry.result.dtype
            buffer = self._to_save(loop, dtype) if carry.variable else None
            place = Place(buffer, self._index(loops)) if buffer else None
            place = place or (None if loop.counted else self.new(dtype, loops))
            if place and carry.variable:
                self._record(place, loops, loop.origin, carry.variable)
            elif place:
                self.interface.refusals[place.buffer] = refuse_while(loop)
            self._places[carry] = place
        return self._places[carry]

    def _to_save(self, loop: Loop, dtype: str) -> Buffer | None:
        """A new output of the forward launch, to hold a result of this loop.

        None if it would be much larger than the launch's own tensors.
        """
        loops = loops_in(loop.path)
        tests = [region[0].condition for region in loop.path if isinstance(region, tuple)]
        # A test on floats could round the other way when it is repeated, and then nothing would be there.
        if any(is_float(var.dtype) for test in tests for var in self.form.sources(test)):
            return None
        if not (self.saves and all(self.extents[outer] for outer in loops)):
            return None
        size = self._size(loops)
        if len(terms := Polynomial.of(size).terms) != 1:
            return None
        ((unknowns, factor),) = terms
        windows = [p for p in self.form.body.parameters if isinstance(p, Window)]
        own = {self.form.body.item.get(language.length), *(w.rows for w in windows if w.role.part == "own")}
        lengths = [unknown for unknown in unknowns if unknown in own and self.kind == "sequence"]
        widths = [unknown for unknown in unknowns if any(unknown is w.width for w in windows)]
        if len(lengths) > 1 or len(widths) > 1 or len(lengths + widths) < len(unknowns):
            return None
        if factor > (8 if widths else MAX_LOCAL):
            return None
        b, width = self.interface.b, _product([cast(factor, INT), *widths])
        buffer, width = Buffer(b.name("saved"), dtype), width if width.op == "const" else b.var(INT)
        by_sequence = self.kind == "sequence" and not lengths
        reader, writer = (language.SeqIn, language.SeqOut) if by_sequence else (language.In, language.Out)
        rows = b.var(INT) if lengths else None
        self.interface.parameters[Source("saved", len(self.saved))] = Window(
            buffer, rows, width, width, reader
        )
        self.saved[buffer] = Window(buffer, rows, width, width, writer), size
        return buffer

    def recording(self, wanted: set[Buffer]) -> Block:
        """The forward body's tree, with the statements that fill these tapes."""

        def added(notes: list[tuple[Buffer, Block]]) -> Block:
            return [statement for buffer, block in notes if buffer in wanted for statement in block]

        def expand(statement: tree.Statement, copy: tree.Statement) -> Block:
            key = id(statement)
            return [*added(self._before[key]), *self.form.before[key], copy, *added(self._after[key])]

        return tree.copied(self.form.block, expand)


def refuse_while(loop: Loop) -> NotDerivedError:
    return refusal(
        loop.origin.where,
        "a gradient passes through this `while` loop, whose iterations cannot be counted beforehand",
        "Write it as `for ... in range(limit)` with a `break`",
    )


def _product(factors: Iterable[Expr]) -> Expr:
    result = ONE
    for factor in factors:
        result *= factor
    return result
