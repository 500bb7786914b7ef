"""miniflow: operators, gradients and fast kernels for variable-length sequences, without padding."""

import sys

if sys.platform == "win32":
    raise ImportError("miniflow does not run on Windows; use it under WSL (Windows Subsystem for Linux)")

from miniflow import backends, distributed, interop, jit, kernels, layers, optimizer, pretrained, testing
from miniflow.backward import append_backward, gradients
from miniflow.batching import batches
from miniflow.core import initializer, pickling
from miniflow.core.context import ExecutionContext
from miniflow.core.dims import Dim, agree, check
from miniflow.core.dtypes import FLOATS, INTS
from miniflow.core.errors import MiniflowError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.inference import side_outputs
from miniflow.core.leaves import constant, data, parameter
from miniflow.core.op import op
from miniflow.core.program import Program, append_op
from miniflow.core.registry import OpRegistry, kernel, registry
from miniflow.core.scope import Scope
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import Variable, grad_var_name
from miniflow.io import load, save
from miniflow.runtime.evaluation import evaluate
from miniflow.runtime.executor import Executor
from miniflow.runtime.profiler import profile

__all__ = [
    "FLOATS",
    "INTS",
    "Dim",
    "ExecutionContext",
    "Executor",
    "GradContext",
    "Grads",
    "LoDTensor",
    "MiniflowError",
    "OpRegistry",
    "Program",
    "Scope",
    "Variable",
    "agree",
    "append_backward",
    "append_op",
    "backends",
    "batches",
    "check",
    "constant",
    "data",
    "distributed",
    "evaluate",
    "grad_var_name",
    "gradients",
    "initializer",
    "interop",
    "jit",
    "kernel",
    "kernels",
    "layers",
    "load",
    "op",
    "optimizer",
    "parameter",
    "pretrained",
    "profile",
    "registry",
    "save",
    "side_outputs",
    "testing",
]
