"""Asks each needed operation's kernel for its steps."""

from typing import Any

from miniflow.core.context import ExecutionContext
from miniflow.core.dtypes import FLOATS
from miniflow.core.errors import CompileError, InvalidError, MiniflowError, blamed
from miniflow.core.inference import Inference
from miniflow.core.program import Operation, Program, flatten
from miniflow.core.registry import Kernel, registry
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import Parameter, Variable
from miniflow.jit.context import Context, Declared, SparseRows
from miniflow.jit.language import require
from miniflow.jit.launching import Recorder, copy
from miniflow.jit.steps import Call, Launch, Storage, Tensor
from miniflow.runtime.frame import Frame, WithLoD
from miniflow.runtime.sizes import Sizes

Tensors = dict[str, list[Tensor]]
_WRITE_INTO = "write into each output, as `ctx.output(slot).data[...] = x`"


def kernel_dtype(operation: Operation) -> str:
    """The dtype in an operation's registry key."""
    variables = flatten(operation.inputs) or flatten(operation.outputs)
    return next((variable for variable in variables if variable.dtype in FLOATS), variables[0]).dtype


def _check_writes(steps: list[Any], state: set[Storage]) -> None:
    """Refuse a kernel's steps unless those that write `state` can be put off until the commit."""
    committed: set[Storage] = set()
    for step in steps:
        if any(storage.kind != "temporary" and storage not in state for storage in step.writes):
            raise CompileError("a kernel may write only its outputs and its own temporaries")
        if state.isdisjoint(step.writes):
            if not committed.isdisjoint(step.reads):
                raise CompileError("state changes only when the step ends, so read it before writing it")
        elif isinstance(step, Launch) and not step.body.uses(require):
            committed.update(step.writes)
        else:
            raise CompileError("only a launch that cannot fail may write state; check in an earlier one")


