"""Turns calls of bodies on symbolic tensors into launches of translated bodies."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from miniflow.compiler.broadcast import broadcast
from miniflow.compiler.nodes import Agreement, Call, Demand, Launch, Node, Number, Operand
from miniflow.compiler.sorting import sort_by_merging, sort_by_radix
from miniflow.compiler.zeros import mark_often_zero
from miniflow.core.device import Device
from miniflow.core.dims import ONE, Dim, as_dim, check, factors, product
from miniflow.core.dtypes import FLOATS
from miniflow.core.errors import CompileError, InvalidError
from miniflow.core.program import Operation
from miniflow.jit import standard
from miniflow.jit.body import Body, NumberType, ViewType, returning, simplified, translate
from miniflow.jit.context import SortedIds, SparseRows
from miniflow.jit.function import Function, launcher
from miniflow.jit.language import In, Out, Scatter, SeqIn, SeqOut, SeqSum, Shared, Siblings, Sum, View
from miniflow.jit.tensor import MAX_LOCAL, WIDE, Storage, Tensor
from miniflow.jit.tree import parts_of

_ONLY_IN = {
    SeqOut: ("sequence",),
    SeqIn: ("row", "sequence"),
    SeqSum: ("row",),
    Siblings: ("row",),
    Scatter: ("row",),
}
_OPTIONS = ("over", "ids", "when", "unless", "cost")
PLAIN_TERMS = 256  # of a sum within a row; a longer one is taken in float64


def _check_key_range(rows: int, height: int) -> None:
    if rows >= 2**32 or height > 2**31:
        raise InvalidError(f"fewer than 2**32 ids can pick from at most 2**31 rows, not {rows} from {height}")


class Recorder:
    """Collects the nodes that kernels declare. A body is translated once for each kind of arguments."""

    def __init__(
        self, device: Device, stale: Dim | None = None, operations: Sequence[Operation] = ()
    ) -> None:
        self.device, self.stale, self.operations = device, stale, operations
        self.sparse: dict[Storage, SparseRows] = {}
        self.nodes: list[Node] = []
        self.operation: Operation | None = None
        self.open_loops = 0  # around what is being declared
        self.inline: Callable[..., None]  # `declare` provides it, for a kernel that holds operations
        self._bodies: dict[Hashable, tuple[Body, object]] = {}

    @contextmanager
    def recording(self, operation: Operation | None) -> Iterator[list[Node]]:
        """Gives the list that the block's launches and calls go to."""
        self.operation, self.nodes = operation, []
        token = launcher.set(self.launch)
        try:
            yield self.nodes
            for node in self.nodes:
                if isinstance(node, Launch):
                    mark_often_zero(node)
        finally:
            launcher.reset(token)

    def call(
        self, function: Callable[..., Any], *arguments: Any, writes: Sequence[Tensor | None], harmless: bool
    ) -> None:
        """Declare a call, unless all of its outputs are None."""
        read = [argument.storage for argument in arguments if isinstance(argument, Tensor)]
        written = [tensor.storage for tensor in writes if tensor]
        if written or not writes:
            self.nodes.append(Call(function, arguments, read, written, self.operation, harmless))

    def sorted(self, keys: Tensor, height: Dim) -> Tensor:
        check(_check_key_range, keys.rows, height)
        return sort_by_radix(keys, height) if self.device.xp is np else sort_by_merging(keys)

    def launch(self, function: Function, /, *args: Any, **kwargs: Any) -> None:
        """Declare a call of a body. A keyword is an option of the launch, unless the body itself needs it."""
        parameters = function.signature.parameters
        unfilled = set([*parameters][len(args) :])
        options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs and name not in unfilled}
        if function.kind == "element":
            if "out" not in kwargs:
                raise CompileError(f"{function.name} is a per_element body, so launch it with out=")
            options["out"] = kwargs.pop("out")
        if kwargs or len(args) != len(parameters):
            try:
                bound = function.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise CompileError(f"cannot launch {function.name}: {error}") from None
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        self._launch(function, args, **options)

    def _launch(
        self,
        function: Function,
        args: Sequence[Any],
        out: Any = None,
        over: Dim | int | None = None,
        ids: Tensor | SortedIds | None = None,
        when: Dim | int | None = None,
        unless: Dim | int | None = None,
        cost: Dim | int | None = None,
    ) -> None:
        """The launch runs `over` these rows, or else over those of its first ragged tensor, or of its first.

        With `when` or `unless`, it runs only if that size is, or is not, above zero.
        """
        parameters = function.signature.parameters
        outputs = list(out) if isinstance(out, tuple | list) else [out]
        dtypes = [value.dtype for value in (*args, *outputs) if isinstance(value, Tensor)]
        real = next((dtype for dtype in dtypes if dtype in FLOATS), "float64")
        given = [_argument(function, *pair, real) for pair in zip(parameters.values(), args, strict=True)]
        size = unless if when is None else when
        condition = None if size is None else (as_dim(size), when is not None)
        if function.kind == "element":
            if any(outputs):
                self._launch_elements(function, given, outputs, real, condition)
            return
        operands = [argument for argument in given if isinstance(argument, Operand)]
        has_outputs = any(getattr(p.annotation, "writes", False) for p in parameters.values())
        if has_outputs and not any(operand.role.writes for operand in operands):
            return
        own = [operand.tensor.rows for operand in operands if operand.role.part == "own"]
        if not own and over is None:
            raise CompileError(f"{function.name} has no In or Out tensor to take its rows from; pass over=")
        rows = max(own, key=lambda dim: dim.ragged) if over is None else as_dim(over)
        kind = function.kind
        body = self._translated(function, [_type_of(argument, operands, kind) for argument in given], real)
        arguments = _run_time([*with_dims(body, given)])
        launch = Launch(body, kind, rows, arguments, real, self.operation, when=condition)  # type: ignore[arg-type]
        launch.cost = None if cost is None else as_dim(cost)
        if launch.needs_lod:
            _ = rows.parent  # raises unless the rows have a LoD
        for operand in operands:
            self._fit(launch, operand)
            if operand.role is Scatter:
                picks, keys = ids if isinstance(ids, SortedIds) else (ids, None)
                order = self._order(picks, keys, rows, operand.tensor.rows)
                launch = dataclasses.replace(launch, order=order, ids=picks)
        self.nodes.append(_by_first_axis(launch))

    def _translated(
        self, function: Function, types: list[Any], real: str, results: tuple[str | None, ...] | None = None
    ) -> Body:
        key = function, real, results, _identity(tuple(types))
        if key not in self._bodies:
            body = translate(function, types, real, in_lanes=results is not None)
            self._bodies[key] = simplified(body) if results is None else returning(body, results), types
        return self._bodies[key][0]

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
            self.nodes.append(Demand([Agreement(first, second, self.operation, lods=False)]))

    def _order(self, ids: Tensor | None, order: Tensor | None, rows: Dim, height: Dim) -> tuple[Tensor, ...]:
        """Sort the rows by id, or take the `order` of sorted keys, so that one thread sums an id's rows."""
        if ids is None:
            raise CompileError("a body with a Scatter parameter must be launched with ids=")
        self._equal(ids.size, rows)
        keys, numbers = Tensor.new([rows], "int64"), Tensor.new([rows], "int64") if rows.ragged else None
        standard.make_keys(ids.reshape(rows), height, keys, numbers)
        if order:
            standard.take_keys(order, keys, keys := Tensor.new([rows], "int64"))
        else:
            keys = self.sorted(keys, height)
        return (keys, numbers) if numbers else (keys,)

    def _launch_elements(
        self, function: Function, given: list[Any], outputs: list[Any], real: str, when: Any
    ) -> None:
        tensors = [item for item in (*given, *outputs) if isinstance(item, Tensor)]
        space = broadcast([tensor.dims for tensor in tensors], self._equal)
        extents = zip(space.down, space.axes, strict=True)

        def operand(item: Any, own: type[View], shared: type[View]) -> Any:
            if not isinstance(item, Tensor):
                return item
            down, axes = next(extents)
            width = product(dim for dim, along in zip(space.shape, axes, strict=True) if along)
            return Operand(item.reshape(space.rows if down else ONE, width), own if down else shared, axes)

        inputs = [operand(argument, In, Shared) for argument in given]
        results = [operand(output, Out, Sum) for output in outputs]
        operands = [item for item in (*inputs, *results) if isinstance(item, Operand)]
        width = space.shape[0].size if len(space.shape) == 1 else None
        plain = all(width == 1 or o.axes[0] == (o.role.part == "own") for o in operands)
        flat = plain and width is not None and width < WIDE

        def type_of(item: Any) -> Any:
            if not isinstance(item, Operand):
                return NumberType(item.dtype) if isinstance(item, Number) else item
            return NumberType(item.storage.dtype, item.role is In if flat else item.axes[-1] and width != 1)

        narrowed = []
        for index, result in enumerate(results):
            if result and result.storage.dtype == "float32" and sums_many(space.shape, result):
                results[index] = dataclasses.replace(result, tensor=Tensor.new(result.tensor.dims, "float64"))
                narrowed.append((results[index].tensor, result.tensor))
        dtypes = tuple(result and result.storage.dtype for result in results)
        body = self._translated(function, [*map(type_of, inputs)], real, dtypes)
        kind: Any = "flat" if flat else "row"
        self.nodes.append(
            Launch(
                body,
                kind,
                space.rows,
                _run_time(inputs),
                real,
                self.operation,
                space.shape,
                (*results,),
                when,
            )
        )
        for total, target in narrowed:
            self._launch_elements(standard.copy, [total], [target], "float64", when)


