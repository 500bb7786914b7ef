"""Translates the expressions of a body. What is known at compile time stays a plain Python value."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from miniflow.core.errors import CompileError
from miniflow.jit import language, tree
from miniflow.jit.body import Function
from miniflow.jit.builder import Builder, Span
from miniflow.jit.steps import MAX_LOCAL
from miniflow.jit.tree import BOOL, INT, Expr, apply, cast, common_dtype, is_float, select

_OPERATORS: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("floordiv", operator.floordiv),
    ast.Mod: ("mod", operator.mod),
    ast.Pow: ("pow", operator.pow),
    ast.BitAnd: ("and", operator.and_),
    ast.BitOr: ("or", operator.or_),
    ast.BitXor: ("xor", operator.xor),
    ast.LShift: ("shl", operator.lshift),
    ast.RShift: ("shr", operator.rshift),
    ast.Lt: ("lt", operator.lt),
    ast.LtE: ("le", operator.le),
    ast.Gt: ("gt", operator.gt),
    ast.GtE: ("ge", operator.ge),
    ast.Eq: ("eq", operator.eq),
    ast.NotEq: ("ne", operator.ne),
    ast.Is: ("is", operator.is_),
    ast.IsNot: ("is", operator.is_not),
    ast.In: ("in", lambda item, items: item in items),
    ast.NotIn: ("in", lambda item, items: item not in items),
}
_ON_INTEGERS = ("floordiv", "mod", "and", "or", "xor", "shl", "shr")
_MATH = ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "floor", "pow")
MATH_FUNCTIONS = {
    getattr(module, name): name for module in (math, np) for name in _MATH if hasattr(module, name)
}
_ITEM = (language.row, language.element, language.sequence, language.position, language.length)


class Primitive(str):
    """An operation of one back end, for its own math helpers to call."""


def is_number(value: object) -> bool:
    return isinstance(value, Expr | int | float)


def _plain(value: Any) -> Any:
    """Known integers and NumPy numbers as Python's own, so that they fold."""
    if isinstance(value, Expr) and value.op == "const" and not is_float(value.dtype):
        return value.value
    return value.item() if isinstance(value, np.generic) else value


