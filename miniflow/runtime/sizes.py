"""Computes and compares sizes on each run: natively where it can, and else in Python."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from miniflow.backends.cpu.sizes import OFFSETS, equal_offsets, routine_of
from miniflow.compiler.nodes import Agreement, Task, Wave
from miniflow.core.dims import ONE, Check, Dim, OffsetsOf, as_dim
from miniflow.core.dtypes import as_array
from miniflow.core.errors import InvalidError, blamed
from miniflow.core.lod import check_offsets, frozen, lengths_of, show
from miniflow.jit.tensor import Tensor
from miniflow.runtime.frame import Frame


@dataclass(eq=False)
class HostWave(Wave):
    """It runs on the CPU, whatever the plan's device."""


Action = HostWave | Callable[[], object]


def native(
    frame: Frame,
    function: Callable[..., object],
    sources: Sequence[object],
    result: int,
    fallback: Callable[[], object],
) -> Action:
    """A task that puts `function(*sources)` in the slot `result`; or where that fails, `fallback`."""
    if frame.device.xp is not np and any(isinstance(source, Tensor) for source in sources):
        return fallback
    dtypes = tuple(OFFSETS if isinstance(s, OffsetsOf) else getattr(s, "dtype", None) for s in sources)
    if not (routine := routine_of(function, dtypes)):
        return fallback
    slots: list[int] = []
    for source in sources:
        if isinstance(source, OffsetsOf):
            slots += frame.host_slot(source), frame.slot(source.dim.parent)
        elif isinstance(source, Tensor):
            slots += frame.slot(source.storage), frame.slot(source.size)
        else:
            slots.append(source if isinstance(source, int) else frame.slot(source))  # type: ignore[arg-type]
    task = Task(routine, [], ONE, as_dim(0), [])
    frame.add(task, [*slots, frame.word(len(frame.handlers)), frame.word(result)])
    frame.handlers.append(lambda *_: fallback())
    return HostWave([task])


def computation(frame: Frame, dim: Dim, sources: list[object]) -> Action:
    compute, words, slot = dim.compute, frame.words, frame.slot(dim)
    assert compute
    getters = [frame.host_getter(source) for source in sources]
    set_offsets = frame.offsets_setter(dim) if dim.ragged else None
    sequences = frame.getter(dim.parent if dim.ragged else None)

    def bind() -> None:
        given = [get() for get in getters]
        try:
            value = compute(*given)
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

    return bind if dim.ragged else native(frame, compute, sources, slot, bind)


def _equal(first: int, second: int) -> None:
    if first != second:
        raise ValueError


def comparison(frame: Frame, agreement: Agreement) -> Action:
    """Python only words the error."""
    first, second, size = agreement.first, agreement.second, frame.sizes([agreement.first, agreement.second])

    def refuse() -> None:
        if agreement.lods:
            pairs = ((dim.label, frame.offsets[dim]) for dim in (first, second))
            found = [
                f"{label} has offsets {show(at)} (lengths {show(lengths_of(at))})" for label, at in pairs
            ]
        else:
            found = [f"{dim.label} is {n}" for dim, n in zip((first, second), size(frame.words), strict=True)]
        what = "LoDs" if agreement.lods else "sizes"
        raise InvalidError(f"{what} must agree, but {' and '.join(found)}").at(agreement.origin)

    if agreement.lods:
        return native(frame, Check(equal_offsets), [first.offsets, second.offsets], 0, refuse)
    return native(frame, Check(_equal), [first, second], 0, refuse)
