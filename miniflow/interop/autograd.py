"""A miniflow graph as a function that PyTorch's autograd can differentiate."""

from functools import cache
from typing import Any

import torch

from miniflow.backward import gradients
from miniflow.core.dtypes import FLOATS, as_array
from miniflow.core.errors import InvalidError, MiniflowError, WrongTypeError
from miniflow.core.leaves import data
from miniflow.core.lod import LoD, checked_lod
from miniflow.core.program import Program, Variables
from miniflow.core.scope import Scope
from miniflow.core.tensor import LoDTensor, unpacked
from miniflow.core.variable import Variable
from miniflow.interop import pytorch
from miniflow.runtime.executor import Executor


class TorchFunction:
    """What `torch_function` returns."""

    def __init__(self, program: Program, inputs: Variables, outputs: Variables, scope: Scope | None) -> None:
        self.graph = _Graph(program, inputs, outputs, scope)

    @torch.compiler.disable  # `torch.compile` calls it as it is, between two compiled graphs
    def __call__(self, *values: Any) -> Any:
        graph = self.graph
        if len(values) != len(graph.inputs):
            names = ", ".join(repr(variable.name) for variable in graph.inputs)
            raise WrongTypeError(f"expected a tensor for each of {names}, but got {len(values)}")
        given = [_rows_and_lod(*pair) for pair in zip(graph.inputs, values, strict=True)]
        lods: list[LoD] = []  # of the outputs
        made = Miniflow.apply(graph, [lod for _, lod in given], lods, *(rows for rows, _ in given))
        results = []
        for rows, lod in zip(made, lods, strict=True):
            if lod and any(map(_is_pair, graph.inputs, values)):
                results.append((rows, torch.tensor(lod[0], device=rows.device)))
            else:
                results.append(pytorch.nested(rows, lod, peers=values))
        return tuple(results) if len(results) > 1 else results[0]


def _is_pair(variable: Variable, value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and variable.lod_level > 0


def _rows_and_lod(variable: Variable, value: Any) -> tuple[Any, LoD]:
    """An argument's rows, as a plain tensor that autograd can follow, and its LoD."""
    try:
        if torch.is_tensor(value):
            return pytorch.packed(value)
        if _is_pair(variable, value):
            rows = torch.as_tensor(value[0])
            return rows, checked_lod([unpacked(value[1])[0]], rows.shape)
        data, lod = unpacked(value, variable.lod_level)
        return pytorch.to_torch(as_array(data), ()), lod
    except MiniflowError as error:
        raise error.at(f"input {variable.name!r}") from None


class _Graph:
    """Runs a program forward, and backward for any choice of inputs and outputs."""

    def __init__(self, program: Program, inputs: Variables, outputs: Variables, scope: Scope | None) -> None:
        if not isinstance(program, Program):
            raise WrongTypeError(f"expected a Program, but got a {type(program).__name__}")
        self.inputs, self.outputs = program.resolve(inputs), program.resolve(outputs)
        self.program = program.prune(self.outputs)
        self.program.for_test = program.for_test  # pruning only serves to drop the updates
        self.scope = Scope() if scope is None else scope
        self._check(program, scope is not None)
        self._start_caches()

    def _start_caches(self) -> None:
        self.executor = cache(lambda device: Executor(device, self.scope))
        self.backward_program = cache(self._differentiate)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.program, self.inputs, self.outputs, self.scope

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.program, self.inputs, self.outputs, self.scope = state
        self._start_caches()

    def _check(self, program: Program, given_scope: bool) -> None:
        if not self.outputs or len(set(self.inputs)) < len(self.inputs):
            raise InvalidError("expected at least one output, and each input once")
        for variable in set(self.inputs) - set(program.feeds):
            raise InvalidError(f"an input must be declared with mf.data, but got {variable!r}")
        for variable in set(self.program.feeds) - set(self.inputs):
            raise InvalidError(f"the outputs need {variable!r}, which is not among the inputs")
        for variable in self.outputs:
            if variable.lod_level > 1:
                raise InvalidError(
                    f"a PyTorch nested tensor has one ragged axis, but an output is {variable!r}"
                )
        for parameter in self.program.parameters:
            if parameter not in self.scope and (given_scope or program.for_test):
                raise InvalidError(f"{parameter!r} has no value; pass a scope that holds it")
        advanced = {v.updates for v in program.variables}
        for parameter in self.program.parameters:
            if parameter in advanced and parameter.dtype not in FLOATS and not program.for_test:
                raise InvalidError(
                    f"the outputs need {parameter!r}, a random state that no call would advance; "
                    "wrap program.clone(for_test=True), or feed the seed"
                )

    def state(self) -> int:
        """A number that changes whenever the program's parameters may have."""
        return self.scope.changes if self.program.parameters else 0

    def _differentiate(
        self, wrt: tuple[Variable, ...], targets: tuple[Variable, ...]
    ) -> tuple[Program, list[Variable], list[Variable]]:
        """A program with a feed for the gradient of each target: (program, those feeds, the gradients)."""
        with self.program.clone() as program:
            seeds = [data(program.unique_name("gradient"), t.shape, t.dtype) for t in targets]
            return program, seeds, gradients(targets, wrt, seeds)

    def run(
        self, program: Program, feed: dict[Variable, Any], lods: list[LoD], fetches: list[Variable]
    ) -> Any:
        """`feed` holds PyTorch tensors, and `lods` the LoDs of the first of them."""
        devices = {str(tensor.device) for tensor in feed.values()}
        device = max(devices - {"cpu"}, default="cpu")
        lods = lods + [()] * (len(feed) - len(lods))
        arrays = {
            variable.name: LoDTensor.trusted(pytorch.from_torch(tensor)[0], lod)
            for (variable, tensor), lod in zip(feed.items(), lods, strict=True)
            if variable in program
        }
        return self.executor(device).run(program, arrays, fetches)


class Miniflow(torch.autograd.Function):
    """Nested tensors stay outside it: it sees their rows, which PyTorch unpacks and packs differentiably."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, lods: list[LoD], made: list[LoD], *rows: Any) -> Any:
        """`lods` are the inputs' LoDs. The outputs' are appended to `made`, and only their rows returned."""
        results = graph.run(graph.program, dict(zip(graph.inputs, rows, strict=True)), lods, graph.outputs)
        made += [result.lod for result in results]
        ctx.graph, ctx.lods, ctx.state = graph, lods, graph.state()
        ctx.save_for_backward(*rows)
        ctx.set_materialize_grads(False)
        return tuple(pytorch.to_torch(result.data, ()) for result in results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Any) -> Any:
        graph: _Graph = ctx.graph
        if graph.state() != ctx.state:
            raise InvalidError("the scope changed between forward and backward, which reads it again")
        feed = dict(zip(graph.inputs, ctx.saved_tensors, strict=True))
        wanted = zip(graph.inputs, ctx.needs_input_grad[3:], strict=True)
        wrt = tuple(variable for variable, needed in wanted if needed and variable in graph.program)
        arrived = [pair for pair in zip(graph.outputs, incoming, strict=True) if pair[1] is not None]
        found = {}
        if wrt and arrived:
            targets, weights = zip(*arrived, strict=True)
            program, seeds, fetches = graph.backward_program(wrt, targets)
            results = graph.run(program, feed | dict(zip(seeds, weights, strict=True)), ctx.lods, fetches)
            for variable, result in zip(wrt, results, strict=True):
                found[variable] = pytorch.to_torch(result.data, ()).to(feed[variable].device)
        return None, None, None, *map(found.get, graph.inputs)
