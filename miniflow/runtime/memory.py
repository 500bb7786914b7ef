"""A plan's memory. Temporaries share blocks by liveness, so a steady step allocates nothing large."""

from __future__ import annotations

import math
import mmap
import sys
import weakref
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from heapq import heappop, heappush
from itertools import accumulate
from typing import cast

import numpy as np

from miniflow.backends.cpu.run import SMALL
from miniflow.core.device import CPU, Device
from miniflow.core.dims import Dim, product
from miniflow.core.dtypes import Array
from miniflow.core.tensor import LoDTensor
from miniflow.jit.tensor import Storage, Tensor
from miniflow.runtime.frame import Frame
from miniflow.runtime.sizes import HostAction, native_check

SLACK = 2**20  # bytes not worth giving back
SHRINK = 8  # memory goes back once it is this many times too large
ALIGNMENT = 256
HUGE_PAGE = 2**21

Lifetimes = dict[Storage, tuple[int, int]]  # the first and the last node that use each, in order of first use
Loan = tuple[Array, weakref.ref[np.ndarray]]  # a block, and the array that all of the caller's views refer to


def fixed_bytes(storage: Storage) -> int:
    """Its size, if every axis that a run decides had length 1."""
    return np.dtype(storage.dtype).itemsize * math.prod(d.size for d in storage.dims if d.size is not None)


def _within(needed: int, least: int, most: int) -> None:
    if not least <= needed <= most:
        raise ValueError


