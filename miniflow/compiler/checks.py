"""The passes behind `Executor(check_bounds=True)` and `Executor(check_nan=True)`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Call, Demand, Launch, Node
from miniflow.core.device import to_host
from miniflow.core.dtypes import FLOATS, Array
from miniflow.core.errors import MiniflowError
from miniflow.core.program import Operation, flatten
from miniflow.core.variable import Variable


class NotFiniteError(MiniflowError, FloatingPointError, ValueError):
    """A NaN or an infinity, found by `check_nan`."""


def check_bounds(graph: Graph) -> Graph:
    """Make every body test its indices."""
    return graph.with_nodes(
        replace(n, body=n.body.checked) if isinstance(n, Launch) else n for n in graph.nodes
    )


def check_nan(graph: Graph) -> Graph:
    """Test each operation's outputs, in a loop's step too. The tests read them all, so no pass hides one."""
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes.append(node)
        if isinstance(node, Demand) and node.ends:
            nodes += _tests(graph, node.ends)
    return graph.with_nodes(nodes)


def _tests(graph: Graph, operation: Operation) -> Iterator[Call]:
    asked_for = [v for v in operation.attrs.values() if isinstance(v, float) and math.isinf(v)]
    leaves = [v for v in flatten(operation.inputs) if not v.producer and v.dtype in FLOATS]
    scratch = set(flatten(operation.inference.side_outputs))  # which may hold an infinity on purpose
    for output in flatten(operation.outputs):
        if output.dtype in FLOATS and output in graph.tensors and output not in scratch:
            if graph.tensors[output].storage.allows_nan:
                continue
            tensors = tuple(graph.tensors[variable] for variable in (output, *leaves))
            yield Call(
                partial(_check, output, leaves, asked_for),
                tensors,
                [t.storage for t in tensors],
                [],
                operation,
            )


def _check(
    output: Variable, leaves: list[Variable], asked_for: list[float], array: Array, *given: Array
) -> None:
    if found := _not_finite(array, asked_for):
        causes = [
            f"; its input {leaf.name!r} already has {fault}"
            for leaf, fault in zip(leaves, map(_not_finite, given), strict=True)
            if fault
        ]
        raise NotFiniteError(f"its output {output.name!r} has {found}{''.join(causes)}")


def _not_finite(array: Array, asked_for: Sequence[float] = ()) -> str:
    host = to_host(array)
    if (finite := np.isfinite(host) | np.isin(host, asked_for)).all():
        return ""
    at = np.argwhere(~finite)[0].tolist()
    value = "NaN" if np.isnan(host[*at]) else f"an infinity ({host[*at]})"
    return f"{value} at {at}" if at else value
