"""`jit.kernel`: a kernel that declares its work once per plan, instead of running on every step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from miniflow.core import context, registry
from miniflow.core.device import Device
from miniflow.core.dims import Dim
from miniflow.core.dtypes import FLOATS
from miniflow.core.grad import GradOp
from miniflow.core.op import Op
from miniflow.core.program import Operation
from miniflow.jit.launching import Recorder, check_ids, copy
from miniflow.jit.steps import Tensor


@dataclass(frozen=True)
class SparseRows:
    """A mostly zero tensor: the sum, over its parts (ids, values), of `values[i]` put at row `ids[i]`."""

    parts: tuple[tuple[Tensor, Tensor], ...]
    distinct: bool = False  # one part, in which no id repeats


class Context(context.Context[Tensor]):
    """Like an `ExecutionContext`, but its tensors are symbolic: calling a body on them declares a launch."""

    def __init__(
        self,
        operation: Operation,
        inputs: dict[str, list[Tensor]],
        outputs: dict[str, list[Tensor]],
        device: Device,
        is_test: bool,
        recorder: Recorder,
        sparse: dict[Any, SparseRows],
        check_bounds: bool,
    ) -> None:
        super().__init__(operation, inputs, outputs, device, is_test)
        self.check_bounds = check_bounds  # for a kernel that compiles bodies by itself
        self._recorder = recorder
        self._sparse = sparse  # by storage

    def temporary(self, dims: Iterable[Dim | int], dtype: str) -> Tensor:
        return Tensor.new(dims, dtype)

    def constant(self, value: ArrayLike, dtype: str) -> Tensor:
        array = np.array(value, dtype)
        return Tensor.new(array.shape, dtype, "constant", array)

    def table(self, make: Callable[[int, int], np.ndarray], rows: Dim, width: Dim, dtype: str) -> Tensor:
        """A matrix `make(rows, width)` that is kept between runs. No row may depend on `rows`."""
        return Tensor.new([rows.dense, width], dtype, "table", make)

    def alias(self, slot: str, tensor: Tensor) -> None:
        """Make an output a view of another tensor of its size, at no cost."""
        self.outputs(slot)[0] = tensor.reshape(*self.output(slot).dims)

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        writes: Sequence[Tensor | None],
        harmless: bool = False,
    ) -> None:
        """Run Python on every step. Tensors arrive as arrays, Dims as ints, and offsets on the host.

        Call it `harmless` if undefined inputs can only spoil its outputs: a GPU then runs on without
        waiting to learn whether an earlier `require` failed.
        """
        self._recorder.call(function, *arguments, writes=writes, harmless=harmless)

    def sparse(self, tensor: Tensor) -> SparseRows | None:
        """The rows of a sparse input. A kernel that uses the tensor itself gets it dense instead."""
        return self._sparse.get(tensor.storage) if tensor.dims == tensor.storage.dims else None

    def sparse_rows(self, ids: Tensor, values: Tensor, height: Dim) -> SparseRows:
        """A matrix of values as rows of a table, with their ids checked against its height."""
        if values.storage.kind == "state":  # an update of that state would overwrite rows yet to be read
            copy(values, out=(values := Tensor.new(values.dims, values.dtype)))
        checked = Tensor.new([values.rows], "int64")
        check_ids(ids.reshape(values.rows), height, checked)
        return SparseRows(((checked, values),))

    def set_sparse(self, output: Tensor, rows: SparseRows) -> None:
        """Define an output by its rows. It is made dense only if something reads it that way."""
        self._sparse[output.storage] = rows
        self._recorder.densify(rows.parts, output)


@dataclass(frozen=True)
class Declared:
    """Marks a registered kernel as one that declares its work."""

    declare: Callable[[Context], None]

    def __call__(self, ctx: Context) -> None:
        self.declare(ctx)


def kernel(
    op: Op | GradOp | str,
    dtype: str | Sequence[str] = FLOATS,
    device: str | Sequence[str] = registry.DEVICES,
    library: str = "plain",
    replace: bool = False,
) -> Callable[[Callable[[Context], None]], Callable[[Context], None]]:
    """Register a function that launches `jit` bodies as an op's kernel; by default on both devices."""

    def register(declare: Callable[[Context], None]) -> Callable[[Context], None]:
        registry.kernel(op, device, dtype, library, replace)(Declared(declare))
        return declare

    return register
