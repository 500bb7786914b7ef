"""ExecutionContext: what a kernel sees of its operation."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from miniflow.core.device import Device
from miniflow.core.errors import NotFoundError, not_found
from miniflow.core.program import Operation
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import grad_var_name

T = TypeVar("T")


class Context(Generic[T]):
    """An operation's tensors by slot, and its attributes."""

    def __init__(
        self,
        operation: Operation,
        inputs: Mapping[str, list[T]],
        outputs: Mapping[str, list[T]],
        device: Device,
        is_test: bool,
    ) -> None:
        self.operation = operation
        self.device = device
        self.is_test = is_test  # whether the program is in inference mode
        self._inputs = inputs
        self._outputs = outputs

    def input(self, slot: str) -> T:
        return self.inputs(slot)[0]

    def inputs(self, slot: str) -> list[T]:
        hint = "a grad kernel gets only what its maker lists in `reads`"
        return self._held("input", slot, self._inputs, hint)

    def output(self, slot: str) -> T:
        return self.outputs(slot)[0]

    def outputs(self, slot: str) -> list[T]:
        return self._held("output", slot, self._outputs, "ask `has_output` whether a gradient is wanted")

    def _held(self, kind: str, slot: str, slots: Mapping[str, list[T]], grad_hint: str) -> list[T]:
        if slot not in slots:
            error = not_found(kind, slot, slots)
            raise NotFoundError(f"{error} ({grad_hint})") if self.operation.forward else error
        return slots[slot]

    def has_input(self, slot: str) -> bool:
        return slot in self._inputs

    def has_output(self, slot: str) -> bool:
        return slot in self._outputs

    def optional(self, slot: str) -> Any:
        """An input or output, or None if the operation lacks it."""
        held = self._inputs.get(slot) or self._outputs.get(slot)
        return held[0] if held else None

    def grad(self, slot: str) -> Any:
        """In a grad kernel: a slot's gradient, or None if it is not wanted. Launches skip None outputs."""
        return self.optional(grad_var_name(slot))

    def attr(self, name: str) -> Any:
        if name not in self.operation.attrs:
            raise not_found("attribute", name, self.operation.attrs)
        return self.operation.attrs[name]

    @property
    def xp(self) -> Any:
        """NumPy or CuPy."""
        return self.device.xp

    @property
    def stream(self) -> Any:
        """The CUDA stream that the run is on, or None."""
        return self.device.stream


class ExecutionContext(Context[LoDTensor]):
    """Tensors are contiguous. Inputs are read-only, and outputs arrive with undefined contents."""
