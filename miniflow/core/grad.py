"""Grad-op makers: how an op tells backward to differentiate it."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from miniflow.core.errors import InvalidError, not_found
from miniflow.core.inference import Inference
from miniflow.core.program import Operation, Slots, append_op, current_program, listed, map_slots
from miniflow.core.variable import Variable, grad_var_name

if TYPE_CHECKING:
    from miniflow.core.op import Op

# Input slot -> its gradient, or one for each variable of a list slot. None says that it is zero.
Grads: TypeAlias = Mapping[str, Variable | Sequence[Variable | None] | None]
GradMaker: TypeAlias = Callable[["GradContext"], Grads]


class GradOp:
    """The backward twin of an op, named `<type>_grad`. Its slots follow from the forward operation."""

    def __init__(self, forward: Op) -> None:
        self.forward = forward

    @property
    def type(self) -> str:
        return f"{self.forward.type}_grad"

    @property
    def saved_name(self) -> str:
        return f"{self.forward.saved_name}_grad"

    @staticmethod
    def differentiated(forward: Operation, outputs: Container[str]) -> list[str]:
        """The forward input slots whose gradients are among a grad op's output slots."""
        return [slot for slot in forward.inputs if grad_var_name(slot) in outputs]

    def append(self, forward: Operation, inputs: Slots, wrt: Sequence[str]) -> Operation:
        operation = self.operation(forward, inputs, wrt)
        current_program().append(operation)
        return operation

    def operation(self, forward: Operation, inputs: Slots, wrt: Sequence[str]) -> Operation:
        outputs = map_slots(Variable.like, {grad_var_name(slot): forward.inputs[slot] for slot in wrt})
        # The forward op may be pruned, so its checks are made here too.
        known = forward.inference
        inference = Inference(self.type, known.location, list(known.agreements), list(known.checks))
        return Operation(self, inputs, outputs, forward.attrs, inference, forward)


@dataclass
class GradContext:
    """What a grad-op maker sees: the forward operation, and the gradients that arrive at it."""

    operation: Operation
    arrived: Mapping[str, Variable]  # by output slot
    wanted: Sequence[str]  # input slots

    def input(self, slot: str) -> Any:
        """The forward input: a variable, a tuple of them, or None for an optional one left out."""
        if slot not in self.operation.inputs and slot not in getattr(self.operation.op, "slots", ()):
            raise not_found("input slot", slot, self.operation.inputs)
        return self.operation.inputs.get(slot)

    def output(self, slot: str = "Out") -> Variable:
        if slot not in self.operation.outputs:
            raise not_found("output slot", slot, self.operation.outputs)
        return self.operation.outputs[slot]

    def grad(self, slot: str = "Out") -> Variable:
        """The gradient of an output; zeros if none arrives."""
        return self.arrived.get(slot) or append_op("fill_like", {"X": self.output(slot)}, {"value": 0})["Out"]

    def attr(self, name: str) -> Any:
        if name not in self.operation.attrs:
            raise not_found("attribute", name, self.operation.attrs)
        return self.operation.attrs[name]

    def wants(self, slot: str) -> bool:
        return slot in self.wanted

    def grad_op(self, wrt: Sequence[str], reads: Sequence[str], optional: Sequence[str] = ()) -> Grads:
        """Append the op's `_grad` twin, for those of the slots in `wrt` that are wanted.

        It gets the forward inputs and outputs named in `reads`, which therefore stay alive, and the
        gradient of each returned output. Outputs named in `optional`, side outputs included, pass
        on a gradient only when one arrives.
        """
        forward = self.operation
        op: Any = forward.op
        visible = {**forward.inputs, **forward.outputs}
        for slot in [*wrt, *reads, *optional]:
            if slot not in visible and slot not in op.slots:
                raise not_found("slot", slot, visible)
        for slot in self.arrived.keys() - {*op.outputs, *optional}:
            raise InvalidError(f"output {slot} has no gradient; it is kept only for backward")
        inputs = {slot: visible[slot] for slot in reads if slot in visible}
        for slot, output in forward.outputs.items():
            always = slot in op.outputs and slot not in optional and output.dtype.startswith("float")
            if always or slot in self.arrived:
                inputs[grad_var_name(slot)] = self.grad(slot)
        slots = [slot for slot in wrt if self.wants(slot)]
        outputs = op.grad.append(forward, inputs, slots).outputs if slots else {}
        return {slot: outputs[grad_var_name(slot)] for slot in slots}


def values_of(forward: Operation) -> Slots:
    """The forward values that a derived grad op may read. Those that its kernel ignores are not kept."""
    return forward.inputs | {slot: output for slot, output in forward.outputs.items() if not output.updates}


def derived_maker(g: GradContext) -> Grads:
    return g.grad_op(wrt=g.wanted, reads=[*values_of(g.operation)], optional=[*g.operation.outputs])


def differentiable_inputs(operation: Operation) -> dict[str, list[Variable]]:
    """The input slots through which a gradient may flow, each as a list."""
    blocked = getattr(operation.op, "no_grad", ())
    return {slot: listed(held) for slot, held in operation.inputs.items() if slot not in blocked}
