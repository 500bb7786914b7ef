"""Scope: the values of parameters and optimizer state, by name."""

import threading
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np

from miniflow.core.device import CPU, Device
from miniflow.core.dtypes import Array, as_array
from miniflow.core.errors import InvalidError, MiniflowError, NotFoundError, WrongTypeError, not_found
from miniflow.core.program import Program
from miniflow.core.tensor import LoDTensor, unpacked
from miniflow.core.variable import Parameter, Variable


class Scope(MutableMapping[str, LoDTensor]):
    """Reading gives a snapshot and assigning takes a copy, so a scope shares memory with nobody."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held for the whole of a run
        self.version = 0  # counts replaced arrays, so that plans know when to look them up again
        self.changes = 0  # counts assignments, and the runs that wrote state
        self._arrays: dict[str, Array] = {}
        self._bound: set[str] = set()  # names whose shape and dtype a program has settled

    def __getitem__(self, name: str | Variable) -> LoDTensor:
        with self.lock:
            return LoDTensor.trusted(self._arrays[self._known(name)].copy())

    def __setitem__(self, name: str | Variable, value: Any) -> None:
        name = name.name if isinstance(name, Variable) else name
        if not isinstance(name, str):
            raise WrongTypeError(f"a scope holds values by name, but got the key {name!r}")
        with self.lock:
            old = self._arrays[name] if name in self._bound else None
            array = _fitted(name, value, old)
            self._arrays[name] = CPU.copy(array) if isinstance(array, np.ndarray) else array.copy()
            self.version += 1
            self.changes += 1

    def __delitem__(self, name: str | Variable) -> None:
        with self.lock:
            name = self._known(name)
            del self._arrays[name]
            self._bound.discard(name)
            self.version += 1
            self.changes += 1

    def __contains__(self, name: object) -> bool:
        return (name.name if isinstance(name, Variable) else name) in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._arrays))

    def __len__(self) -> int:
        return len(self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope, (), None, None, iter(self.items())

    def value_for(self, parameter: Parameter, initialise: bool) -> Array:
        """The value that a run would start from, not copied: the scope's, or else the initializer's."""
        name = parameter.name
        if name in self._arrays:
            value = self._arrays[name]
        elif initialise:
            value = parameter.init(parameter.shape, np.random.default_rng(parameter.seed))
        else:
            raise NotFoundError(
                f"parameter {name!r} is not in the scope, and a program for inference initialises nothing; "
                "train or load it first, and use that scope"
            )
        if name in self._bound and value.dtype != parameter.dtype:
            raise InvalidError(f"{parameter!r} is in the scope as {value.dtype}")
        return _fitted(name, value, parameter)

    def bind(self, program: Program, parameters: Sequence[Parameter], device: Device) -> list[Array]:
        """The live arrays of some of a program's parameters, on `device`."""
        return [self._bind(parameter, device, not program.for_test) for parameter in parameters]

    def _bind(self, parameter: Parameter, device: Device, initialise: bool) -> Array:
        name, array = parameter.name, self.value_for(parameter, initialise)
        if array is not self._arrays.get(name) or device.place(array) is not array:
            self._arrays[name] = device.copy(array)
            self.version += 1
        self._bound.add(name)
        return self._arrays[name]

    def _known(self, name: str | Variable) -> str:
        name = name.name if isinstance(name, Variable) else name
        if name not in self._arrays:
            raise not_found("value in the scope", name, self._arrays)
        return name


def _fitted(name: str, value: Any, model: Any) -> Array:
    """`value` as an array, with the dtype and shape of `model` if there is one."""
    try:
        array = as_array(unpacked(value, 0)[0], getattr(model, "dtype", None))
        if model is not None and array.shape != model.shape:
            raise InvalidError(f"expected shape {list(model.shape)}, but the value has {list(array.shape)}")
    except MiniflowError as error:
        raise error.at(f"parameter {name!r}") from None
    return array
