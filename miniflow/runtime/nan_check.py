"""`Executor(check_nan=True)`: tests what each operation makes, before anything is committed."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from miniflow.core.device import to_host
from miniflow.core.dtypes import FLOATS, Array
from miniflow.core.errors import MiniflowError
from miniflow.core.program import Operation, flatten
from miniflow.core.variable import Variable
from miniflow.runtime.declare import Declaration


class NotFiniteError(MiniflowError, FloatingPointError, ValueError):
    """A NaN or an infinity, found by `check_nan`."""


class NanChecked(Declaration):
    """The tests read every output, so fusion hides none, and updates are computed aside."""

    def _updating_in_place(self, operations: list[Operation], fetches: list[Variable]) -> set[Operation]:
        return set()

    def _declare(self, operation: Operation) -> None:
        super()._declare(operation)
        asked_for = [v for v in operation.attrs.values() if isinstance(v, float) and math.isinf(v)]
        leaves = [v for v in flatten(operation.inputs) if not v.producer and v.dtype in FLOATS]
        scratch = operation.inference.side_outputs.values()  # which may hold an infinity on purpose
        for output in flatten(operation.outputs):
            if output.dtype in FLOATS and output in self.tensors and output not in scratch:
                tensors = map(self.tensor, [output, *leaves])
                with self.recorder.recording(operation):
                    self.recorder.call(partial(_check, output, leaves, asked_for), *tensors, writes=[])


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
