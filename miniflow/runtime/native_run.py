"""Joins a plan's calls into one native call, since in Python each costs more than a small kernel.

Native code takes the usual feeds and results. It stops for Python to do any other, or to word an error.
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

Step = Callable[[], object]


def joined(frame: Frame, steps: Sequence[Step]) -> list[Step]:
    """Only plain Python stays apart, and the making of a GPU's arrays. It needs a GIL to guard objects."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return list(steps)
    calls: list[Step] = []
    known = (Feed, Result, Fetch) if frame.device.xp is np else Feed
    for is_known, group in groupby(steps, lambda step: isinstance(step, known) or _is_tape(step)):
        alike = list(group)
        calls += [_native(frame, alike)] if is_known else alike
    return calls


def _is_tape(step: Step) -> bool:
    """Whether it is a native tape: a C function, applied to a block of words."""
    return isinstance(step, partial) and isinstance(step.func, ctypes.CFUNCTYPE(None))


def _native(frame: Frame, steps: Sequence[Step]) -> Step:
    kept, records = list[object](), [array("q", _record(frame, step)) for step in steps]
    containers = frame.fed, frame.arrays, frame.offsets, frame.fetched
    words = [*objects.api_words(kept), _address(frame, 0), *map(id, containers)]
    words += _address(frame, frame.steps_done), len(frame.handlers)
    words += [0] * (run.STEPS // 8 - len(words))
    words += [record.buffer_info()[0] for record in records]

    def in_python(*_: int) -> None:
        kept.clear()
        steps[frame.words[frame.steps_done]]()
        frame.words[frame.steps_done] += 1

    frame.handlers.append(in_python)
    call = partial(run.runner(), ctypes.byref((ctypes.c_int64 * (len(words) + 1))(*words)))
    vars(call)["keeps_alive"] = steps, kept, records, frame.memory  # and so all that the table points to
    return call


def _address(frame: Frame, slot: int) -> int:
    return frame.words.buffer_info()[0] + 8 * slot


def _record(frame: Frame, step: Any) -> list[int]:
    """A step as `backends/cpu/run.py` reads it."""
    match step:
        case Feed():
            kind, detail, dims = run.FEED, id(step.name), step.storage.dims
        case Result():
            kind, detail, dims = run.RESULT, id(step.lent), step.storage.dims
        case Fetch():
            kind, detail, dims = run.FETCH, step.dims != step.storage.dims, step.dims
        case _:
            return [
                run.TAPE,
                ctypes.cast(step.func, ctypes.c_void_p).value or 0,
                ctypes.addressof(*step.args),
            ]

    def word(source: Any) -> int:
        return _address(frame, frame.slot(source) if isinstance(source, Dim) else frame.host_slot(source))

    storage, dtype = step.storage, np.dtype(step.storage.dtype)  # NumPy never frees its built-in dtypes
    levels = dims[0].levels if dims and kind != run.RESULT else ()
    record = [kind, id(storage), id(dtype), dtype.itemsize, word(storage), detail, len(dims), len(levels)]
    for dim in dims:
        record += -1 if dim.size is None else dim.size, word(dim)
    for level in levels:
        record += id(level), word(level.parent), word(level), word(level.offsets)
    return record
