"""`@op`: one typed function is an op's schema, its inference and its layer."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints, overload

import numpy as np
import pydantic

from miniflow.core.dtypes import FLOATS
from miniflow.core.errors import InvalidError, WrongTypeError, not_found
from miniflow.core.grad import GradMaker, GradOp, derived_maker
from miniflow.core.inference import Inference
from miniflow.core.op_names import BUILT_IN, RESERVED
from miniflow.core.operands import converted, operands
from miniflow.core.program import Operation, Program, Slots, current_program, flatten, map_slots
from miniflow.core.registry import registry
from miniflow.core.variable import Variable, check_limits

P = ParamSpec("P")
R = TypeVar("R", bound=Variable | tuple[Variable, ...])


@dataclass(frozen=True)
class Slot:
    """An input of an op."""

    parameter: str
    optional: bool
    is_list: bool


def _slot(parameter: str, annotation: Any) -> Slot | None:
    """The slot that an annotation declares, or None for an attribute."""
    choices = get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)
    for choice in choices:
        is_list = get_origin(choice) in (Sequence, list, tuple) and Variable in get_args(choice)
        if choice is Variable or is_list:
            return Slot(parameter, type(None) in choices, is_list)
    return None


def _promoted(program: Program, slots: Slots, default: str) -> Slots:
    """The slots, with each weak variable cast to the dtype of the others, or to `default` if all are weak."""
    if default == "float":
        return map_slots(lambda variable: operands(variable, fractions=True, program=program)[0], slots)
    dtype = next((variable.dtype for variable in flatten(slots) if not variable.weak), default)
    return map_slots(lambda v: converted(program, v, dtype) if v.weak else v, slots)


class Op(Generic[P, R]):
    """An op's definition. Calling it appends the op to the program being built."""

    def __init__(
        self,
        infer: Callable[P, R],
        outputs: Sequence[str],
        no_grad: Sequence[str] | bool,
        promote: str | None,
    ) -> None:
        functools.update_wrapper(self, infer)
        self.type = infer.__name__
        self.infer: Callable[..., Any] = infer
        self.signature = inspect.signature(infer)
        self.outputs = tuple(outputs)
        self.promote = promote
        hints = get_type_hints(infer, include_extras=True)
        self.slots: dict[str, Slot] = {}
        self.attributes: dict[str, Any] = {}  # name -> (annotation, default or ...)
        for name, parameter in self.signature.parameters.items():
            if name not in hints:
                raise WrongTypeError(f"op {self.type}: annotate {name!r}, with Variable if it is an input")
            if slot := _slot(name, hints[name]):
                self.slots[name.title().replace("_", "")] = slot
            else:
                required = parameter.default is parameter.empty
                self.attributes[name] = (hints[name], ... if required else parameter.default)
        self.no_grad = tuple(self.slots if no_grad is True else no_grad or ())
        for name in self.no_grad:
            if name not in self.slots:
                raise not_found(f"slot of {self.type}", name, self.slots)
        self.own_maker: GradMaker | None = None
        self.grad = GradOp(self)

    @functools.cached_property
    def model(self) -> type[pydantic.BaseModel]:
        """The frozen model that validates the attributes."""
        config = pydantic.ConfigDict(frozen=True, protected_namespaces=(), ser_json_inf_nan="strings")
        return pydantic.create_model(self.type, __config__=config, **self.attributes)

    @property
    def built_in(self) -> bool:
        return (self.infer.__module__ or "").startswith(BUILT_IN)

    @property
    def saved_name(self) -> str:
        """The name that finds this op in any process, whatever other ops are defined there."""
        return BUILT_IN + self.type if self.built_in and self.type not in RESERVED else self.infer.__name__

    @property
    def derived(self) -> bool:
        """Whether its gradient is derived from its `jit` kernels."""
        return (
            not self.own_maker and len(self.no_grad) < len(self.slots) and registry.has_derivable(self.type)
        )

    @property
    def maker(self) -> GradMaker | None:
        return derived_maker if self.derived else self.own_maker

    def grad_maker(self, maker: GradMaker) -> GradMaker:
        """Decorate the function that builds this op's gradients, in place of a derived one."""
        self.own_maker = maker
        registry.version += 1
        return maker

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs.keys() - self.signature.parameters.keys():
            raise not_found("argument", name, self.signature.parameters).at(Inference(self.type))
        try:
            given = self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise WrongTypeError(error).at(Inference(self.type)) from None
        inputs = {name: given.pop(slot.parameter, None) for name, slot in self.slots.items()}
        outputs = self.append(inputs, given).outputs
        returned: Any = tuple(outputs[slot] for slot in self.outputs)
        return returned if len(returned) > 1 else returned[0]

    def append(self, inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Operation:
        inference = Inference(self.type)
        with inference.recording():
            slots, checked = self._checked_inputs(inputs), self.checked_attrs(attrs)
            program = current_program(*flatten(slots))
            slots = map_slots(program.var, slots)
            weak = all(variable.weak for variable in flatten(slots))
            if self.promote:
                slots = _promoted(program, slots, self.promote)
        operation = self.operation(slots, checked, inference)
        program.append(operation)
        if weak and self.promote == "int64":
            for output in flatten(operation.outputs):
                output.weak |= output.dtype == "int64"
        if self._passes_on_weak_floats(operation):
            operation.outputs["Out"].weak_float = operation.outputs["Out"].dtype == "float32"
        return operation

    def _passes_on_weak_floats(self, operation: Operation) -> bool:
        """Whether its output is a weak float, which `operands` may compute again in float64.

        All its float inputs must be weak floats, and it must not cast, draw random numbers or update state.
        """
        floats = [variable for variable in flatten(operation.inputs) if variable.dtype in FLOATS]
        if not (floats and all(variable.weak_float for variable in floats)):
            return False
        repeatable = self.built_in and "Seed" not in self.slots and not operation.updates_state
        return repeatable and self.outputs == ("Out",) and "dtype" not in self.attributes

    def operation(self, slots: Slots, attrs: dict[str, Any], inference: Inference) -> Operation:
        """Infer the outputs for checked inputs and attributes."""
        with inference.recording():
            result = self.infer(**{s.parameter: slots.get(name) for name, s in self.slots.items()}, **attrs)
            outputs = self._checked_outputs(result) | inference.side_outputs
        return Operation(self, slots, outputs, types.MappingProxyType(attrs), inference)

    def _checked_inputs(self, inputs: Mapping[str, Any]) -> Slots:
        for name in inputs.keys() - self.slots.keys():
            raise not_found("slot", name, self.slots)
        slots: Slots = {}
        for name, slot in self.slots.items():
            held = inputs.get(name)
            variables = tuple(held) if isinstance(held, list | tuple) else () if held is None else (held,)
            if not variables and slot.optional:
                continue
            counted = len(variables) == 1 or (slot.is_list and variables)
            if not counted or not all(isinstance(variable, Variable) for variable in variables):
                wanted = "a list of variables" if slot.is_list else "a variable"
                hint = "; declare arrays with mf.data, or use mf.evaluate" if variables else ""
                raise WrongTypeError(f"slot {name} takes {wanted}, but got {type(held).__name__}{hint}")
            slots[name] = variables if slot.is_list else variables[0]
        return slots

    def checked_attrs(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        for name in attrs.keys() - self.attributes.keys():
            raise not_found("attribute", name, self.attributes)
        if not self.attributes:
            return {}
        plain = {k: v.tolist() if isinstance(v, np.ndarray | np.generic) else v for k, v in attrs.items()}
        try:
            return dict(self.model(**plain))
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            got = f", but got {attrs[name]!r}" if name in attrs else ""
            raise InvalidError(f"attribute {name!r}: {fault['msg'].lower()}{got}") from None

    def _checked_outputs(self, result: Any) -> Slots:
        returned = result if isinstance(result, tuple) else (result,)
        if len(returned) != len(self.outputs):
            raise InvalidError(f"the body returned {len(returned)} values; name them in @op(outputs=[...])")
        if len({v for v in returned if isinstance(v, Variable) and not v.name}) < len(returned):
            raise InvalidError("the body must return a new variable for each output, such as `x.like()`")
        if any((dim.size or 0) < 0 for output in returned for dim in output.dims):
            raise InvalidError("an output's size cannot be negative; take sizes from `x.dims`, not `x.shape`")
        for slot, output in zip(self.outputs, returned, strict=True):
            check_limits(slot, output.shape)
        return dict(zip(self.outputs, returned, strict=True))

    def __repr__(self) -> str:
        return f"<op {self.type}>"


@overload
def op(infer: Callable[P, R], /) -> Op[P, R]: ...
@overload
def op(
    *, outputs: Sequence[str] = ("Out",), no_grad: Sequence[str] | bool = (), promote: str | None = None
) -> Callable[[Callable[P, R]], Op[P, R]]: ...
def op(
    infer: Any = None,
    /,
    *,
    outputs: Sequence[str] = ("Out",),
    no_grad: Sequence[str] | bool = (),
    promote: str | None = None,
) -> Any:
    """Define an op. Parameters typed `Variable` are its slots (`x` is "X"), and the rest its attributes.

    The body infers the outputs, which `outputs` names. No gradient flows to the slots in `no_grad`,
    or to any if it is True. With `promote`, bool inputs count as 0 and 1: they are cast to the dtype of
    the other inputs, or to this one if there are no others. "float" converts integers too, as NumPy's `exp`
    does: to float64, and bools to float32.
    """

    def define(function: Callable[P, R]) -> Op[P, R]:
        definition = Op(function, outputs, no_grad, promote)
        registry.add_op(definition)
        return definition

    return define(infer) if infer else define
