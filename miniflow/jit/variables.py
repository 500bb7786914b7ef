"""Translates assignments, and keeps track of what each name of a body stands for."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from miniflow.core.errors import CompileError
from miniflow.jit import tree
from miniflow.jit.builder import Region
from miniflow.jit.calls import CallTranslator
from miniflow.jit.expressions import Translation, is_number
from miniflow.jit.function import Function
from miniflow.jit.tree import BOOL, ZERO, Expr, cast, common_dtype, is_float
from miniflow.jit.views import Element, Window

Path: TypeAlias = dict[str, Any]  # the names that surely have a value at the end of one control-flow path


def names_in(target: ast.expr) -> list[str]:
    return [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]


class VariableTranslator(CallTranslator):
    """A name that is assigned once stands for its value, so constants fold. Any other is mutable."""

    def __init__(self, translation: Translation, function: Function) -> None:
        super().__init__(translation, function)
        self.names: dict[str, Any] = {}
        self.certain: set[str] = set()  # the names that have a value on every path to here
        self.flags: dict[str, Expr] = {}  # for the others: whether they have one
        self.nesting = 0  # how many run-time branches and loops enclose the current statement

    def open_scope(self, nodes: Sequence[ast.stmt]) -> None:
        """Start a function or a `lanes` loop, whose names end with it. Counts how often each is used."""
        self.assignments, self.reads = self.count(nodes, ast.Store), self.count(nodes, ast.Load)
        self.assignments.subtract(self.loop_variables(nodes))
        self.start = self.b.block, len(self.b.block), self.nesting

    def count(self, nodes: Sequence[ast.stmt], use: type[ast.expr_context]) -> Counter[str]:
        mentions = self.function.mentions
        return Counter(name.id for node in nodes for name in mentions[node] if isinstance(name.ctx, use))

    def loop_variables(self, nodes: Sequence[ast.stmt]) -> list[str]:
        found = []
        for node in nodes:
            if isinstance(node, ast.For):
                found += names_in(node.target)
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

    def bind_item(self, target: ast.expr, item: Any) -> None:
        """Give a loop's variables their values for one iteration."""
        if isinstance(target, ast.Tuple):
            for part, value in zip(target.elts, item, strict=True):
                self.bind_item(part, value)
        elif isinstance(target, ast.Name):
            self.forget(target.id)
            self.names[target.id] = self.frozen(item)
            self.certain.add(target.id)
        else:
            raise CompileError(f"a loop cannot assign to `{ast.unparse(target)}`")

    def path(self) -> Path:
        return {name: self.names[name] for name in self.certain}

    def join(self, paths: Sequence[Path]) -> None:
        """Where these paths meet, a name is certain if all of them gave it the value that it has now."""
        self.certain = {
            name for name, value in self.names.items() if all(name in p and p[name] is value for p in paths)
        }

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
            case ast.Name("_") if not self.count([self.function.definition], ast.Load)["_"]:
                pass  # a placeholder, which may take values of any kind in turn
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
