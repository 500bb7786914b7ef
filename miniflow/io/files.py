"""One safetensors file for a program and its state."""

import json
import os
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from safetensors import SafetensorError
from safetensors.numpy import save_file

from miniflow.core.device import CPU
from miniflow.core.errors import InvalidError, MiniflowError, WrongTypeError
from miniflow.core.program import Program, flatten
from miniflow.core.scope import Ownership, Scope
from miniflow.core.values import dense_array
from miniflow.core.variable import Parameter
from miniflow.io.disk import file_error, replacing
from miniflow.io.records import VERSION, FileRecord, Versioned, check_copy, describe, rebuild
from miniflow.io.tensors import TensorFile

KEY = "miniflow"  # of the JSON in the file's metadata


def save(path: str | os.PathLike[str], program: Program, scope: Scope) -> None:
    """Write a program and its state. If that fails or is killed, the file at `path` stays as it was.

    A program for inference takes only its own parameters along, and any other the whole scope.
    """
    target = _path(path)
    if not isinstance(program, Program) or not isinstance(scope, Scope):
        got = f"{type(program).__name__} and {type(scope).__name__}"
        raise WrongTypeError(f"save takes a path, a Program and a Scope (executor.scope), but got {got}")
    try:
        with scope.lock:  # the arrays are not copied, so no run may change them meanwhile
            scope.arrange_for(program)
            parameters = _parameters(program, scope)
            tensors = {p.name: CPU.place(scope.value_for(p, not program.for_test)) for p in parameters}
            if not program.for_test:
                tensors |= {name: _native(scope[name].data) for name in scope if name not in tensors}
            text = _json(program, parameters, tensors, _ownership(program, scope, tensors))
            with replacing(target) as temporary:
                save_file(tensors, temporary, {KEY: text})
    except MiniflowError as error:
        raise type(error)(f"cannot save {target}: {error}") from error.__cause__
    except (OSError, SafetensorError) as error:
        raise file_error(f"cannot save {target}", error) from error


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise WrongTypeError(f"expected the path of a file, but got {path!r}")
    return Path(os.fsdecode(path))


def _parameters(program: Program, scope: Scope) -> list[Parameter]:
    """A test clone still declares the optimizer's state, which it need not have."""
    read = {variable for operation in program.operations for variable in flatten(operation.inputs)}
    return [p for p in program.parameters if not program.for_test or p in read or p in scope]


def _ownership(program: Program, scope: Scope, saved: Collection[str]) -> Ownership:
    """A program for inference is the only model in its file, and `load` sees that for itself."""
    ownership = scope.ownership
    state = {name: owner for name, owner in ownership.state.items() if name in saved}
    return Ownership([] if program.for_test else ownership.models, state)


def _native(array: Any) -> np.ndarray:
    return CPU.place(array.astype(array.dtype.newbyteorder("="), copy=False))


def _json(
    program: Program, parameters: list[Parameter], tensors: dict[str, np.ndarray], owners: Ownership
) -> str:
    """The file's record, once it is known to load."""
    if "__metadata__" in tensors:
        raise InvalidError("safetensors keeps the name '__metadata__' for itself; rename that value")
    checksums = {name: zlib.crc32(array.data) for name, array in tensors.items()}
    record = FileRecord(
        version=VERSION, program=describe(program, parameters), checksums=checksums, owners=owners
    )
    try:
        text = record.model_dump_json(exclude_defaults=True)
        record.program_checksum, record.owners_checksum = (
            _checksum(text, "program"),
            _checksum(text, "owners"),
        )
        text = record.model_dump_json(exclude_defaults=True)
    except ValueError as error:
        raise InvalidError(f"a name is not valid text: {error}") from None
    check_copy(program, _parsed(text)[1])
    return text


def _checksum(text: str, field: str) -> int:
    """The CRC-32 of one field of a record, however its JSON is spaced or ordered."""
    return zlib.crc32(json.dumps(json.loads(text).get(field), sort_keys=True).encode())


def load(path: str | os.PathLike[str]) -> tuple[Program, Scope]:
    """Read what `save` wrote. No code from the file runs, so import your own ops first."""
    source = _path(path)
    try:
        with TensorFile(source) as file:
            text = file.metadata.get(KEY)
            if text is None:
                raise InvalidError("it is a safetensors file, but not miniflow's: it holds no program")
            record, program = _parsed(text)
            scope = _scope(file, record, program)
            for field, checksum in ("program", record.program_checksum), ("owners", record.owners_checksum):
                if checksum not in (None, _checksum(text, field)):
                    raise InvalidError(f"it is damaged or was edited: `{field}_checksum` does not match")
            scope.ownership = record.owners
            scope.arrange_for(program)  # for a file of version 1, the program is all that is known of owners
            return program, scope
    except MiniflowError as error:
        raise type(error)(f"cannot load {source}: {error}") from error.__cause__
    except OSError as error:
        raise file_error(f"cannot load {source}", error) from error


def _parsed(text: str) -> tuple[FileRecord, Program]:
    try:
        version = Versioned.model_validate_json(text).version
        if version > VERSION:
            raise InvalidError(
                f"it has the newer format version {version}, and this miniflow reads up to {VERSION}; upgrade"
            )
        record = FileRecord.model_validate_json(text)
        return record, rebuild(record.program)
    except MiniflowError:
        raise
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise InvalidError(
            f"its program is damaged: {fault['msg']}" + f" at {place!r}" * bool(place)
        ) from None
    except Exception as error:  # the file decides what the ops are called with
        raise InvalidError(f"its program is damaged: {error!r}") from error


def _scope(file: TensorFile, record: FileRecord, program: Program) -> Scope:
    scope = Scope()
    for name in sorted(file.entries):
        array = file.read(name)
        if name in record.checksums and zlib.crc32(array.data) != record.checksums[name]:
            raise InvalidError(f"tensor {name!r} is damaged or was edited: its checksum does not match")
        scope.adopt(name, dense_array(name, array))
    for name in [*record.checksums, *(p.name for p in program.parameters)]:
        if name not in scope:
            raise InvalidError(f"it is damaged: tensor {name!r} is missing")
    for parameter in program.parameters:
        scope.value_for(parameter, initialise=False)  # checks its shape and dtype
    return scope
