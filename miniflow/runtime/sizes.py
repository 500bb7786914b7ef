"""Binds symbolic sizes on each run, and checks those that must agree.

Sizes are bound in stages. The first follows from the feeds; each size that depends on data opens another.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from miniflow.core.dims import Dim, as_dim
from miniflow.core.dtypes import as_array
from miniflow.core.errors import InvalidError, blamed
from miniflow.core.lod import check_offsets, frozen, lengths_of, show
from miniflow.core.variable import Variable
from miniflow.jit.steps import Storage, Tensor, dims_of
from miniflow.runtime.frame import Frame


@dataclass(eq=False)
class Stage:
    """A step that binds sizes and then finds memory for them. No step moves across it."""

    reads: list[Storage] = field(default_factory=list)
    writes: list[Storage] = field(default_factory=list)
    actions: list[Callable[[], None]] = field(default_factory=list)
    allocations: list[Callable[[], None]] = field(default_factory=list)  # of results, anew for every run

    def __call__(self) -> None:
        for action in (*self.actions, *self.allocations):
            action()


class Classes:
    """Sets of dimensions known to be equal."""

    def __init__(self) -> None:
        self._leader: dict[Dim, Dim] = {}

    def find(self, dim: Dim) -> Dim:
        while (leader := self._leader.get(dim, dim)) is not dim:
            self._leader[dim] = self._leader.get(leader, leader)
            dim = leader
        return dim

    def same(self, first: Dim, second: Dim) -> bool:
        return self.find(first) is self.find(second)

    def join(self, first: Dim, second: Dim) -> None:
        self._leader[self.find(second)] = self.find(first)


class Sizes:
    def __init__(
        self, frame: Frame, tensor_of: Callable[[Variable], Tensor], add_step: Callable[[Stage], None]
    ) -> None:
        self.frame = frame
        self.stages = [Stage()]
        self.feeds: dict[Variable, None] = {}  # those that bind a needed size
        self.counts, self.lods = Classes(), Classes()
        self._tensor_of, self._add_step = tensor_of, add_step
        self._stage_of: dict[Dim, int] = {}

    def need(self, *dims: Dim) -> int:
        """Have these bound on every run. Returns the number of the stage by which they are."""
        for dim in dims:
            if dim not in self._stage_of:
                self._stage_of[dim] = self._schedule(dim)
        return max((self._stage_of[dim] for dim in dims), default=0)

    def _schedule(self, dim: Dim) -> int:
        self.frame.slot(dim)
        if dim.feed is not None:
            self.feeds[dim.feed] = None
        if dim.size is not None:
            self.counts.join(as_dim(dim.size), dim)
        if not dim.compute:
            return 0
        sources = [self._tensor_of(s) if isinstance(s, Variable) else s for s in dim.sources]
        stage = self.need(*dims_of(sources), *[dim.parent] if dim.ragged else [])
        if tensors := [source for source in sources if isinstance(source, Tensor)]:
            stage = len(self.stages)
            self.stages.append(Stage([tensor.storage for tensor in tensors]))
            self._add_step(self.stages[-1])
        elif dim.compute is int:
            self.counts.join(dims_of(sources)[0], dim)
        self.stages[stage].actions.append(self._computation(dim, dim.compute, sources))
        return stage

    def _computation(self, dim: Dim, compute: Callable[..., Any], sources: list[Any]) -> Callable[[], None]:
        frame, words, slot = self.frame, self.frame.words, self.frame.slot(dim)
        plain = frame.sizes(sources) if all(isinstance(source, Dim) for source in sources) else None
        getters = [frame.host_getter(source) for source in sources]
        set_offsets = frame.offsets_setter(dim) if dim.ragged else None
        sequences = frame.getter(dim.parent if dim.ragged else None)

        def bind() -> None:
            try:
                value = compute(*(plain(words) if plain else [get() for get in getters]))
                if set_offsets:
                    offsets = frozen(as_array(value, np.int64))
                    if len(offsets) != sequences() + 1:
                        raise InvalidError(
                            f"expected offsets for {sequences()} sequences, but got {show(offsets)}"
                        )
                    check_offsets(offsets, offsets.item(-1))
                    set_offsets(offsets)
                elif 0 <= operator.index(value) < 2**63:
                    words[slot] = value
                else:
                    raise InvalidError(f"a size must be from 0 to 2**63, but is {value}")
            except Exception as error:
                raise blamed(error, dim.origin)  # noqa: B904

        return bind

    def agree(self, first: Dim, second: Dim, origin: object, lods: bool = True) -> None:
        """Check on every run that two sizes are equal, and their LoDs too if both have one."""
        stages = self.need(first), self.need(second)
        lods = lods and first.ragged and second.ragged
        if (self.lods if lods else self.counts).same(first, second):
            return
        frame, words = self.frame, self.frame.words
        one, other = frame.slot(first), frame.slot(second)

        def check_counts() -> None:
            if words[one] != words[other]:
                found = f"{first.label} is {words[one]} and {second.label} is {words[other]}"
                raise InvalidError(f"sizes must agree, but {found}").at(origin)

        def check_lods() -> None:
            left, right = frame.offsets[first], frame.offsets[second]
            if left is not right and left.base != right.base:  # frozen offsets are views of bytes
                found = [
                    f"{dim.label} has offsets {show(offsets)} (lengths {show(lengths_of(offsets))})"
                    for dim, offsets in ((first, left), (second, right))
                ]
                raise InvalidError(f"LoDs must agree, but {' and '.join(found)}").at(origin)

        self.stages[max(stages)].actions.append(check_lods if lods else check_counts)
        if stages[0] == stages[1]:  # otherwise steps before the check could lean on it
            self.counts.join(first, second)
            if lods:
                self.lods.join(first, second)
        if lods:
            self.agree(first.parent, second.parent, origin)
