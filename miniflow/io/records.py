"""A program as JSON. It lists what the user declared and called; loading infers the rest again."""

import dataclasses
import operator
import secrets
from typing import Any, Literal, NoReturn

import numpy as np
import pydantic
from pydantic import NonNegativeInt, StrictBool, StrictInt
from pydantic_core import to_json

from miniflow.core import initializer
from miniflow.core.errors import InvalidError, NotFoundError
from miniflow.core.grad import values_of
from miniflow.core.inference import restoring
from miniflow.core.leaves import data, parameter
from miniflow.core.program import Operation, Program, Role, Slots, flatten, listed, map_slots
from miniflow.core.registry import registry
from miniflow.core.scope import Ownership
from miniflow.core.subprogram import Names, names_of
from miniflow.core.unnamed import is_lookalike, layer_of
from miniflow.core.variable import Initializer, Parameter, grad_var_name, same_type

VERSION = 2


class Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", ser_json_inf_nan="strings", defer_build=True)


class FeedRecord(Record):
    name: str
    shape: list[int]
    dtype: str
    lod_level: int


class InitializerRecord(Record):
    type: Literal["Constant", "Normal", "Uniform", "Xavier"]
    arguments: dict[str, StrictBool | StrictInt | float]


class ParameterRecord(Record):
    name: str
    shape: list[int]
    dtype: str
    trainable: bool
    seed: list[NonNegativeInt]
    init: InitializerRecord | None = None  # None for an array or a function
    lookalike: bool = False  # the user chose its name, though that has the form of a generated one


class OperationRecord(Record):
    type: str
    inputs: Names
    outputs: Names
    attrs: dict[str, Any] = {}
    role: Role = "forward"
    forward: NonNegativeInt | None = None  # for a grad op: the index of the operation that it differentiates


class ProgramRecord(Record):
    seed: NonNegativeInt
    changes: NonNegativeInt  # with the seed, it seeds the parameters that are declared next
    for_test: bool
    feeds: list[FeedRecord]
    parameters: list[ParameterRecord]
    operations: list[OperationRecord]
    sharded: list[str] = []  # the tensors of which each rank takes only a share


class Versioned(pydantic.BaseModel):
    """What every version of the format shares."""

    model_config = pydantic.ConfigDict(defer_build=True)
    version: pydantic.PositiveInt


class FileRecord(Record):
    version: int
    program: ProgramRecord
    checksums: dict[str, int] = {}  # the CRC-32 of each tensor's bytes
    program_checksum: int | None = None
    owners: Ownership = Ownership()
    owners_checksum: int | None = None


def describe(program: Program, parameters: list[Parameter], sharded: list[str]) -> ProgramRecord:
    indices: dict[Operation | None, int] = {op: index for index, op in enumerate(program.operations)}
    return ProgramRecord(
        seed=program.seed,
        changes=program.version,
        for_test=program.for_test,
        feeds=[
            FeedRecord(name=v.name, shape=list(v.shape), dtype=v.dtype, lod_level=v.lod_level)
            for v in program.feeds
        ],
        parameters=[*map(_describe_parameter, parameters)],
        operations=[_describe_operation(op, indices.get(op.forward)) for op in program.operations],
        sharded=sharded,
    )


def _describe_parameter(p: Parameter) -> ParameterRecord:
    init, kind = None, type(p.init)
    if kind.__module__ == initializer.__name__ and dataclasses.is_dataclass(p.init):
        arguments = {name: np.asarray(value) for name, value in vars(p.init).items()}
        if not any(value.ndim for value in arguments.values()):
            numbers = {name: value.item() for name, value in arguments.items()}
            init = InitializerRecord.model_validate({"type": kind.__name__, "arguments": numbers})
    return ParameterRecord(
        name=p.name,
        shape=list(p.shape),
        dtype=p.dtype,
        trainable=p.trainable,
        seed=list(p.seed),
        init=init,
        lookalike=is_lookalike(p),
    )


