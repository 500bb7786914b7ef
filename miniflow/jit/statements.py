"""Translates the statements of a body into the tree, inlining helpers and folding constants."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Sequence
from typing import Any

from miniflow.core.errors import CompileError
from miniflow.jit import language, tree
from miniflow.jit.builder import Region
from miniflow.jit.collisions import may_collide
from miniflow.jit.expressions import ExpressionTranslator, Translation, is_number
from miniflow.jit.function import Function
from miniflow.jit.tree import BOOL, ZERO, Expr, cast, common_dtype, is_float
from miniflow.jit.views import Element, Window

MAX_CALL_DEPTH = 32


class Translator(ExpressionTranslator):
    """Translates one call of one function.

    A name that is assigned once stands for its value, so constants fold. Any other is a mutable variable.
    """

    def __init__(self, translation: Translation, function: Function, depth: int = 0) -> None:
        super().__init__(translation, function)
        self.depth = depth
        self.names: dict[str, Any] = {}
        self.certain: set[str] = set()  # the names that have a value on every path to here
        self.flags: dict[str, Expr] = {}  # for the others: whether they have one
        self.nesting = 0  # how many run-time branches and loops enclose the current statement
        self.returned = False
        self.result: Any = None

    def run(self, arguments: Sequence[Any]) -> Any:
        self.open_scope(self.function.definition.body)
        for name, value in zip(self.function.signature.parameters, arguments, strict=True):
            self.assignments[name] += 1
            self.bind(name, value)
        self.statements(self.function.definition.body)
        return self.result

    def open_scope(self, nodes: Sequence[ast.stmt]) -> None:
        """A function's names end with it, and so do those of a `lanes` loop."""
        self.assignments, self.reads = self.count(nodes, ast.Store), self.count(nodes, ast.Load)
        self.assignments.subtract(self.loop_variables(nodes))
        self.start = self.b.block, len(self.b.block), self.nesting

    def count(self, nodes: Sequence[ast.stmt], use: type[ast.expr_context]) -> Counter[str]:
        mentions = self.function.mentions
        return Counter(name.id for node in nodes for name in mentions[node] if isinstance(name.ctx, use))

    def loop_variables(self, nodes: Sequence[ast.stmt]) -> list[str]:
        found = []
        for node in nodes:
            if isinstance(node, ast.For) and isinstance(node.target, ast.Name):
                found.append(node.target.id)
            if isinstance(node, ast.For | ast.While | ast.If):
                found += self.loop_variables(node.body + node.orelse)
        return found

    def name(self, name: str) -> Any:
        if name in self.names:
            if name not in self.certain:
                self.b.require(self.flags[name], f"{self.where}: {name!r} is read before it has a value")
            return self.names[name]
        if name in self.function.function.__code__.co_varnames:
            raise CompileError(
                f"{name!r} has no value here; a loop's variable and names set in `lanes` end with it"
            )
        try:
            return self.function.lookup(name)
        except KeyError:
            raise CompileError(f"name {name!r} is not defined") from None

    def call_helper(self, function: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.depth > MAX_CALL_DEPTH:
            raise CompileError("helpers are inlined, so they cannot be recursive")
        bound = function.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return type(self)(self.translation, function, self.depth + 1).run(list(bound.arguments.values()))

    def statements(self, nodes: Sequence[ast.stmt]) -> None:
        for node in nodes:
            if self.returned:
                return
            self.line = node.lineno
            try:
                self.statement(node)
            except CompileError as error:
                raise error.at(self.place) from None
            except (TypeError, ValueError, ArithmeticError, AttributeError, LookupError) as error:
                raise CompileError(error).at(self.place) from error

    def nested(self, nodes: Sequence[ast.stmt]) -> set[str]:
        """Translate statements that may not run. Returns the names that are certain if they do."""
        inside, certain = self.count(nodes, ast.Load), self.certain
        self.assignments.update(
            name for name in self.count(nodes, ast.Store) if self.reads[name] > inside[name]
        )
        self.nesting, self.certain = self.nesting + 1, set(certain)
        self.statements(nodes)
        self.nesting, self.certain, after = self.nesting - 1, certain & self.certain, self.certain
        return after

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
                self.update(target, op, value)
            case ast.If(test, body, orelse):
                self.branch(self.truth(self.value(test)), body, orelse)
            case ast.For(ast.Name(name), iterable, body, []):
                self.loop(name, iterable, body)
            case ast.While(test, body, []):
                self.forget(*self.loop_variables(body))
                with self.b.repeat(lambda: self.truth(self.value(test))):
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
        if name not in self.certain:
            self.certain.add(name)
            block, start, nesting = self.start
            if self.nesting > nesting and name not in self.flags:
                self.flags[name] = self.b.var(BOOL, self.b.in_lanes, mutable=True)
                block.insert(start, tree.Assign(self.flags[name], cast(False, BOOL)))
            if name in self.flags:
                self.b.assign(self.flags[name], True)

    def forget(self, *names: str) -> None:
        for name in names:
            self.names.pop(name, None)
            self.flags.pop(name, None)
            self.certain.discard(name)

    def fitting(self, name: str, var: Expr, value: Any) -> Any:
        typed = self.b.typed(self.number(value))
        if not is_float(var.dtype) and common_dtype(var, typed) != var.dtype:
            hint = "start it from 0.0" if is_float(typed.dtype) else "start it from 0"
            raise CompileError(f"{name!r} is {var.dtype}, so it cannot take a {typed.dtype} value; {hint}")
        return value

    def reduce(self, name: str, op: str, value: Any) -> None:
        if (var := self.name(name)).dtype == BOOL:
            raise CompileError(f"all lanes share {name!r}, so it must be a number")
        self.b.reduce(var, op, self.fitting(name, var, value))

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.bind(name, value)
            case ast.Tuple(targets):
                for part, item in zip(targets, self.frozen(tuple(value)), strict=True):
                    self.assign(part, item)
            case ast.Subscript(base, index):
                if view := self.writable(base):
                    if view.role.sums:
                        raise CompileError(
                            f"`{ast.unparse(base)}` is a {view.role.__name__}, which takes only `+=`"
                        )
                    self.store(self.element(view, self.value(index)), value)
            case _:
                raise CompileError(f"cannot assign to `{ast.unparse(target)}`")

    def update(self, target: ast.expr, op: ast.operator, term: ast.expr) -> None:
        additive = isinstance(op, ast.Add | ast.Sub)
        if isinstance(target, ast.Name) and self.is_shared(target.id) and additive:
            value = self.value(term)
            self.reduce(target.id, "add", self.binary(op, 0, value) if isinstance(op, ast.Sub) else value)
        elif not isinstance(target, ast.Subscript):
            self.assign(target, self.binary(op, self.value(target), self.value(term)))
        elif view := self.writable(target.value):
            if view.role.sums and not additive:
                raise CompileError(f"a {view.role.__name__} takes only `+=`")
            element = self.element(view, self.frozen(self.value(target.slice)))
            self.store(element, self.binary(op, self.load(element), self.value(term)))
        else:
            self.value(term)

    def store(self, element: Element, value: Any) -> None:
        if self.b.in_lanes and not element.index.varying:
            raise CompileError(
                "all lanes would write this one element; gather in a variable and write after the loop"
            )
        self.translation.touched.append((element, True))
        self.b.store(Region(element.buffer, element.index, None, ZERO), 0, self.number(value))

    def writable(self, node: ast.expr) -> Window | None:
        """The view to write to; None for an output that nobody wants."""
        view = self.value(node)
        if view is not None and not (isinstance(view, Window) and view.role.writes and not view.transposed):
            raise CompileError(f"`{ast.unparse(node)}` cannot be written; annotate an output with Out")
        return view

    def branch(self, condition: Any, then: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        if not isinstance(condition, Expr):
            self.statements(then if condition else otherwise)
            return
        with self.b.when(condition) as statement:
            after_then = self.nested(then)
        with self.b.into(statement.otherwise):
            self.certain = after_then & self.nested(otherwise)

    def loop(self, name: str, iterable: ast.expr, body: list[ast.stmt]) -> None:
        kind = self.value(iterable.func) if isinstance(iterable, ast.Call) else None
        if not isinstance(iterable, ast.Call) or kind not in (range, language.lanes):
            self.unrolled(name, self.value(iterable), body)
            return
        bounds = [self.number(self.value(argument)) for argument in iterable.args]
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if not isinstance(step, int) or not step or (kind is not range and step != 1):
            raise CompileError("the step of `range` must be a constant, and `lanes` takes none")
        self.forget(name, *self.loop_variables(body))
        self.certain.add(name)
        if kind is range:
            with self.b.loop(start, stop, step) as self.names[name]:
                self.nested(body)
        else:
            self.lanes(name, start, stop, body)
        self.forget(name)

    def unrolled(self, name: str, items: Any, body: list[ast.stmt]) -> None:
        if not isinstance(items, tuple | list):
            raise CompileError("a `for` runs over `lanes(...)`, `range(...)` or a tuple of constants")
        self.assignments.update(set(self.count(body, ast.Store)))
        for item in self.frozen(tuple(items)):
            self.forget(name)
            self.names[name] = item
            self.certain.add(name)
            self.statements(body)
        if self.nesting:
            self.forget(name)

    def lanes(self, name: str, start: Any, stop: Any, body: list[ast.stmt]) -> None:
        outer = (
            dict(self.names),
            dict(self.flags),
            set(self.certain),
            self.assignments,
            self.reads,
            self.start,
        )
        shared, line = self.translation, self.line
        with self.b.lanes_loop(start, stop) as loop:
            self.names[name], shared.touched = tree.ramp(loop.var), []
            self.nesting += 1
            self.open_scope(body)
            self.statements(body)
            self.nesting -= 1
        self.names, self.flags, self.certain, self.assignments, self.reads, self.start = outer
        self.line, reductions = line, loop.reductions
        for statement in tree.walk(loop.body) if reductions else ():
            reduces = isinstance(statement, tree.Reduce)
            if isinstance(statement, tree.Reduce) and reductions[statement.var] != statement.op:
                raise CompileError("a `lanes` loop can reduce a variable in only one way")
            if any(part in reductions for part in tree.parts_of(*tree.expressions_in(statement)[reduces:])):
                raise CompileError("a variable that a `lanes` loop reduces can be read only after the loop")
        loop.serial = may_collide(loop, shared.touched, self.b.definitions, shared.aliases)
