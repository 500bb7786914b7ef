"""The frame: every size, address and number that a plan's routines read, in one block of words."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np

from miniflow.backends.backend import FAILURE, HEADER, Transfer, Upload
from miniflow.compiler.nodes import FirstFailure, Number, Source, Task, WithLoD
from miniflow.core.device import CPU, Device, to_host
from miniflow.core.dims import Dim, OffsetsOf
from miniflow.core.dtypes import Array
from miniflow.core.errors import OutOfRangeError
from miniflow.core.lod import LoD, Offsets, frozen
from miniflow.core.tensor import LoDTensor
from miniflow.jit.tensor import Storage, Tensor


class Frame:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.words = array("q", [0] * HEADER)
        self.calls_done = self.word()  # how far a joined call has come; see native_run.py
        self.fed: dict[str, Any] = {}  # this run's feeds, as the user gave them
        self.fetched: list[LoDTensor] = []  # and what it will return
        self.arrays: dict[Storage, Array] = {}  # keep each storage's memory alive
        self.offsets: dict[Dim, Offsets] = {}  # on the host; writable where native code fills them
        # A task that fails reports an index into these, and two values to call that handler with.
        self.handlers: list[Callable[[int, int], object]] = [lambda *_: None]
        self._copies: dict[Storage, Array] = {}  # on the host, of tensors that sizes depend on
        self._uploads: dict[Storage, Upload] = {}  # of the feeds
        self._slots: dict[object, int] = {}
        self._task_slots: dict[Task, list[int]] = {}

    @cached_property
    def memory(self) -> memoryview:
        """The words, for native code. From now on there can be no more of them."""
        return memoryview(self.words)

    def word(self, value: int = 0) -> int:
        """The index of a new word."""
        self.words.append(value)
        return len(self.words) - 1

    def slot(self, source: Source) -> int:
        """The index of the word that holds a size, an address or a number."""
        if source not in self._slots:
            if isinstance(source, Dim) and source.copy_of:
                self._slots[source] = self.slot(source.copy_of)
            else:
                known = source.word if isinstance(source, Number) else isinstance(source, Dim) and source.size
                self._slots[source] = self.word(known or 0)
        return self._slots[source]

    def host_slot(self, source: OffsetsOf | Storage) -> int:
        """The word that holds the address on the host of some offsets, a feed or a tensor's copy."""
        if self.device.xp is np:
            return self.slot(source)
        if ("host", source) not in self._slots:
            self._slots["host", source] = self.word()
        return self._slots["host", source]

    def add(self, task: Task, slots: Sequence[int] | None = None) -> None:
        """Give a word to each of a task's arguments, unless `slots` names the words to use."""
        if slots is None:
            code = self.word(len(self.handlers)) if task.failures else 0
            slots = [
                code if isinstance(source, FirstFailure) else self.slot(source) for source in task.sources
            ]
            for index, message in task.failures:
                operation = task.group and task.group.launches[index].operation
                self.handlers.append(partial(_fail, operation, message))
        self._task_slots[task] = [self.slot(task.chunks), self.slot(task.work), *slots]

    def slots(self, task: Task) -> Sequence[int]:
        return self._task_slots[task]

    def handle_failure(self) -> None:
        """Call the handler of a reported failure. It raises, or removes the cause so the tape can go on."""
        words = self.words
        self.handlers[words[FAILURE]](words[FAILURE + 1], words[FAILURE + 2])
        words[FAILURE] = 0

    def set_array(self, storage: Storage, array: Array) -> None:
        self.arrays[storage] = array
        self.words[self._slots[storage]] = self.device.address(array)

    def offsets_setter(self, dim: Dim) -> Callable[[Offsets], None]:
        size, on_host = self.slot(dim), self.host_slot(dim.offsets)

        def set_offsets(offsets: Offsets) -> None:
            self.offsets[dim] = offsets
            self.words[size], self.words[on_host] = offsets.item(-1), CPU.address(offsets)

        return set_offsets

    def read_offsets(self, dim: Dim) -> Offsets:
        """This run's offsets, frozen, so that anyone may keep them."""
        held = self.offsets[dim]
        return frozen(held[: self.words[self.slot(dim.parent)] + 1]) if held.flags.writeable else held

    def uploads(self, levels: Iterable[Dim], feeds: Iterable[Storage] = ()) -> list[Upload]:
        """The upload, if one is needed, of these feeds and of the offsets that tasks read at these levels."""
        if self.device.xp is np:
            return []
        upload = Upload([])

        def add(source: OffsetsOf | Storage, dims: Sequence[Dim], dtype: str) -> None:
            words = self.host_slot(source), self.slot(source), tuple(map(self.slot, dims))
            upload.items.append(Transfer(*words, np.dtype(dtype).itemsize, isinstance(source, OffsetsOf)))

        for level in dict.fromkeys(levels):
            if level.offsets in self._slots:
                add(level.offsets, [level.parent], "int64")
        for storage in feeds:
            add(storage, storage.dims, storage.dtype)
            self._uploads[storage] = upload
        return [upload] if upload.items else []

    def downloads(self, tensor: Tensor) -> list[Callable[[], None]]:
        """The call, if one is needed, that copies a tensor to the host."""
        if self.device.xp is np:
            return []
        get, slot = self.host_getter(tensor), self.host_slot(tensor.storage)

        def download() -> None:
            self._copies[tensor.storage] = copy = get()
            self.words[slot] = CPU.address(copy)

        return [download]

    def sizes(self, dims: Sequence[Dim]) -> Callable[[Any], tuple[int, ...]]:
        """A function from the words to these sizes."""
        slots = [self.slot(dim) for dim in dims]
        if len(slots) > 1:
            return itemgetter(*slots)
        return (lambda words: (words[slots[0]],)) if slots else lambda _: ()

    def lod(self, dims: Sequence[Dim]) -> LoD:
        return tuple(map(self.read_offsets, dims[0].levels)) if dims else ()

    def host_getter(self, item: object) -> Callable[[], Any]:
        """Like `getter`, but a tensor comes as a NumPy array on every device."""
        get = self.getter(item)
        if not isinstance(item, Tensor) or self.device.xp is np:
            return get
        arrays, storage, shape = self.arrays, item.storage, self.sizes(item.dims)

        def on_host() -> np.ndarray:
            if isinstance(fed := arrays[storage], np.ndarray):  # so there is no need to wait for the device
                return CPU.view(fed, shape(self.words), fed.dtype)
            return to_host(get())

        return on_host

    def getter(self, item: object) -> Callable[[], Any]:
        """A function that gives the current value of a call's argument."""
        words, arrays = self.words, self.arrays
        match item:
            case Dim():
                slot = self.slot(item)
                return lambda: words[slot]
            case OffsetsOf(dim):
                return partial(self.read_offsets, dim)
            case WithLoD(tensor, read_only):
                data = self.getter(tensor)
                if read_only and self.device.xp is np:
                    return lambda: LoDTensor.trusted(_read_only(data()), self.lod(tensor.dims))
                return lambda: LoDTensor.trusted(data(), self.lod(tensor.dims))
            case Tensor(storage, dims) if storage in self._uploads:
                view, shape, dtype = self.device.view, self.sizes(dims), np.dtype(storage.dtype)
                return lambda: view(self._on_device(storage), shape(words), dtype)
            case Tensor(storage, dims):
                if dims == storage.dims and storage.kind not in ("temporary", "table"):
                    return partial(arrays.__getitem__, storage)
                view, shape, dtype = self.device.view, self.sizes(dims), np.dtype(storage.dtype)
                return lambda: view(arrays[storage], shape(words), dtype)
        return lambda: item

    def _on_device(self, feed: Storage) -> Array:
        """An array that starts with this feed."""
        if not isinstance(array := self.arrays[feed], np.ndarray):
            return array
        block = self._uploads[feed].block
        return block[self.words[self.slot(feed)] - self.device.address(block) :]


def _fail(operation: object, message: str, first: int, second: int) -> None:
    raise OutOfRangeError(message.format(first, second)).at(operation)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.setflags(write=False)
    return view
