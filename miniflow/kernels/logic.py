"""Kernels for comparisons and logic."""

from miniflow import jit
from miniflow.core.dtypes import NUMBERS
from miniflow.kernels.elementwise import register_elementwise
from miniflow.ops import logic as ops


@jit.per_element
def equal(x: float, y: float) -> bool:
    return x == y


@jit.per_element
def not_equal(x: float, y: float) -> bool:
    return x != y


@jit.per_element
def less_than(x: float, y: float) -> bool:
    return x < y


@jit.per_element
def less_equal(x: float, y: float) -> bool:
    return x <= y


@jit.per_element
def greater_than(x: float, y: float) -> bool:
    return x > y


@jit.per_element
def greater_equal(x: float, y: float) -> bool:
    return x >= y


@jit.per_element
def logical_and(x: bool, y: bool) -> bool:
    return x and y


@jit.per_element
def logical_or(x: bool, y: bool) -> bool:
    return x or y


@jit.per_element
def logical_not(x: bool) -> bool:
    return not x


register_elementwise(ops.equal, equal, NUMBERS)
register_elementwise(ops.not_equal, not_equal, NUMBERS)
register_elementwise(ops.less_than, less_than, NUMBERS)
register_elementwise(ops.less_equal, less_equal, NUMBERS)
register_elementwise(ops.greater_than, greater_than, NUMBERS)
register_elementwise(ops.greater_equal, greater_equal, NUMBERS)
register_elementwise(ops.logical_and, logical_and, ["bool"])
register_elementwise(ops.logical_or, logical_or, ["bool"])
register_elementwise(ops.logical_not, logical_not, ["bool"])
