"""Computes and compares sizes on each run: natively where it can, and else in Python."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from miniflow.backends.backend import HostWave
from miniflow.backends.cpu.sizes import OFFSETS, equal_offsets, is_own, routine_of
from miniflow.compiler.nodes import Agreement, Task
from miniflow.core.dims import ONE, Check, Dim, OffsetsOf, as_dim
from miniflow.core.dtypes import as_array
from miniflow.core.errors import InvalidError, blamed
from miniflow.core.lod import Offsets, check_offsets, frozen, lengths_of, offsets_of, show
from miniflow.jit.tensor import Tensor
from miniflow.jit.tree import Routine
from miniflow.runtime.frame import Frame

HostAction = HostWave | Callable[[], object]


def _routine(function: Callable[..., object], sources: Sequence[object]) -> Routine | None:
    dtypes = tuple(OFFSETS if isinstance(s, OffsetsOf) else getattr(s, "dtype", None) for s in sources)
    return routine_of(function, dtypes)


def _on_tape(
    frame: Frame, routine: Routine, sources: Sequence[Any], result: int, fallback: Callable[[], object]
) -> HostWave:
    """A task that leaves the routine's value in the word `result`. If it fails, Python calls `fallback`."""
    slots: list[int] = []
    for source in sources:
        if isinstance(source, OffsetsOf):
            slots += frame.host_slot(source), frame.slot(source.dim.parent)
        elif isinstance(source, Tensor):
            slots += frame.host_slot(source.storage), frame.slot(source.size)
        else:
            slots.append(source if isinstance(source, int) else frame.slot(source))
    task = Task(routine, [], ONE, as_dim(0), [])
    frame.add(task, [*slots, frame.word(len(frame.handlers)), frame.word(result)])
    frame.handlers.append(lambda *_: fallback())
    return HostWave([task])


def native_check(
    frame: Frame, condition: Callable[..., object], sources: Sequence[object], remedy: Callable[[], object]
) -> HostWave:
    """A task that stops the tape for `remedy` if `condition` raises. An integer source is a slot."""
    routine = _routine(Check(condition), sources)
    assert routine
    return _on_tape(frame, routine, sources, 0, remedy)


def native_assignment(
    frame: Frame, slot: int, function: Callable[..., int], sources: Sequence[object]
) -> HostWave:
    """A task that gives a word the value of a function that cannot fail. An integer source is a slot."""
    routine = _routine(function, sources)
    assert routine
    return _on_tape(frame, routine, sources, slot, lambda: None)


def computation(
    frame: Frame, dim: Dim, sources: list[object], find_memory: Callable[[Frame, Dim], HostAction]
) -> list[HostAction]:
    """The actions that compute a size. `find_memory` gives the one that allocates a ragged size's offsets."""
    assert dim.compute
    yields = inspect.isgeneratorfunction(dim.compute)
    routine = _routine(dim.compute, sources) if yields == dim.ragged else None
    in_python = _evaluator(frame, dim, sources, flatten=yields or bool(routine))
    words, slot = frame.words, frame.slot(dim)

    def bind_size() -> None:
        words[slot] = in_python()

    def fill_offsets() -> None:
        offsets = in_python()
        frame.offsets[dim][: len(offsets)], words[slot] = offsets, offsets.item(-1)

    if not routine:
        set_offsets = frame.offsets_setter(dim) if dim.ragged else None
        bind = (lambda: set_offsets(in_python())) if set_offsets else bind_size
        return [_once(frame, bind) if is_own(dim.compute) and not sources else bind]
    downloads = [call for source in sources if isinstance(source, Tensor) for call in frame.downloads(source)]
    if not dim.ragged:
        return [*downloads, _on_tape(frame, routine, sources, slot, bind_size)]
    task = _on_tape(frame, routine, [*sources, dim.offsets], slot, fill_offsets)
    return [*downloads, find_memory(frame, dim), task]


def _once(frame: Frame, bind: Callable[[], None]) -> HostWave:
    """A task that stops for Python to call `bind` on the first run, and on no other."""
    bound = frame.word(0)

    def bind_for_good() -> None:
        bind()
        frame.words[bound] = 1

    return native_check(frame, _equal, [bound, ONE], bind_for_good)


def _evaluator(frame: Frame, dim: Dim, sources: list[object], flatten: bool) -> Callable[[], Any]:
    """A function that computes and checks a size, or a ragged one's offsets, in Python."""
    compute, getters = dim.compute, [frame.host_getter(source) for source in sources]
    sequences = frame.getter(dim.parent if dim.ragged else None)
    assert compute

    def evaluate() -> int | Offsets:
        given = [get() for get in getters]
        try:
            value = compute(*(v.ravel() if flatten and isinstance(v, np.ndarray) else v for v in given))
            return _checked_offsets(value, sequences()) if dim.ragged else _checked_size(value)
        except Exception as error:
            raise blamed(error, dim.origin)  # noqa: B904

    return evaluate


def _checked_size(value: Any) -> int:
    if not 0 <= operator.index(value) < 2**63:
        raise InvalidError(f"a size must be from 0 to 2**63, but is {value}")
    return value


def _checked_offsets(value: Any, sequences: int) -> Offsets:
    if inspect.isgenerator(value):
        value = offsets_of(as_array(list(value), np.int64))
    offsets = frozen(as_array(value, np.int64))
    if len(offsets) != sequences + 1:
        raise InvalidError(f"expected offsets for {sequences} sequences, but got {show(offsets)}")
    check_offsets(offsets, offsets.item(-1))
    return offsets


def _equal(first: int, second: int) -> None:
    if first != second:
        raise ValueError


def comparison(frame: Frame, agreement: Agreement) -> HostAction:
    """A native test that two sizes, or two LoDs, agree. If they do not, Python raises the error."""
    first, second, size = agreement.first, agreement.second, frame.sizes([agreement.first, agreement.second])

    def refuse() -> None:
        if agreement.lods:
            pairs = ((dim.label, frame.read_offsets(dim)) for dim in (first, second))
            found = [
                f"{label} has offsets {show(at)} (lengths {show(lengths_of(at))})" for label, at in pairs
            ]
        else:
            found = [f"{dim.label} is {n}" for dim, n in zip((first, second), size(frame.words), strict=True)]
        what = "LoDs" if agreement.lods else "sizes"
        raise InvalidError(f"{what} must agree, but {' and '.join(found)}").at(agreement.origin)

    if agreement.lods:
        return native_check(frame, equal_offsets, [first.offsets, second.offsets], refuse)
    return native_check(frame, _equal, [first, second], refuse)