class Capacity:
    """The range in which a size may move before its memory must be allocated again."""

    def __init__(self, frame: Frame, dim: Dim) -> None:
        self.words, self.slot = frame.words, frame.slot(dim)
        self.least, self.most = frame.word(0), frame.word(-1)
        self.unit = 0  # the bytes that the memory grows by when the size grows by 1

    def test(self, frame: Frame, reserve: Callable[[], object]) -> HostAction:
        """A task that stops for `reserve` when the size is out of range."""
        return native_check(frame, _within, [self.slot, self.least, self.most], reserve)

    def wanted(self) -> int:
        """The size to allocate for. Once a size has changed, it gets room to grow."""
        least, needed, most = self.words[self.least], self.words[self.slot], self.words[self.most]
        if least <= needed <= most:
            return most
        return needed if most < 0 else min(needed + needed // 4, 2**62)

    def allow(self, most: int) -> None:
        least = most // SHRINK if most * self.unit > SLACK else 0
        self.words[self.least], self.words[self.most] = least, most

    def forget(self) -> None:
        """Put every size out of range. An error or Ctrl-C that follows leaves the next run to allocate."""
        self.words[self.most] = -1


class Arena:
    """One block for the temporaries of many plans, which take turns. It suits the largest layout."""

    def __init__(self, device: Device) -> None:
        self.device, self.block = device, None
        self.huge_pages = False  # MPI pins each page that it sends, so it is faster with a few large ones
        self.layouts: weakref.WeakSet[Layout] = weakref.WeakSet()

    def place(self, layout: Layout) -> None:
        """Give a layout the block. If that must be replaced, the others move at their next runs."""
        self.layouts.add(layout)
        size = max(other.size for other in self.layouts)
        if self.block is not None and size <= len(self.block) <= max(2 * size, SLACK):
            layout.move_to(self.block)
            return
        self.block = None
        for other in self.layouts:
            other.evict()
        # A larger block is always a new mapping, for which NumPy asks for huge pages itself.
        if self.huge_pages and sys.platform == "linux" and HUGE_PAGE // 8 < size < 16 * HUGE_PAGE:
            self.block = _in_huge_pages(size)
        else:
            self.block = self.device.allocate(size)
        layout.move_to(self.block)


def _in_huge_pages(size: int) -> Array:
    """A block in a new mapping, since `malloc` would often reuse memory that already has small pages."""
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # Linux may be built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8)
    return block[-CPU.address(block) % HUGE_PAGE :][:size]


class Layout:
    """Where in an arena the temporaries lie whose sizes become known at one stage.

    With `in_loop`, sizes rise and fall within every run, so memory stays as large as the largest step needed.
    """

    def __init__(self, frame: Frame, arena: Arena, lifetimes: Lifetimes, in_loop: bool) -> None:
        self.frame, self.arena, self.lifetimes, self.size = frame, arena, lifetimes, 0
        self.capacities: dict[Dim, Capacity] = {}
        self.units: dict[Storage, tuple[Dim, int]] = {}  # a storage's bytes are the product of the two
        self.starts: dict[Storage, int] = {}
        self.placed = frame.word(0)  # 1 while the addresses in the frame are valid
        for storage in lifetimes:
            dim = product(dim.dense for dim in storage.dims if dim.size is None)
            unit = fixed_bytes(storage)
            if dim not in self.capacities:
                self.capacities[dim] = Capacity(frame, dim)
            self.capacities[dim].unit += 0 if in_loop else unit
            self.units[storage] = dim, unit

    def tests(self) -> list[HostAction]:
        """Tasks that stop for `reserve`. They hold it weakly, so a dropped plan leaves the arena at once."""
        weak, one = weakref.ref(self), self.frame.word(1)

        def reserve() -> None:
            cast(Layout, weak()).reserve()

        tests = [held.test(self.frame, reserve) for dim, held in self.capacities.items() if dim.size is None]
        return [*tests, native_check(self.frame, _within, [self.placed, one, one], reserve)]

    def reserve(self) -> None:
        self.evict()
        most = {dim: capacity.wanted() for dim, capacity in self.capacities.items()}
        for dim, capacity in self.capacities.items():
            capacity.allow(most[dim])
        self.starts, self.size = self._arranged(most)
        try:
            self.arena.place(self)
        except MemoryError:
            self.size = 0
            for capacity in self.capacities.values():
                capacity.forget()
            raise

    def _arranged(self, most: dict[Dim, int]) -> tuple[dict[Storage, int], int]:
        """Where each storage starts, and the bytes of all. Each reuses the free block that fits it best."""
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
        starts = [0, *accumulate(sizes)]
        return {storage: starts[block] for storage, block in block_of.items()}, starts[-1]

    def move_to(self, block: Array) -> None:
        for storage, start in self.starts.items():
            self.frame.set_array(storage, block[start:])
        self.frame.words[self.placed] = 1

    def evict(self) -> None:
        self.frame.words[self.placed] = 0
        for storage in self.starts:
            self.frame.arrays.pop(storage, None)


class Workspace:
    """The memory of one run at a time: an arena for each stage of sizes. An executor's plans share it."""

    def __init__(self, device: Device) -> None:
        self.arenas: dict[int, Arena] = defaultdict(partial(Arena, device))
        self.in_use = False


class Table:
    """A kernel's table of constants, made again when it is too short or far too long."""

    def __init__(self, frame: Frame, storage: Storage) -> None:
        self.frame, self.storage = frame, storage
        self.rows, self.width = (Capacity(frame, dim) for dim in storage.dims)
        self.rows.unit = 4 * (storage.dims[1].size or 1)

    def tests(self) -> list[HostAction]:
        return [self.rows.test(self.frame, self.reserve), self.width.test(self.frame, self.reserve)]

    def reserve(self) -> None:
        words, width, rows = self.frame.words, self.width, self.rows.wanted()
        width.forget()
        table = self.storage.source(rows, words[width.slot]).astype(self.storage.dtype, copy=False)
        self.frame.set_array(self.storage, self.frame.device.copy(table))
        self.rows.allow(rows)
        words[width.least] = words[width.most] = words[width.slot]


def room_for_offsets(frame: Frame, dim: Dim) -> HostAction:
    """Keeps host memory large enough for the offsets that native code computes."""
    sequences, slot = Capacity(frame, dim.parent), frame.host_slot(dim.offsets)
    sequences.unit = 8

    def reserve() -> None:
        most = sequences.wanted()
        sequences.forget()
        frame.offsets[dim] = offsets = CPU.empty((most + 1,), np.dtype(np.int64))
        frame.words[slot] = CPU.address(offsets)
        sequences.allow(most)

    return sequences.test(frame, reserve)


class Result:
    """Memory for a fetch. A large block is used again once the caller has dropped every view of it."""

    def __init__(self, frame: Frame, storage: Storage) -> None:
        self.frame, self.storage, self.sizes = frame, storage, frame.sizes(storage.dims)
        self.dtype, self.slot = np.dtype(storage.dtype), frame.slot(storage)
        self.lent: list[Loan] = []  # the last two
        self.shape: tuple[int, ...] | None = None

    def __call__(self) -> None:
        if (shape := self.sizes(self.frame.words)) != self.shape:
            self.resize(shape)
        frame = self.frame
        frame.arrays[self.storage] = array = self.make(self.shape, self.dtype)
        frame.words[self.slot] = frame.device.address(array)

    def resize(self, shape: tuple[int, ...]) -> None:
        self.shape = None  # until `make` suits it
        size = math.prod(shape) * self.dtype.itemsize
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


def _recycled(lent: list[Loan], device: Device, size: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """An array in a block that the caller has finished with, or else in a new one."""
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
