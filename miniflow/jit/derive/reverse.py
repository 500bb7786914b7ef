"""The backward pass: each list of steps is replayed, and then differentiated from last to first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from miniflow.jit import tree
from miniflow.jit.builder import Builder
from miniflow.jit.derive import rules
from miniflow.jit.derive.replay import Replay, whole
from miniflow.jit.derive.shadows import Shadows
from miniflow.jit.derive.ssa import Branch, Carry, Loop, Product, Read, Steps, Write, flows, refusal
from miniflow.jit.derive.tapes import Place, refuse_while
from miniflow.jit.tree import BOOL, Buffer, Expr, apply, cast, select

Adjoints = dict[Expr, Expr]  # for a variable of the form: its gradient so far
Terms = Iterable[tuple[Expr, Expr | None]]


class _Totals:
    """Sums what a loop or a branch adds to the gradients of the values outside it."""

    def __init__(self, b: Builder) -> None:
        self.b, self.block, self.at, self.in_lanes = b, b.block, len(b.block), b.in_lanes
        self.variables: dict[Expr, Expr] = {}

    def add(self, adjoints: Adjoints) -> None:
        for var, term in adjoints.items():
            if not (total := self.variables.get(var)):
                total = self.variables[var] = self.b.var(var.dtype, self.in_lanes, mutable=True)
                self.block.insert(self.at, tree.Assign(total, cast(0, var.dtype)))
            if self.in_lanes:
                self.b.assign(total, total + term)
            else:
                self.b.reduce(total, "add", term)

    def terms(self) -> Adjoints:
        return {var: self.b.let(total) for var, total in self.variables.items()}


class Reverse(Replay):
    def __init__(self, shadows: Shadows, results: dict[Expr, Expr], direct: set[Expr | Buffer]) -> None:
        super().__init__(shadows.tapes, results)
        self.shadows, self.active = shadows, shadows.active
        # The op's incoming gradients, and what PLAIN operations make of them. No branch or maximum in this
        # body has set these to zero, so products with them need no guard against an infinite factor.
        self.plain = direct
        self.waiting: dict[Read, Place] = {}  # the gradients of deferred reads

    def reverse(self, steps: Steps, seeds: Terms = ()) -> Adjoints:
        """Returns the gradients of the values from outside these steps."""
        adjoints: Adjoints = {}
        self._add(adjoints, seeds)
        self.replay(steps, with_history=not self.form.body.in_lanes)
        for step in reversed(steps):
            match step:
                case tree.Assign(var, value) if var in adjoints:
                    self._add(adjoints, self._operation(var, value, adjoints.pop(var)))
                case Read(var=Expr() as var) if step in self.shadows.reads:
                    self._add(adjoints, self._read(step, adjoints.pop(var, cast(0, var.dtype))))
                case Write(value=Expr() as value) if step.buffer in self.active:
                    self._add(adjoints, [(value, self._write(step))])
                case Product() if step.out.buffer in self.active:
                    self._product(step)
                case Branch():
                    self._add(adjoints, self._branch_back(step, adjoints))
                case Loop() if self._passes_gradient(step):
                    self._add(adjoints, self._loop(step, adjoints))
        return adjoints

    def _add(self, adjoints: Adjoints, terms: Terms) -> None:
        for var, term in terms:
            if term and var in self.active:
                is_plain = self.plain >= {term, adjoints.get(var, term)}
                adjoints[var] = self.b.let(adjoints[var] + term if var in adjoints else term)
                if is_plain:
                    self.plain.add(adjoints[var])

    def _passes_gradient(self, loop: Loop) -> bool:
        writes = (write for buffer in self.shadows.buffers for write in self.tapes.writes.get(buffer, ()))
        return any(target in self.active for _, target in flows([loop])) or any(
            loop in w.path for w in writes
        )

    def _operation(self, var: Expr, value: Expr, d: Expr) -> Terms:
        if value.op not in rules.KNOWN:
            raise refusal(
                self.form.body.where, f"`{value.op}` has no known derivative", "Compute it another way"
            )
        args = [*map(self.value, value.args)]
        guarded = d not in self.plain or value.in_power
        found = rules.gradients_of(value.op, d, self.value(var), args, guarded)
        self.plain.update(filter(None, found) if d in self.plain and value.op in rules.PLAIN else ())
        return zip(value.args, found, strict=True)

    def _read(self, read: Read, d: Expr) -> Terms:
        if not (loop := self.shadows.deferred.get(read)):
            self._accumulate(read, self.value(read.index), d)
        elif read.var and self.shadows.is_invariant(read, loop):
            return [(read.var, d)]  # it is summed on the way out, like any value from outside the loop
        else:
            self.store(self.waiting[read], d)
        return []

    def _accumulate(self, read: Read, index: Expr, d: Expr) -> None:
        b, shadow = self.b, whole(self.shadows.buffers[read.buffer])
        if read in self.shadows.sole:
            with b.lanes(0, self.tapes.interface.region(shadow.buffer).width) as element:
                b.store(shadow, element, select(apply("eq", element, index), d, 0))
        else:
            b.store(shadow, index, d if read in self.shadows.first else b.load(shadow, index) + d)

    def _write(self, write: Write) -> Expr:
        place = Place(self.shadows.buffers[write.buffer], write.index)
        d = self.load(place)
        if not (write.adds or write.buffer in self.shadows.constant):
            self.store(place, cast(0, d.dtype))
        if write.buffer in self.plain and write.buffer in self.shadows.constant:
            self.plain.add(d)
        return d

    def _product(self, product: Product) -> None:
        b, dot = self.b, product.dot
        rows, columns, depth = map(self.value, (dot.rows, dot.columns, dot.depth))

        def tile(model: tree.Tile, place: Place) -> tree.Tile:
            return tree.Tile(
                place.buffer, self.value(place.index), self.value(model.stride), model.transposed
            )

        def shadow(model: tree.Tile) -> tree.Tile:
            return tile(model, Place(self.shadows.buffers[model.buffer], model.index))

        def multiply(read: Read, left: tree.Tile, right: tree.Tile, out: tree.Tile, *sizes: Expr) -> None:
            if out.transposed:
                left, right, out = _flipped(right), _flipped(left), _flipped(out)
                sizes = sizes[1], sizes[0], sizes[2]
            adds = cast(read not in self.shadows.first, BOOL)
            b.block.append(tree.Dot(left, right, out, sizes[0], sizes[1], sizes[2], adds))

        d_out = shadow(dot.out)
        if dot.b.buffer in self.active:
            left = _flipped(tile(dot.a, self.tapes.of_read(product.a)))
            multiply(product.b, left, d_out, shadow(dot.b), depth, columns, rows)
        if dot.a.buffer in self.active:
            right = _flipped(tile(dot.b, self.tapes.of_read(product.b)))
            multiply(product.a, d_out, right, shadow(dot.a), rows, depth, columns)
        if not (product.out.adds or dot.out.buffer in self.shadows.constant):
            with b.when(apply("not", self.value(dot.adds))), b.loop(0, rows) as row, b.lanes(0, columns) as j:
                b.store(whole(d_out.buffer), d_out.index + row * d_out.stride + j, 0)

    def _branch_back(self, branch: Branch, adjoints: Adjoints) -> Terms:
        seeds = [(values, adjoints.pop(var)) for var, values in branch.merges.items() if var in adjoints]
        totals = _Totals(self.b)
        for arm in self.arms(branch):
            totals.add(self.reverse(branch.arms[arm], [(values[arm], d) for values, d in seeds]))
        return totals.terms().items()

    def _loop(self, loop: Loop, adjoints: Adjoints) -> Terms:
        if not loop.counted:
            raise refuse_while(loop)
        b, terms = self.b, list[tuple[Expr, Expr]]()  # the gradients of the carries' initial values
        constant: list[tuple[Expr, Expr]] = []  # gradients that every iteration gets
        extrema: dict[Carry, tuple[Expr, Expr, Expr]] = {}  # a candidate, the winning iteration, a gradient
        carried: dict[Carry, Expr] = {}  # gradients that pass from each iteration to the one before
        for carry in loop.carries:
            if self.active.isdisjoint((carry.current, carry.next, carry.result)):
                continue
            d = adjoints.pop(carry.result, cast(0, carry.result.dtype))
            if carry.reduction == "add" or carry.term:
                constant.append((carry.term or carry.next, d))
                terms.append((carry.initial, d))
            elif carry.reduction or carry.extremum:
                candidate, winner = self._winner(loop, carry)
                extrema[carry] = candidate, winner, d
                terms.append((carry.initial, select(self._is_iteration(loop, winner), 0, d)))
            else:
                carried[carry] = b.variable(d)
        only = self.shadows.decided_by(loop)
        self._clear_waiting(loop)
        totals = _Totals(b)
        in_order = not (only or carried or self.shadows.changes_in(loop))
        with self._iterations(loop, in_order, extrema[only][1] if only else None):
            index = self.value(loop.index)
            seeds = [
                (candidate, select(apply("eq", index, winner), d, 0))
                for candidate, winner, d in extrema.values()
            ]
            seeds += [(carry.next, b.let(variable)) for carry, variable in carried.items()]
            found = self.reverse(loop.body, seeds + constant)
            for carry, variable in carried.items():
                b.assign(variable, found.pop(carry.current, 0))
            totals.add(found)
        found = totals.terms()
        for read in (read for read, lanes in self.shadows.deferred.items() if lanes is loop):
            self._catch_up(read, loop, found.pop(read.var, None))  # type: ignore[arg-type]
        return [*terms, *((carry.initial, b.let(d)) for carry, d in carried.items()), *found.items()]

    def _is_iteration(self, loop: Loop, index: Expr) -> Expr:
        reached, before = ("ge", "lt") if loop.step > 0 else ("le", "gt")
        start, stop = self.value(loop.start), self.value(loop.stop)
        return apply("and", apply(reached, index, start), apply(before, index, stop))

    def _winner(self, loop: Loop, carry: Carry) -> tuple[Expr, Expr]:
        """For a maximum or minimum: an iteration's candidate, and the first iteration with the best one.

        If the initial value is the best, that iteration lies outside the loop's bounds.
        """
        if carry.extremum:
            return carry.extremum[0], self.values[carry.extremum[1].result]
        # The best is found afresh, because the forward pass may have rounded the candidates another way.
        b, op, stop = self.b, str(carry.reduction), self.value(loop.stop)
        best, first = b.let(self.run(loop)[carry]), b.variable(stop)
        with self.iterating(loop):
            self.replay(loop.body)
            candidate = self.value(carry.next)
            wins = apply("or", apply("eq", candidate, best), apply("ne", candidate, candidate))
            b.reduce(first, "min", select(wins, self.value(loop.index), stop))
        return carry.next, b.let(select(rules.keeps_first(op, self.value(carry.initial), best), stop, first))

    @contextmanager
    def _iterations(self, loop: Loop, in_order: bool, only: Expr | None) -> Iterator[None]:
        """Open the backward loop: just the iteration `only`, or else all of them.

        They run from last to first, or `in_order` if no gradient passes from one to another.
        """
        b, step = self.b, loop.step
        start, stop = self.value(loop.start), self.value(loop.stop)
        if only:
            with b.when(self._is_iteration(loop, only)):
                self.restore(loop, only)
                yield
        elif loop.lanes and loop not in self.shadows.scalar:
            with self.iterating(loop):
                yield
        elif in_order and not loop.lanes:  # and so the carries need no tape
            with self.advancing(loop):
                yield
        else:
            sign = 1 if step > 0 else -1
            last = stop - sign
            if step != sign:  # the last iteration may lie short of the end
                count = apply("max", apply("div", stop - start + (step - sign), step), 0)
                last = start + (count - 1) * step
            with b.loop(last, start - sign, -step) as iteration:
                self.restore(loop, iteration)
                yield

    def _clear_waiting(self, loop: Loop) -> None:
        """Make a tape for each of a loop's deferred reads. One under a branch may not fill it."""
        for read, lanes in self.shadows.deferred.items():
            if lanes is loop and not self.shadows.is_invariant(read, loop):
                self.waiting[read] = self.tapes.new(read.buffer.dtype, read.loops[read.loops.index(loop) :])
                if _is_conditional(read, loop):
                    self.b.zero(self.tapes.interface.region(self.waiting[read].buffer))

    def _catch_up(self, read: Read, loop: Loop, total: Expr | None) -> None:
        """Add a deferred read's gradients to the shadow, with the `lanes` loop now innermost."""
        b, value = self.b, partial(self.recomputed, loop=loop)
        with ExitStack() as nest:
            if place := self.waiting.get(read):
                for inner in read.loops[read.loops.index(loop) + 1 :]:
                    counting = b.loop(value(inner.start), value(inner.stop), inner.step)
                    self.values[inner.var] = nest.enter_context(counting)
                if read.index.varying:
                    lanes = nest.enter_context(b.lanes_loop(value(loop.start), value(loop.stop)))
                    lanes.serial, self.values[loop.var] = self.shadows.collide(loop, [read], True), lanes.var
                    total = b.load(whole(place.buffer), value(place.index))
                else:
                    total = b.variable(cast(0, read.buffer.dtype))
                    with self.iterating(loop):
                        b.reduce(total, "add", b.load(whole(place.buffer), value(place.index)))
            if total:
                if _is_conditional(read, loop) or not read.index.varying:  # the index may be out of bounds
                    nest.enter_context(b.when(apply("ne", total, 0)))
                self._accumulate(read, value(read.index), total)


def _is_conditional(read: Read, loop: Loop) -> bool:
    return any(isinstance(region, tuple) for region in read.path[read.path.index(loop) :])


def _flipped(tile: tree.Tile) -> tree.Tile:
    return replace(tile, transposed=not tile.transposed)
