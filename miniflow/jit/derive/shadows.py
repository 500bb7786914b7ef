"""Shadows: for each buffer that a gradient passes through, the memory that holds that gradient.

In reverse, a read adds to the shadow's element, and a write takes the element and leaves zero.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from miniflow.jit import language, tree
from miniflow.jit.collisions import may_collide
from miniflow.jit.derive.footprints import NONE, footprint, tiled
from miniflow.jit.derive.ssa import Carry, Loop, Read, Write, walk
from miniflow.jit.derive.tapes import Tapes
from miniflow.jit.polynomial import Polynomial
from miniflow.jit.tree import Buffer, Expr
from miniflow.jit.views import Element, Window


class Shadows:
    """Chooses each active buffer's shadow, and how each read will add to it.

    `active` has the values and buffers that lie between a `varied` input and an output whose gradient has
    `arrived`. In the buffers of `once`, the kernel promises to overwrite nothing.
    """

    def __init__(
        self,
        tapes: Tapes,
        active: set[Expr | Buffer],
        varied: Collection[Buffer],
        arrived: Collection[Buffer],
        once: Collection[Buffer],
    ) -> None:
        self.once = once
        self.tapes, self.form, self.interface, self.active = tapes, tapes.form, tapes.interface, active
        self.reads = [
            access for access in self.form.accesses if isinstance(access, Read) and self._is_active(access)
        ]
        self.buffers: dict[Buffer, Buffer] = {}
        self.constant: set[Buffer] = set()  # those whose shadow is the incoming gradient, and only read
        self.first: set[Read] = set()  # the first to reach their elements in reverse: they store, not add
        self.sole: set[Read] = set()  # a buffer's only read, run once: it also zeroes the other elements
        self.scalar: set[Loop] = set()  # `lanes` loops whose reverse runs one iteration at a time
        self.deferred: dict[Read, Loop] = {}  # lanes would collide, so these add to the shadow after the loop
        for loop in walk(self.form.steps):
            if isinstance(loop, Loop) and loop.lanes:
                self._avoid_collisions(loop)
        for buffer in dict.fromkeys(access.buffer for access in self.form.accesses):
            window = self.interface.window(buffer)
            if buffer in active and (not window or window.role.writes):
                self.buffers[buffer] = self._of_written(buffer, buffer in varied, buffer in arrived)
            elif buffer in active:
                self.buffers[buffer] = self._of_input(buffer)

    def _is_active(self, read: Read) -> bool:
        target = read.var or read.origin.out.buffer  # type: ignore[union-attr]
        return read.buffer in self.active and target in self.active

    def _of_input(self, buffer: Buffer) -> Buffer:
        window = self.interface.window(buffer)
        assert window
        by_sequence = language.SeqOut if self.tapes.kind == "sequence" else language.SeqSum
        roles = {"own": language.Out, "sequence": by_sequence, "siblings": SiblingsSum, "whole": language.Sum}
        reads, role = [read for read in self.reads if read.buffer == buffer], roles[window.role.part]
        if role is language.Sum and self._rows_are_apart(reads):  # the launch fills it with zeros
            self.first.update(self._if_distinct(reads))
            return self.interface.add("gradient", buffer, language.SharedOut)
        shadow = self.interface.add("gradient", buffer, role)
        if not role.sums:
            covering = self._covering(reads, window.size)
            self.first.update(covering)
            if not covering and len(reads) == 1 and reads[0].var and not reads[0].path:
                self.sole.update(reads)
            elif not covering:
                self.interface.initialize(shadow)
                self.first.update(self._if_distinct(reads))
        return shadow

    def _of_written(self, buffer: Buffer, varied: bool, arrived: bool) -> Buffer:
        interface, window = self.interface, self.interface.window(buffer)
        loses_nothing = buffer in self.once or all(write.adds for write in self.tapes.writes[buffer])
        is_read = any(read.buffer == buffer for read in self.reads)
        if arrived and not is_read and (loses_nothing or (buffer in self.tapes.once and not varied)):
            self.constant.add(buffer)
            return interface.add("incoming", buffer)
        if window and window.role is language.SharedOut:  # the launch fills it with the incoming gradient
            return interface.add("gradient", buffer, language.SharedOut)
        if window and varied:
            role = language.Out if window.role.part == "own" else language.SeqOut
            shadow = interface.add("gradient", buffer, role)
        else:
            shadow = interface.local(interface.bound(buffer), buffer.dtype)
        interface.initialize(shadow, interface.add("incoming", buffer) if arrived else None)
        return shadow

    def _if_distinct(self, reads: list[Read]) -> list[Read]:
        """The reads, if no element is read twice."""
        return reads if tiled([footprint(self.form, read) for read in reads], dense=False) else []

    def _rows_are_apart(self, reads: list[Read]) -> bool:
        """Whether the rows of a `per_row` launch read different parts of a Shared tensor."""
        span = self.tapes.kind == "row" and tiled([*{footprint(self.form, read) for read in reads}])
        if not span:
            return False
        row, size = self.form.body.item[language.row], span[1] - span[0]
        stride = span[0].slope(row)
        rest = span[0] - stride * Polynomial.of(row)
        same_for_all = self.interface.sizes.keys() - self.form.body.item.values()
        windows = [p for p in self.form.body.parameters if isinstance(p, Window) and p.role.part != "whole"]
        same_for_all -= {window.rows for window in windows}
        if any(self.form.sources(unknown) - same_for_all for unknown in rest.unknowns + size.unknowns):
            return False
        return stride.is_multiple_of(size)

    def _covering(self, reads: list[Read], size: Expr) -> list[Read]:
        """Reads whose gradients set every element before any other adds to it, so nothing need clear it."""
        if any(read in self.deferred for read in reads):
            return []
        footprints = {read: footprint(self.form, read) for read in reads}

        def follows(read: Read, last: list[Read]) -> bool:
            own, others = footprints[read], [footprints[other] for other in last]
            if not any(loop in other.path for other in last for loop in read.loops):
                return True
            return any(own and other and own.beside(other) == other.beside(own) for other in others)

        for split in reversed(range(len(reads))):
            last = reads[split:]
            if any(not isinstance(region, Loop) or self.decided_by(region) for region in last[0].path):
                break
            if tiled([footprints[read] for read in last]) == (NONE, Polynomial.of(self.form.value(size))):
                return last if all(follows(read, last) for read in reads[:split]) else []
        return []

    def changes_in(self, loop: Loop) -> bool:
        """Whether a gradient may pass through memory from one iteration to another."""
        for buffer in self.buffers.keys() - self.constant:
            writes = [write for write in self.tapes.writes.get(buffer, ()) if loop in write.path]
            is_read = any(read.buffer == buffer and loop in read.path for read in self.reads)
            if writes and (is_read or not all(write.adds for write in writes)):
                return True
        return False

    def decided_by(self, loop: Loop) -> Carry | None:
        """The loop's maximum or minimum, if nothing else in the loop has a gradient.

        Only the winning iteration then needs to be reversed.
        """
        carries = [carry for carry in loop.carries if carry.next in self.active]
        writes = (a for a in self.form.accesses if isinstance(a, Write) and a.buffer in self.active)
        if len(carries) != 1 or any(loop in write.path for write in writes):
            return None
        if carries[0].result.varying:  # each lane goes to an iteration of its own
            steps = [step for step in loop.body if not isinstance(step, tree.Assign)]
            if not all(isinstance(s, Read) and s.index.varying and s not in self.deferred for s in steps):
                return None
        return carries[0] if carries[0].extremum or carries[0].reduction in ("max", "min") else None

    def _avoid_collisions(self, loop: Loop) -> None:
        """Lanes that read one element would all add to its shadow. Defer those reads, or go lane by lane."""
        if self.decided_by(loop):
            return
        deferred: list[Read] = []
        inside = [read for read in self.reads if loop in read.path]
        for buffer in dict.fromkeys(read.buffer for read in inside):
            reads = [read for read in inside if read.buffer == buffer]
            varying = [read for read in reads if read.index.varying]
            deferred += reads if self.collide(loop, varying) else [r for r in reads if r not in varying]
        if loop.origin.serial or not all(self._can_wait(read, loop) for read in deferred):  # type: ignore[union-attr]
            self.scalar.add(loop)
        else:
            self.deferred |= dict.fromkeys(deferred, loop)

    def collide(self, loop: Loop, reads: Sequence[Read], innermost: bool = False) -> bool:
        """Whether two iterations of a `lanes` loop, perhaps made the `innermost`, might read one element."""
        if not reads or tiled([*{footprint(self.form, read) for read in reads}]):
            return False
        fixed = {nested.var for read in reads for nested in read.loops if innermost}
        changing = [var for var in self.form.homes if self.form.is_inside(var, loop) and var not in fixed]
        inner: tree.Block = [tree.Assign(var, var) for var in changing]
        outline = tree.Lanes(loop.var, loop.start, loop.stop, "", inner)
        touched = [(Element(read.buffer, read.index, None), True) for read in reads]
        return may_collide(outline, touched, self.form.definitions, {})

    def _can_wait(self, read: Read, loop: Loop) -> bool:
        """Whether a read can be deferred: its index is known after the loop, and no write intervenes."""
        inner = read.loops[read.loops.index(loop) + 1 :]
        counters = {nested.var for nested in (loop, *inner)}
        needed = [read.index, *(bound for nested in inner for bound in (nested.start, nested.stop))]
        sources = {var for expr in needed for var in self.form.sources(expr)} - counters
        bounded = self.is_invariant(read, loop) or all(self.tapes.extents[n] for n in (loop, *inner))
        written = any(loop in write.path for write in self.tapes.writes.get(read.buffer, ()))
        return bounded and not written and not any(self.form.is_inside(var, loop) for var in sources)

    def is_invariant(self, read: Read, loop: Loop) -> bool:
        return not any(self.form.is_inside(var, loop) for var in self.form.sources(read.index))


class SiblingsSum(language.View):
    """The gradient of `Siblings`. Rows would collide in it, so one thread takes all rows of a sequence."""

    writes, sums, part = True, True, "siblings"
