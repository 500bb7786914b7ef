"""What a suite declares: cases, and the sides that run them."""

import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.measures import TIME, Measure, Step

# A form is one way to write a case for one side. It takes (inputs, device) and returns a step, whose
# results are compared across sides. If the step changes state, the form returns (step, changes), and
# `changes()` gives the arrays that show what the steps did.
Form = Callable[[Any, str], Step | tuple[Step, Callable[[], Sequence[Any]]]]


@dataclass(frozen=True)
class Side:
    """A column of the table, measured in a process of its own."""

    name: str
    library: str
    rival: bool = False  # does it count towards the ratio?
    threads: int | None = None  # confines miniflow to this many threads, on as many cores


MINIFLOW = Side("miniflow", "miniflow")
UNFUSED = Side("unfused", "miniflow")
CUDNN = Side("cuDNN", "miniflow")
TORCH = Side("PyTorch", "torch", rival=True)
COMPILED = Side("torch.compile", "torch", rival=True)
JAX = Side("JAX", "jax", rival=True)
COPY = Side("copy", "cupy")


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[], Any]  # seeded, because every process calls it for itself
    forms: Mapping[Side, Mapping[str, Form]]  # a side is credited with its best form
    cycle: int = 1  # the number of steps after which the batches repeat
    measure: Measure = TIME
    limit: float | None = None  # a figure to beat, where no peer sets one
    flops: Callable[[Any], float] | None = None  # of one step's matrix products, from the inputs


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    only: str = ""  # a regular expression for the names of cases
    width: int = 96  # of the ranker's extra case
    checkout: str = ""  # the other checkout of `first_step`


def load(suite: str, options: Options) -> tuple[str, list[Case]]:
    """A suite's description and its chosen cases."""
    module = importlib.import_module(f"benchmarks.suites.{suite}")
    return module.__doc__ or "", [
        case for case in module.cases(options) if re.search(options.only, case.name)
    ]
