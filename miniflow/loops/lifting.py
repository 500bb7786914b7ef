"""Splits a step into the loop itself and what can run outside it, on the rows of all steps at once.

Only what lies between one state and the next has to wait for the step before. The rest is lifted: what does
not depend on the state goes before the loop, and what the state does not depend on goes after it. A lifted
gradient of a shared value sums over all rows, so a weight's becomes one large product.
"""

from collections.abc import Iterable, Sequence

from miniflow.core.program import Operation, flatten, map_slots
from miniflow.core.subprogram import Statement, Subprogram
from miniflow.core.variable import Variable, grad_var_name
from miniflow.loops.tracing import OpenStep
from miniflow.ops.basic import assign_like
from miniflow.ops.loops import scan
from miniflow.ops.sequence_expand import sequence_expand_as


def _reads(operation: Operation) -> list[Variable]:
    """A lifted grad op needs its forward operation beside it, and takes that one's outputs from there."""
    if not (forward := operation.forward):
        return flatten(operation.inputs)
    arriving = {slot: held for slot, held in operation.inputs.items() if slot not in forward.outputs}
    return flatten(forward.inputs) + flatten(arriving)


class Lifting:
    """Decides where each operation of a step runs, and builds the loop with what is lifted round it.

    The first of `step.stacked` has the LoD that the loop runs along.
    """

    def __init__(self, step: OpenStep, reverse: bool, backward: bool = False) -> None:
        self.step, self.reverse, self.backward = step, reverse, backward
        # The values that are the same for all sequences and steps, such as weights.
        self.constant = {v for v, (_, depth) in step.outer.items() if depth is None}
        self.totals: set[Variable] = set()  # sums over a step's rows, which can be over all rows instead
        self.early: set[Operation] = set()  # those that do not depend on the state
        ready = {*step.stacked, *step.outer, *step.seeds}
        for operation in step.program.operations:
            reads, made = _reads(operation), flatten(operation.outputs)
            shared = [v for v in made if not any(map(step.varies, v.dims))]
            if self.constant.issuperset(reads):
                self.constant.update(shared)
            elif backward and self._can_lift(operation, []):
                self.totals.update(shared)
            if ready.issuperset(reads) and self._can_lift(operation, made) and self.totals.isdisjoint(made):
                self.early.add(operation)
                ready.update(made)
        self._outside: dict[Variable, Variable] = dict(step.stacked)
        self._copies: dict[Operation, Operation] = {}

    def _can_lift(self, operation: Operation, wanted: Iterable[Variable]) -> bool:
        """A random op draws for all rows at once, unless it must repeat what the forward loop drew."""
        seeds = {} if self.backward else self.step.seeds
        values = [*(v for v in _reads(operation) if v not in seeds), *wanted]
        return all(self.step.stacks(v) or v in self.constant or v in self.totals for v in values)

    def build(
        self, next_states: Sequence[Variable], results: Sequence[Variable]
    ) -> tuple[list[Variable], list[Variable]]:
        """Append it all to the current program. Returns the final states, and the results for all rows."""
        step = self.step
        inside, outside = {*next_states}, {*results}  # the values that are needed there
        looped: dict[Operation, None] = {}
        lifted: dict[Operation, list[Variable]] = {}
        differentiated: set[Operation | None] = set()
        # From last to first, each operation goes where its outputs are needed, which may be in both places.
        for operation in reversed(step.program.operations):
            made = [v for v in flatten(operation.outputs) if v not in step.stacked]
            if operation in self.early:
                wanted, needed_inside = [v for v in made if v in inside or v in outside], False
            else:
                wanted = [v for v in made if v in outside and (v not in inside or v in self.totals)]
                needed_inside = not inside.isdisjoint(made)
                runs_anyway = needed_inside and not operation.forward and self.totals.isdisjoint(wanted)
                if wanted and (runs_anyway or not self._can_lift(operation, wanted)):
                    inside.update(wanted)
                    wanted, needed_inside = [], True
            if needed_inside or operation in differentiated:
                looped[operation] = None
                inside.update(flatten(operation.inputs))
                differentiated.add(operation.forward)
            if wanted:
                lifted[operation] = wanted
                outside.update(_reads(operation))
        for operation in (operation for operation in reversed(lifted) if operation in self.early):
            self._lift(operation, lifted[operation])
        late = {v for wanted in lifted.values() for v in wanted} | {*step.outer, *step.seeds, *self._outside}
        outputs = [v for v in step.program.variables if v in outside and v not in late]
        finals = self._loop([*reversed(looped)], inside, next_states, outputs)
        for operation in (operation for operation in reversed(lifted) if operation not in self.early):
            self._lift(operation, lifted[operation])
        return finals, [*map(self._value, results)]

    def _loop(
        self,
        operations: list[Operation],
        inside: set[Variable],
        next_states: Sequence[Variable],
        outputs: list[Variable],
    ) -> list[Variable]:
        step = self.step
        if not (step.states or outputs):
            return []
        known = [v for v in self._outside if v in inside and v not in step.outer]
        rows = [*dict.fromkeys([next(iter(step.stacked)), *filter(step.stacks, known)])]
        outer = {v: given for v, given in step.outer.items() if v in inside}
        outer |= {v: (self._outside[v], None) for v in known if not step.stacks(v)}
        seeds = {v: seed for v, seed in step.seeds.items() if v in inside}
        inputs = {
            "Init": [init for init, _ in step.states.values()],
            "X": [self._outside[v] for v in rows],
            "Outer": [variable for variable, _ in outer.values()],
            "Seed": [*seeds.values()],
        }
        attrs = {
            "step": Subprogram.of(
                [*step.states, *rows, *outer, *seeds], operations, [*next_states, *outputs]
            ),
            "init_depths": [depth for _, depth in step.states.values()],
            "outer_depths": [depth for _, depth in outer.values()],
            "reverse": self.reverse,
            "backward": self.backward,
        }
        made = scan.append(inputs, attrs).outputs
        self._outside.update({v: made[f"Out{i}"] for i, v in enumerate(outputs)})
        return [made[f"Final{i}"] for i in range(len(step.states))]

    def _value(self, inner: Variable) -> Variable:
        """What stands for one of the step's values outside the loop."""
        step = self.step
        if inner not in self._outside and inner in step.outer:
            variable, depth = step.outer[inner]
            along = next(iter(step.stacked.values()))
            self._outside[inner] = variable if depth is None else sequence_expand_as(variable, along)
        return step.seeds[inner] if inner in step.seeds else self._outside[inner]

    def _lift(self, operation: Operation, wanted: list[Variable]) -> None:
        copies = dict(zip(flatten(operation.outputs), flatten(self._copy(operation).outputs), strict=True))
        self._outside.update({v: copies[v] for v in wanted})

    def _copy(self, operation: Operation) -> Operation:
        """An operation of the step, appended outside the loop, where it takes the rows of all steps."""
        if operation not in self._copies:
            forward = operation.forward and self._copy(operation.forward)
            visible = forward.inputs | forward.outputs if forward else {}
            inputs = map_slots(self._value, {s: v for s, v in operation.inputs.items() if s not in visible})
            for slot, output in forward.outputs.items() if forward else ():
                if (arrived := inputs.get(grad_var_name(slot))) and arrived.dims != output.dims:
                    inputs[grad_var_name(slot)] = assign_like(arrived, output)
            inputs |= {slot: visible[slot] for slot in operation.inputs if slot in visible}
            self._copies[operation] = Statement.of(operation).append(inputs, forward)
        return self._copies[operation]
