"""The first stage: asks each needed operation's kernel for its nodes."""

from collections.abc import Callable, Sequence
from functools import cache

from miniflow.compiler.gradients import Backward, Forward, Slots
from miniflow.compiler.graph import Graph
from miniflow.compiler.launches import Recorder
from miniflow.compiler.nodes import Agreement, Call, Copy, Demand, Launch, Node, WithLoD
from miniflow.core.context import ExecutionContext
from miniflow.core.device import Device
from miniflow.core.dims import Dim
from miniflow.core.dtypes import FLOATS
from miniflow.core.errors import CompileError, InvalidError, blamed
from miniflow.core.inference import Inference
from miniflow.core.program import Operation, Program, flatten, listed
from miniflow.core.registry import Kernel, Key, registry
from miniflow.core.shares import Shard
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import Parameter, Variable, grad_var_name
from miniflow.jit.context import Context, Declared, Derived
from miniflow.jit.derive import derive
from miniflow.jit.standard import copy
from miniflow.jit.tensor import Storage, Tensor
from miniflow.jit.views import UnwantedError

_WRITE_INTO = "write into each output, as `ctx.output(slot).data[...] = x`"


def kernel_dtype(operation: Operation) -> str:
    """The dtype in an operation's registry key."""
    variables = flatten(operation.inputs) or flatten(operation.outputs)
    return next((variable for variable in variables if variable.dtype in FLOATS), variables[0]).dtype


def declare(
    program: Program,
    fetches: Sequence[Variable],
    device: Device,
    library: str = "plain",
    rewrite: Callable[[list[Operation]], list[Operation]] = list,
) -> Graph:
    """The nodes that compute some fetches and a program's updates, in program order.

    An update changes a copy of its parameter, which is then copied to the state.
    """
    updates = [v for op in program.operations if op.updates_state for v in flatten(op.outputs)]
    if updates and program.for_test:
        raise InvalidError(f"a program for inference changes no state, but has {updates[0].producer}")
    operations, reached = program.needed([*fetches, *updates])
    operations = rewrite(operations)
    recorder = Recorder(device, None if updates else Dim("whether the parameters are new"), operations)
    declaration = _Declaration(recorder, library, program.for_test, reached)
    recorder.inline = declaration.inline
    shards = (v for operation in operations for v in flatten(operation.inputs) if isinstance(v, Shard))
    for leaf in dict.fromkeys([*program.feeds, *program.parameters, *shards]):
        kind = "state" if isinstance(leaf, Parameter) else "feed"
        declaration.tensors[leaf] = Tensor.new(leaf.dims, leaf.dtype, kind, leaf)  # type: ignore[arg-type]
    for operation in operations:
        try:
            declaration.add(operation)
        except Exception as error:
            raise blamed(error, operation)  # noqa: B904
    results = [declaration.result(variable) for variable in fetches]
    return Graph(declaration.nodes, results, operations, declaration.tensors, recorder)


