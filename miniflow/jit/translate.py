"""Translates the statements of a body into the tree, inlining helpers and folding constants."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from miniflow.core.errors import CompileError
from miniflow.jit import language
from miniflow.jit.body import Function
from miniflow.jit.builder import Builder, Span
from miniflow.jit.expressions import ExpressionTranslator, is_number
from miniflow.jit.tree import BOOL, Expr, common_dtype, is_float

MAX_CALL_DEPTH = 32


def inline(
    builder: Builder, function: Function, arguments: Sequence[Any], item: Mapping[object, Expr]
) -> Any:
    """Emit a call of `function`, and return its result. `item` answers `row()` and its like."""
    return Translator(builder, function, item, 0).run(arguments)


def _assignments(statements: Sequence[ast.stmt]) -> Counter[str]:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    counts = Counter(
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    )
    counts.subtract(
        node.target.id for node in nodes if isinstance(node, ast.For) and isinstance(node.target, ast.Name)
    )
    return counts


class Translator(ExpressionTranslator):
    def __init__(self, builder: Builder, function: Function, item: Mapping[object, Expr], depth: int) -> None:
        super().__init__(builder, function, item)
        self.depth = depth
        self.nesting = 0  # how many run-time branches and loops enclose the current statement
        self.assignments = _assignments(function.definition.body)
        self.returned = False
        self.result: Any = None

    def run(self, arguments: Sequence[Any]) -> Any:
        for name, value in zip(self.function.signature.parameters, arguments, strict=True):
            self.assignments[name] += 1
            self.bind(name, value)
        self.statements(self.function.definition.body)
        return self.result

    def call_helper(self, function: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.depth > MAX_CALL_DEPTH:
            raise CompileError("helpers are inlined, so they cannot be recursive")
        bound = function.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return Translator(self.b, function, self.item, self.depth + 1).run(list(bound.arguments.values()))

    def statements(self, nodes: Sequence[ast.stmt]) -> None:
        for node in nodes:
            if self.returned:
                return
            self.line = node.lineno
            try:
                self.statement(node)
            except CompileError as error:
                raise error.at(self.where) from None
            except (TypeError, ValueError, ArithmeticError, AttributeError, LookupError) as error:
                raise CompileError(error).at(self.where) from error

    def nested(self, nodes: Sequence[ast.stmt]) -> None:
        self.nesting += 1
        self.statements(nodes)
        self.nesting -= 1

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass():
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([ast.Name(name)], ast.Call(func, [ast.Name(first), term], [])) if (
                name == first and self.is_shared(name) and self.value(func) in (min, max)
            ):
                self.reduce(name, self.value(func).__name__, self.value(term))
            case ast.Assign(targets, value):
                result = self.frozen(self.value(value)) if len(targets) > 1 else self.value(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, _, value) if value:
                self.assign(target, self.value(value))
            case ast.AugAssign(target, op, value):
                self.update(target, op, self.value(value))
            case ast.If(test, body, orelse):
                self.branch(self.value(test), body, orelse)
            case ast.For(ast.Name(name), iterable, body, []):
                self.loop(name, iterable, body)
            case ast.While(test, body, []):
                with self.b.repeat(lambda: self.value(test)):
                    self.nested(body)
            case ast.Return(value):
                if self.nesting:
                    raise CompileError(
                        "`return` cannot be inside a loop or a run-time `if`; assign a variable"
                    )
                self.returned, self.result = True, value and self.frozen(self.value(value))
            case _:
                raise CompileError(f"`{ast.unparse(node).splitlines()[0]}` is not in the kernel language")

    def frozen(self, value: Any) -> Any:
        """The value as it is now, whatever is assigned later."""
        if isinstance(value, tuple):
            return tuple(map(self.frozen, value))
        return self.b.let(value) if isinstance(value, Expr) else value

    def is_shared(self, name: str) -> bool:
        """Whether this is a variable from outside the `lanes` loop that we are in."""
        known = self.names.get(name)
        return self.b.in_lanes and isinstance(known, Expr) and known.mutable and not known.varying

    def bind(self, name: str, value: Any) -> None:
        known = self.names.get(name)
        if self.is_shared(name):
            raise CompileError(
                f"all lanes share {name!r}: change it only by `+=`, `{name} = max({name}, ...)` or `min`"
            )
        if isinstance(known, Expr) and known.mutable:
            self.b.assign(known, self.fitting(name, known, value))
        elif name in self.names and self.nesting:
            raise CompileError(f"{name!r} cannot be assigned again inside a loop or a run-time `if`")
        elif self.assignments[name] > 1 and is_number(value):
            self.names[name] = self.b.variable(value)
        else:
            self.names[name] = self.frozen(value)

    def fitting(self, name: str, var: Expr, value: Any) -> Expr:
        typed = self.b.typed(self.number(value))
        if not is_float(var.dtype) and common_dtype(var, typed) != var.dtype:
            hint = "start it from 0.0" if is_float(typed.dtype) else "start it from 0"
            raise CompileError(f"{name!r} is {var.dtype}, so it cannot take a {typed.dtype} value; {hint}")
        return typed

    def reduce(self, name: str, op: str, value: Any) -> None:
        if self.names[name].dtype == BOOL:
            raise CompileError(f"all lanes share {name!r}, so it must be a number")
        self.b.reduce(self.names[name], op, self.fitting(name, self.names[name], value))

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.bind(name, value)
            case ast.Tuple(targets):
                for part, item in zip(targets, self.frozen(tuple(value)), strict=True):
                    self.assign(part, item)
            case ast.Subscript(base, index):
                if span := self.writable(base):
                    if span.role.sums:
                        raise CompileError(
                            f"`{ast.unparse(base)}` is a {span.role.__name__}, which takes only `+=`"
                        )
                    self.b.store(span, self.index(span, index), self.number(value))
            case _:
                raise CompileError(f"cannot assign to `{ast.unparse(target)}`")

    def update(self, target: ast.expr, op: ast.operator, value: Any) -> None:
        additive = isinstance(op, ast.Add | ast.Sub)
        if isinstance(target, ast.Name) and self.is_shared(target.id) and additive:
            self.reduce(target.id, "add", self.binary(op, 0, value) if isinstance(op, ast.Sub) else value)
        elif not isinstance(target, ast.Subscript):
            self.assign(target, self.binary(op, self.value(target), value))
        elif span := self.writable(target.value):
            if span.role.sums and not additive:
                raise CompileError(f"a {span.role.__name__} takes only `+=`")
            index = self.b.let(self.index(span, target.slice))
            self.b.store(span, index, self.binary(op, self.b.load(span, index), value))

    def writable(self, node: ast.expr) -> Span | None:
        """The view to write to; None for an output that nobody wants."""
        span = self.value(node)
        if span is not None and not (isinstance(span, Span) and span.role.writes):
            raise CompileError(f"`{ast.unparse(node)}` cannot be written; annotate an output with Out")
        return span

    def branch(self, condition: Any, then: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        if not isinstance(condition, Expr):
            self.statements(then if condition else otherwise)
            return
        with self.b.when(condition) as statement:
            self.nested(then)
        with self.b.into(statement.otherwise):
            self.nested(otherwise)

    def loop(self, name: str, iterable: ast.expr, body: list[ast.stmt]) -> None:
        kind = self.value(iterable.func) if isinstance(iterable, ast.Call) else None
        if not isinstance(iterable, ast.Call) or kind not in (range, language.lanes):
            items = self.value(iterable)
            if not isinstance(items, tuple | list):
                raise CompileError("a `for` runs over `lanes(...)`, `range(...)` or a tuple of constants")
            self.assignments.update({inner: 1 for inner, count in _assignments(body).items() if count})
            for self.names[name] in items:
                self.statements(body)
            return
        bounds = [self.number(self.value(argument)) for argument in iterable.args]
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if not isinstance(step, int) or not step or (kind is not range and step != 1):
            raise CompileError("the step of `range` must be a constant, and `lanes` takes none")
        if kind is range:
            with self.b.loop(start, stop, step) as self.names[name]:
                self.nested(body)
            del self.names[name]
            return
        # Names first assigned in a `lanes` loop belong to each lane, and end with the loop.
        names, assignments = self.names.copy(), self.assignments
        self.assignments = _assignments(body)
        with self.b.lanes(start, stop) as self.names[name]:
            self.nested(body)
        self.names, self.assignments = names, assignments
