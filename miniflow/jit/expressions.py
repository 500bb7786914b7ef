"""Translates the expressions of a body. What is known at compile time stays a plain Python value."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from miniflow.core.errors import CompileError
from miniflow.jit import arithmetic, tree
from miniflow.jit.arithmetic import compute
from miniflow.jit.builder import Builder, Region
from miniflow.jit.function import Function
from miniflow.jit.language import only_in_a_body
from miniflow.jit.scratch import Bound, bound_of
from miniflow.jit.tree import BOOL, INT, ZERO, Buffer, Expr, apply, cast, is_float
from miniflow.jit.views import Element, UnwantedError, Window

# The tree's name for each of Python's operators, and the `operator` module's.
_OPERATORS: dict[type, tuple[str, str]] = {
    ast.Add: ("add", "add"),
    ast.Sub: ("sub", "sub"),
    ast.Mult: ("mul", "mul"),
    ast.Div: ("div", "truediv"),
    ast.FloorDiv: ("floordiv", "floordiv"),
    ast.Mod: ("mod", "mod"),
    ast.Pow: ("pow", "pow"),
    ast.BitAnd: ("and", "and_"),
    ast.BitOr: ("or", "or_"),
    ast.BitXor: ("xor", "xor"),
    ast.LShift: ("shl", "lshift"),
    ast.RShift: ("shr", "rshift"),
    ast.Lt: ("lt", "lt"),
    ast.LtE: ("le", "le"),
    ast.Gt: ("gt", "gt"),
    ast.GtE: ("ge", "ge"),
    ast.Eq: ("eq", "eq"),
    ast.NotEq: ("ne", "ne"),
}


@dataclass(frozen=True)
class Primitive:
    """For miniflow's own bodies: an op of the tree, or with `effects` an Intrinsic of one back end."""

    name: str
    effects: bool = False

    def __call__(self, *args: Any) -> Any:
        only_in_a_body()


@dataclass
class Translation:
    """What a body and its helpers share while they are translated."""

    builder: Builder
    item: Mapping[object, Expr]  # what `row()` and its like give
    sizes: dict[Expr, Bound]  # the integers that the size of scratch may depend on
    aliases: dict[Buffer, object]  # views of one tensor have the same value here
    scratch: dict[Buffer, Expr] = field(default_factory=dict)  # as `Body.scratch`
    touched: list[tuple[Element, bool]] = field(default_factory=list)  # in this `lanes` loop; True if written


def is_number(value: object) -> bool:
    return isinstance(value, Expr | int | float)


def _plain(value: Any) -> Any:
    """Known integers and NumPy numbers as Python's own, so that they fold."""
    if isinstance(value, Expr):
        return value.value if value.op == "const" and not is_float(value.dtype) else value
    return value.item() if isinstance(value, np.generic) else value


