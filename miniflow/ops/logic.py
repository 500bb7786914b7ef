"""Comparisons and logic, with the broadcasting of arithmetic. The results are bool."""

from miniflow.core.dtypes import NUMBERS
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import broadcast, same_dtype


def _comparison(x: Variable, y: Variable) -> Variable:
    same_dtype(x, y, among=NUMBERS)
    return Variable(broadcast(x.dims, y.dims), "bool")


def _connective(x: Variable, y: Variable) -> Variable:
    same_dtype(x, y, among=["bool"])
    return x.like(broadcast(x.dims, y.dims))


@op(no_grad=True, promote="int64")
def equal(x: Variable, y: Variable) -> Variable:
    """X == Y."""
    return _comparison(x, y)


@op(no_grad=True, promote="int64")
def not_equal(x: Variable, y: Variable) -> Variable:
    """X != Y. True where either is NaN."""
    return _comparison(x, y)


@op(no_grad=True, promote="int64")
def less_than(x: Variable, y: Variable) -> Variable:
    """X < Y."""
    return _comparison(x, y)


@op(no_grad=True, promote="int64")
def less_equal(x: Variable, y: Variable) -> Variable:
    """X <= Y."""
    return _comparison(x, y)


@op(no_grad=True, promote="int64")
def greater_than(x: Variable, y: Variable) -> Variable:
    """X > Y."""
    return _comparison(x, y)


@op(no_grad=True, promote="int64")
def greater_equal(x: Variable, y: Variable) -> Variable:
    """X >= Y."""
    return _comparison(x, y)


@op(no_grad=True)
def logical_and(x: Variable, y: Variable) -> Variable:
    """True where both X and Y are."""
    return _connective(x, y)


@op(no_grad=True)
def logical_or(x: Variable, y: Variable) -> Variable:
    """True where X or Y is."""
    return _connective(x, y)


@op(no_grad=True)
def logical_not(x: Variable) -> Variable:
    """True where X is false."""
    same_dtype(x, among=["bool"])
    return x.like()
