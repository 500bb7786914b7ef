"""References: plain NumPy functions that say what an op should compute."""

import importlib.util
import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from miniflow.core.errors import InvalidError
from miniflow.core.lod import LoD, lengths_of
from miniflow.core.op import Op
from miniflow.core.op_names import BUILT_IN
from miniflow.core.registry import registry
from miniflow.core.tensor import LoDTensor
from miniflow.testing.sampling import Case, Sample, as_sample, reseed

Reference = Callable[..., Any]
F = TypeVar("F", bound=Reference)

_known: dict[str, tuple[list[Sample], Reference]] = {}


class Value(np.ndarray):
    """An input as a reference gets it: a NumPy array that also has a LoDTensor's `data` and `lod`."""

    lod: LoD = ()

    @property
    def data(self) -> np.ndarray:  # type: ignore[override]
        return np.asarray(self)

    @property
    def lengths(self) -> np.ndarray:
        """Of the sequences of the last level."""
        return lengths_of(self.lod[-1])

    @property
    def sequences(self) -> list[np.ndarray]:
        return [self.data[start:stop] for start, stop in pairwise(self.lod[-1])]

    def like(self, rows: ArrayLike, *others: "Value") -> LoDTensor:
        """A result that must have this input's LoD or, if it is dense, the first that `others` have."""
        return LoDTensor(np.asarray(rows), next((value.lod for value in (self, *others) if value.lod), ()))

    def map(self, function: Callable[..., ArrayLike], *others: Any) -> LoDTensor:
        """The sequences `function(sequence, *items)`, where each of `others` has an item per sequence."""
        parts = [np.asarray(function(*items)) for items in zip(self.sequences, *others, strict=True)]
        rows = np.concatenate(parts) if parts else np.empty(0)
        return LoDTensor.from_lengths(rows, [*map(lengths_of, self.lod[:-1]), [*map(len, parts)]])

    def pool(self, function: Callable[..., ArrayLike], *others: Any) -> LoDTensor:
        """As `map`, for a function that gives one row. The result loses the last LoD level."""
        rows = self.map(lambda *items: np.asarray(function(*items))[None], *others)
        return LoDTensor(rows.data, self.lod[:-1])

    def tolist(self) -> Any:
        return self.like(self).tolist()


def reference(op: Op | str, *samples: Any) -> Callable[[F], F]:
    """Decorate an op's reference, and give its samples, so that `check_op(op)` needs no more."""
    type = op if isinstance(op, str) else op.type
    reseed(type)  # the next op's samples then do not depend on this one's

    def register(function: F) -> F:
        built_in = getattr(function, "__module__", "").startswith(BUILT_IN)
        _known[type if built_in else registry.type_of(type)] = [*map(as_sample, samples)], function
        return function

    return register


def known(op: Op) -> tuple[list[Sample], Reference | None]:
    """The samples and the reference that were registered for an op."""
    package, _, family = op.infer.__module__.rpartition(".")
    module = f"miniflow.testing.samples.{family}"
    if package == "miniflow.ops" and importlib.util.find_spec(module):
        reseed(family)
        importlib.import_module(module)
    return _known.get(op.type, ([], None))


def expected(op: Op | str, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """What an op's registered reference gives for these arguments, by output slot."""
    op = registry.op(op) if isinstance(op, str) else op
    function = known(op)[1]
    if function is None:
        raise AssertionError(f"{op.type} has no reference")
    return call_reference(function, op, Case.of(op, Sample(*args, **kwargs)))


def call_reference(function: Reference, op: Op, case: Case) -> dict[str, Any]:
    """A reference's outputs, by slot.

    It gets floats as float64, bools as the op promotes them, and attributes with their defaults filled in.
    """
    promoted = op.promote and next((t.dtype for t in case.tensors if t.dtype != bool), op.promote)

    def value(tensor: LoDTensor) -> Value:
        dtype = np.dtype(promoted if promoted and tensor.dtype == bool else tensor.dtype)
        array = tensor.data.astype(np.float64 if dtype.kind == "f" else dtype).view(Value)
        array.lod = tensor.lod
        return array

    inputs: dict[str, Any] = {held.parameter: None for held in op.slots.values()}
    for slot, held in case.inputs.items():
        inputs[op.slots[slot].parameter] = [*map(value, held)] if isinstance(held, tuple) else value(held)
    parameters = {} if isinstance(function, np.ufunc) else inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    attrs = {k: v for k, v in op.checked_attrs(case.attrs).items() if takes_any or k in parameters}
    with np.errstate(all="ignore"):
        if inputs.keys() <= parameters.keys():
            result = function(**inputs, **attrs)
        else:
            result = function(*inputs.values(), **attrs)
    if isinstance(result, Mapping):
        return dict(result)
    values = result if isinstance(result, tuple | list) and len(op.outputs) > 1 else [result]
    if len(values) != len(op.outputs):
        raise InvalidError(
            f"the outputs of {op.type} are {', '.join(op.outputs)}, but the reference returns {len(values)};"
            " to check only some, return a dict by slot"
        )
    return dict(zip(op.outputs, values, strict=True))
