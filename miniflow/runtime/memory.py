"""A plan's memory. Temporaries share blocks by liveness, so a steady step allocates nothing large."""

from __future__ import annotations

import math
import weakref
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from typing import cast

import numpy as np

from miniflow.backends.cpu.run import SMALL
from miniflow.core.device import CPU, Device
from miniflow.core.dims import Dim, product
from miniflow.core.dtypes import Array
from miniflow.core.tensor import LoDTensor
from miniflow.jit.tensor import Storage, Tensor
from miniflow.runtime.frame import Frame
from miniflow.runtime.sizes import Action, native_check

SLACK = 2**20  # bytes not worth giving back
SHRINK = 8  # memory goes back once it is this many times too large
ALIGNMENT = 256
HUGE_PAGE = 2**21


def fixed_bytes(storage: Storage) -> int:
    """Its size, if every axis that a run decides had length 1."""
    return np.dtype(storage.dtype).itemsize * math.prod(d.size for d in storage.dims if d.size is not None)


def _within(needed: int, least: int, most: int) -> None:
    if not least <= needed <= most:
        raise ValueError


class Capacity:
    """How large a size may become, and how small, before its memory must be found again."""

    def __init__(self, frame: Frame, dim: Dim) -> None:
        self.words, self.slot = frame.words, frame.slot(dim)
        self.least, self.most = frame.word(0), frame.word(-1)
        self.unit = 0  # bytes for each one of the size

    def test(self, frame: Frame, reserve: Callable[[], object]) -> Action:
        return native_check(frame, _within, [self.slot, self.least, self.most], reserve)

    def fit(self) -> int:
        """The first size may be the only one. Once it has changed, leave room for it to change again."""
        words, needed = self.words, self.words[self.slot]
        if not words[self.least] <= needed <= words[self.most]:
            words[self.most] = most = min(needed + needed // 4 * (words[self.most] >= 0), 2**62)
            words[self.least] = most // SHRINK if most * self.unit > SLACK else 0
        return words[self.most]

    def forget(self) -> None:
        self.words[self.most] = -1


class Arena:
    """One block for the temporaries of many plans, which take turns. It is as large as the neediest."""

    def __init__(self, device: Device) -> None:
        self.device, self.block = device, None
        self.travels = False  # MPI pins each page that it copies between ranks, so few large pages are faster
        self.layouts: weakref.WeakSet[Layout] = weakref.WeakSet()

    def house(self, layout: Layout) -> None:
        self.layouts.add(layout)
        size = max(other.size for other in self.layouts)
        if self.block is not None and size <= len(self.block) <= max(2 * size, SLACK):
            layout.move_to(self.block)
            return
        self.block = None
        for other in self.layouts:
            other.evict()
        if self.travels and size > HUGE_PAGE // 8:  # NumPy asks for huge pages from 4 MiB on
            block = self.device.allocate(size + 2 * HUGE_PAGE)
            self.block = block[-self.device.address(block) % HUGE_PAGE :][:size]
        else:
            self.block = self.device.allocate(size)
        layout.move_to(self.block)


class Layout:
    """The places in an arena of the temporaries whose sizes one stage settles.

    `in_loop`, sizes rise and fall within every run, so memory stays as large as the largest step needed.
    """

    def __init__(
        self, frame: Frame, arena: Arena, lifetimes: dict[Storage, tuple[int, int]], in_loop: bool = False
    ) -> None:
        self.frame, self.arena, self.size = frame, arena, 0
        self.lifetimes = lifetimes  # in order of first use
        self.capacities: dict[Dim, Capacity] = {}
        self.units: dict[Storage, tuple[Dim, int]] = {}
        self.places: dict[Storage, int] = {}
        self.housed = frame.word(0)  # 1 while the frame's addresses hold
        for storage in lifetimes:
            dim = product(dim.dense for dim in storage.dims if dim.size is None)
            unit = fixed_bytes(storage)
            if dim not in self.capacities:
                self.capacities[dim] = Capacity(frame, dim)
            self.capacities[dim].unit += 0 if in_loop else unit
            self.units[storage] = dim, unit

    def tests(self) -> list[Action]:
        """They refer to it weakly, so that a dropped plan leaves the arena at once."""
        weak, one = weakref.ref(self), self.frame.word(1)

        def reserve() -> None:
            cast(Layout, weak()).reserve()

        tests = [held.test(self.frame, reserve) for dim, held in self.capacities.items() if dim.size is None]
        return [*tests, native_check(self.frame, _within, [self.housed, one, one], reserve)]

    def reserve(self) -> None:
        self.evict()
        most = {dim: capacity.fit() for dim, capacity in self.capacities.items()}
        sizes: list[int] = []  # of the blocks
        block_of: dict[Storage, int] = {}
        free: list[tuple[int, int]] = []  # (size, block), smallest first
        taken: list[tuple[int, int]] = []  # a heap of (last use, block)
        for storage, (first, last) in self.lifetimes.items():
            while taken and taken[0][0] < first:
                block = heappop(taken)[1]
                insort(free, (sizes[block], block))
            dim, unit = self.units[storage]
            size = -(-most[dim] * unit // ALIGNMENT) * ALIGNMENT
            best = min(bisect_left(free, (size, 0)), len(free) - 1)
            if free and free[best][0] <= 4 * size:
                block = free.pop(best)[1]
            else:
                block = len(sizes)
                sizes.append(0)
            sizes[block], block_of[storage] = max(sizes[block], size), block
            heappush(taken, (last, block))
        starts = [0, *np.cumsum(sizes, dtype=object)]
        self.places = {storage: starts[block] for storage, block in block_of.items()}
        self.size = starts[-1]
        try:
            self.arena.house(self)
        except MemoryError:
            self.size = 0
            for capacity in self.capacities.values():
                capacity.forget()
            raise

    def move_to(self, block: Array) -> None:
        for storage, place in self.places.items():
            self.frame.set_array(storage, block[place:])
        self.frame.words[self.housed] = 1

    def evict(self) -> None:
        self.frame.words[self.housed] = 0
        for storage in self.places:
            self.frame.arrays.pop(storage, None)


class Workspace:
    """What an executor's plans share: an arena for each stage of sizes."""

    def __init__(self, device: Device) -> None:
        self.arenas: dict[int, Arena] = defaultdict(partial(Arena, device))
        self.in_use = False


class Table:
    """A kernel's table of constants, made again when it is too short or far too long."""

    def __init__(self, frame: Frame, storage: Storage) -> None:
        self.frame, self.storage = frame, storage
        self.rows, self.width = (Capacity(frame, dim) for dim in storage.dims)
        self.rows.unit = 4 * (storage.dims[1].size or 1)

    def tests(self) -> list[Action]:
        return [self.rows.test(self.frame, self.reserve), self.width.test(self.frame, self.reserve)]

    def reserve(self) -> None:
        words, width = self.frame.words, self.width
        width.forget()
        table = self.storage.source(self.rows.fit(), words[width.slot]).astype(self.storage.dtype, copy=False)
        self.frame.set_array(self.storage, self.frame.device.copy(table))
        words[width.least] = words[width.most] = words[width.slot]


def room_for_offsets(frame: Frame, dim: Dim) -> Action:
    """Keeps host memory large enough for the offsets that native code computes."""
    sequences, slot = Capacity(frame, dim.parent), frame.host_slot(dim.offsets)
    sequences.unit = 8

    def reserve() -> None:
        most = sequences.fit()
        sequences.forget()  # until the memory is there
        frame.offsets[dim] = offsets = CPU.empty((most + 1,), np.dtype(np.int64))
        frame.words[slot], frame.words[sequences.most] = CPU.address(offsets), most

    return sequences.test(frame, reserve)


class Result:
    """Memory for a fetch. A large block is used again once the caller has dropped every view of it."""

    def __init__(self, frame: Frame, storage: Storage) -> None:
        self.frame, self.storage, self.sizes = frame, storage, frame.sizes(storage.dims)
        self.dtype, self.slot = np.dtype(storage.dtype), frame.slot(storage)
        self.lent: list[
            tuple[Array, weakref.ref[np.ndarray]]
        ] = []  # the last two blocks, with their views' roots
        self.shape: tuple[int, ...] | None = None

    def __call__(self) -> None:
        if (shape := self.sizes(self.frame.words)) != self.shape:
            self.resize(shape)
        frame = self.frame
        frame.arrays[self.storage] = array = self.make(self.shape, self.dtype)
        frame.words[self.slot] = frame.device.address(array)

    def resize(self, shape: tuple[int, ...]) -> None:
        self.size = size = math.prod(shape) * self.dtype.itemsize
        device = self.frame.device
        self.make: Callable[..., Array] = device.empty
        if device.xp is np and size:
            self.make = np.empty if size <= SMALL else partial(_recycled, self.lent, device, size)
        self.lent[:] = [
            loan for loan in self.lent if SMALL < size <= len(loan[0]) <= max(SHRINK * size, SLACK)
        ]
        self.shape = shape


class Fetch:
    """Hands a result to the caller, with its LoD."""

    def __init__(self, frame: Frame, tensor: Tensor) -> None:
        self.frame, self.storage, self.dims = frame, tensor.storage, tensor.dims
        self.get = frame.getter(tensor)

    def __call__(self) -> None:
        self.frame.fetched.append(LoDTensor.trusted(self.get(), self.frame.lod(self.dims)))


def _recycled(lent: list, device: Device, size: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if lent and lent[-1][1]() is None:
        block = lent.pop()[0]
    elif lent and lent[0][1]() is None:
        block = lent.pop(0)[0]
    else:
        block = memoryview(device.allocate(size + size // 8))
        del lent[:-1]
    root = np.frombuffer(block, dtype, size // dtype.itemsize)
    lent.append((block, weakref.ref(root)))
    return root.reshape(shape)
