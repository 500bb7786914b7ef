"""Scope: the values of parameters and optimizer state, by name."""

import threading
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from miniflow.core.device import CPU, Device, to_host
from miniflow.core.dtypes import Array
from miniflow.core.errors import InvalidError, NotFoundError, WrongTypeError, not_found
from miniflow.core.owners import Owner, hand_over, owners_in
from miniflow.core.program import Program
from miniflow.core.runs import Runs
from miniflow.core.shares import Shard, Share, is_mapped
from miniflow.core.tensor import LoDTensor
from miniflow.core.unnamed import Model, UnnamedLayers, layer_of, renamed
from miniflow.core.values import dense_array, first_share, first_value
from miniflow.core.variable import Parameter, Variable


@dataclass(frozen=True)
class Ownership:
    """Which models and optimizers a scope's values belong to. It is saved and pickled with them."""

    models: list[Model] = field(default_factory=list)
    state: dict[str, Owner] = field(default_factory=dict)


# Cached by program version, since a plan binds its state again after every assignment to the scope.
_claims: WeakKeyDictionary[Program, tuple[int, Model, dict[str, Owner]]] = WeakKeyDictionary()


def _claims_of(program: Program) -> tuple[Model, dict[str, Owner]]:
    """A program's unnamed layers, and the owner of each optimizer state that it updates."""
    if program not in _claims or _claims[program][0] != program.version:
        _claims[program] = program.version, Model.of(program), owners_in(program)
    return _claims[program][1:]


