"""Memory that knows which of its elements are written, and who has touched them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from miniflow.core.errors import MiniflowError, OutOfRangeError

Tile = tuple["Memory", int, int, bool]  # its first element, its stride, and whether it is transposed


class AccessError(MiniflowError, RuntimeError):
    """A read of unwritten memory, or a collision: on another back end, its result would be undefined."""


class Collisions:
    """The accesses of workers that may run at once. They come here one worker after another."""

    def __init__(self) -> None:
        self.worker: str | None = None  # the current one, in words
        self.first: tuple[dict[Hashable, tuple[str, str]], ...] = {}, {}  # reader and writer, and where

    def touch(self, memory: Memory, index: int, where: str, writes: bool) -> None:
        assert self.worker
        for wrote in (True, False) if writes else (True,):
            other, place = self.first[wrote].get((memory, index), (self.worker, ""))
            if other is not self.worker:
                raise AccessError(
                    f"{where}: {self.worker} {'writes' if writes else 'reads'} {memory.element(index)}, which"
                    f" {other} {'writes' if wrote else 'reads'} at {place}; the two may run at once"
                )
        self.first[writes].setdefault((memory, index), (self.worker, where))


class Watch:
    """One run of a routine. An item is a call of its body."""

    def __init__(self, where: str, reads_anything: bool) -> None:
        self.where, self.reads_anything = where, reads_anything  # as in the routine
        self.items, self.lanes = Collisions(), Collisions()
        self.private: list[Memory] = []

    def begin_item(self, label: str) -> None:
        self.items.worker = label
        for memory in self.private:
            memory.written[:] = False

    def reset_lanes(self) -> None:
        self.lanes = Collisions()


class Memory:
    """An access that has no `where` is the compiler's own, which shares out its work without collisions."""

    def __init__(
        self, watch: Watch, label: str, values: np.ndarray, written: np.ndarray, shared: bool
    ) -> None:
        self.watch, self.label, self.values, self.written, self.shared = watch, label, values, written, shared
        self.size, self.get = len(values), values.__getitem__ if values.dtype.kind == "f" else values.item
        self.changes = shared  # whether this routine has or may have written it, so that lanes may collide

    def element(self, index: int) -> str:
        return f"element {index} of {self.label}"

    def load(self, index: int, where: str) -> Any:
        if not 0 <= index < self.size:
            raise out_of_bounds(where or self.watch.where, index, self.size)
        if not (self.written[index] or self.watch.reads_anything):
            raise AccessError(f"{where or self.watch.where}: {self.element(index)} is read, but is unwritten")
        if self.changes and where:
            self.touch(index, where, False)
        return self.get(index)

    def store(self, index: int, value: Any, where: str) -> None:
        if not 0 <= index < self.size:
            raise out_of_bounds(where or self.watch.where, index, self.size)
        self.values[index], self.written[index], self.changes = value, True, True
        if where:
            self.touch(index, where, True)

    def touch(self, index: int, where: str, writes: bool) -> None:
        items, lanes = self.watch.items, self.watch.lanes
        if self.shared and items.worker:
            items.touch(self, index, where, writes)
        if lanes.worker:
            lanes.touch(self, index, where, writes)

    def touch_all(self, indices: np.ndarray, where: str, writes: bool) -> None:
        for index in indices[(indices < 0) | (indices >= self.size)][:1].tolist():
            raise out_of_bounds(where, index, self.size)
        if writes:
            self.written[indices] = self.changes = True
        for index in indices[~self.written[indices]][:1].tolist():
            self.load(index, where)
        for index in indices.ravel().tolist() if self.shared else ():
            self.touch(index, where, writes)


def out_of_bounds(where: str, index: int, size: int) -> OutOfRangeError:
    return OutOfRangeError(f"{where}: index {index} is out of bounds for size {size}")


def dot(a: Tile, b: Tile, out: Tile, rows: int, columns: int, depth: int, adds: bool, where: str) -> None:
    def indices(tile: Tile, height: int, width: int) -> np.ndarray:
        _, first, stride, transposed = tile
        down, across = (1, stride) if transposed else (stride, 1)
        return first + np.arange(height)[:, None] * down + np.arange(width) * across

    def read(tile: Tile, height: int, width: int) -> np.ndarray:
        tile[0].touch_all(at := indices(tile, height, width), where, False)
        return tile[0].values[at]

    if rows and columns:
        result = read(a, rows, depth) @ read(b, depth, columns) + (read(out, rows, columns) if adds else 0)
        out[0].touch_all(at := indices(out, rows, columns), where, True)
        out[0].values[at] = result
