"""Turns calls of bodies on symbolic tensors into checked steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

from miniflow.core.device import Device
from miniflow.core.dims import ONE, Dim, check, product
from miniflow.core.dtypes import FLOATS
from miniflow.core.errors import CompileError, InvalidError
from miniflow.core.program import Operation
from miniflow.jit import broadcast
from miniflow.jit.body import Function, helper, launcher, per_element, per_row
from miniflow.jit.language import (
    In,
    Out,
    Scatter,
    SeqOut,
    SeqSum,
    Shared,
    Siblings,
    Sum,
    View,
    lanes,
    require,
    row,
    sequence,
)
from miniflow.jit.steps import WIDE, Call, Launch, Number, Operand, Tensor, dims_of

_ONLY_IN = {SeqOut: "sequence", SeqSum: "row", Siblings: "row", Scatter: "row"}


@per_element
def copy(x: float) -> float:
    return x


@per_row
def add_rows(values: In, table: Scatter) -> None:
    for j in lanes(len(values)):
        table[j] += values[j]


@helper
def checked(id: int, height: int) -> int:
    require(0 <= id < height, "id {} is outside a table of {} rows", id, height)
    return id


@per_row
def check_ids(ids: In, height: int, out: Out) -> None:
    out[0] = checked(ids[0], height)


@per_row
def sort_keys(ids: In, height: int, key: Out) -> None:
    key[0] = checked(ids[0], height) << 32 | row()


@per_row
def sort_keys_and_sequences(ids: In, height: int, key: Out, number: Out) -> None:
    sort_keys(ids, height, key)
    number[0] = sequence()


def _check_key_range(rows: int, height: int) -> None:
    if rows >= 2**32 or height > 2**31:
        raise InvalidError(f"fewer than 2**32 ids can pick from at most 2**31 rows, not {rows} from {height}")


class Recorder:
    """Collects the steps that kernels declare, and the sizes that those steps rely on being equal."""

    def __init__(self, device: Device, need: Callable[..., object]) -> None:
        self.device = device
        self.need = need  # told of each step's sizes first: one that depends on data takes a step to bind
        self.steps: list[Launch | Call] = []
        self.equal_sizes: list[tuple[Dim, Dim, Operation | None]] = []
        self.operation: Operation | None = None

    @contextmanager
    def recording(self, operation: Operation | None) -> Iterator[None]:
        self.operation = operation
        token = launcher.set(self.launch)
        try:
            yield
        finally:
            launcher.reset(token)

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        writes: Sequence[Tensor | None],
        harmless: bool = False,
    ) -> None:
        """Declare a call, unless all of its outputs are None."""
        read = [argument.storage for argument in arguments if isinstance(argument, Tensor)]
        written = [tensor.storage for tensor in writes if tensor]
        self._need(arguments)
        if written or not writes:
            self.steps.append(Call(function, arguments, read, written, self.operation, harmless))

    def _need(self, items: Sequence[Any]) -> None:
        self.need(*dims_of(items))

    def densify(self, parts: Sequence[tuple[Tensor, Tensor]], dense: Tensor) -> None:
        copy(0.0, out=dense)
        for ids, values in parts:
            add_rows(values, dense, ids=ids)

    def launch(
        self,
        body: Function,
        *args: Any,
        out: Any = None,
        over: Dim | None = None,
        ids: Tensor | None = None,
        when: Dim | None = None,
        unless: Dim | None = None,
        **kwargs: Any,
    ) -> None:
        """Declare a launch over the rows of its first ragged tensor, or of its first, or `over` these.

        With `when` or `unless`, it runs only in steps where that size is, or is not, above zero.
        """
        try:
            bound = body.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise CompileError(f"cannot launch {body.name}: {error}") from None
        bound.apply_defaults()
        given = [(body.signature.parameters[name], value) for name, value in bound.arguments.items()]
        outputs = list(out) if isinstance(out, tuple | list) else [out]
        tensors = [value for value in (*bound.args, *outputs) if isinstance(value, Tensor)]
        self._need((*bound.args, *outputs, over, when, unless))
        real = next((tensor.dtype for tensor in tensors if tensor.dtype in FLOATS), "float64")
        arguments = [_argument(body, parameter, value, real) for parameter, value in given]
        condition = (when, True) if when else (unless, False) if unless else None
        if body.kind == "element":
            if any(outputs):
                self._launch_elements(body, arguments, outputs, real, condition)
            return
        roles = [parameter.annotation for parameter, _ in given]
        operands = [argument for argument in arguments if isinstance(argument, Operand)]
        if any(getattr(role, "writes", False) for role in roles) and not any(o.role.writes for o in operands):
            return
        own = [operand.tensor.rows for operand in operands if operand.role.part == "own"]
        if not (own or over):
            raise CompileError(f"{body.name} has no In or Out tensor to take its rows from; pass over=")
        rows = over or max(own, key=lambda dim: dim.ragged)
        kind: Any = body.kind
        launch = Launch(body, kind, rows, tuple(arguments), real, self.operation, when=condition)
        for operand in operands:
            self._fit(launch, operand)
            if operand.role is Scatter:
                launch.order = self._order(ids, rows, operand.tensor.rows)
        if launch.needs_lod:
            _ = rows.parent
        self.steps.append(launch.with_storages({}))

    def _fit(self, launch: Launch, operand: Operand) -> None:
        """Have every run check that an operand has the rows that the launch will index."""
        rows, part = operand.tensor.rows, operand.role.part
        if part == "siblings" or (part == "own" and launch.kind == "sequence" and rows.ragged):
            self._equal(rows.parent, launch.rows.parent)
        elif part == "sequence":
            self._equal(rows, launch.rows.parent)
        elif part == "own" and not launch.when:
            self._equal(rows, launch.rows)

    def _equal(self, first: Dim, second: Dim) -> None:
        if first is not second:
            self.equal_sizes.append((first, second, self.operation))

    def _order(self, ids: Tensor | None, rows: Dim, height: Dim) -> tuple[Tensor, ...]:
        """Sort the rows by id, so that each id's rows can be summed by one thread, in order."""
        if ids is None:
            raise CompileError("a body with a Scatter parameter must be launched with ids=")
        check(_check_key_range, rows, height)
        self._equal(ids.size, rows)
        keys, numbers = Tensor.new([rows], "int64"), Tensor.new([rows], "int64")
        order = (keys, numbers) if rows.ragged else (keys,)
        (sort_keys_and_sequences if rows.ragged else sort_keys)(ids.reshape(rows), height, *order)
        self.call(methodcaller("sort"), keys, writes=[keys], harmless=True)
        return order

    def _launch_elements(
        self, body: Function, arguments: list[Any], outputs: list[Any], real: str, when: Any
    ) -> None:
        tensors = [item for item in (*arguments, *outputs) if isinstance(item, Tensor)]
        full = broadcast.full_dims([tensor.dims for tensor in tensors], self._equal)
        axis = broadcast.split_axis(full, [tensor.dims for tensor in tensors])
        if axis is None:
            self._launch_expanded(body, arguments, outputs, real, when, full)
            return
        rows, width = product(full[:axis]), product(full[axis:])

        def operand(item: Any, own: type[View], shared: type[View]) -> Any:
            if not isinstance(item, Tensor):
                return item
            down, across = broadcast.extent(item.dims, full, axis)
            return Operand(
                item.reshape(rows if down else ONE, width if across else ONE), own if down else shared
            )

        inputs = tuple(operand(argument, In, Shared) for argument in arguments)
        results = tuple(operand(output, Out, Sum) for output in outputs)
        alike = all(broadcast.is_plain(tensor.dims, full) for tensor in tensors)
        kind: Any = "span" if alike and width.size is not None and width.size < WIDE else "row"
        self.steps.append(Launch(body, kind, rows, inputs, real, self.operation, width, results, when))

    def _launch_expanded(
        self,
        body: Function,
        arguments: list[Any],
        outputs: list[Any],
        real: str,
        when: Any,
        full: tuple[Dim, ...],
    ) -> None:
        """A broadcast that rows and columns cannot express goes through full-size copies."""

        def expanded(item: Any) -> Any:
            odd = isinstance(item, Tensor) and not broadcast.is_plain(item.dims, full)
            return Tensor.new(full, item.dtype) if odd else item

        inputs, results = [*map(expanded, arguments)], [*map(expanded, outputs)]
        for small, large in zip(arguments, inputs, strict=True):
            if large is not small:
                self.call(self.device.xp.copyto, large, small, writes=[large])
        self._launch_elements(body, inputs, results, real, when)
        for small, large in zip(outputs, results, strict=True):
            if large is not small:
                self.call(broadcast.sum_into, large, small, writes=[small])


def _argument(body: Function, parameter: Any, value: Any, real: str) -> Any:
    """What a launch holds for one of its body's parameters."""
    role = parameter.annotation
    if isinstance(role, type) and issubclass(role, View):
        if role is View or _ONLY_IN.get(role, body.kind) != body.kind or body.kind == "element":
            raise CompileError(
                f"{parameter.name!r} of {body.name} cannot be {role.__name__} in a per_{body.kind} body"
            )
        if value is not None and not isinstance(value, Tensor):
            raise CompileError(f"{parameter.name!r} of {body.name} takes a tensor, but got {value!r}")
        return value and Operand(value, role)
    if isinstance(value, Tensor) and body.kind != "element":
        raise CompileError(
            f"annotate {parameter.name!r} of {body.name} with how it uses its tensor, such as In or Out"
        )
    if isinstance(value, Dim | int | float) and not isinstance(value, bool):
        is_float = role is float or isinstance(value, float)
        return Number(value, real if is_float else "int64")
    return value
