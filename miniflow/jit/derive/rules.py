"""The derivative of each float operation."""

import math
from collections.abc import Callable

from miniflow.jit.tree import Expr, Value, apply, cast, select


def _neg(x: Expr) -> Expr:
    return apply("neg", x)


def _div(x: Value, y: Value) -> Expr:
    return apply("div", x, y)


def keeps_first(op: str, first: Expr, second: Expr) -> Expr:
    """Whether `max` or `min` gives its first argument: it wins a tie, and a NaN beats any number."""
    return apply("or", apply("ge" if op == "max" else "le", first, second), apply("ne", first, first))


def _choice(d: Expr, first: Expr) -> tuple[Expr, Expr]:
    return select(first, d, 0), select(first, 0, d)


def _pow(d: Expr, out: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    is_flat = apply("and", apply("eq", x, 0), apply("ge", y, 0))
    return (
        select(apply("eq", y, 0), 0, d * (y * apply("pow", x, y - 1))),
        select(is_flat, 0, d * (out * apply("log", x))),
    )


Rule = Callable[..., tuple[Expr | None, ...]]  # (gradient, result, *arguments) -> each argument's gradient

# These pass a gradient on, or choose where it goes.
_PASSING: dict[str, Rule] = {
    "add": lambda d, out, x, y: (d, d),
    "sub": lambda d, out, x, y: (d, _neg(d)),
    "neg": lambda d, out, x: (_neg(d),),
    "cast": lambda d, out, x: (cast(d, x.dtype),),
    "abs": lambda d, out, x: (select(apply("gt", x, 0), d, select(apply("lt", x, 0), _neg(d), 0)),),
    "max": lambda d, out, x, y: _choice(d, keeps_first("max", x, y)),
    "min": lambda d, out, x, y: _choice(d, keeps_first("min", x, y)),
    "select": lambda d, out, test, x, y: (None, *_choice(d, test)),
}

# These multiply it by a slope, which may be infinite or NaN.
_SCALING: dict[str, Rule] = {
    "mul": lambda d, out, x, y: (d * y, d * x),
    "div": lambda d, out, x, y: (_div(d, y), _div(_neg(d) * out, y)),
    "fmod": lambda d, out, x, y: (d, _neg(d) * apply("floor", _div(x - out, y) + 0.5)),
    "pow": _pow,
    "sqrt": lambda d, out, x: (_div(d, out * 2),),
    "exp": lambda d, out, x: (d * out,),
    "expm1": lambda d, out, x: (d * (out + 1),),
    "log": lambda d, out, x: (_div(d, x),),
    "log1p": lambda d, out, x: (_div(d, x + 1),),
    "logistic": lambda d, out, x: (d * out * (out - 1),),  # 1 / (1 + exp(x))
    "tanh": lambda d, out, x: (d * apply("sub", 1, out * out),),
    "erf": lambda d, out, x: (d * apply("exp", _neg(x * x)) * (2 / math.sqrt(math.pi)),),
    "sin": lambda d, out, x: (d * apply("cos", x),),
    "cos": lambda d, out, x: (_neg(d) * apply("sin", x),),
}

KNOWN = {*_PASSING, *_SCALING}
PLAIN = {"add", "sub", "neg", "cast", "mul"}  # these neither cut a gradient off nor saturate
_STEEP = {"div", "pow", "sqrt", "exp", "expm1", "log", "log1p"}  # their slopes can be infinite
CHEAP = {*_PASSING, "mul"}  # quicker to compute again than to load


def gradients_of(op: str, d: Expr, out: Expr, args: list[Expr], guarded: bool) -> tuple[Expr | None, ...]:
    """The gradient of each argument, where `d` is that of the result `out`.

    If `guarded`, a zero gradient stays zero whatever the slope, so an unused value cannot spread a NaN.
    Steep operations are always guarded, since a mask may multiply their result by zero.
    """
    if op in _PASSING:
        return _PASSING[op](d, out, *args)
    factors = args if op == "mul" else args[1:] if op == "div" else []
    found = _SCALING[op](d, out, *args)
    if not (guarded or op in _STEEP) or any(0 < abs(factor.constant or 0) < math.inf for factor in factors):
        return found
    return tuple(gradient and select(apply("eq", d, 0), 0, gradient) for gradient in found)
