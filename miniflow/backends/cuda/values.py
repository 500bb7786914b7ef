"""C++ for the tree's expressions."""

import math

import numpy as np

from miniflow.jit.tree import BOOL, INT, Expr, is_float

TYPES = {BOOL: "bool", "int32": "int", INT: "i64", "float32": "float", "float64": "double"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
REDUCERS = {"add": "plus", "min": "least", "max": "most"}
_ON_INTEGERS = {
    "add": "WRAP({}, +, {})",
    "sub": "WRAP({}, -, {})",
    "mul": "WRAP({}, *, {})",
    "neg": "WRAP(0, -, {})",
    "shl": "WRAP({}, <<, {} & 63)",
    "shr": "({} >> ({} & 63))",
    "div": "quotient({}, {})",
    "rem": "rest({}, {})",
    "abs": "magnitude({})",
}


def literal(number: float, dtype: str) -> str:
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype == INT:
        if number < -(2**62):  # C++ has no literal for the lowest integer
            return f"(~{-number - 1}LL)"
        return f"{number}LL" if number >= 0 else f"({number}LL)"
    if not math.isfinite(number):
        name = "NOT_A_NUMBER" if math.isnan(number) else "INFINITE" if number > 0 else "-INFINITE"
        return f"({TYPES[dtype]})({name})"
    digits = str(np.dtype(dtype).type(number)) + "f" * (dtype == "float32")
    return f"({digits})" if digits.startswith("-") else digits


def text(expr: Expr, vectors: frozenset[str] | None = None) -> str:
    """With `vectors`, for iteration `k` of a thread's several: those variables are arrays."""
    op, dtype = expr.op, expr.dtype
    if op == "const":
        return literal(expr.value, dtype)
    if op == "var":
        return f"{expr.value}[k]" if vectors and expr.value in vectors else expr.value
    args, given = [text(arg, vectors) for arg in expr.args], expr.args[0].dtype
    if op == "ramp":
        return args[0] if vectors is None else f"WRAP({args[0]}, +, k)"
    if op == "select":
        return "({} ? {} : {})".format(*args)
    if op == "cast":
        return f"truncated({args[0]})" if is_float(given) and dtype == INT else f"({TYPES[dtype]})({args[0]})"
    if op in ("min", "max"):
        return f"{REDUCERS[op]}<{TYPES[dtype]}>({args[0]}, {args[1]})"
    if dtype == INT and op in _ON_INTEGERS:
        return _ON_INTEGERS[op].format(*args)
    if symbol := _INFIX.get(op) or _COMPARISONS.get(op):
        return f"({args[0]} {symbol} {args[1]})"
    if op in ("neg", "not"):
        return f"({'-' if op == 'neg' else '!'}{args[0]})"
    return f"{'fabs' if op == 'abs' else op}{'f' * (dtype == 'float32')}({', '.join(args)})"
