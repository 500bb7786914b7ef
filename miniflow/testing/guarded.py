"""Runs a program in memory that shows a kernel's mistakes: poisoned inside, and guarded on both sides."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from miniflow.core.device import Device, to_host
from miniflow.core.dtypes import Array
from miniflow.core.errors import MiniflowError
from miniflow.core.program import Program
from miniflow.core.scope import Scope
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import Variable
from miniflow.jit.steps import Call, Storage
from miniflow.runtime.frame import Frame
from miniflow.runtime.memory import plan_memory
from miniflow.runtime.plan import Plan

GUARD = 1024  # bytes on each side of a tensor
POISONS = (0xFF, 0x40)  # bytes that make NaN and -1, or a plain float and a huge integer


class Fault(Exception):
    """What is wrong with a kernel."""


def bits(array: Array) -> np.ndarray:
    host = np.asarray(array if isinstance(array, LoDTensor) else to_host(array))
    return host.view(f"u{host.itemsize}")


def first(where: np.ndarray) -> list[int]:
    return np.argwhere(where)[0].tolist()


class GuardedPlan(Plan):
    """Op by op, with every index tested, and with new memory for each tensor on each run."""

    def __init__(self, program: Program, fetches: Mapping[str, Variable], device: Device, library: str):
        self.labels = list(fetches)
        self.blocks: list[tuple[str | Storage, Array]] = []
        self.poison = POISONS[0]
        super().__init__(program, [*fetches.values()], device, library, fuse=False, check_bounds=True)

    def _plan_memory(self, lifetimes: dict[Storage, tuple[int, int]]) -> None:
        guarded = [storage for storage in lifetimes if storage.kind in ("temporary", "result")]
        plan_memory({s: span for s, span in lifetimes.items() if s not in guarded}, self.frame, self.sizes)
        for storage in guarded:
            self.frame.slot(storage)
            allocate = partial(self._allocate, self.frame, storage, self.frame.sizes(storage.dims))
            self.sizes.stages[self.sizes.need(*storage.dims)].allocations.append(allocate)

    def _caller(self, call: Call) -> Callable[[], None]:
        """Whatever a kernel raises is a Fault. Only the op's own checks may refuse an input."""
        run = super()._caller(call)

        def guarded() -> None:
            try:
                run()
            except MiniflowError as error:
                raise Fault(error) from error

        return guarded

    def _allocate(self, frame: Frame, storage: Storage, sizes: Callable[..., tuple[int, ...]]) -> None:
        frame.set_array(storage, self._guarded(storage, sizes(frame.words), np.dtype(storage.dtype)))

    def _guarded(self, owner: str | Storage, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        block = self.frame.device.allocate(math.prod(shape) * dtype.itemsize + 2 * GUARD)
        block.fill(self.poison)
        self.blocks.append((owner, block))
        return self.frame.device.view(block[GUARD:], shape, dtype)

    def once(self, feed: Mapping[str, LoDTensor], poison: int = POISONS[0]) -> dict[str, LoDTensor]:
        """The fetches, on the host. A write to an input or to a guard is a Fault."""
        self.blocks, self.poison = [], poison
        placed = {}
        for name, tensor in feed.items():
            placed[name] = LoDTensor.trusted(self._guarded(name, tensor.shape, tensor.dtype), tensor.lod)
            placed[name].data[...] = self.frame.device.place(tensor.data)
        results = self.run(placed, Scope())
        labels: dict[object, str] = dict(zip(self.borrowed[len(self.feeds) :], self.labels, strict=True))
        for owner, block in self.blocks:
            for side, guard in (("before", block[:GUARD]), ("after", block[-GUARD:])):
                if (to_host(guard) != poison).any():
                    name = owner if isinstance(owner, str) else labels.get(owner, "a temporary")
                    raise Fault(f"the kernel wrote outside {name}, {side} its memory")
        for name, tensor in feed.items():
            unchanged(name, tensor, placed[name])
        return {k: LoDTensor(np.asarray(v), v.lod) for k, v in zip(self.labels, results, strict=True)}

    def checked(self, feed: Mapping[str, LoDTensor]) -> dict[str, LoDTensor]:
        """The fetches, once runs on different poisons have given the same bits."""
        one, other = (self.once(feed, poison) for poison in POISONS)
        for label in one:
            if one[label].shape != other[label].shape:
                raise Fault(f"{label} has another shape when it is run again")
            if not (differs := bits(one[label]) != bits(other[label])).any():
                continue
            at = first(differs)
            values = [results[label].data[*at] for results in (one, other)]
            if all(set(value.tobytes()) == {poison} for value, poison in zip(values, POISONS, strict=True)):
                raise Fault(f"{label}{at} is unwritten, or was only added to ({differs.sum()} such elements)")
            if np.array_equal(bits(self.once(feed, POISONS[1])[label]), bits(other[label])):
                raise Fault(
                    f"{label}{at} depends on what memory held before: the kernel adds into its output, or"
                    " reads an element that is unwritten or outside its tensor"
                )
            raise Fault(f"{label}{at} is not deterministic: it is {values[0]} and then {values[1]}")
        return one


def unchanged(name: str, before: LoDTensor, after: LoDTensor) -> None:
    if (differs := bits(before) != bits(after)).any():
        at = first(differs)
        old, new = np.asarray(before)[*at], np.asarray(after)[*at]
        raise Fault(f"the kernel changed its input {name}{at} from {old} to {new}")
