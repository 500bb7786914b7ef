"""Axes that are split among the ranks, and where an op's own inference takes them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from miniflow.core.dims import Dim, OffsetsOf
from miniflow.core.program import Operation, Program, flatten
from miniflow.core.variable import Variable


@dataclass(frozen=True)
class Split:
    """An axis of which each rank has a part. The joined axis is those parts end to end."""

    per_rank: bool = False  # each rank's part is meant to be used alone
    order: Hashable = None  # the parts that a `concat` joined along it. Rows pair up only in equal orders.
    group: int = 1  # each example has a multiple of this many entries


PER_RANK = Split(per_rank=True)
UNEVEN = Split(order="uneven")  # a size that depends on the shard, but does not count its rows
Splits: TypeAlias = dict[int, Split]  # by axis


class BatchAxis(NamedTuple):
    """An axis of an op's input that holds the batch."""

    slot: str
    variable: Variable  # the input's stand-in in a `Trace`
    axis: int
    split: Split


def examples_of(dim: Dim) -> Dim:
    """The outermost LoD level above a dimension, or above the ragged one that it is a dense copy of."""
    if dim.copy_of:
        return examples_of(dim.copy_of)
    return examples_of(dim.parent) if dim.ragged else dim


class Trace:
    """Shows which axes of an operation's outputs come from the split axes of its inputs.

    It runs the op's inference again, on stand-ins that have a new Dim of unknown size for each split axis.
    The real Dims would not do: all fixed sizes of 4 are one Dim, and `per_rank` keeps those of its input.
    With `tied`, inputs that share a real Dim share the new one.
    """

    def __init__(self, operation: Operation, splits: Mapping[Variable, Splits], tied: bool) -> None:
        self.original = operation
        self._splits: dict[Dim, Split] = {}  # of the new Dims' outermost levels
        self._differing: set[Variable] = set()
        self._new_dims: dict[tuple[Dim, Split], Dim] = {}
        with Program(seed=0) as scratch:

            def stand_in(variable: Variable) -> Variable:
                if not tied:
                    self._new_dims.clear()
                axes = splits.get(variable, {})
                dims = (self._new(dim, axes[i]) if i in axes else dim for i, dim in enumerate(variable.dims))
                scratch.add(copy := variable.like(dims), scratch.unique_name(variable.name))
                if variable in splits:
                    self._differing.add(copy)
                return copy

            inputs = {s: [*map(stand_in, flatten({s: held}))] for s, held in operation.inputs.items()}
            op: Any = operation.op
            self.operation: Operation = op.append(inputs, operation.attrs)
        self.outputs = dict(zip(flatten(operation.outputs), flatten(self.operation.outputs), strict=True))
        self.agreements = self.operation.inference.agreements
        # `cos_sim` pairs rows without `agree`, since a single one may serve all.
        if op.type == "cos_sim" and inputs["Y"][0].rows.size != 1:
            self.agreements.append((inputs["X"][0].rows, inputs["Y"][0].rows))
        self.has_split_input = bool(self._splits)
        for dim in [dim for dim, split in self._splits.items() if split.per_rank]:
            self._splits.update({other: PER_RANK for other in self.paired(dim) if other in self._splits})

    def _new(self, dim: Dim, split: Split) -> Dim:
        if (dim, split) not in self._new_dims:
            parent = self._new(dim.parent, replace(split, group=1)) if dim.ragged else None
            self._new_dims[dim, split] = new = Dim(dim.label, None, parent)
            if not parent:
                self._splits[new] = split
        return self._new_dims[dim, split]

    def paired(self, dim: Dim) -> set[Dim]:
        """The outermost levels of all dimensions that the op matches with this one, row by row."""
        found = {examples_of(dim)}
        pairs = [{*map(examples_of, pair)} for pair in self.agreements]
        while more := {other for pair in pairs if pair & found for other in pair} - found:
            found |= more
        return found

    def split(self, dim: Dim) -> Split | None:
        """How an axis of this size is split, or None if the size is the same on all ranks."""
        if (outermost := examples_of(dim)) in self._splits:
            return self._splits[outermost]
        sources = {split for source in (*dim.sources, *outermost.sources) for split in self._within(source)}
        return None if not sources else PER_RANK if sources == {PER_RANK} else UNEVEN

    def _within(self, source: object) -> list[Split]:
        """The splits of a variable or size from which another size is computed."""
        if isinstance(source, Variable):
            return [*self._axes(source).values()] or [PER_RANK] * (source in self._differing)
        split = self.split(source.dim if isinstance(source, OffsetsOf) else source)  # type: ignore[arg-type]
        return [split] if split else []

    def _axes(self, variable: Variable) -> Splits:
        return {axis: split for axis, dim in enumerate(variable.dims) if (split := self.split(dim))}

    def output_splits(self, output: Variable) -> Splits:
        return self._axes(self.outputs[output])

    def batch_axes(self) -> list[BatchAxis]:
        """The inputs' split axes, except those that are `per_rank` or paired with one that is."""
        return [
            BatchAxis(slot, variable, axis, split)
            for slot, held in self.operation.inputs.items()
            for variable in flatten({slot: held})
            for axis, split in self._axes(variable).items()
            if not split.per_rank
        ]

    def ties_batch_to_fixed_rows(self) -> bool:
        """Whether the op demands that a shard be as long as an axis that is not split."""
        pairs = ({*map(self.split, pair)} for pair in self.agreements)
        return any(None in pair and pair - {None, PER_RANK} for pair in pairs)
