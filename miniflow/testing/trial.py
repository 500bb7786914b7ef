"""One sample of an op as a program, with plans for its outputs and its gradients."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from miniflow import backends
from miniflow.backends.backend import Backend
from miniflow.backward import gradients
from miniflow.compiler.declare import kernel_dtype
from miniflow.core.dtypes import FLOATS
from miniflow.core.grad import differentiable_inputs
from miniflow.core.leaves import data
from miniflow.core.op import Op
from miniflow.core.program import Program, listed
from miniflow.core.registry import registry
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import grad_var_name
from miniflow.testing.guarded import GuardedPlan
from miniflow.testing.sampling import Case


def labelled(slots: Mapping[str, Any]) -> dict[str, Any]:
    """Everything in these slots by name: "X", or "X[1]" in a list slot."""
    return {
        f"{slot}[{index}]" if isinstance(held, tuple) else slot: item
        for slot, held in slots.items()
        for index, item in enumerate(listed(held))
    }


class Trial:
    """Batch sizes are declared as -1, so the same plans run the sample with other numbers of rows."""

    def __init__(self, op: Op, case: Case, backend: Backend, library: str) -> None:
        self.op, self.case, self.backend, self.library = op, case, backend, library
        with Program(seed=0) as self.program:
            self.feeds = {
                label: data(label, (-1, *t.shape[1:]) if case.is_batch(t) else t.shape, t.dtype, len(t.lod))
                for label, t in labelled(case.inputs).items()
            }
            variables = iter(self.feeds.values())
            inputs: dict[str, Any] = {
                slot: [next(variables) for _ in held] if isinstance(held, tuple) else next(variables)
                for slot, held in case.inputs.items()
            }
            operation = op.append(inputs, case.attrs)
        self.outputs = labelled(operation.outputs)
        self.targets = [slot for slot in op.outputs if self.outputs[slot].dtype in FLOATS]
        sources = [v for held in differentiable_inputs(operation).values() for v in held]
        self.wrt = [v.name for v in sources if v.dtype in FLOATS] if op.maker and self.targets else []
        self.forward = GuardedPlan(self.program, self.outputs, backend, library)

    @cached_property
    def exact(self) -> Trial | None:
        """The same sample for the CPU's plain float64 kernel, if there is one."""
        real = kernel_dtype(self.program.operations[-1]) in FLOATS
        if not real or "plain" not in registry.libraries((self.op.type, "cpu", "float64")):
            return None
        return Trial(self.op, self.case.cast(self.op, "float64"), backends.find("cpu"), "plain")

    def values(self, case: Case) -> dict[str, LoDTensor]:
        """The outputs, unchecked."""
        self.forward.blocks.clear()
        return dict(zip(self.outputs, self.forward.run(labelled(case.inputs)), strict=True))

    @cached_property
    def backward(self) -> list[tuple[list[str], GuardedPlan]]:
        """Plans for the gradient of each input alone, and of all together. They fetch the outputs too."""
        plans = []
        targets = [self.outputs[slot] for slot in self.targets]
        with self.program:
            seeds = [
                data(grad_var_name(slot), target.shape, target.dtype)
                for slot, target in zip(self.targets, targets, strict=True)
            ]
            alone = [[label] for label in self.wrt]
            for wrt in [*alone, self.wrt] if len(alone) > 1 else alone:
                found = gradients(targets, [self.feeds[label] for label in wrt], seeds)
                fetches = self.outputs | dict(zip(map(grad_var_name, wrt), found, strict=True))
                plans.append((wrt, GuardedPlan(self.program, fetches, self.backend, self.library)))
        return plans

    @property
    def kernels(self) -> set[tuple[str, str]]:
        """The op types and dtypes that the program holds."""
        return {(operation.type, kernel_dtype(operation)) for operation in self.program.operations}
