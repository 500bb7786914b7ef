"""What passes take and return: nodes, and the facts that go with them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeAlias

from miniflow.compiler.launches import Recorder
from miniflow.compiler.nodes import Node
from miniflow.core.program import Operation
from miniflow.core.variable import Variable
from miniflow.jit.tensor import Tensor

if TYPE_CHECKING:
    from miniflow.compiler.sizes import Sizes


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    results: list[Tensor]  # one for each fetch
    operations: list[Operation]  # those that the nodes came from
    tensors: dict[Variable, Tensor]  # the value of each of their variables
    recorder: Recorder  # for a pass that launches bodies of its own
    sizes: Sizes = field(default=None)  # type: ignore[assignment]  # from `bind_sizes` on

    def with_nodes(self, nodes: Iterable[Node]) -> Graph:
        return replace(self, nodes=list(nodes))


Pass: TypeAlias = Callable[[Graph], Graph]
