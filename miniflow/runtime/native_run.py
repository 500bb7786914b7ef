"""Joins a plan's calls into one native call, since in Python each costs more than a small kernel.

Native code handles feeds that need no conversion, and small results. For anything else it stops, and Python
makes that one call.
"""

import ctypes
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from miniflow.backends.cpu import objects, run
from miniflow.core.dims import Dim
from miniflow.runtime.feeds import Feed
from miniflow.runtime.frame import Frame
from miniflow.runtime.memory import Fetch, Result

Function = Callable[[], object]


def joined(frame: Frame, calls: Sequence[Function]) -> list[Function]:
    """Join all but plain Python and the making of a GPU's arrays. The native code relies on the GIL."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return list(calls)
    fewer: list[Function] = []
    known = (Feed, Result, Fetch) if frame.device.xp is np else Feed
    for can_join, group in groupby(calls, lambda call: isinstance(call, known) or _is_tape(call)):
        alike = list(group)
        fewer += [_native(frame, alike)] if can_join else alike
    return fewer


def _is_tape(call: Function) -> bool:
    """Whether it is a native tape: a C function, applied to a block of words."""
    return isinstance(call, partial) and isinstance(call.func, ctypes.CFUNCTYPE(None))


def _native(frame: Frame, calls: Sequence[Function]) -> Function:
    kept: list[object] = []  # the objects that native code has made; see objects.py
    records = [array("q", _record(frame, call)) for call in calls]
    containers = frame.fed, frame.arrays, frame.offsets, frame.fetched
    words = [*objects.api_words(kept), _address(frame, 0), *map(id, containers)]
    words += _address(frame, frame.calls_done), len(frame.handlers)
    words += [0] * (run.CALLS // 8 - len(words))
    words += [record.buffer_info()[0] for record in records]

    def in_python(*_: int) -> None:
        kept.clear()
        calls[frame.words[frame.calls_done]]()
        frame.words[frame.calls_done] += 1

    frame.handlers.append(in_python)
    native = partial(run.runner(), ctypes.byref((ctypes.c_int64 * (len(words) + 1))(*words)))
    vars(native)["keeps_alive"] = calls, kept, records, frame.memory  # and so all that the table points to
    return native


def _address(frame: Frame, slot: int) -> int:
    return frame.words.buffer_info()[0] + 8 * slot


def _record(frame: Frame, call: Any) -> list[int]:
    """A call as `backends/cpu/run.py` reads it."""
    match call:
        case Feed():
            kind, detail, dims = run.FEED, id(call.name), call.storage.dims
        case Result():
            kind, detail, dims = run.RESULT, id(call.lent), call.storage.dims
        case Fetch():
            kind, detail, dims = run.FETCH, call.dims != call.storage.dims, call.dims
        case _:
            return [
                run.TAPE,
                ctypes.cast(call.func, ctypes.c_void_p).value or 0,
                ctypes.addressof(*call.args),
            ]

    def word(source: Any) -> int:
        return _address(frame, frame.slot(source) if isinstance(source, Dim) else frame.host_slot(source))

    storage, dtype = call.storage, np.dtype(call.storage.dtype)  # NumPy never frees its built-in dtypes
    levels = dims[0].levels if dims and kind != run.RESULT else ()
    record = [kind, id(storage), id(dtype), dtype.itemsize, word(storage), detail, len(dims), len(levels)]
    for dim in dims:
        record += -1 if dim.size is None else dim.size, word(dim)
    for level in levels:
        record += id(level), word(level.parent), word(level), word(level.offsets)
    return record