class ExpressionTranslator:
    def __init__(self, translation: Translation, function: Function) -> None:
        self.translation, self.b, self.function = translation, translation.builder, function
        self.line = function.first_line

    @property
    def line(self) -> int:
        return self._line

    @line.setter
    def line(self, line: int) -> None:
        self._line = line
        self.b.where = self.place

    @property
    def where(self) -> str:
        """`place` with its braces escaped, to start a message that is formatted later."""
        return self.place.replace("{", "{{").replace("}", "}}")

    @property
    def place(self) -> str:
        return f"{self.function.file}:{self.line}, in {self.function.name}"

    def name(self, name: str) -> Any:
        raise NotImplementedError

    def number(self, value: Any) -> Any:
        if not is_number(value):
            kind = "a view; index it" if isinstance(value, Window) else repr(value)
            raise CompileError(f"expected a number, but got {kind}")
        return value

    def truth(self, value: Any) -> Any:
        """A view counts as true, so that `if out:` tells a wanted output from None."""
        return _plain(cast(value, BOOL)) if isinstance(value, Expr) else bool(value)

    def value(self, node: ast.expr) -> Any:
        return _plain(self._value(node))

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.name(name)
            case ast.BinOp(left, op, right):
                return self.binary(op, self.value(left), self.value(right))
            case ast.Subscript(base, index):
                return self.subscript(self.present(base), self.value(index), base)
            case ast.Call(func, args, keywords):
                function, given = self.value(func), [self.value(arg) for arg in args]
                return self.call(function, given, {str(k.arg): self.value(k.value) for k in keywords}, node)
            case ast.Tuple(items):
                return tuple(map(self.value, items))
            case ast.Slice(lower, upper, step):
                return slice(*(bound and self.value(bound) for bound in (lower, upper, step)))
            case ast.Attribute(base, attribute):
                return self.attribute(self.present(base), attribute)
            case ast.UnaryOp(ast.USub(), operand):
                value = self.number(self.value(operand))
                return compute(self.b, "neg", value) if isinstance(value, Expr) else -value
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.binary(ast.Mult(), 1, self.number(self.value(operand)))
            case ast.UnaryOp(ast.Invert(), operand):
                return self.binary(ast.BitXor(), -1, self.value(operand))
            case ast.UnaryOp(ast.Not(), operand):
                value = self.truth(self.value(operand))
                return apply("not", value) if isinstance(value, Expr) else not value
            case ast.Compare(left, ops, comparators):
                return self.compare(self.value(left), ops, comparators)
            case ast.BoolOp(op, [first, *rest]):
                later = rest[0] if len(rest) == 1 else ast.BoolOp(op, rest)
                return self.either(isinstance(op, ast.Or), self.value(first), lambda: self.value(later))
            case ast.IfExp(test, then, otherwise):
                return self.choose(self.value(test), lambda: self.value(then), lambda: self.value(otherwise))
        raise CompileError(f"`{ast.unparse(node)}` is not in the kernel language")

    def present(self, node: ast.expr) -> Any:
        """The value of an expression that must not be None, as an unwanted output is."""
        if (value := self.value(node)) is None:
            raise UnwantedError(f"`{ast.unparse(node)}` is None here, so it has no size and no elements")
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Window) and not owner.transposed:
            if name == "row":
                return functools.partial(self.row_of, owner)
            if name == "T":
                return replace(owner, transposed=True)
            if name == "shape":
                return tuple(map(_plain, (owner.rows, *owner.row_shape) if owner.rows else owner.row_shape))
            if name == "dtype":
                return owner.buffer.dtype
            if name in ("width", "size"):
                return getattr(owner, name)
        if isinstance(owner, Window) and owner.transposed:
            raise CompileError("a transposed view can only be sliced, or given to `jit.dot`")
        if isinstance(owner, Expr | Window):
            raise CompileError(f"`.{name}` is not in the kernel language")
        return getattr(owner, name)

    def subscript(self, owner: Any, index: Any, base: ast.expr) -> Any:
        if isinstance(owner, tuple | list | dict):
            return owner[index]
        indices = index if isinstance(index, tuple) else (index,)
        if isinstance(owner, Window):
            if all(isinstance(part, slice) for part in indices):
                if owner.transposed:
                    indices = indices[1] if len(indices) > 1 else slice(None), indices[0]
                return self.sliced(owner, indices)
            if not (owner.role.sums or owner.transposed):
                return self.load(self.element(owner, index))
        raise CompileError(f"`{ast.unparse(base)}` cannot be read by index")

    def integer(self, value: Any, limit: Expr | None) -> Expr:
        index = self.b.typed(self.number(value))
        if index.dtype != INT or (index.constant or 0) < 0:
            raise CompileError("an index must be an integer, counted from 0")
        if limit:
            self.b.block.append(tree.InBounds(index, limit, self.where))
        return index

    def element(self, view: Window, index: Any) -> Element:
        if isinstance(index, tuple):
            if view.rows and index:
                view, index = view.row(self.integer(index[0], view.rows)), index[1:]
            if len(index) != 1:
                return self.element_by_axes(view, index)
            (index,) = index
        elif view.rows and view.width is not view.stride:
            at, width = self.b.let(self.integer(index, view.size)), apply("max", view.width, 1)
            return self.element(view, (apply("div", at, width), apply("rem", at, width)))
        at = self.integer(index, view.size)
        return Element(
            view.buffer, view.region.offset + at, None if view.rows else (view.top, view.left + at)
        )

    def element_by_axes(self, row: Window, indices: tuple[Any, ...]) -> Element:
        if len(shape := row.row_shape) != len(indices):
            counts = f"this has {len(shape)} and got {len(indices)}"
            raise CompileError(f"a row takes one index, or one for each of its axes, but {counts}")
        along, column = [*map(self.integer, indices, shape)], ZERO
        for index, size in zip(along, shape, strict=True):
            column = column * size + index
        return Element(row.buffer, row.region.offset + column, (row.top, column, *along))

    def load(self, element: Element) -> Expr:
        self.translation.touched.append((element, False))
        return self.b.load(Region(element.buffer, element.index, None, ZERO), 0)

    def row_of(self, view: Window, index: Any) -> Window:
        return view.row(self.b.let(self.integer(index, view.shape[0])))

    def item_of(self, view: Window, index: Expr) -> Window | Expr:
        """What iterating over a view gives: its rows, or the numbers of one row or of a single axis."""
        if view.rows and view.axes != ():
            return self.row_of(view, index)
        if view.role.sums:
            raise CompileError(f"a {view.role.__name__} cannot be read")
        return self.load(self.element(view, index))

    def sliced(self, view: Window, slices: tuple[slice, ...]) -> Window:
        """As in Python, a slice ends where the view does."""
        if len(slices) > (2 if view.rows else 1) or any(part.step is not None for part in slices):
            raise CompileError("a view takes a slice for each of its axes at most, without a step")

        def cut(part: slice, first: Expr, size: Expr) -> tuple[Expr, Expr]:
            if part.start is None and part.stop is None:
                return first, size
            start, stop = (self.integer(v, None) if v is not None else v for v in (part.start, part.stop))
            start, stop = start or ZERO, apply("min", stop, size) if stop else size
            self.b.block.append(tree.InBounds(start, cast(2**63 - 1, INT), self.where))
            count, sizes = self.b.let(apply("max", stop - start, 0)), self.translation.sizes
            if count.op != "const":
                sizes[count] = bound_of(size, sizes, self.b.definitions)
            return self.b.let(first + start), count

        if view.rows:
            top, rows = cut(slices[0], view.top, view.rows)
            view, slices = replace(view, top=top, rows=rows), slices[1:]
        for part in slices:
            left, width = cut(part, view.left, view.width)
            view = view if width is view.width else replace(view, left=left, width=width, axes=None)
        return view

    def binary(self, op: ast.AST, left: Any, right: Any) -> Any:
        known = not (isinstance(left, Expr) or isinstance(right, Expr))
        if isinstance(op, ast.Is | ast.IsNot):
            if not known and left is not None and right is not None:
                raise CompileError("`is` compares a number only with None")
            return (left is right) == isinstance(op, ast.Is)
        if isinstance(op, ast.In | ast.NotIn):
            if not known or (isinstance(right, tuple) and any(isinstance(item, Expr) for item in right)):
                raise CompileError("`in` works only on constants")
            return (left in right) == isinstance(op, ast.In)
        if type(op) not in _OPERATORS:
            raise CompileError(f"the operator {type(op).__name__} is not in the kernel language")
        name, in_python = _OPERATORS[type(op)]
        if not known:
            return arithmetic.binary(self.b, name, self.number(left), self.number(right), self.where)
        for operand in (left, right) if name in tree.COMPARISONS else ():
            if any(
                isinstance(v, Expr | Window) for v in (operand if isinstance(operand, tuple) else [operand])
            ):
                raise CompileError("views, and tuples of run-time numbers, cannot be compared")
        return arithmetic.fold(in_python, left, right)

    def compare(self, left: Any, ops: list[ast.cmpop], others: list[ast.expr]) -> Any:
        right = self.value(others[0])
        holds = _plain(self.binary(ops[0], left, right))
        return (
            self.either(False, holds, lambda: self.compare(right, ops[1:], others[1:])) if ops[1:] else holds
        )

    def either(self, is_or: bool, first: Any, later: Callable[[], Any]) -> Any:
        """`first or later`, or the same with `and`. As in Python, the result is one of the two."""
        # A bool that decides the result is known to be True for `or`, and False for `and`.
        kept = is_or if isinstance(first, Expr) and first.dtype == BOOL else first
        return self.choose(first, lambda: kept, later) if is_or else self.choose(first, later, lambda: kept)

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """A conditional expression. The branch not taken reads no memory, and cannot fail."""
        if not isinstance(condition := self.truth(condition), Expr):
            return then() if condition else otherwise()
        statement = tree.If(condition, [])
        with self.b.into(statement.then):
            first = self.number(then())
        with self.b.into(statement.otherwise):
            second = self.number(otherwise())
        chosen = compute(self.b, "select", first, second, condition=condition)
        if all(isinstance(inner, tree.Assign) for inner in statement.then + statement.otherwise):
            self.b.block += statement.then + statement.otherwise
            return chosen
        result = self.b.variable(replace(cast(0, chosen.dtype), narrow=chosen.narrow))
        statement.then.append(tree.Assign(result, chosen.args[1]))
        statement.otherwise.append(tree.Assign(result, chosen.args[2]))
        self.b.block.append(statement)
        return result

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any], node: ast.Call) -> Any:
        raise NotImplementedError