def sums_many(shape: tuple[Dim, ...], result: Operand) -> bool:
    """Whether a result sums many terms along the outer axes of a row, where nothing compensates."""
    terms = product(dim for dim, along in zip(shape[:-1], result.axes, strict=False) if not along).size
    return terms is None or terms > PLAIN_TERMS


def _by_first_axis(launch: Launch) -> Launch:
    """A launch over the N * H rows of a tensor [N, H, D], as one over N rows, so that it fuses with those."""
    rows, repeat = factors(launch.rows)
    own = [operand.tensor for operand in launch.operands if operand.role.part == "own"]
    fits = all(t.rows is launch.rows and (t.width.size or MAX_LOCAL + 1) * repeat <= MAX_LOCAL for t in own)
    if repeat <= 1 or not own or not fits or launch.order:
        return launch

    def widened(item: Any) -> Any:
        if not (isinstance(item, Operand) and item.role.part == "own"):
            return item
        return Operand(item.tensor.reshape(rows, product([repeat, item.tensor.width])), item.role)

    return dataclasses.replace(launch, rows=rows, repeat=repeat, arguments=(*map(widened, launch.arguments),))


def _argument(function: Function, parameter: inspect.Parameter, value: Any, real: str) -> Any:
    """A tensor with its role, a number for run time, or else a constant."""
    role, kind, name = parameter.annotation, function.kind, f"{parameter.name!r} of {function.name}"
    if isinstance(role, type) and issubclass(role, View):
        if role is View or kind not in _ONLY_IN.get(role, (kind,)) or kind == "element":
            raise CompileError(f"{name} cannot be {role.__name__} in a per_{kind} body")
        if value is not None and not isinstance(value, Tensor):
            raise CompileError(f"{name} takes a tensor, but got {value!r}")
        return value and Operand(value, role)
    if isinstance(value, Tensor) and kind != "element":
        raise CompileError(f"annotate {name} with how it uses its tensor, such as In or Out")
    if isinstance(value, Dim | int | float) and not isinstance(value, bool):
        dtype = real if role is float or isinstance(value, float) else "int64"
        if dtype == "int64" and isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise CompileError(f"{name} is {value}, which does not fit an integer of 64 bits")
        return Number(value, dtype)
    return value.item() if isinstance(value, np.generic) else value


