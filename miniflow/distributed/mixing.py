"""Finds the ops that mix examples although their outputs keep the batch's axis."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from miniflow.core.errors import MiniflowError, WrongTypeError, not_found
from miniflow.core.op import Op
from miniflow.core.program import Operation
from miniflow.core.variable import Variable
from miniflow.distributed.probe import depends_on_the_cut
from miniflow.distributed.splits import Trace, examples_of
from miniflow.ops.axiswise import cumsum, l2_normalize, log_softmax, rms_norm
from miniflow.ops.checks import axis_of
from miniflow.ops.indexing import scatter_add
from miniflow.ops.normalization import layer_norm, softmax
from miniflow.ops.rotary import rotary_encoding
from miniflow.ops.sequence import add_position_encoding

Axes: TypeAlias = Mapping[str, Iterable[int]]  # by input slot

_MIXES = "this mixes the examples of the batch"
_declared: dict[object, Axes | Callable[[Operation], Axes]] = {}


def declare_mixing(op: Op, axes: Axes | Callable[[Operation], Axes]) -> None:
    """State the axes, by input slot, along which an op's result depends on other entries or on position.

    `{}` says that there are none; rows within one sequence do not count. Give a function of the
    operation where the axes depend on its attributes.
    """
    if not isinstance(op, Op) or not (isinstance(axes, Mapping) or callable(axes)):
        raise WrongTypeError(
            f'expected an op and its axes, such as {{"X": [0]}}, but got {op!r} and {axes!r}'
        )
    _declared[op] = axes


def _normalised_axes(operation: Operation) -> Axes:
    x = operation.inputs["X"]
    return {"X": range(axis_of(x, operation.attrs["begin_norm_axis"]), len(x.dims))}


for _op in (softmax, log_softmax, cumsum, l2_normalize):
    declare_mixing(_op, lambda operation: {"X": [operation.attrs["axis"]]})
declare_mixing(rms_norm, {"X": [-1]})
declare_mixing(scatter_add, lambda operation: {"X": [0], "Index": range(operation.inputs["Index"].ndim)})
declare_mixing(rotary_encoding, lambda operation: {"X": [] if operation.inputs["X"].lod_level else [1]})
declare_mixing(layer_norm, _normalised_axes)
declare_mixing(add_position_encoding, lambda operation: {"X": range(1, len(operation.inputs["X"].dims))})


def is_built_in(operation: Operation) -> bool:
    return isinstance(operation.op, Op) and operation.op.infer.__module__.startswith("miniflow.")


def find(trace: Trace, kept: dict[Variable, int]) -> str | None:
    """Why an operation cannot run on shards, if it cannot. `kept` has each output's axis of the batch."""
    operation, batch = trace.original, trace.batch_axes()
    if operation.op in _declared:
        mixed = _declared_axes(operation)
        across = (axis_of(b.variable, axis) == b.axis for b in batch for axis in mixed.get(b.slot, ()))
        return _MIXES if any(across) else None
    if is_built_in(operation):  # an input whose rows do not line up with the result's is indexed, as a table
        results = {examples_of(trace.outputs[output].dims[axis]) for output, axis in kept.items()}
        return (
            _MIXES if any(results.isdisjoint(trace.paired(b.variable.dims[b.axis])) for b in batch) else None
        )
    hint = f"if it does not, call distributed.declare_mixing({operation.type}, {{}})"
    try:
        return f"{_MIXES}, as a trial run shows ({hint})" if depends_on_the_cut(trace, kept) else None
    except MiniflowError as error:
        return f"a trial run on made-up rows failed ({error}). The op may mix examples ({hint})"


def _declared_axes(operation: Operation) -> Axes:
    declared = _declared[operation.op]
    axes = declared(operation) if callable(declared) else declared
    slots = getattr(operation.op, "slots", ())
    for slot in axes.keys() - slots:
        raise not_found("slot", slot, slots).at(operation)
    return axes