class ExpressionTranslator:
    def __init__(self, builder: Builder, function: Function, item: Mapping[object, Expr]) -> None:
        self.b = builder
        self.function = function
        self.item = item
        self.names: dict[str, Any] = {}
        self.line = function.first_line

    @property
    def where(self) -> str:
        return f"{self.function.file}:{self.line}, in {self.function.name}"

    def call_helper(self, function: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def number(self, value: Any) -> Any:
        if not is_number(value):
            kind = "a view; index it" if isinstance(value, Span) else repr(value)
            raise CompileError(f"expected a number, but got {kind}")
        return value

    def value(self, node: ast.expr) -> Any:
        return _plain(self._value(node))

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.name(name)
            case ast.Tuple(items):
                return tuple(map(self.value, items))
            case ast.Slice(lower, upper, step):
                return slice(*(bound and self.value(bound) for bound in (lower, upper, step)))
            case ast.Attribute(base, attribute):
                owner = self.value(base)
                if isinstance(owner, Span) and attribute == "row":
                    return functools.partial(self.row_of, owner)
                if isinstance(owner, Expr) or (
                    isinstance(owner, Span) and attribute not in ("width", "size")
                ):
                    raise CompileError(f"`.{attribute}` is not in the kernel language")
                return getattr(owner, attribute)
            case ast.Subscript(base, index):
                span = self.value(base)
                if isinstance(span, tuple | list | dict):
                    return span[self.value(index)]
                if not isinstance(span, Span) or span.role.sums:
                    raise CompileError(f"`{ast.unparse(base)}` cannot be read by index")
                return self.b.load(span, self.index(span, index))
            case ast.BinOp(left, op, right):
                return self.binary(op, self.value(left), self.value(right))
            case ast.UnaryOp(ast.USub(), operand):
                value = self.number(self.value(operand))
                return apply("neg", value) if isinstance(value, Expr) else -value
            case ast.UnaryOp(ast.Not(), operand):
                value = self.value(operand)
                return apply("not", cast(value, BOOL)) if isinstance(value, Expr) else not value
            case ast.Compare(left, ops, comparators):
                values = [self.value(operand) for operand in (left, *comparators)]
                tests = map(self.binary, ops, values, values[1:])
                return functools.reduce(functools.partial(self.binary, ast.BitAnd()), tests)
            case ast.BoolOp(op, [first, *rest]):
                return self.either(op, self.value(first), rest[0] if len(rest) == 1 else ast.BoolOp(op, rest))
            case ast.IfExp(test, then, otherwise):
                return self.choose(self.value(test), then, otherwise)
            case ast.Call(func, args, keywords):
                kwargs = {str(keyword.arg): self.value(keyword.value) for keyword in keywords}
                return self.call(
                    self.value(func), [self.value(arg) for arg in args], kwargs, ast.unparse(func)
                )
        raise CompileError(f"`{ast.unparse(node)}` is not in the kernel language")

    def name(self, name: str) -> Any:
        if name in self.names:
            value = self.names[name]
            if self.b.in_lanes and isinstance(value, Expr) and value.mutable:
                self.b.read_in_lanes.add(value)
            return value
        if name in self.function.function.__code__.co_varnames:
            raise CompileError(f"{name!r} has no value here; names set in a `lanes` loop end with it")
        try:
            return self.function.lookup(name)
        except KeyError:
            raise CompileError(f"name {name!r} is not defined") from None

    def integer(self, value: Any, limit: Expr) -> Expr:
        index = self.b.typed(self.number(value))
        if index.dtype != INT or (index.constant or 0) < 0:
            raise CompileError("an index must be an integer, counted from 0")
        self.b.check_index(index, limit, self.where)
        return index

    def index(self, span: Span, node: ast.expr) -> Expr:
        index = self.value(node)
        if not isinstance(index, tuple):
            return self.integer(index, span.size)
        if span.rows is None or len(index) != 2:
            raise CompileError("a row takes one index, and several rows take one or two")
        return self.integer(index[0], span.rows) * span.width + self.integer(index[1], span.width)

    def row_of(self, span: Span, index: Any) -> Span:
        return span.row(self.b.let(self.integer(index, span.rows or cast(1, INT))))

    def mixed(self, *values: Any, as_float: bool = False) -> list[Any]:
        """Numbers ready for arithmetic: integers that meet a float literal take the kernel's float type."""
        literal = any(isinstance(self.number(value), float) for value in values)
        if (literal or as_float) and not is_float(common_dtype(*values)):
            return [cast(value, self.b.real) for value in values]
        return list(values)

    def binary(self, op: ast.AST, left: Any, right: Any) -> Any:
        if type(op) not in _OPERATORS:
            raise CompileError(f"the operator {type(op).__name__} is not in the kernel language")
        name, fold = _OPERATORS[type(op)]
        if name == "is" or not (isinstance(left, Expr) or isinstance(right, Expr)):
            return fold(left, right)
        if name == "in":
            raise CompileError("`in` works only on constants")
        if name == "pow" and isinstance(right, int) and 1 <= right <= 4:
            return functools.reduce(operator.mul, [self.b.let(left)] * right)
        left, right = self.mixed(left, right, as_float=name in ("div", "pow"))
        if name in _ON_INTEGERS and is_float(common_dtype(left, right)):
            raise CompileError("`//`, `%` and the bit operators work only on integers")
        if name not in ("floordiv", "mod"):
            return apply(name, left, right)
        left, right = self.b.let(left), self.b.let(right)
        rest = self.b.let(apply("rem", left, right))
        signs_differ = apply("lt", apply("xor", rest, right), 0)
        below = apply("and", apply("ne", rest, 0), signs_differ)  # Python rounds down
        return apply("div", left, right) - below if name == "floordiv" else rest + select(below, right, 0)

    def either(self, op: ast.boolop, first: Any, later: ast.expr) -> Any:
        """`first or later`, or the same with `and`. As in Python, the result is one of the two."""
        is_or = isinstance(op, ast.Or)
        kept = ast.Constant(is_or if isinstance(first, Expr) and first.dtype == BOOL else first)
        return self.choose(first, kept, later) if is_or else self.choose(first, later, kept)

    def choose(self, condition: Any, then: ast.expr, otherwise: ast.expr) -> Any:
        """A conditional expression. The branch not taken reads no memory."""
        if not isinstance(condition, Expr):
            return self.value(then if condition else otherwise)
        statement = tree.If(cast(condition, BOOL), [])
        with self.b.into(statement.then):
            first = self.value(then)
        with self.b.into(statement.otherwise):
            second = self.value(otherwise)
        first, second = self.mixed(first, second)
        if all(isinstance(inner, tree.Assign) for inner in statement.then + statement.otherwise):
            self.b.block += statement.then + statement.otherwise
            return select(condition, first, second)
        result = self.b.variable(cast(0, common_dtype(first, second)))
        statement.then.append(tree.Assign(result, cast(first, result.dtype)))
        statement.otherwise.append(tree.Assign(result, cast(second, result.dtype)))
        self.b.block.append(statement)
        return result

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any], text: str) -> Any:
        if isinstance(function, Function):
            return self.call_helper(function, args, kwargs)
        if kwargs:
            raise CompileError(f"`{text}` takes no keywords in a body")
        if isinstance(function, functools.partial) and function.func == self.row_of:
            return function(*args)
        if isinstance(function, Primitive):
            return apply(str(function), *self.mixed(*args, as_float=True))
        if function in _ITEM:
            if function not in self.item:
                raise CompileError(f"`{text}()` has no meaning in this kind of body")
            return self.item[function]
        if function in MATH_FUNCTIONS:
            name, args = MATH_FUNCTIONS[function], self.mixed(*args, as_float=True)
            if name in self.b.maths:
                return self.call_helper(self.b.maths[name], [cast(arg, self.b.real) for arg in args], {})
            return apply(name, *args)
        return self.builtin(function, args, text)

    def builtin(self, function: Any, args: list[Any], text: str) -> Any:
        if function is len and isinstance(args[0], Span):
            return args[0].rows or args[0].width
        if function is language.finfo:
            return np.finfo(self.b.real)
        if function is language.prefetch:
            return None if self.b.in_lanes else self.b.prefetch(args[0].row(args[1]))
        if function is language.require:
            if self.b.in_lanes:
                raise CompileError("`require` cannot be inside a `lanes` loop")
            return self.b.require(*args)
        if function is language.local:
            if self.b.in_lanes or not isinstance(args[0], int) or not 0 < args[0] <= MAX_LOCAL:
                raise CompileError(f"`local` takes a constant size up to {MAX_LOCAL}, outside `lanes` loops")
            return self.b.local(args[0], self.b.real, args[0])
        if function in (len, abs, min, max, int, float, bool, math.isnan):
            if not any(isinstance(arg, Expr | Span) for arg in args):
                return function(*args)
            if function in (min, max):
                return functools.reduce(functools.partial(apply, function.__name__), self.mixed(*args))
            (value,) = map(self.number, args)
            if function in (int, float, bool):
                return cast(value, {int: INT, float: self.b.real, bool: BOOL}[function])
            if function is not len:
                return apply("abs", value) if function is abs else apply("ne", value, value)
        raise CompileError(f"`{text}` cannot be called here; mark a function of your own with @jit.helper")
