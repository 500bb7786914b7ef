"""How programs are pickled and deep-copied. Importing this registers it.

Sizes hold the closures that ops made for them, which cannot be pickled. So an operation is stored as the
call that built it, and is inferred again. Programs that shared variables still share them afterwards.
"""

import copyreg
import importlib
import pickle
from contextlib import suppress
from typing import Any

from miniflow.core.errors import NotFoundError
from miniflow.core.grad import GradOp
from miniflow.core.inference import Inference, restoring
from miniflow.core.initializer import Constant
from miniflow.core.leaves import new_feed
from miniflow.core.op import Op
from miniflow.core.program import Operation, Program, Role, Slots, flatten, listed
from miniflow.core.registry import registry
from miniflow.core.values import first_value
from miniflow.core.variable import Alias, Parameter, ParameterAlias, Variable


def _op(module: str, name: str) -> Op:
    with suppress(NotFoundError):
        return registry.saved_op(name)
    importlib.import_module(module)
    return registry.saved_op(name)


def _reduce_op(op: Op) -> tuple[Any, ...]:
    return _op, (op.infer.__module__, op.saved_name)


def _operation(op: Op, inputs: Slots, attrs: dict[str, Any], location: str, role: Role) -> Operation:
    with restoring():
        return _owning(op.operation(inputs, attrs, Inference(op.type, location)), role)


def _grad_operation(forward: Operation, inputs: Slots, wrt: list[str], role: Role) -> Operation:
    assert isinstance(forward.op, Op)
    return _owning(forward.op.grad.operation(forward, inputs, wrt), role)


def _owning(operation: Operation, role: Role) -> Operation:
    operation.role = role
    for output in flatten(operation.outputs):
        output.producer = operation
    return operation


def _reduce_operation(operation: Operation) -> tuple[Any, ...]:
    op, inputs, forward, role = operation.op, operation.inputs, operation.forward, operation.role
    if isinstance(op, GradOp) and forward:
        return _grad_operation, (forward, inputs, op.differentiated(forward, operation.outputs), role)
    return _operation, (op, inputs, dict(operation.attrs), operation.inference.location, role)


def _output(program: Program, producer: Operation, slot: str, index: int) -> Variable:
    """`program` is an argument so that it is pickled first, in order, and not by recursion from its end."""
    return listed(producer.outputs[slot])[index]


def _reduce_variable(variable: Variable) -> tuple[Any, ...]:
    kept = "name", "location", "weak", "weak_float", "program"
    state = None, {name: getattr(variable, name) for name in kept}
    if producer := variable.producer:
        slot, index = next(
            (slot, index)
            for slot, held in producer.outputs.items()
            for index, output in enumerate(listed(held))
            if output is variable
        )
        return _output, (variable.program, producer, slot, index), state
    return new_feed, (variable.name, variable.shape, variable.dtype, variable.lod_level), state


def _reduce_parameter(parameter: Parameter) -> tuple[Any, ...]:
    init = parameter.init
    try:
        if not isinstance(init, Constant):
            pickle.dumps(init)
    except (pickle.PicklingError, AttributeError, TypeError):  # such as a lambda, whose result will do
        init = Constant(first_value(parameter, init))
    state = None, {name: getattr(parameter, name) for name in ("name", "seed", "layer", "stored", "program")}
    return Parameter, (parameter.shape, parameter.dtype, init, parameter.trainable), state


def _reduce_alias(alias: Alias) -> tuple[Any, ...]:
    return Variable.seen_from, (alias.original, alias.program)


copyreg.pickle(Op, _reduce_op)
copyreg.pickle(Operation, _reduce_operation)
copyreg.pickle(Variable, _reduce_variable)
copyreg.pickle(Parameter, _reduce_parameter)
copyreg.pickle(Alias, _reduce_alias)
copyreg.pickle(ParameterAlias, _reduce_alias)
