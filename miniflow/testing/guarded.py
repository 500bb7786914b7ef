"""Runs a program so that a kernel's memory errors show.

Each tensor starts filled with a poison byte, and has guard bytes on both sides.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from miniflow.backends.backend import Backend
from miniflow.compiler import pipeline
from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Call, Node, WithLoD
from miniflow.core.device import to_host
from miniflow.core.dtypes import Array
from miniflow.core.errors import MiniflowError, blamed
from miniflow.core.program import Program
from miniflow.core.scope import Scope
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import Variable
from miniflow.jit.tensor import Storage
from miniflow.runtime.frame import Frame
from miniflow.runtime.memory import Workspace
from miniflow.runtime.plan import Plan

GUARD = 1024  # bytes on each side of a tensor
POISONS = (0xFF, 0x40)  # the first reads as NaN or -1, the second as an ordinary float or a huge integer


class Fault(MiniflowError):
    """What is wrong with a kernel."""


class Raised(Fault):
    """An exception from a kernel's Python code."""


def bits(array: Array) -> np.ndarray:
    host = np.asarray(array if isinstance(array, LoDTensor) else to_host(array))
    return host.view(f"u{host.itemsize}")


def first(where: np.ndarray) -> list[int]:
    return np.argwhere(where)[0].tolist()


def unshare_memory(graph: Graph) -> Graph:
    """A pass: each temporary gets new memory on each run, as a result does."""
    for node in graph.nodes:
        for storage in node.writes:
            if storage.kind == "temporary":
                storage.kind = "result"
    return graph


def expose_plain_kernels(graph: Graph) -> Graph:
    """A pass: a plain kernel's exceptions become Faults, and its inputs become writable.

    A write to an input is then found by comparison, which can name the element.
    """

    def exposed(call: Call) -> Node:
        def run(*values: object) -> None:
            try:
                call.function(*values)
            except Exception as error:
                raise Raised(blamed(error, None)) from error

        arguments = (
            WithLoD(a.tensor, read_only=False) if isinstance(a, WithLoD) else a for a in call.arguments
        )
        return replace(call, function=run, arguments=tuple(arguments))

    return graph.with_nodes(exposed(node) if isinstance(node, Call) else node for node in graph.nodes)


class GuardedPlan:
    """A plan without fusion, which checks every index and gives each tensor new memory on each run."""

    def __init__(self, program: Program, fetches: Mapping[str, Variable], backend: Backend, library: str):
        self.program, self.device, self.labels = program, backend.device, list(fetches)
        self.blocks: list[tuple[str | Storage, Array]] = []
        self.poison = POISONS[0]
        options = pipeline.Options(
            library, fuse=False, check_bounds=True, last=(expose_plain_kernels, unshare_memory)
        )
        graph = pipeline.compiled(program, [*fetches.values()], backend, options)
        self.names: dict[object, str] = {
            t.storage: label for t, label in zip(graph.results, fetches, strict=True)
        }
        self.plan = Plan(program, graph, backend, Workspace(self.device), self._new_result)

    def _new_result(self, frame: Frame, storage: Storage) -> Callable[[], None]:
        sizes, dtype = frame.sizes(storage.dims), np.dtype(storage.dtype)
        return lambda: frame.set_array(storage, self._guarded(storage, sizes(frame.words), dtype))

    def run(self, feed: Mapping[str, LoDTensor]) -> list[LoDTensor]:
        return self.plan.run(self.program, feed, Scope())

    def _guarded(self, owner: str | Storage, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        block = self.device.allocate(math.prod(shape) * dtype.itemsize + 2 * GUARD)
        block.fill(self.poison)
        self.blocks.append((owner, block))
        return self.device.view(block[GUARD:], shape, dtype)

    def once(self, feed: Mapping[str, LoDTensor], poison: int = POISONS[0]) -> dict[str, LoDTensor]:
        """Run once, and return the fetches on the host. A write to an input or to a guard is a Fault."""
        self.blocks, self.poison = [], poison
        placed = {}
        for name, tensor in feed.items():
            placed[name] = LoDTensor.trusted(self._guarded(name, tensor.shape, tensor.dtype), tensor.lod)
            placed[name].data[...] = self.device.place(tensor.data)
        results = self.run(placed)
        for owner, block in self.blocks:
            for side, guard in (("before", block[:GUARD]), ("after", block[-GUARD:])):
                if (to_host(guard) != poison).any():
                    name = owner if isinstance(owner, str) else self.names.get(owner, "a temporary")
                    raise Fault(f"the kernel wrote outside {name}, {side} its memory")
        for name, tensor in feed.items():
            unchanged(name, tensor, placed[name])
        return {k: LoDTensor(np.asarray(v), v.lod) for k, v in zip(self.labels, results, strict=True)}

    def checked(self, feed: Mapping[str, LoDTensor]) -> dict[str, LoDTensor]:
        """Run with each poison, and return the fetches. Any difference between the runs is a Fault."""
        one, other = (self.once(feed, poison) for poison in POISONS)
        for label in one:
            if one[label].shape != other[label].shape:
                raise Fault(f"{label} has another shape when it is run again")
            if not (differs := bits(one[label]) != bits(other[label])).any():
                continue
            at = first(differs)
            values = [results[label].data[*at] for results in (one, other)]
            if all(set(value.tobytes()) == {poison} for value, poison in zip(values, POISONS, strict=True)):
                raise Fault(f"{label}{at} is unwritten, or was only added to ({differs.sum()} such elements)")
            if np.array_equal(bits(self.once(feed, POISONS[1])[label]), bits(other[label])):
                raise Fault(
                    f"{label}{at} depends on what memory held before: the kernel adds into its output, or"
                    " reads an element that is unwritten or outside its tensor"
                )
            raise Fault(f"{label}{at} is not deterministic: it is {values[0]} and then {values[1]}")
        return one


def unchanged(name: str, before: LoDTensor, after: LoDTensor) -> None:
    if (differs := bits(before) != bits(after)).any():
        at = first(differs)
        old, new = np.asarray(before)[*at], np.asarray(after)[*at]
        raise Fault(f"the kernel changed its input {name}{at} from {old} to {new}")
