"""A plan's memory. Temporaries share blocks by liveness, so a steady step allocates nothing large."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from miniflow.core.dims import Dim
from miniflow.core.dtypes import Array
from miniflow.jit.steps import Storage
from miniflow.runtime.frame import Frame
from miniflow.runtime.sizes import Sizes

SMALL = 2**16  # bytes that the allocator hands out quickly enough
SLACK = 2**20  # bytes not worth giving back
SHRINK = 8  # memory goes back once it is this many times too large


def _fits(needed: int, capacity: int, unit: int) -> bool:
    return needed <= capacity and (capacity <= SHRINK * needed or capacity * unit <= SLACK)


@dataclass
class _Block:
    unit: int  # bytes for each element of the pool's symbolic size
    free_from: int
    tenants: list[Storage] = field(default_factory=list)


class Pool:
    """The blocks of all temporaries whose size is a multiple of the same symbolic sizes."""

    def __init__(self, frame: Frame, dims: tuple[Dim, ...]) -> None:
        self.frame, self.sizes = frame, frame.sizes(dims)
        self.blocks: list[_Block] = []
        self.capacity = -1
        self.unit = 0

    def add(self, storage: Storage, first: int, last: int) -> None:
        unit = np.dtype(storage.dtype).itemsize * math.prod(
            dim.size for dim in storage.dims if dim.size is not None
        )
        free = [
            block
            for block in self.blocks[-32:]
            if block.free_from <= first and unit <= 4 * block.unit <= 16 * unit
        ]
        if not free:
            self.blocks.append(_Block(0, 0))
        block = min(free or self.blocks[-1:], key=lambda block: abs(block.unit - unit))
        self.unit += max(unit - block.unit, 0)
        block.unit, block.free_from = max(block.unit, unit), last + 1
        block.tenants.append(storage)

    def reserve(self) -> None:
        needed = math.prod(self.sizes(self.frame.words))
        if _fits(needed, self.capacity, self.unit):
            return
        # The first size may be the only one. Once it has changed, leave room for it to change again.
        capacity, self.capacity = needed if self.capacity < 0 else needed + needed // 4, -1
        for storage in (storage for block in self.blocks for storage in block.tenants):
            self.frame.arrays.pop(storage, None)
        for block in self.blocks:
            memory = self.frame.device.allocate(block.unit * capacity)
            for storage in block.tenants:
                self.frame.set_array(storage, memory)
        self.capacity = capacity


class Table:
    """A kernel's table of constants, made again when it is too short or far too long."""

    def __init__(self, frame: Frame, storage: Storage) -> None:
        self.frame, self.storage, self.sizes = frame, storage, frame.sizes(storage.dims)
        self.rows = self.width = -1

    def reserve(self) -> None:
        rows, width = self.sizes(self.frame.words)
        if width != self.width or not _fits(rows, self.rows, width):
            rows, self.width = rows + rows // 2 if self.rows >= 0 else rows, -1
            table = self.storage.source(rows, width).astype(self.storage.dtype, copy=False)
            self.frame.set_array(self.storage, self.frame.device.copy(table))
            self.rows, self.width = rows, width


class Result:
    """Memory for a fetch. A large block is used again once the caller has dropped every view of it."""

    def __init__(self, frame: Frame, storage: Storage) -> None:
        self.frame, self.storage, self.sizes = frame, storage, frame.sizes(storage.dims)
        self.dtype, self.slot = np.dtype(storage.dtype), frame.slot(storage)
        self.lent: list[tuple[Array, weakref.ref[Any]]] = []  # the last two blocks, with their views' roots

    def reserve(self) -> None:
        self.shape = self.sizes(self.frame.words)
        self.size = math.prod(self.shape) * self.dtype.itemsize
        device = self.frame.device
        self.make: Callable[[], Array] | None = None  # None to recycle
        if device.xp is not np or self.size <= SMALL:
            self.make = partial(
                np.empty if device.xp is np and self.size else device.empty, self.shape, self.dtype
            )
        if self.lent:
            self.lent = [loan for loan in self.lent if _fits(self.size, len(loan[0]), 1)]

    def allocate(self) -> None:
        frame = self.frame
        array = self.make() if self.make else self._recycled()
        frame.arrays[self.storage] = array
        frame.words[self.slot] = frame.device.address(array)

    def _recycled(self) -> Array:
        lent = self.lent
        if lent and lent[-1][1]() is None:
            block = lent.pop()[0]
        elif lent and lent[0][1]() is None:
            block = lent.pop(0)[0]
        else:
            block = memoryview(self.frame.device.allocate(self.size + self.size // 8))
            del lent[:-1]
        root = np.frombuffer(block, self.dtype, self.size // self.dtype.itemsize)
        lent.append((block, weakref.ref(root)))
        return root.reshape(self.shape)


def plan_memory(lifetimes: dict[Storage, tuple[int, int]], frame: Frame, sizes: Sizes) -> None:
    """Have each stage find memory for the storages whose size it settles, given in order of first use."""
    pools: dict[tuple[Dim, ...], Pool] = {}
    reservations = defaultdict(list)
    for storage, (first, last) in lifetimes.items():
        frame.slot(storage)
        stage = sizes.stages[sizes.need(*storage.dims)]
        if storage.kind == "temporary":
            key = tuple(sorted((sizes.counts.find(dim) for dim in storage.dims if dim.size is None), key=id))
            if key not in pools:
                pools[key] = Pool(frame, key)
                reservations[stage].append(pools[key].reserve)
            pools[key].add(storage, first, last)
        elif storage.kind == "result":
            result = Result(frame, storage)
            reservations[stage].append(result.reserve)
            stage.allocations.append(result.allocate)
        elif storage.kind == "table":
            reservations[stage].append(Table(frame, storage).reserve)
        elif storage.kind == "constant":
            frame.set_array(storage, frame.device.copy(storage.source))
    for stage, reserves in reservations.items():
        stage.actions += reserves