def _run_time(given: list[Any]) -> tuple[Operand | Number | None, ...]:
    return tuple(item if isinstance(item, Operand | Number) else None for item in given)


def with_dims(body: Body, given: list[Any]) -> Iterator[Any]:
    """Integers that the size of scratch depends on become dimensions, since memory is planned by those."""
    sizes = set(parts_of(*body.scratch.values()))
    for parameter, item in zip(body.parameters, given, strict=True):
        counts = parameter in sizes and isinstance(item.value, int) and item.value >= 0
        yield Number(as_dim(item.value), item.dtype) if counts else item


def _type_of(item: Any, operands: list[Operand], kind: str) -> Any:
    if not isinstance(item, Operand):
        return NumberType(item.dtype) if isinstance(item, Number) else item
    role = item.role
    one_row = role.part == "sequence" or role is Scatter or (role.part == "own" and kind == "row")
    axes = tuple(dim.size for dim in item.tensor.dims[1:])
    if role.sums:  # the body gets a partial sum of its own
        return ViewType(role, item.storage.dtype, item.tensor.width.size, one_row, axes=axes)
    memory = [other.storage for other in operands].index(item.storage)
    part = [(o.tensor, o.role.part, o.role.sums) for o in operands].index((item.tensor, role.part, False))
    return ViewType(role, item.storage.dtype, item.tensor.width.size, one_row, memory, part, axes)


def _identity(value: Any) -> object:
    """Equal for arguments that translate alike. Python's own equality takes 1 for True, and 0.0 for -0.0."""
    if isinstance(value, ViewType | NumberType):
        return value
    if isinstance(value, tuple | list):
        return type(value), *map(_identity, value)
    if isinstance(value, dict):
        return type(value), *map(_identity, value.items())
    is_record = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)
    if is_record and hasattr(value, "__dict__") and not isinstance(value, type):
        return type(value), _identity(vars(value))
    return repr(value) if isinstance(value, str | int | float) else id(value)
