"""Other libraries: their arrays and tables as miniflow's tensors, and miniflow's graphs in PyTorch models."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from miniflow.core.optional import optional

if TYPE_CHECKING:
    from miniflow.core.program import Program, Variables
    from miniflow.core.scope import Scope


def torch_function(
    program: Program, inputs: Variables, outputs: Variables, scope: Scope | None = None
) -> Callable[..., Any]:
    """The graph from the feeds `inputs` to `outputs`, as a function that PyTorch can differentiate.

    It takes a tensor for each input, and returns one for each output: a tuple of them, or the only one.
    Ragged data is a nested tensor or, at less cost, a pair (rows, offsets); ragged outputs follow the
    inputs in that. Parameters are constants, read from `scope`. Backward computes again what it needs of
    forward, so only the inputs stay alive.
    """
    optional("torch", "torch_function")
    from miniflow.interop.autograd import TorchFunction  # which imports PyTorch

    return TorchFunction(program, inputs, outputs, scope)
