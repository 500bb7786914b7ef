"""`x[key]`: NumPy's basic indexing, and a gather by one array of ids."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from miniflow.core.dtypes import INTS, as_array
from miniflow.core.errors import OutOfRangeError, WrongTypeError
from miniflow.core.operands import append_constant, apply, apply_exactly, is_variable

if TYPE_CHECKING:
    from miniflow.core.variable import Variable

WHOLE = (None, None, 1)  # `:`, as the op `getitem` spells it


def getitem(x: Variable, key: object) -> Variable:
    entries = [*key] if isinstance(key, tuple) else [key]
    places = [i for i, entry in enumerate(entries) if _is_array(entry)]
    if len(places) > 1:
        raise WrongTypeError(f"one array of ids can index {x!r}; to pair up ids, use L.take_along_axis")
    if not places:
        return apply_exactly("getitem", x, key=_spelt_out(x, entries))

    (place,) = places
    ids, entries[place] = entries[place], slice(None)
    _check_beside_integers(entries, place)
    spelt = _spelt_out(x, entries)
    if any(entry is ... for entry in entries[:place]):
        place += len(spelt) - len(entries)
    axis = sum(not isinstance(entry, int) for entry in spelt[:place])
    if any(entry != WHOLE for entry in spelt):
        x = apply_exactly("getitem", x, key=spelt)
    out = apply("take", {"X": x, "Index": _ids(x, ids, axis)}, axis=axis)
    out.weak |= x.weak
    return out


def _is_array(entry: object) -> bool:
    return is_variable(entry) or isinstance(entry, list) or bool(getattr(entry, "ndim", 0))


def _check_beside_integers(entries: list[Any], place: int) -> None:
    """Refuse a key like `[0, :, ids]`. NumPy moves the ids' axes to the front there, which few expect."""
    picks = [i for i, entry in enumerate(entries) if i == place or hasattr(entry, "__index__")]
    if picks[-1] - picks[0] >= len(picks):
        raise WrongTypeError("ids and an integer that are not side by side are ambiguous; index in two steps")


def _spelt_out(x: Variable, entries: list[Any]) -> list[Any]:
    """An entry for each axis of `x`, and a None for each new axis."""
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    missing = x.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(dots) > 1:
        raise OutOfRangeError(f"{x!r} takes up to {x.ndim} indices and one `...`, but got more")
    at = dots[0] if dots else len(entries)
    return [*map(_entry, entries[:at]), *[WHOLE] * missing, *map(_entry, entries[at + 1 :])]


def _entry(entry: Any) -> Any:
    if not isinstance(entry, slice):
        return entry if entry is None else _integer(entry)
    start, stop, step = (n if n is None else _integer(n) for n in (entry.start, entry.stop, entry.step))
    return start, stop, 1 if step is None else step


def _integer(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.asarray(value).dtype.kind == "f":
        raise WrongTypeError(f"expected an integer in an index or a slice, but got {value!r}")
    return operator.index(value)


def _ids(x: Variable, ids: Any, axis: int) -> Variable:
    """Ids as a variable. Those that are given as an array may count from the end of a fixed axis."""
    if not is_variable(ids):
        array = as_array(ids)
        if array.dtype.kind in "iu" or not array.size:
            array, size = as_array(array, "int64"), max(x.shape[axis], 0)
            from_the_end = (-size <= array) & (array < 0)
            return append_constant(x.program.active(), array + size * from_the_end, "int64")
    elif ids.dtype in INTS:
        return ids
    raise WrongTypeError(
        f"{x!r} can be indexed by integer ids, but not by {getattr(ids, 'dtype', ids)}; to apply a mask, "
        "use L.where or L.sequence_filter"
    )