class _Declaration:
    def __init__(self, recorder: Recorder, library: str, is_test: bool, reached: set[object]) -> None:
        self.recorder, self.library, self.is_test, self.reached = recorder, library, is_test, reached
        self.nodes: list[Node] = []
        self.tensors: dict[Variable, Tensor] = {}
        self.latest: dict[Variable, Tensor] = {}  # of each updated parameter: the next update starts from it
        self.forwards: dict[Operation, Forward] = {}  # what each `jit` kernel declared
        self.derive = cache(derive)

    def result(self, variable: Variable) -> Tensor:
        """Memory of the caller's own for a fetch."""
        tensor = self.tensors[variable]
        self.nodes.append(Demand([*tensor.dims]))
        if tensor.storage.kind != "temporary":
            self.nodes.append(Copy(tensor, tensor := Tensor.new(tensor.dims, tensor.dtype), None))
        tensor.storage.kind = "result"
        return tensor

    def key(self, operation: Operation) -> Key:
        return operation.type, self.recorder.device.kind, kernel_dtype(operation)

    def add(self, operation: Operation) -> None:
        kernel = operation.kernel or registry.find(self.key(operation), self.library)
        every = {slot: listed(held) for slot, held in operation.outputs.items()}
        wanted = {
            s: held for s, held in every.items() if not (operation.forward and self.reached.isdisjoint(held))
        }
        self.demand(operation.inference)
        try:
            self.run(kernel, operation, wanted)
        except UnwantedError:  # a body reads or measures a gradient that nobody wants, so give it all
            if not operation.forward:
                raise
            inputs = operation.forward.inputs
            absent = {
                grad_var_name(s): listed(held) for s, held in inputs.items() if grad_var_name(s) not in every
            }
            unwanted = {s: [v.like() for v in held] for s, held in absent.items() if held[0].dtype in FLOATS}
            self.run(kernel, operation, every | unwanted)
        # Only now, since an output's size may come from a side output.
        self.nodes.append(Demand([*operation.dims()], ends=operation))

    def inline(self, operation: Operation, tensors: dict[Variable, Tensor], reached: set[object]) -> None:
        """Add an operation from within another's kernel. `tensors` has its inputs, and gains its outputs."""
        recorder = self.recorder
        outer = self.nodes, recorder.nodes, recorder.operation
        self.nodes = recorder.nodes
        self.tensors.update(tensors)
        self.reached.update(reached.intersection(flatten(operation.outputs)))
        try:
            self.add(operation)
        except Exception as error:
            raise blamed(error, operation)  # noqa: B904
        self.nodes, recorder.nodes, recorder.operation = outer
        tensors.update({v: self.tensors[v] for v in flatten(operation.outputs) if v in self.tensors})

    def demand(self, inference: Inference) -> None:
        agreements = [Agreement(a, b, inference, a.ragged and b.ragged) for a, b in inference.agreements]
        if agreements or inference.checks:
            self.nodes.append(Demand([*agreements, *inference.checks]))

    def run(self, kernel: Kernel, operation: Operation, wanted: dict[str, list[Variable]]) -> None:
        updates = {slot: old for slot, held in wanted.items() if (old := held[0].updates) is not None}
        before = {old: self.latest.get(old, self.tensors[old]) for old in updates.values()}
        inputs = {
            slot: [before.get(v, self.tensors[v]) for v in listed(held)]
            for slot, held in operation.inputs.items()
        }
        outputs = {slot: [Tensor.new(v.dims, v.dtype) for v in held] for slot, held in wanted.items()}
        needed = {  # by storage, the slots that must be written, or replaced by an alias
            tensor.storage: slot
            for slot, held in wanted.items()
            for variable, tensor in zip(held, outputs[slot], strict=True)
            if variable in self.reached and tensor.size.size != 0
        }
        declared = Inference(operation.type, operation.inference.location)
        with declared.recording(), self.recorder.recording(operation) as nodes:
            if isinstance(kernel, Declared):  # it finds the old value in an output that updates state
                nodes += [Copy(before[old], outputs[slot][0], operation) for slot, old in updates.items()]
                self.launch(kernel, operation, inputs, outputs)
            elif isinstance(kernel, Derived):
                self.differentiate(kernel, operation, inputs, outputs)
            else:
                nodes.append(self.opaque(kernel, operation, inputs, outputs))
        written = {storage for node in nodes for storage in node.writes}
        if any(storage.kind not in ("temporary", "kept") for storage in written):
            raise CompileError("a kernel may write only its outputs and its own temporaries")
        for storage in (tensor.storage for held in outputs.values() for tensor in held):
            if storage in needed and storage not in written:
                raise CompileError(f"the kernel launches nothing that writes its output {needed[storage]}")
        self.nodes += nodes
        self.demand(declared)
        for slot, old in updates.items():
            if isinstance(old, Parameter):
                self.latest[old] = outputs[slot][0]
                self.nodes.append(Copy(outputs[slot][0], self.tensors[old], operation))
        for slot, held in wanted.items():
            self.tensors.update(zip(held, outputs[slot], strict=True))

    def launch(self, kernel: Declared, operation: Operation, inputs: Slots, outputs: Slots) -> Forward:
        """Run a `jit` kernel, and keep its nodes in case a gradient is derived from them."""
        start, agreements = len(self.recorder.nodes), operation.inference.agreements
        kernel(ctx := Context(operation, inputs, outputs, self.is_test, self.recorder))
        if left := {slot: held for slot, held in outputs.items() if slot in ctx.left_to_derivation}:
            self.differentiate(registry.derived(self.key(operation), self.library), operation, inputs, left)
        declared = Forward(kernel, inputs, outputs, self.recorder.nodes[start:], agreements, self.nodes)
        self.forwards[operation] = declared
        return declared

    def differentiate(self, kernel: Derived, operation: Operation, inputs: Slots, outputs: Slots) -> None:
        """Use the forward operation's own nodes if they will do; else declare them again."""
        assert operation.forward
        if unread := [slot for slot in operation.forward.inputs if slot not in inputs]:
            raise CompileError(f"a derived gradient needs every forward input; add {unread} to `reads`")
        given = {slot: inputs[slot] for slot in operation.forward.inputs}
        separate, forward = _separated(given), self.forwards.get(operation.forward)
        fits = forward and (forward.kernel, forward.inputs) == (kernel.forward, separate)
        known: dict[Storage, Storage] = {}
        if not (forward and fits and forward.among is self.nodes):
            made = {slot: [Tensor.new(v.dims, v.dtype)] for slot, v in operation.forward.outputs.items()}
            forward = self.launch(kernel.forward, operation.forward, separate, made)
            known = _known_results(forward, inputs)
        backward, start = Backward(forward, self.recorder, self.derive), len(self.recorder.nodes)
        backward.declare(inputs, outputs)
        self.recorder.nodes[start:] = [
            node.with_storages(known) if isinstance(node, Launch) else node
            for node in self.recorder.nodes[start:]
        ]
        for nodes in (self.nodes, self.recorder.nodes) if backward.rewritten else ():
            nodes[:] = [new for node in nodes for new in backward.rewritten.get(node, [node])]

    def opaque(self, kernel: Kernel, operation: Operation, inputs: Slots, outputs: Slots) -> Call:
        """A kernel that is plain Python. Its context is built once, and filled for each run."""
        given: dict[str, list[LoDTensor]] = {slot: [] for slot in inputs}
        made: dict[str, list[LoDTensor]] = {slot: [] for slot in outputs}
        ctx = ExecutionContext(operation, given, made, self.recorder.device, self.is_test)
        read, written = ([t for held in slots.values() for t in held] for slots in (inputs, outputs))
        sides = (given, inputs), (made, outputs)
        places = [filled[slot] for filled, slots in sides for slot in slots for _ in slots[slot]]

        def run(*tensors: LoDTensor) -> None:
            arrays = [tensor.data for tensor in tensors]
            try:
                for place, tensor in zip(places, tensors, strict=True):
                    place.append(tensor)
                returned: object = kernel(ctx)  # type: ignore[func-returns-value]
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


def _known_results(forward: Forward, inputs: Slots) -> dict[Storage, Storage]:
    """For the results of a per-element kernel that was declared again: where its grad op was given them.

    The gradient reads those instead. So a loop's step saves the result of `tanh`, and not its argument too.
    """
    if len(forward.nodes) != 1 or not (isinstance(launch := forward.nodes[0], Launch) and launch.shape):
        return {}
    made = {held[0].storage: slot for slot, held in forward.outputs.items() if slot in inputs}
    return {storage: inputs[slot][0].storage for storage, slot in made.items() if storage in launch.writes}


def _separated(inputs: Slots) -> Slots:
    """The inputs, with a copy of any that shares memory with another, so each gets a gradient of its own."""
    seen: set[Storage] = set()

    def own(tensor: Tensor) -> Tensor:
        if tensor.storage in seen:
            copy(tensor, out=(tensor := Tensor.new(tensor.dims, tensor.dtype)))
        seen.add(tensor.storage)
        return tensor

    return {slot: [*map(own, held)] for slot, held in inputs.items()}
