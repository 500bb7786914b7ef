"""Emits the forward values of SSA steps again. Those that the backward pass does not use are pruned later."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from miniflow.jit import tree
from miniflow.jit.builder import Region
from miniflow.jit.derive import rules
from miniflow.jit.derive.ssa import Branch, Carry, Loop, Read, Steps, Write, loops_in
from miniflow.jit.derive.tapes import Place, Tapes
from miniflow.jit.tree import ZERO, Buffer, Expr, apply, cast, rebuilt, select


def whole(buffer: Buffer) -> Region:
    """A region to index a buffer through. Its size is not used."""
    return Region(buffer, ZERO, None, ZERO)


class Replay:
    """Emits steps as statements of the tree, and remembers what stands for each variable of the SSA form."""

    def __init__(self, tapes: Tapes, results: dict[Expr, Expr]) -> None:
        self.tapes, self.form, self.b = tapes, tapes.form, tapes.interface.b
        self.results = results  # the values that a per-element body returned, as parameters
        self.values: dict[Expr, Expr] = {}  # for each variable of the form: the one last emitted
        self.history: dict[Carry, Place] = {}  # a carry's value at the start of each iteration

    def value(self, expr: Expr) -> Expr:
        return rebuilt(expr, lambda var: self.values.get(var, var), self.b.in_lanes)

    def recomputed(self, expr: Expr, loop: Loop) -> Expr:
        """Like `value`, where a loop's body has not been replayed: what it defines is computed again."""

        def leaf(var: Expr) -> Expr:
            inside = var in self.form.definitions and self.form.is_inside(var, loop)
            return self.recomputed(self.form.definitions[var], loop) if inside else self.values.get(var, var)

        return rebuilt(expr, leaf, self.b.in_lanes)

    def load(self, place: Place) -> Expr:
        return self.b.load(whole(place.buffer), self.value(place.index))

    def store(self, place: Place, value: Expr) -> None:
        self.b.store(whole(place.buffer), self.value(place.index), value)

    def replay(self, steps: Steps, with_history: bool = False) -> None:
        """With `with_history`, the loops among these steps tape their carries, for the reverse pass."""
        outputs = {step.value: step for step in steps if isinstance(step, Write)}
        for step in steps:
            match step:
                case tree.Assign(var, value):
                    stored = None if value.op in rules.CHEAP else self._stored(var, outputs.get(var))
                    self.values[var] = stored or self.b.let(self.value(value))
                case Read(var=Expr() as var):
                    self.values[var] = self.load(self.tapes.of_read(step))
                case Branch():
                    self._branch(step)
                case Loop():
                    results = self.run(step, with_history=with_history) if step.counted else {}
                    for carry in step.carries:
                        place = self.tapes.of_result(step, carry)
                        self.values[carry.result] = self.load(place) if place else results[carry]

    def _is_kept(self, write: Write) -> bool:
        """Whether the float that it writes is still in an output when the forward body ends."""
        is_output = self.tapes.interface.window(write.buffer) is not None
        return is_output and write.buffer in self.tapes.once and tree.is_float(write.buffer.dtype)

    def _stored(self, var: Expr, write: Write | None) -> Expr | None:
        """A value from the forward body's output, if it is still there."""
        if not (write and self._is_kept(write)):
            return self.results.get(var)
        order = list(self.form.homes)
        defined_later = set(order[order.index(var) :])
        if not defined_later.isdisjoint(tree.parts_of(write.index)):
            return None
        return self.load(Place(self.tapes.interface.add("after", write.buffer), write.index))

    def _branch(self, branch: Branch) -> None:
        b = self.b
        merged = {var: b.variable(cast(0, var.dtype)) for var in branch.merges}
        for arm in self.arms(branch):
            self.replay(branch.arms[arm])
            for var, values in branch.merges.items():
                b.assign(merged[var], self.value(values[arm]))
        self.values |= {var: b.let(variable) for var, variable in merged.items()}

    def arms(self, branch: Branch) -> Iterator[int]:
        """Opens each arm in turn."""
        with self.b.when(self.value(branch.condition)) as statement:
            yield 0
        with self.b.into(statement.otherwise):
            yield 1

    @contextmanager
    def iterating(self, loop: Loop, stop: Expr | None = None) -> Iterator[None]:
        bounds = self.value(loop.start), stop or self.value(loop.stop)
        if loop.lanes:
            with self.b.lanes_loop(*bounds) as statement:
                self.values[loop.var] = statement.var
                yield
        else:
            with self.b.loop(*bounds, loop.step) as self.values[loop.var]:
                yield

    @contextmanager
    def advancing(
        self, loop: Loop, stop: Expr | None = None, with_history: bool = False
    ) -> Iterator[dict[Carry, Expr]]:
        """Opens a loop's iterations in order, for the caller to replay. Gives a variable for each carry."""
        b = self.b
        variables = {carry: b.variable(self.value(carry.initial)) for carry in loop.carries}
        lanes = [outer for outer in loops_in(loop.path) if outer.lanes and b.in_lanes]
        with self.iterating(loop, stop):
            for carry in () if loop.lanes else loop.carries:
                self.values[carry.current] = b.let(variables[carry])
                if with_history:
                    self.history[carry] = self.tapes.new(carry.current.dtype, [*lanes, loop])
                    self.store(self.history[carry], self.values[carry.current])
            yield variables
            for carry, variable in variables.items():
                if carry.reduction:
                    b.reduce(variable, carry.reduction, self.value(carry.next))
                else:
                    b.assign(variable, self.value(carry.next))

    def run(self, loop: Loop, stop: Expr | None = None, with_history: bool = False) -> dict[Carry, Expr]:
        """Emit a loop, or its iterations before `stop`. Returns the carries' last values."""
        with self.advancing(loop, stop, with_history) as variables:
            self.replay(loop.body)
        return {carry: self.b.let(variable) for carry, variable in variables.items()}

    def restore(self, loop: Loop, iteration: Expr) -> None:
        """Give a loop's variable and carries the values with which this iteration began."""
        has_memory = not self.form.body.in_lanes
        if not has_memory:  # so a per-element body runs the earlier iterations again
            self.values |= {carry.current: value for carry, value in self.run(loop, iteration).items()}
        self.values[loop.var] = iteration
        for carry in loop.carries if has_memory and not loop.lanes else ():
            if write := self._output_of(loop, carry):
                self.values[carry.current] = self._written_before(loop, iteration, carry, write)
            else:
                self.values[carry.current] = self.load(self.history[carry])

    def _output_of(self, loop: Loop, carry: Carry) -> Write | None:
        """A write by which every iteration leaves the carry's next value in an output, as a scan does."""
        for write in loop.body:
            if isinstance(write, Write) and write.value is carry.next and self._is_kept(write):
                sources = self.form.sources(write.index) - {loop.var}
                if not any(self.form.is_inside(var, loop) for var in sources):
                    return write
        return None

    def _written_before(self, loop: Loop, iteration: Expr, carry: Carry, write: Write) -> Expr:
        """What the iteration before this one wrote; for the first, the carry's initial value."""
        is_first = self.b.let(apply("eq", iteration, self.value(loop.start)))
        self.values[loop.var] = self.b.let(select(is_first, iteration, iteration - loop.step))
        output = whole(self.tapes.interface.add("after", write.buffer))
        written = self.b.load(output, self.recomputed(write.index, loop))
        self.values[loop.var] = iteration
        return self.b.let(select(is_first, self.value(carry.initial), written))
