"""Type promotion: brings an expression's operands to one dtype, and makes constants of numbers and arrays.

As in JAX, a *weak* variable takes the dtype of the variable that it meets. Bools are weak, and so are
integers computed from bools and numbers alone. A *weak float* is a float32 computed from those alone.
"""

from __future__ import annotations

from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, Union

import numpy as np

from miniflow.core.dtypes import FLOATS, as_array
from miniflow.core.errors import WrongTypeError
from miniflow.core.op_names import BUILT_IN

if TYPE_CHECKING:
    from miniflow.core.program import Program
    from miniflow.core.variable import Variable

Operand: TypeAlias = Union["Variable", float, np.generic, np.ndarray]

DEFAULT_DTYPES = {"b": "bool", "i": "int64", "u": "int64", "f": "float32"}  # by NumPy's kind
SIMPLE_EXPONENTS = {*range(-16, 17), 0.5, -0.5}  # with more products, their rounding would add up


def is_variable(value: object) -> TypeGuard[Variable]:
    return hasattr(value, "producer")  # the class cannot be imported here, since its operators use this file


def apply(op: str, inputs: dict[str, Variable], **attrs: object) -> Variable:
    """Append a built-in op to the program that its inputs are being built in."""
    first, *others = inputs.values()
    return first.program.active(*others).append_op(BUILT_IN + op, inputs, attrs)["Out"]


def apply_exactly(op: str, x: Variable, **attrs: object) -> Variable:
    """`apply` for an op that keeps integers as integers. Its result is weak if `x` is."""
    out = apply(op, {"X": x}, **attrs)
    out.weak |= x.weak and out.dtype not in FLOATS
    return out


def append_constant(program: Program, value: np.ndarray, dtype: str) -> Variable:
    attrs = {"shape": value.shape, "values": value.ravel().tolist(), "dtype": dtype}
    return program.append_op(BUILT_IN + "constant", {}, attrs)["Out"]


def _is_constant(variable: Variable) -> bool:
    return variable.producer is not None and variable.producer.type == "constant"


def _checked(value: Any) -> Any:
    if is_variable(value) or isinstance(value, int | np.bool_ | np.integer | np.floating):
        return value
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, np.ndarray):
        return as_array(value)
    hint = "; wrap it in mf.constant" if isinstance(value, list | tuple) or hasattr(value, "shape") else ""
    raise WrongTypeError(
        f"a variable combines with variables, numbers and NumPy arrays, not with {type(value).__name__}{hint}"
    )


def _common_dtype(values: list[Any]) -> tuple[str, bool]:
    """The result's dtype, and whether it is weak. Constants give way to a float variable; else as NumPy."""
    strong = [v for v in values if is_variable(v) and not v.weak]
    deciding = [v for v in strong if not _is_constant(v)] or strong
    types = [v.dtype if is_variable(v) else v for v in values]
    if any(v.dtype in FLOATS for v in deciding):
        return np.result_type(*(v.dtype for v in deciding)).name, False
    if strong:
        others = (v for v in values if not is_variable(v))
        return np.result_type(*(v.dtype for v in strong), *others).name, False
    dtype = DEFAULT_DTYPES[np.result_type(*(0 if type(t) is int else t for t in types)).kind]
    return dtype, dtype not in FLOATS


def operands(*given: object, fractions: bool = False, program: Program | None = None) -> list[Variable]:
    """Variables of one dtype, which with `fractions` is a float type. Numbers alone need a `program`."""
    values = [*map(_checked, given)]
    if program is None:
        first, *others = filter(is_variable, values)
        program = first.program.active(*others)
    dtype, weak = _common_dtype(values)
    if fractions and dtype not in FLOATS:
        dtype, weak = "float32" if weak else "float64", False
    return [converted(program, value, dtype, weak) for value in values]


def converted(program: Program, value: Any, dtype: str, weak: bool = False) -> Variable:
    """An operand as a variable of this dtype."""
    if not is_variable(value) and np.ndim(value):
        out = append_constant(program, value, dtype)
    elif not is_variable(value):
        attrs = {"shape": (), "value": np.asarray(value).item(), "dtype": dtype}
        out = program.append_op("fill_constant", {}, attrs)["Out"]
    elif value.dtype == dtype:
        return value
    elif value.weak_float and dtype == "float64":
        return _in_float64(program, value, {})
    else:
        out = program.append_op("cast", {"X": value}, {"dtype": dtype})["Out"]
    out.weak |= weak
    out.weak_float = dtype == "float32" and (not is_variable(value) or value.weak)
    return out


def _in_float64(program: Program, variable: Variable, done: dict[Variable, Variable]) -> Variable:
    """Append the ops of a weak float again, so that the numbers in them keep all their digits."""
    if variable.weak_float and variable not in done:
        source: Any = variable.producer
        widened = partial(_in_float64, program, done=done)
        inputs = {
            slot: widened(held) if is_variable(held) else [*map(widened, held)]
            for slot, held in source.inputs.items()
        }
        attrs = {name: "float64" if name == "dtype" else value for name, value in source.attrs.items()}
        done[variable] = program.append_op(BUILT_IN + source.type, inputs, attrs)["Out"]
    return done.get(variable, variable)


def binary(op: str, x: object, y: object, fractions: bool = False) -> Variable:
    """Apply an op to two operands, of which one at least is a variable."""
    return apply(op, dict(zip("XY", operands(x, y, fractions=fractions), strict=True)))


def power(x: object, y: object) -> Variable:
    """`x ** y`. A simple exponent is compiled in, so that `x ** 2` is one product."""
    if is_variable(x) and x.dtype in FLOATS and isinstance(y, Real) and float(y) in SIMPLE_EXPONENTS:
        return apply("pow", {"X": x}, exponent=float(y))
    return binary("elementwise_pow", x, y)
