"""NumPy's other elementwise functions. Inputs broadcast, and the result has the LoD of its rows."""

from miniflow.core.dtypes import DTYPES, FLOATS
from miniflow.core.errors import InvalidError
from miniflow.core.op import op
from miniflow.core.operands import SIMPLE_EXPONENTS
from miniflow.core.variable import Variable
from miniflow.ops.checks import broadcast, same_dtype, twin
from miniflow.ops.elementwise import elementwise_result


@op(no_grad=["Condition"])
def where(condition: Variable, x: Variable, y: Variable) -> Variable:
    """X where Condition is true, and Y elsewhere."""
    same_dtype(condition, among=["bool"])
    same_dtype(x, y, among=DTYPES)
    return x.like(broadcast(condition.dims, x.dims, y.dims))


@op(promote="int64")
def elementwise_max(x: Variable, y: Variable) -> Variable:
    """The greater of X and Y; NaN if either is. In a tie, X gets the gradient."""
    return elementwise_result(x, y)


@op(promote="int64")
def elementwise_min(x: Variable, y: Variable) -> Variable:
    """The lesser of X and Y; NaN if either is. In a tie, X gets the gradient."""
    return elementwise_result(x, y)


@op(no_grad=True, promote="int64")
def elementwise_floordiv(x: Variable, y: Variable) -> Variable:
    """X // Y, rounded down. An integer Y of 0 is an error."""
    return elementwise_result(x, y)


@op(promote="int64")
def elementwise_mod(x: Variable, y: Variable) -> Variable:
    """X % Y, with the sign of Y. An integer Y of 0 is an error."""
    return elementwise_result(x, y)


@op(promote="int64")
def elementwise_pow(x: Variable, y: Variable) -> Variable:
    """X ** Y. A negative integer Y is an error."""
    return elementwise_result(x, y)


# Not derived: Out nearly always spares it a second power.
elementwise_pow.grad_maker(twin("X", "Y", "Out"))


@op
def pow(x: Variable, exponent: float) -> Variable:
    """X ** exponent, by products or a square root: for a whole number from -16 to 16, 0.5 or -0.5."""
    if exponent not in SIMPLE_EXPONENTS:
        raise InvalidError(f"the exponent {exponent} takes elementwise_pow; `**` picks the op")
    return elementwise_result(x, among=FLOATS)


@op(promote="int64")
def abs(x: Variable) -> Variable:
    """The absolute value. The gradient at 0 is 0."""
    return elementwise_result(x)


@op(no_grad=True, promote="int64")
def sign(x: Variable) -> Variable:
    """-1, 0 or 1; NaN for NaN."""
    return elementwise_result(x)


@op(no_grad=True, promote="int64")
def floor(x: Variable) -> Variable:
    """The greatest whole number that is at most X, in X's dtype."""
    return elementwise_result(x)


@op
def sin(x: Variable) -> Variable:
    """The sine, of radians."""
    return elementwise_result(x, among=FLOATS)


@op
def erf(x: Variable) -> Variable:
    """The error function."""
    return elementwise_result(x, among=FLOATS)


@op
def log1p(x: Variable) -> Variable:
    """log(1 + X), accurate for small X too."""
    return elementwise_result(x, among=FLOATS)