def _describe_operation(operation: Operation, forward: int | None) -> OperationRecord:
    attrs = {} if operation.forward else dict(operation.attrs)
    try:
        to_json(attrs)
    except ValueError as error:
        raise InvalidError(f"its attributes cannot be saved as JSON: {error}").at(operation) from None
    return OperationRecord(
        type=operation.op.saved_name,
        inputs=names_of(operation.inputs),
        outputs=names_of(operation.outputs),
        attrs=attrs,
        role=operation.role,
        forward=forward,
    )


def rebuild(record: ProgramRecord) -> Program:
    """Build the program as a user would, so that every op checks its inputs again."""
    with Program(record.seed) as program:
        for feed in record.feeds:
            data(feed.name, feed.shape, feed.dtype, feed.lod_level)
        for saved in record.parameters:
            declared = parameter(saved.name, saved.shape, saved.dtype, _initializer(saved), saved.trainable)
            declared.seed = tuple(saved.seed)
            declared.layer = "" if saved.lookalike else layer_of(saved.name)
    for step in record.operations:
        with program.building(step.role), restoring():
            _name_outputs(_append(program, step), step.outputs)
    program.for_test, program.version = record.for_test, record.changes
    program.loaded = frozenset(saved.name for saved in record.parameters)
    program.sharded = frozenset(p for p in program.parameters if p.name in record.sharded and p.dims)
    return program


def _initializer(saved: ParameterRecord) -> Initializer:
    return getattr(initializer, saved.init.type)(**saved.init.arguments) if saved.init else _Lost(saved.name)


@dataclasses.dataclass(frozen=True)
class _Lost:
    """Stands for an initializer that a file cannot hold."""

    name: str

    def __call__(self, *_: object) -> NoReturn:
        raise NotFoundError(
            f"parameter {self.name!r} is not in the scope, and its initializer, an array or a function, "
            "was not saved; use the scope that `load` returned"
        )


def _append(program: Program, step: OperationRecord) -> Operation:
    inputs = map_slots(program.var, step.inputs)
    if step.forward is not None:
        return _append_grad(program.operations[step.forward], step, inputs)
    return registry.saved_op(step.type).append(inputs, step.attrs)


def _append_grad(forward: Operation, step: OperationRecord, inputs: Slots) -> Operation:
    """A grad op has no checks of its own, and its kernels trust that its inputs are the forward op's."""
    grad = getattr(forward.op, "grad", None)
    if grad is None or grad.saved_name != step.type:
        raise InvalidError(f"{step.type!r} is not the gradient of {forward.type}")
    visible = forward.inputs | forward.outputs
    arriving = {grad_var_name(slot): output for slot, output in forward.outputs.items()}
    for slot, held in inputs.items():
        if not (same_type(held, arriving[slot]) if slot in arriving else _same(held, visible.get(slot))):
            raise InvalidError(f"input {slot!r} of {step.type} does not fit its forward operation")
    if getattr(forward.op, "derived", False):  # the file may be from when the op had a maker, which read less
        inputs = values_of(forward) | inputs
    return grad.append(forward, inputs, grad.differentiated(forward, step.outputs))


def _same(first: object, second: object) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(operator.is_, first, second))
    return first is second


def _name_outputs(operation: Operation, names: Names) -> None:
    """Outputs that an op has gained since the file was saved keep names that nothing else can have."""
    for output in flatten(operation.outputs):
        output.named(secrets.token_hex(8))
    for slot, held in names.items():
        if slot not in operation.outputs:
            raise InvalidError(f"{operation.type} has no output {slot!r}")
        for output, name in zip(listed(operation.outputs[slot]), listed(held), strict=True):
            output.named(name)


def check_copy(program: Program, copy: Program) -> None:
    """Raise unless the attributes came through JSON unchanged."""
    for original, loaded in zip(program.operations, copy.operations, strict=True):
        for name, value in original.attrs.items():
            if to_json(value) != to_json(loaded.attrs[name]):
                message = f"attribute {name!r} is {value!r}, but would load as {loaded.attrs[name]!r}"
                raise InvalidError(message).at(original)