class Declaration:
    """The steps that compute some fetches and a program's updates, in program order."""

    def __init__(
        self, program: Program, fetches: list[Variable], frame: Frame, library: str, check_bounds: bool
    ) -> None:
        self.program, self.device, self.library = program, frame.device, library
        self.sizes: Sizes = Sizes(frame, self.tensor, lambda stage: self.steps.append(stage))
        self.recorder = Recorder(frame.device, self.sizes.need)
        self.steps: list[Any] = self.recorder.steps
        self.check_bounds = check_bounds
        self.tensors: dict[Variable, Tensor] = {}
        self._sparse: dict[Storage, SparseRows] = {}
        self._updated: dict[Variable, Tensor] = {}  # each parameter's latest value that was computed aside

        updates = [v for op in program.operations if op.updates_state for v in flatten(op.outputs)]
        if updates and program.for_test:
            raise InvalidError(f"a program for inference changes no state, but has {updates[0].producer}")
        operations, self._reached = program.needed(fetches + updates)
        self._in_place = self._updating_in_place(operations, fetches)
        for operation in operations:
            self._declare(operation)
        with self.recorder.recording(None):
            self.results = [self._result(self.tensor(variable)) for variable in fetches]

    def tensor(self, variable: Variable) -> Tensor:
        if variable not in self.tensors:
            kind = "state" if isinstance(variable, Parameter) else "feed"
            self.tensors[variable] = Tensor.new(variable.dims, variable.dtype, kind, variable)
        return self.tensors[variable]

    def _updating_in_place(self, operations: list[Operation], fetches: list[Variable]) -> set[Operation]:
        """The updates that the commit itself makes: by `jit` kernels, whose new values nothing else needs."""
        needed = {*fetches, *(v for operation in operations for v in flatten(operation.inputs))}
        aside: set[Variable] = set()  # a later update of these starts from the earlier ones' values
        in_place = set()
        for operation in (operation for operation in reversed(operations) if operation.updates_state):
            outputs = flatten(operation.outputs)
            if isinstance(self._kernel(operation), Declared) and all(
                isinstance(v.updates, Parameter) and v.updates not in aside and v not in needed
                for v in outputs
            ):
                in_place.add(operation)
            else:
                aside.update(v.updates for v in outputs)
        return in_place

    def _kernel(self, operation: Operation) -> Kernel:
        try:
            return registry.find((operation.type, self.device.kind, kernel_dtype(operation)), self.library)
        except MiniflowError as error:
            raise error.at(operation) from None

    def _result(self, tensor: Tensor) -> Tensor:
        """Memory of the caller's own for a fetch."""
        self.sizes.need(*tensor.dims)
        if tensor.storage.kind != "temporary":
            source, tensor = tensor, Tensor.new(tensor.dims, tensor.dtype)
            copy(source, out=tensor)
        tensor.storage.kind = "result"
        return tensor

    def _declare(self, operation: Operation) -> None:
        self._demand(operation.inference)
        kernel = self._kernel(operation)
        latest = {
            v.updates: self._updated[v.updates]
            for v in flatten(operation.outputs)
            if v.updates in self._updated
        }
        inputs = {
            slot: [latest.get(v) or self.tensor(v) for v in flatten({slot: held})]
            for slot, held in operation.inputs.items()
        }
        wanted = {slot: flatten({slot: held}) for slot, held in operation.outputs.items()}
        if operation.forward:
            wanted = {slot: held for slot, held in wanted.items() if not self._reached.isdisjoint(held)}
        outputs = {slot: [Tensor.new(v.dims, v.dtype) for v in held] for slot, held in wanted.items()}
        declared = Inference(operation.type, operation.inference.location)
        try:
            with declared.recording(), self.recorder.recording(operation):
                self._run_kernel(kernel, operation, inputs, outputs, wanted)
        except Exception as error:
            raise blamed(error, operation)  # noqa: B904
        self._demand(declared)
        self.sizes.need(*operation.dims())  # only now: an output's size may come from a side output
        while self.recorder.equal_sizes:
            self.sizes.agree(*self.recorder.equal_sizes.pop(0), lods=False)

    def _demand(self, inference: Inference) -> None:
        for first, second in inference.agreements:
            self.sizes.agree(first, second, inference)
        self.sizes.need(*inference.checks)

    def _run_kernel(
        self,
        kernel: Kernel,
        operation: Operation,
        inputs: Tensors,
        outputs: Tensors,
        wanted: dict[str, list[Variable]],
    ) -> None:
        """A `jit` kernel finds the old value in an output that updates state, and changes it in place.

        That happens in the commit itself where it can. Otherwise, and for other kernels, the new value
        is computed aside and the commit copies it. Either way, updates of one parameter follow each other.
        """
        declares, in_place = isinstance(kernel, Declared), operation in self._in_place
        updates = {slot: held[0].updates for slot, held in wanted.items() if held[0].updates is not None}
        for slot, old in updates.items():
            if in_place:
                outputs[slot] = [self.tensor(old)]
            elif declares:
                copy(self._updated.get(old) or self.tensor(old), out=outputs[slot][0])
        self._remember(wanted, outputs)
        first = len(self.steps)
        if declares:
            kernel(
                Context(
                    operation,
                    inputs,
                    outputs,
                    self.device,
                    self.program.for_test,
                    self.recorder,
                    self._sparse,
                    self.check_bounds,
                )
            )
        else:
            self.sizes.need(*operation.dims())
            call = self._opaque(kernel, operation, inputs, outputs)
            if any(storage in stage.reads for stage in self.steps[first:] for storage in call.writes):
                raise CompileError("one output's size comes from another, so it needs a @jit.kernel")
            self.steps.append(call)
        _check_writes(self.steps[first:], {self.tensor(old).storage for old in updates.values() if in_place})
        for slot, old in updates.items():
            if isinstance(old, Parameter) and not in_place:
                self._updated[old] = outputs[slot][0]
                copy(outputs[slot][0], out=self.tensor(old))
        self._remember(wanted, outputs)  # the kernel may have made some into views

    def _remember(self, wanted: dict[str, list[Variable]], outputs: Tensors) -> None:
        for slot, held in wanted.items():
            self.tensors.update(zip(held, outputs[slot], strict=True))

    def _opaque(self, kernel: Any, operation: Operation, inputs: Tensors, outputs: Tensors) -> Call:
        """A kernel that is plain Python. Its context is built once, and filled for each run."""
        given: dict[str, list[LoDTensor]] = {slot: [] for slot in inputs}
        made: dict[str, list[LoDTensor]] = {slot: [] for slot in outputs}
        ctx = ExecutionContext(operation, given, made, self.device, self.program.for_test)
        read, written = (
            [tensor for held in slots.values() for tensor in held] for slots in (inputs, outputs)
        )
        places = [
            filled[slot]
            for filled, slots in ((given, inputs), (made, outputs))
            for slot in slots
            for _ in slots[slot]
        ]

        def run(*tensors: LoDTensor) -> None:
            arrays = [tensor.data for tensor in tensors]
            try:
                for place, tensor in zip(places, tensors, strict=True):
                    place.append(tensor)
                returned = kernel(ctx)
            finally:
                for place in places:
                    place.clear()
            if any(tensor.data is not array for tensor, array in zip(tensors, arrays, strict=True)):
                raise InvalidError(f"the kernel replaced a tensor's array; {_WRITE_INTO}")
            # A lambda may pass on what `np.add(x, y, out=out)` returns.
            outputs = (*tensors[len(read) :], *arrays[len(read) :])
            if returned is not None and not any(returned is output for output in outputs):
                raise InvalidError(f"the kernel returned its result; {_WRITE_INTO}")

        arguments = (*(WithLoD(t, True) for t in read), *(WithLoD(t, False) for t in written))
        return Call(run, arguments, [t.storage for t in read], [t.storage for t in written], operation)