class Scope(MutableMapping[str, LoDTensor]):
    """Reading gives a snapshot and assigning takes a copy, so a scope shares memory with nobody."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held to use the scope, and for the whole of a run that writes
        self.runs = Runs(self.lock)
        self.version = 0  # counts replaced arrays, so that plans know when to look them up again
        self.changes = 0  # counts replaced arrays and the runs that wrote state
        self.shares: dict[str, Share] = {}  # for each value that is only this rank's rows of a table
        self.divisions = 0  # counts the changes in which values are shares
        self._arrays: dict[str, Array] = {}
        self._bound: dict[str, Device] = {}  # where runs use each value; use fixes its shape and dtype
        self._unnamed = UnnamedLayers()
        self._owners: dict[str, Owner] = {}

    def __getitem__(self, key: str | Variable) -> LoDTensor:
        with self.lock:
            return LoDTensor.trusted(self.live(key).copy())

    def live(self, key: str | Variable) -> Array:
        """A value, not copied, for a caller that holds the lock and only reads it."""
        return self._synchronized(self._known(key))

    def __setitem__(self, key: str | Variable, value: Any) -> None:
        self._assign([(key, value)])

    def update(self, other: Any = (), /, **values: Any) -> None:
        """Assign all of these values or, on an error, none. No run sees only some.

        Another scope is read between two of its updates.
        """
        if isinstance(other, Scope):
            with other.lock:
                given = dict(other, **values)
                shares = {name: share for name, share in other.shares.items() if name not in values}
        else:
            given, shares = dict(other, **values), {}
        self._assign(given.items(), shares)

    def _assign(self, items: Collection[tuple[str | Variable, Any]], given: Mapping[str, Share] = {}) -> None:
        """A share can be replaced by another, or by the whole table. `given` says which values are shares."""
        with self.lock:
            arrays, shares = {}, {}
            for key, value in items:
                if not isinstance(key, str | Variable):
                    raise WrongTypeError(f"a scope holds values by name, but got the key {key!r}")
                name = self._name(key)
                old = self._synchronized(name) if name in self._bound else None
                dtype, shape = (None, None) if old is None else (old.dtype, old.shape)
                array = dense_array(name, value, dtype)
                share = given.get(name) or self.shares.get(name)
                shares[name] = share if share and array.shape[:1] == (share.rows,) else None
                if share and shape:
                    shape = share.rows if shares[name] else share.height, *shape[1:]
                array = dense_array(name, array, None, shape)
                arrays[name] = CPU.copy(array) if isinstance(array, np.ndarray) else array.copy()
            self._replaced()  # first, so that Ctrl-C cannot leave plans with the old arrays
            self._arrays.update(arrays)
            self._note_shares(shares)
            for key, _ in items:
                if isinstance(key, Parameter):
                    key.stored = True

    def adopt(self, name: str, array: Array) -> None:
        """Hold the array itself, unchecked, for a caller that has just made it."""
        with self.lock:
            self._arrays[name] = array
            self._replaced()

    def _replaced(self) -> None:
        self.version += 1
        self.changes += 1

    def _note_shares(self, shares: Mapping[str, Share | None]) -> None:
        """Record which share each of these values is. None means that it is whole."""
        self.divisions += any(bool(share) != (name in self.shares) for name, share in shares.items())
        self.shares = {name: share for name, share in {**self.shares, **shares}.items() if share}

    def __delitem__(self, key: str | Variable) -> None:
        with self.lock:
            self._synchronized(name := self._known(key))
            del self._arrays[name]
            self._bound.pop(name, None)
            self._owners.pop(name, None)
            self._unnamed.forget(name)
            self._note_shares({name: None})
            self._replaced()

    def __contains__(self, key: object) -> bool:
        with self.lock:
            return isinstance(key, str | Variable) and self._name(key) in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._arrays))

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        with self.lock:
            values = [f"{name!r}: {array.dtype}{list(array.shape)}" for name, array in self._arrays.items()]
        return f"Scope({', '.join(values)})"

    def __reduce__(self) -> tuple[Any, ...]:
        with self.lock:
            return _with_shares, (self.shares,), self.ownership, None, iter(self.items())

    def __setstate__(self, ownership: Ownership) -> None:
        self.ownership = ownership

    @property
    def ownership(self) -> Ownership:
        return Ownership(list(self._unnamed.models), dict(sorted(self._owners.items())))

    @ownership.setter
    def ownership(self, ownership: Ownership) -> None:
        self._unnamed, self._owners = UnnamedLayers(ownership.models), dict(ownership.state)

    def bind(self, program: Program, parameters: Sequence[Parameter], device: Device) -> list[Array]:
        """The live arrays of some of a program's parameters, on `device`."""
        self.arrange_for(program)
        return [self._bind(parameter, device, not program.for_test) for parameter in parameters]

    def arrange_for(self, program: Program) -> None:
        """Rename the unnamed weights and optimizer state that this program resumes to the program's names."""
        try:
            self._match_layers(program.unpruned or program)
        except InvalidError:
            self._match_layers(program)  # the scope may be that of a pruned program too
        wanted = _claims_of(program)[1]
        sources, self._owners = hand_over(self._owners, wanted, self._arrays)
        self._move(sources)

    def value_for(self, parameter: Parameter, initialise: bool) -> Array:
        """The value that a run would start from, not copied: the scope's, or else the initializer's."""
        self._bound.get(parameter.name, CPU).synchronize()
        return self._value(parameter, initialise)

    def _value(self, parameter: Parameter, initialise: bool) -> Array:
        name = parameter.name
        if name in self._arrays:
            value = self._arrays[name]
            if name in self.shares and not isinstance(parameter, Shard):
                raise InvalidError(
                    f"the scope has only one rank's share of {name!r}, and this needs all its rows"
                )
        elif initialise and isinstance(parameter, Shard):
            value = first_share(parameter)
        elif initialise:
            value = first_value(parameter, parameter.init)
        else:
            raise NotFoundError(
                f"parameter {name!r} is not in the scope, and a program for inference initialises nothing; "
                "train or load it first, and use that scope"
            )
        if name in self._bound and value.dtype != parameter.dtype:
            raise InvalidError(f"{parameter!r} is in the scope as {value.dtype}")
        if isinstance(parameter, Shard):
            parameter.whole.stored = True
            parameter.share = self.shares.get(name, replace(parameter.share, source=0))
            if name in self._arrays and name not in self.shares:
                whole = to_host(dense_array(name, value, None, parameter.whole.shape))
                value, parameter.share = parameter.cut(whole)
        parameter.stored = True
        return dense_array(name, value, parameter.dtype, parameter.shape)

    def _bind(self, parameter: Parameter, device: Device, initialise: bool) -> Array:
        name = parameter.name
        if self._bound.get(name, device) is not device:
            self._bound[name].synchronize()
        array, old = self._value(parameter, initialise), self._arrays.get(name)
        is_cut = isinstance(parameter, Shard) and name not in self.shares
        if array is not old or not device.holds(array) or (initialise and is_mapped(array)):
            self._replaced()
            is_new = old is None or is_cut
            self._arrays[name] = array if is_new and device.holds(array) else device.copy(array)
        if isinstance(parameter, Shard):
            self._note_shares({name: parameter.share})
        self._bound[name] = device
        return self._arrays[name]

    def _match_layers(self, program: Program) -> None:
        """Give the program's unnamed layers the values of the loaded layers that match them."""
        model, unnamed = _claims_of(program)[0], self._unnamed
        if not (model.layers or model.lookalikes):
            return
        # Another program may have taken these layers over since this one last ran.
        self._rename_layers({new: old for old, new in unnamed.successors.items() if old in model.layers})
        built = model.layers.keys() - map(layer_of, program.loaded or ())
        if all(other.layers != model.layers for other in unnamed.models):
            shapes = {name: array.shape for name, array in self._arrays.items()}
            added = () if program.loaded is None else built  # those start fresh
            self._rename_layers(unnamed.match(model.without(added), shapes))
        unnamed.remember(model, built)

    def _rename_layers(self, layers: Mapping[str, str]) -> None:
        if layers:
            self._unnamed.rename(layers)
            self._owners = {
                renamed(name, layers): Owner(
                    owner.kind, tuple(sorted(renamed(p, layers) for p in owner.trains))
                )
                for name, owner in self._owners.items()
            }
            self._move({renamed(name, layers): name for name in self._arrays})

    def _move(self, sources: Mapping[str, str]) -> None:
        """Give each name the value of its source, all at once. A source that is used twice is copied."""
        moves = {name: source for name, source in sources.items() if name != source}
        used = {source for source in sources.values() if sources.get(source) == source}
        arrays, shares = {}, {name: self.shares.get(source) for name, source in moves.items()}
        for name, source in moves.items():
            array = self._synchronized(source)
            arrays[name] = CPU.copy(array) if source in used else array
            used.add(source)
        for name in {*moves, *moves.values()}:
            if sources.get(name) != name:
                self._arrays.pop(name, None)
                self._bound.pop(name, None)
                shares.setdefault(name, None)
        self._arrays.update(arrays)
        if moves:
            self._note_shares(shares)
            self._replaced()

    def _synchronized(self, name: str) -> Array:
        """A value, once no run is still writing it."""
        self._bound.get(name, CPU).synchronize()
        return self._arrays[name]

    def _name(self, key: str | Variable) -> str:
        """The name that a value has here. An unnamed parameter finds its own even before its first run."""
        name = key.name if isinstance(key, Variable) else key
        name = renamed(name, self._unnamed.successors)
        if isinstance(key, Parameter) and layer_of(name) and name not in self._arrays:
            with suppress(InvalidError):  # its first run reports that
                self._match_layers(key.program)
            return key.name
        return name

    def _known(self, key: str | Variable) -> str:
        name = self._name(key) if isinstance(key, str | Variable) else key
        if name not in self._arrays:
            raise not_found("value in the scope", name, self._arrays)
        return name


def _with_shares(shares: Mapping[str, Share]) -> Scope:
    scope = Scope()
    scope.shares = dict(shares)
    return scope
