"""Samples: the arguments that an op is checked on, and the variants that follow from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from miniflow.core.dtypes import DTYPES, FLOATS
from miniflow.core.errors import InvalidError, not_found
from miniflow.core.lod import lengths_of
from miniflow.core.op import Op
from miniflow.core.program import flatten
from miniflow.core.tensor import LoDTensor

LENGTHS = [[2, 1, 4]]  # three sequences, seven rows
NESTED = [[2, 0, 1], [2, 1, 4]]  # the same, in three groups

_random = np.random.RandomState(0)


def reseed(text: str) -> None:
    _random.seed(list(text.encode()))


def floats(*shape: int, low: float = -2.0, high: float = 2.0) -> np.ndarray:
    """Uniformly random values, from a fixed seed."""
    return _random.uniform(low, high, shape)


def ints(*shape: int, high: int, low: int = 0) -> np.ndarray:
    """Random integers from `low` up to but not including `high`."""
    return _random.randint(low, high, shape, np.int64)


def ragged(rows: Any, lengths: Sequence[Sequence[int]] = LENGTHS) -> LoDTensor:
    """These rows, cut into sequences by levels of lengths: `ragged(floats(7, 3))`."""
    return LoDTensor.from_lengths(rows, lengths)


class Sample:
    """The arguments of one call of an op, with arrays or LoDTensors for its inputs."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self.dtypes: Sequence[str] = DTYPES

    def only(self, dtypes: Sequence[str]) -> Self:
        """Keep this sample for the kernels of these dtypes."""
        self.dtypes = dtypes
        return self


def as_sample(given: Any) -> Sample:
    """A sample from a tuple of arguments, a dict of them, a tuple that ends in a dict, or one tensor."""
    if isinstance(given, Sample):
        return given
    holds_arguments = isinstance(given, tuple) or (
        isinstance(given, list) and any(hasattr(item, "shape") for item in given)
    )
    items = list(given) if holds_arguments else [given]
    named: dict[str, Any] = {}
    for mapping in (item for item in items if isinstance(item, Mapping)):
        for name, value in mapping.items():
            named.update(value if isinstance(value, Mapping) else {name: value})  # {"attrs": {...}}
    return Sample(*(item for item in items if not isinstance(item, Mapping)), **named)


@dataclass(frozen=True)
class Case:
    """A sample sorted into an op's slots and attributes."""

    inputs: dict[str, Any]  # slot -> a LoDTensor on the host, or a tuple of them
    attrs: dict[str, Any]

    @classmethod
    def of(cls, op: Op, sample: Sample) -> Case:
        parameters = {slot: held.parameter for slot, held in op.slots.items()}
        given = dict(zip(op.signature.parameters, sample.args, strict=False))
        if len(given) < len(sample.args):
            raise InvalidError(f"{op.type} takes {len(given)} arguments, but a sample has {len(sample.args)}")
        for name, value in sample.kwargs.items():
            if name not in parameters and name not in op.signature.parameters:
                raise not_found(f"argument of {op.type}", name, [*op.signature.parameters])
            given[parameters.get(name, name)] = value
        inputs = {}
        for slot, held in op.slots.items():
            if (value := given.pop(held.parameter, None)) is not None:
                inputs[slot] = tuple(map(_on_host, value)) if held.is_list else _on_host(value)
        return cls(inputs, given)

    @property
    def tensors(self) -> list[LoDTensor]:
        return flatten(self.inputs)

    def mapped(self, change: Callable[[LoDTensor], LoDTensor]) -> Case:
        inputs = {
            slot: tuple(map(change, held)) if isinstance(held, tuple) else change(held)
            for slot, held in self.inputs.items()
        }
        return replace(self, inputs=inputs)

    def cast(self, op: Op, dtype: str) -> Case:
        """This case for the kernel of a dtype.

        The float inputs are cast. If there are none, those of the first input's kind are.
        """
        if not self.tensors:
            return replace(self, attrs=self.attrs | {"dtype": dtype}) if "dtype" in op.attributes else self
        kind = "f" if any(t.dtype.kind == "f" for t in self.tensors) else self.tensors[0].dtype.kind

        def change(tensor: LoDTensor) -> LoDTensor:
            if tensor.dtype.kind != kind:
                return tensor
            data = tensor.data
            if kind == "f" and dtype not in FLOATS:  # small integers, with no zero to divide by
                data = data > 0 if dtype == "bool" else np.ceil(3 * np.abs(data)) * np.sign(data)
            return LoDTensor(data.astype(dtype), tensor.lod)

        return self.mapped(change)

    def is_batch(self, tensor: LoDTensor) -> bool:
        """Whether an input's rows would vary from batch to batch. A single dense row may broadcast."""
        if tensor.lod or tensor.shape[:1] in ((), (1,)):
            return bool(tensor.lod)
        counts = {n for t in self.tensors for level in t.lod for n in (len(level) - 1, level[-1])}
        first = next(t.shape[0] for t in self.tensors if t.shape[:1] not in ((), (1,)))
        return tensor.shape[0] in (counts or {first})

    def with_empty_sequences(self) -> Iterator[Case]:
        """Guesses at this case with empty sequences first, second to last and last. The op may refuse any."""
        counts = {len(tensor.lod[-1]) - 1 for tensor in self.tensors if tensor.lod} - {0}

        def add_sequences(tensor: LoDTensor) -> LoDTensor:
            if not tensor.lod or len(tensor.lod[-1]) == 1:
                return tensor
            *outer, inner = map(lengths_of, tensor.lod)
            if outer:
                outer[-1][np.flatnonzero(outer[-1])[0]] += 1
                outer[-1][np.flatnonzero(outer[-1])[-1]] += 2
            return LoDTensor.from_lengths(tensor.data, [*outer, [0, *inner[:-1], 0, inner[-1], 0]])

        def add_rows_too(tensor: LoDTensor) -> LoDTensor:
            if tensor.lod or not self.is_batch(tensor) or tensor.count not in counts:
                return add_sequences(tensor)
            last = tensor.count - 1
            return tensor.take([0, *range(last), last, last, last])

        if counts:
            yield self.mapped(add_rows_too)
            yield self.mapped(add_sequences)

    def as_empty_batch(self) -> Iterator[Case]:
        """Guesses at this case with no rows."""
        if batch := [*filter(self.is_batch, self.tensors)]:
            yield self.mapped(lambda tensor: tensor.take([]) if tensor in batch else tensor)
            surest = [t for t in batch if t.lod] or [t for t in batch if t.data.ndim == batch[0].data.ndim]
            yield self.mapped(lambda tensor: tensor.take([]) if tensor in surest else tensor)

    def __str__(self) -> str:
        with np.printoptions(threshold=64, precision=6):
            return "\n".join(f"{name} = {value!r}" for name, value in (self.inputs | self.attrs).items())


def _on_host(value: Any) -> LoDTensor:
    tensor = LoDTensor(value)
    return LoDTensor(np.asarray(tensor), tensor.lod)
