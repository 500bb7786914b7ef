"""`jit.kernel`: a kernel that declares its work once per plan, instead of running on every step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from miniflow.core import context, registry
from miniflow.core.device import Device
from miniflow.core.dims import Dim
from miniflow.core.dtypes import FLOATS
from miniflow.core.grad import GradOp
from miniflow.core.op import Op
from miniflow.core.program import Operation
from miniflow.core.variable import grad_var_name
from miniflow.jit.standard import add_rows, check_ids, copy
from miniflow.jit.tensor import Storage, Tensor


@dataclass(frozen=True)
class SparseRows:
    """A mostly zero tensor: the sum, over its parts (ids, values), of `values[i]` put at row `ids[i]`."""

    parts: tuple[tuple[Tensor, Tensor], ...]
    distinct: bool = False  # one part with rising ids, in which a row that repeats an id is zero
    without_repeats: tuple[Tensor, ...] = ()  # the ids of those parts that have no id twice, in any order


class SortedIds(NamedTuple):
    """The `ids=` of a scatter that needs no sort, since these sorted keys put its rows in the same order."""

    ids: Tensor
    keys: Tensor


class Recorder(Protocol):
    """Takes down what a kernel declares."""

    device: Device
    operations: Sequence[Operation]
    sparse: dict[Storage, SparseRows]
    open_loops: int
    stale: Dim | None  # in a program that changes no state: 1 in a run whose parameters are new, else 0

    def call(
        self, function: Callable[..., Any], *arguments: Any, writes: Sequence[Tensor | None], harmless: bool
    ) -> None: ...

    def sorted(self, keys: Tensor, height: Dim) -> Tensor: ...


class Context(context.Context[Tensor]):
    """Like an `ExecutionContext`, but its tensors are symbolic: calling a body on them declares a launch."""

    def __init__(
        self,
        operation: Operation,
        inputs: dict[str, list[Tensor]],
        outputs: dict[str, list[Tensor]],
        is_test: bool,
        recorder: Recorder,
    ) -> None:
        super().__init__(operation, inputs, outputs, recorder.device, is_test)
        self._recorder, self._sparse = recorder, recorder.sparse
        self.left_to_derivation: list[str] = []  # output slots

    @property
    def on_host(self) -> bool:
        """Whether tensors are in the host's memory. Elsewhere, `xp` has routines that outrun a body."""
        return self.xp is np

    @property
    def operations(self) -> Sequence[Operation]:
        """All the operations that this plan runs."""
        return self._recorder.operations

    @property
    def recorder(self) -> Any:
        """For the kernels of loops, which declare more than launches and calls."""
        return self._recorder

    @property
    def in_loop(self) -> bool:
        """Whether this operation is part of a loop's step, so that it runs many times on few rows."""
        return self._recorder.open_loops > 0

    def when_changed(self, tensor: Tensor) -> Dim | None:
        """A size for `when=`, which is 1 in the runs where this parameter has a new value.

        None unless the tensor is a parameter and the program changes no state.
        """
        return self._recorder.stale if tensor.storage.kind == "state" else None

    def kept(self, dims: Iterable[Dim | int], dtype: str) -> Tensor:
        """A tensor of fixed size that keeps its values from run to run."""
        return Tensor.new(dims, dtype, "kept")

    def sorted(self, keys: Tensor, height: Dim) -> Tensor:
        """Keys `id << 32 | row` in order, perhaps in place. Rows must rise, and ids be below `height`."""
        return self._recorder.sorted(keys, height)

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

    def derive(self, *slots: str) -> None:
        """In a grad kernel: leave the gradients of these inputs, or of all, to the derived kernel."""
        self.left_to_derivation += map(grad_var_name, slots) if slots else self.operation.outputs

    def write_once(self, tensor: Tensor) -> None:
        """Promise that this kernel writes no element of a tensor twice, so backward need not undo writes."""
        tensor.storage.written_once = True

    def allow_nan(self, tensor: Tensor) -> None:
        """Say that a NaN or an infinity in this tensor need not be a fault, so `check_nan` passes over it."""
        tensor.storage.allows_nan = True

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

    def barrier(self) -> None:
        """Run no later launch at the same time as an earlier one, so that it can reuse that one's memory."""
        self.call(lambda: None, writes=[])  # no task moves across a call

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
        copy(0.0, out=output)
        for ids, values in rows.parts:
            add_rows(values, output, ids=ids)


@dataclass(frozen=True)
class Declared:
    """Marks a registered kernel as one that declares its work."""

    declare: Callable[[Context], None]
    portable: bool  # whether it also serves devices that are added later

    def __call__(self, ctx: Context) -> None:
        self.declare(ctx)

    @property
    def gradient(self) -> Derived:
        return Derived(self)


@dataclass(frozen=True)
class Derived:
    """The `_grad` kernel of an op without a grad maker. The compiler derives its launches."""

    forward: Declared


def kernel(
    op: Op | GradOp | str,
    dtype: str | Sequence[str] = FLOATS,
    device: str | Sequence[str] | None = None,
    library: str = "plain",
    replace: bool = False,
) -> Callable[[Callable[[Context], None]], Callable[[Context], None]]:
    """Register a function that launches `jit` bodies as an op's kernel; by default on every device."""

    def register(declare: Callable[[Context], None]) -> Callable[[Context], None]:
        devices = list(registry.registry.devices) if device is None else device
        registry.kernel(op, devices, dtype, library, replace)(Declared(declare, device is None))
        return declare

    return register
