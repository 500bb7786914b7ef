"""One safetensors file for a program and its state."""

import json
import os
import zlib
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path

import pydantic

from miniflow.core.checksum import checksum
from miniflow.core.device import CPU
from miniflow.core.dtypes import Array
from miniflow.core.errors import InvalidError, MiniflowError, WrongTypeError
from miniflow.core.program import Program, flatten
from miniflow.core.scope import Ownership, Scope
from miniflow.core.shares import Shard, Share, blocks_of
from miniflow.core.values import dense_array
from miniflow.core.variable import Parameter, Variable
from miniflow.distributed.communicator import World
from miniflow.distributed.saving import joined_blocks
from miniflow.distributed.tables import shards_of
from miniflow.distributed.world import may_be_a_rank, world
from miniflow.io.disk import file_error, replacing
from miniflow.io.records import VERSION, FileRecord, ProgramRecord, Versioned, check_copy, describe, rebuild
from miniflow.io.tensors import Blocks, TensorFile, in_file_order, write

KEY = "miniflow"  # of the JSON in the file's metadata


def save(path: str | os.PathLike[str], program: Program, scope: Scope) -> None:
    """Write a program and its state. If that fails or is killed, the file at `path` stays as it was.

    A program for inference takes only its own parameters along, and any other the whole scope. If those
    include sharded tables, all ranks must call this. Rank 0 writes the file, and all wait until it is whole.
    """
    if not isinstance(program, Program) or not isinstance(scope, Scope):
        got = f"{type(program).__name__} and {type(scope).__name__}"
        raise WrongTypeError(f"save takes a path, a Program and a Scope (executor.scope), but got {got}")
    with scope.lock:  # the arrays are not copied, so no run may change them meanwhile
        shards = shards_of(program, scope)
        ranks = world() if shards or (scope.shares and not program.for_test) else World()
        with ranks.together("end a save"):
            target = _path(path)
            try:
                _save(target, program, scope, shards, ranks)
            except MiniflowError as error:
                error.args = (f"cannot save {target}: {error}",)
                raise
            except OSError as error:
                raise file_error(f"cannot save {target}", error) from error


def _save(
    target: Path, program: Program, scope: Scope, shards: Mapping[Variable, Shard], ranks: World
) -> None:
    scope.arrange_for(program)
    parameters = _parameters(program, scope)
    arrays = {p.name: scope.value_for(shards.get(p, p), not program.for_test) for p in parameters}
    if not program.for_test:
        arrays |= {name: scope.live(name) for name in scope if name not in arrays}
    shares = scope.shares | {shard.name: shard.share for shard in shards.values()}
    tensors = {name: _in_blocks(ranks, name, array, shares.get(name)) for name, array in arrays.items()}
    if ranks.rank:
        for name, tensor in in_file_order(tensors).items():
            deque(tensor.blocks if name in shares else (), maxlen=0)  # sends this rank's rows
        return
    if "__metadata__" in tensors:
        raise InvalidError("safetensors keeps the name '__metadata__' for itself; rename that value")
    sharded = sorted({*shares, *(p.name for p in program.sharded)} & tensors.keys())
    record = _record(program, describe(program, parameters, sharded), _ownership(program, scope, tensors))

    def metadata(checksums: dict[str, int]) -> dict[str, str]:
        return {KEY: _json(record.model_copy(update={"checksums": checksums}))}

    with replacing(target) as temporary:
        write(temporary, tensors, metadata)


def _in_blocks(ranks: World, name: str, array: Array, share: Share | None) -> Blocks:
    host = CPU.place(array.astype(array.dtype.newbyteorder("="), copy=False))
    if not share:
        return Blocks(host.shape, host.dtype, blocks_of(host))
    return Blocks((share.height, *host.shape[1:]), host.dtype, joined_blocks(ranks, name, host, share))


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise WrongTypeError(f"expected the path of a file, but got {path!r}")
    return Path(os.fsdecode(path))


def _parameters(program: Program, scope: Scope) -> list[Parameter]:
    """The parameters to save. A test clone still declares optimizer state, which the scope may lack."""
    read = {variable for operation in program.operations for variable in flatten(operation.inputs)}
    return [p for p in program.parameters if not program.for_test or p in read or p in scope]


def _ownership(program: Program, scope: Scope, saved: Collection[str]) -> Ownership:
    """The owners to save. A program for inference needs no models: `load` finds its only one."""
    ownership = scope.ownership
    state = {name: owner for name, owner in ownership.state.items() if name in saved}
    return Ownership([] if program.for_test else ownership.models, state)


def _record(program: Program, described: ProgramRecord, owners: Ownership) -> FileRecord:
    """The file's record, without the tensors' checksums. Raises unless the program would load again."""
    record = FileRecord(version=VERSION, program=described, owners=owners)
    text = _json(record)
    record.program_checksum = _field_checksum(text, "program")
    record.owners_checksum = _field_checksum(text, "owners")
    check_copy(program, _parsed(text)[1])
    return record


def _json(record: FileRecord) -> str:
    try:
        return record.model_dump_json(exclude_defaults=True)
    except ValueError as error:
        raise InvalidError(f"a name is not valid text: {error}") from None


def _field_checksum(text: str, field: str) -> int:
    """The CRC-32 of one field of a record, however its JSON is spaced or ordered."""
    return zlib.crc32(json.dumps(json.loads(text).get(field), sort_keys=True).encode())


def load(path: str | os.PathLike[str]) -> tuple[Program, Scope]:
    """Read what `save` wrote. No code from the file runs, so import your own ops first.

    In an MPI job, sharded tables stay in the file until training takes each rank's share of them.
    """
    source = _path(path)
    try:
        with TensorFile(source) as file:
            text = file.metadata.get(KEY)
            if text is None:
                raise InvalidError("it is a safetensors file, but not miniflow's: it holds no program")
            record, program = _parsed(text)
            scope = _scope(file, record, program)
            for field, expected in ("program", record.program_checksum), ("owners", record.owners_checksum):
                if expected not in (None, _field_checksum(text, field)):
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
        place = f" at {'.'.join(map(str, fault['loc']))!r}" if fault["loc"] else ""
        raise InvalidError(f"its program is damaged: {fault['msg']}{place}") from None
    except Exception as error:  # the file decides what the ops are called with
        raise InvalidError(f"its program is damaged: {error!r}") from error


def _scope(file: TensorFile, record: FileRecord, program: Program) -> Scope:
    scope = Scope()
    for name in sorted(file.entries):
        array = file.read(name, mapped=name in record.program.sharded and may_be_a_rank())
        if name in record.checksums and checksum(blocks_of(array)) != record.checksums[name]:
            raise InvalidError(f"tensor {name!r} is damaged or was edited: its checksum does not match")
        scope.adopt(name, dense_array(name, array))
    for name in [*record.checksums, *(p.name for p in program.parameters)]:
        if name not in scope:
            raise InvalidError(f"it is damaged: tensor {name!r} is missing")
    for parameter in program.parameters:
        scope.value_for(parameter, initialise=False)  # checks its shape and dtype
    return scope
