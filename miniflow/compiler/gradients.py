"""A derived `_grad` kernel: the forward kernel's launches, differentiated from last to first."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from miniflow.compiler.launches import Recorder, sums_many, with_dims
from miniflow.compiler.nodes import Call, Copy, Launch, Node, Operand
from miniflow.compiler.scratch import terms_of
from miniflow.core.dims import ONE, Dim, product
from miniflow.core.dtypes import FLOATS
from miniflow.core.variable import grad_var_name
from miniflow.jit import tree
from miniflow.jit.context import Declared
from miniflow.jit.derive import Gradient, Request, Source, refusal
from miniflow.jit.derive.pruning import closure
from miniflow.jit.function import per_element
from miniflow.jit.language import In, Out, Scatter, SeqOut, Shared, SharedOut, Sum, length
from miniflow.jit.standard import copy, pick_row
from miniflow.jit.tensor import Storage, Tensor
from miniflow.jit.tree import Expr
from miniflow.jit.views import Window

Slots = dict[str, list[Tensor]]
MAX_SUM = 2**22  # elements in the gradient of a Shared tensor: every chunk sums into a copy of its own


@dataclass
class Forward:
    """What a forward kernel declared."""

    kernel: Declared
    inputs: Slots
    outputs: Slots
    nodes: list[Node]
    agreements: list[tuple[Dim, Dim]]
    among: list[Node]  # the list that holds its nodes: the program's, or a loop's


@per_element
def accumulate(total: float, term: float) -> float:
    return total + term


class Backward:
    """Declares the backward launches of one op.

    A forward launch may have to save values or copy its inputs for them. `rewritten` then has the nodes that
    must replace it.
    """

    def __init__(self, forward: Forward, recorder: Recorder, derive: Callable[[Request], Gradient]) -> None:
        self.forward, self.recorder, self.derive = forward, recorder, derive
        self.gradients: dict[Storage, Tensor] = {}  # of each storage's value at the current node
        self.given: set[Storage] = set()  # the gradients that arrive at the op
        self.rewritten: dict[Node, list[Node]] = {}

    def declare(self, inputs: Slots, outputs: Slots) -> None:
        """Takes the slots of the grad op. In `outputs`, it puts the tensors that hold the gradients."""
        forward = self.forward
        wanted = {slot: held for slot, held in forward.inputs.items() if grad_var_name(slot) in outputs}
        # Before each node: the storages that depend on an input whose gradient is wanted.
        varied = [_floats(tensor.storage for held in wanted.values() for tensor in held)]
        for node in forward.nodes:
            varied.append(varied[-1] | _floats(node.writes if varied[-1].intersection(node.reads) else ()))
        for slot, held in forward.outputs.items():
            for incoming in inputs.get(grad_var_name(slot), ()):
                self.add(held[0].storage, incoming)
                self.given.add(incoming.storage)
        for index, node in reversed([*enumerate(forward.nodes)]):
            if self.gradients.keys() & varied[index + 1].intersection(node.writes):
                self.node(node, varied[index], forward.nodes[index + 1 :])
        for slot, held in wanted.items():
            results = outputs[grad_var_name(slot)]
            for index, tensor in enumerate(held):
                if gradient := self.gradients.get(tensor.storage):
                    results[index] = gradient.reshape(*results[index].dims)
                else:
                    copy(0, out=results[index])
        forward.nodes = [new for node in forward.nodes for new in self.rewritten.get(node, [node])]

    def add(self, storage: Storage, term: Tensor) -> None:
        if earlier := self.gradients.get(storage):
            accumulate(earlier.reshape(*term.dims), term, out=(term := _like(term)))
        self.gradients[storage] = term

    def node(self, node: Node, varied: set[Storage], later: list[Node]) -> None:
        incoming = {
            storage: self.gradients.pop(storage) for storage in {*node.writes} & self.gradients.keys()
        }
        if isinstance(node, Copy):
            self.add(node.source.storage, incoming[node.target.storage])
        elif isinstance(node, Call):
            code = getattr(node.function, "__code__", None)
            where = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(node.function)
            raise refusal(where, "`ctx.call` runs this as plain Python", "Compute it in a body")
        elif isinstance(node, Launch):
            _Reversal(self, node, incoming, {s for other in later for s in other.writes}).declare(varied)


class _Reversal:
    """The backward launches for one forward launch."""

    def __init__(
        self, backward: Backward, launch: Launch, incoming: dict[Storage, Tensor], overwritten: set[Storage]
    ) -> None:
        self.backward, self.launch, self.incoming, self.overwritten = backward, launch, incoming, overwritten
        self.arguments: list[Any] = [*launch.arguments, *launch.results]
        self.operands = {i: item for i, item in enumerate(self.arguments) if isinstance(item, Operand)}
        self.replacement: list[Node] = [launch]
        self.saved: dict[int, Tensor] = {}

    def declare(self, varied: set[Storage]) -> None:
        launch, backward, operands = self.launch, self.backward, self.operands
        self.check()
        wanted = [i for i, o in operands.items() if o.storage in varied and self.keeps_contents(o)]
        writers = {i: o.storage for i, o in operands.items() if o.role.writes}
        arrived = {i: self.incoming[storage] for i, storage in writers.items() if storage in self.incoming}
        fixed = launch.repeat == 1 or all(o.tensor.width.size is not None for o in operands.values())
        request = Request(
            launch.body,
            launch.kind,
            frozenset(wanted),
            frozenset(arrived),
            frozenset(index for index, tensor in arrived.items() if tensor.storage in backward.given),
            frozenset(i for i, o in operands.items() if launch.shape and o.role is Out and all(o.axes)),
            frozenset(index for index, storage in writers.items() if storage.written_once),
            self.equal_sizes(),
            saves=fixed and launch.kind != "block" and not launch.shape,
        )
        # Apart, each gradient can be dropped, or computed again where it is needed.
        singly = [replace(request, varied=frozenset([index]), saves=False) for index in wanted]
        for part in singly if len(wanted) > 1 and _gradients_share_no_work(launch) else [request]:
            self.launch_gradient(backward.derive(part))
        if self.replacement != [launch]:
            backward.rewritten[launch] = self.replacement

    def equal_sizes(self) -> tuple[tuple[Expr, Expr], ...]:
        """Pairs of the body's sizes that are equal. They prove that a loop over one view covers another."""
        launch, by_sequence = self.launch, self.launch.kind == "sequence"
        lengths: dict[Expr, Dim] = {launch.body.item[length]: launch.rows} if by_sequence else {}
        widths: dict[Expr, Dim] = {}
        for window, operand in zip(launch.body.parameters, launch.arguments, strict=True):
            if isinstance(window, Window) and isinstance(operand, Operand):
                rows = operand.tensor.rows
                if window.rows and operand.role.part == "own":
                    lengths[window.rows] = rows if rows.ragged and by_sequence else launch.rows
                if window.width.op == "var":
                    widths[window.width] = operand.tensor.width
        agreed = [(a, b) for a, b in self.backward.forward.agreements if a.ragged == b.ragged]
        pairs = agreed + [pair[::-1] for pair in agreed]
        return tuple(
            (var, next(first for first in sizes if sizes[first] in closure([dim], pairs)))
            for sizes in (lengths, widths)
            for var, dim in sizes.items()
        )

    def keeps_contents(self, operand: Operand) -> bool:
        """Whether what a tensor held before the launch can matter. Some of an `Out` may be left as it is."""
        return operand.role.reads or not (operand.role.sums or self.launch.shape)

    def check(self) -> None:
        launch, where = self.launch, self.launch.body.where
        if launch.when:
            raise refusal(where, "it is launched with `when=` or `unless=`", "Branch inside the body")
        views = [*zip(launch.body.parameters, launch.arguments, strict=True)]
        for storage in launch.writes:
            buffers = {p.buffer for p, o in views if isinstance(p, Window) and o.storage is storage}  # type: ignore[union-attr]
            if len(buffers) > 1 or (launch.shape and launch.writes.count(storage) > 1):
                raise refusal(
                    where, "it writes a tensor that it also gets in another role", "Use a temporary"
                )

    def launch_gradient(self, gradient: Gradient) -> None:
        launch, backward, body = self.launch, self.backward, gradient.body
        for index in gradient.unchanged:
            backward.add(self.operands[index].storage, self.incoming[self.operands[index].storage])
        if not any(source.kind == "gradient" for source in gradient.sources):
            return
        if body.results and body.results[0] is body.parameters[0] and len(gradient.sources) == 2:
            first, second = (self.operands[source.index] for source in gradient.sources)
            if all(first.axes + second.axes) and first.role.part == second.role.part:  # no launch is needed
                backward.add(second.storage, self.incoming[first.storage].reshape(*second.tensor.dims))
                return
        if gradient.forward:
            self.save(gradient)
        given = [*map(self.argument, gradient.sources, (*body.parameters, *body.results))]
        if gradient.kind != launch.kind:  # it now goes by sequences, so its own rows need the launch's LoD
            for at, source in enumerate(gradient.sources):
                if isinstance(item := given[at], Operand) and item.role.part == "own":
                    if source.kind == "saved" or self.operands[source.index].role.part != "siblings":
                        given[at] = replace(item, tensor=item.tensor.reshape(launch.rows, item.tensor.width))
        count = len(body.parameters)
        reverse = replace(
            launch,
            body=body,
            kind=gradient.kind,  # type: ignore[arg-type]
            arguments=(*with_dims(body, given[:count]),),
            results=(*given[count:],),
            operation=backward.recorder.operation,
            order=(),
            ids=None,
        )
        backward.recorder.nodes.append(reverse)
        for source, operand in zip(gradient.sources, given, strict=True):
            if source.kind == "gradient":
                original, tensor = self.operands[source.index].tensor, operand.tensor
                if tensor.dtype != original.dtype:
                    copy(tensor, out=(tensor := _like(original)))
                backward.add(original.storage, tensor)

    def save(self, gradient: Gradient) -> None:
        """Have the forward launch fill the tensors that the gradient reads."""
        launch, outputs = self.launch, []
        assert gradient.forward
        windows: Any = gradient.forward.parameters[len(launch.arguments) :]
        for (index, size), window in zip(gradient.saved.items(), windows, strict=True):
            (term,) = terms_of(launch, size, ONE)
            rows = launch.rows.parent if window.role is SeqOut else (*term.lengths, launch.rows)[0]
            self.saved[index] = Tensor.new([rows, product([term.factor, launch.repeat])], window.buffer.dtype)
            outputs.append(Operand(self.saved[index], window.role))
        saving = replace(launch, body=gradient.forward, arguments=(*launch.arguments, *outputs))
        self.replacement[self.replacement.index(launch)] = saving

    def argument(self, source: Source, parameter: Any) -> Any:
        if source.kind == "saved":
            return Operand(self.saved[source.index], parameter.role)
        if not isinstance(operand := self.arguments[source.index], Operand):
            return operand
        tensor, is_own = operand.tensor, operand.role.part == "own"
        writer, reader = (Out, In) if is_own else (Sum, Shared)
        role = getattr(parameter, "role", writer if source.kind == "gradient" else reader)
        if source.kind == "gradient":
            result = Operand(_like(tensor), role, operand.axes)
            if role is Sum and not self.launch.shape and (tensor.size.size or 0) > MAX_SUM:
                cause = f"each thread would sum the gradient of all {tensor.size} elements of a Shared tensor"
                raise refusal(self.launch.body.where, cause, "Pick its rows first, with `layers.gather`")
            if role is SharedOut:
                incoming = self.incoming.get(tensor.storage)
                copy(incoming.reshape(*tensor.dims) if incoming else 0, out=result.tensor)
            is_long = self.launch.shape and sums_many(self.launch.shape, result)
            return replace(result, tensor=Tensor.new(tensor.dims, "float64")) if is_long else result
        if source.kind == "incoming":
            tensor = self.incoming[tensor.storage].reshape(*tensor.dims)
        else:
            tensor = self.preserved(tensor, before=source.kind == "before")
        if operand.role is Scatter:  # each row gets the table's row that it was added to
            assert self.launch.ids
            ids = self.preserved(self.launch.ids, before=True).reshape(self.launch.rows, 1)
            pick_row(ids, tensor, tensor := Tensor.new([ids.rows, tensor.width], tensor.dtype))
        return Operand(tensor, role, operand.axes)

    def preserved(self, tensor: Tensor, before: bool) -> Tensor:
        """What a tensor held before or after the launch: itself, or a copy if it has changed since."""
        if tensor.storage in self.overwritten or (before and tensor.storage in self.launch.writes):
            snapshot = Copy(tensor, tensor := _like(tensor), self.launch.operation)
            self.replacement.insert(0 if before else len(self.replacement), snapshot)
        return tensor


def _gradients_share_no_work(launch: Launch) -> bool:
    """True of a tiny per-element body, and of a body that only copies."""
    body = launch.body
    if launch.shape:
        return body.effects.cheap and len(body.block) <= 1
    exprs = [expr for statement in tree.walk(body.block) for expr in tree.expressions_in(statement)]
    return body.effects.cheap and not any(e.args and tree.is_float(e.dtype) for e in tree.parts_of(*exprs))


def _like(tensor: Tensor) -> Tensor:
    return Tensor.new(tensor.dims, tensor.dtype)


def _floats(storages: Iterable[Storage]) -> set[Storage]:
    return {storage for storage in storages if storage.dtype in FLOATS}
