"""Subprogram: operations as plain data, such as a loop's step. It is an attribute, so it is saved as one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pydantic

from miniflow.core.errors import InvalidError
from miniflow.core.program import Operation, Slots, listed, map_slots
from miniflow.core.registry import registry
from miniflow.core.variable import Variable, grad_var_name

Names = dict[str, str | tuple[str, ...]]  # slot -> a value's name, or those of a list slot


def names_of(slots: Slots) -> Names:
    return map_slots(lambda variable: variable.name, slots)


class _Data(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", ser_json_inf_nan="strings", defer_build=True
    )


class Statement(_Data):
    """One operation, with names in the place of variables."""

    type: str
    inputs: Names
    outputs: Names
    attrs: dict[str, Any] = {}
    forward: pydantic.NonNegativeInt | None = None  # for a grad op: the statement that it differentiates
    location: str = pydantic.Field(default="", exclude=True)

    @staticmethod
    def of(operation: Operation, forward: int | None = None) -> Statement:
        return Statement(
            type=operation.op.saved_name,
            inputs=names_of(operation.inputs),
            outputs=names_of(operation.outputs),
            attrs={} if operation.forward else dict(operation.attrs),
            forward=forward,
            location=operation.inference.location,
        )

    def append(self, inputs: Slots, forward: Operation | None = None) -> Operation:
        """The same operation on other variables, in the program being built."""
        if forward:
            return self._append_grad(inputs, forward)
        operation = registry.saved_op(self.type).append(inputs, self.attrs)
        operation.inference.location = self.location or operation.inference.location
        return operation

    def _append_grad(self, inputs: Slots, forward: Operation) -> Operation:
        """A grad op has no checks of its own, and its kernels trust that its inputs fit the forward op."""
        grad = getattr(forward.op, "grad", None)
        if grad is None or grad.saved_name != self.type:
            raise InvalidError(f"{self.type!r} is not the gradient of {forward.type}")
        models = forward.inputs | forward.outputs
        models |= {grad_var_name(slot): output for slot, output in forward.outputs.items()}
        for slot, held in inputs.items():
            if slot not in models or _types(held) != _types(models[slot]):
                raise InvalidError(f"input {slot!r} of {self.type} does not fit its forward operation")
        return grad.append(forward, inputs, grad.differentiated(forward, self.outputs))


def _types(held: Variable | tuple[Variable, ...]) -> list[object]:
    return [(variable.shape, variable.dtype) for variable in listed(held)]


class Subprogram(_Data):
    """A function from variables to variables. It has no sizes of its own: each call infers them again."""

    inputs: tuple[str, ...]
    statements: tuple[Statement, ...]
    results: tuple[str, ...]

    @staticmethod
    def of(
        inputs: Iterable[Variable], operations: Sequence[Operation], results: Iterable[Variable]
    ) -> Subprogram:
        """An input may be the output of one of the operations. It then stands in for that output."""
        indices: dict[Operation | None, int] = {op: index for index, op in enumerate(operations)}
        return Subprogram(
            inputs=tuple(variable.name for variable in inputs),
            statements=tuple(Statement.of(op, indices.get(op.forward)) for op in operations),
            results=tuple(variable.name for variable in results),
        )

    def append(self, inputs: Sequence[Variable]) -> Mapping[str, Variable]:
        """Append its operations to the program being built. Returns every value, by name."""
        if len(inputs) != len(self.inputs):
            raise InvalidError(f"the step takes {len(self.inputs)} inputs, but got {len(inputs)}")
        values = dict(zip(self.inputs, inputs, strict=True))
        appended: list[Operation] = []
        for statement in self.statements:
            forward = None if statement.forward is None else appended[statement.forward]
            appended.append(statement.append(map_slots(values.__getitem__, statement.inputs), forward))
            for slot, names in statement.outputs.items():
                outputs = listed(appended[-1].outputs[slot])
                for name, output in zip(listed(names), outputs, strict=True):
                    values.setdefault(name, output)
        return values

    def __repr__(self) -> str:
        return f"<{len(self.statements)} ops>"
