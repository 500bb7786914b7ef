"""Translates the statements of a body into the tree, inlining helpers and folding constants."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from miniflow.core.errors import CompileError
from miniflow.jit import tree
from miniflow.jit.collisions import may_collide
from miniflow.jit.expressions import Translation
from miniflow.jit.function import Function
from miniflow.jit.iterables import Counted, iterated
from miniflow.jit.jumps import Return, Scope, joined_result
from miniflow.jit.tree import Expr
from miniflow.jit.variables import Path, VariableTranslator, names_in

MAX_CALL_DEPTH = 32


class Translator(VariableTranslator):
    """Translates one call of one function."""

    def __init__(self, translation: Translation, function: Function, depth: int = 0) -> None:
        super().__init__(translation, function)
        self.depth = depth
        self.scopes: list[Scope] = []  # that enclose the current statement, outermost first
        self.reachable = True  # whether any path leads here without a jump
        self.returns: list[Return] = []

    def run(self, arguments: Sequence[Any]) -> Any:
        self.open_scope(self.function.definition.body)
        for name, value in zip(self.function.signature.parameters, arguments, strict=True):
            self.assignments[name] += 1
            self.bind(name, value)
        self.scopes = [call := Scope(self.b)]
        with self.b.into(self.b.block):
            self.statements(self.function.definition.body)
            if self.reachable:
                self.returns.append(Return(self.b.block, None, self.place))
        return joined_result(self.b, call, self.returns)

    def call_helper(self, function: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.depth > MAX_CALL_DEPTH:
            raise CompileError("helpers are inlined, so they cannot be recursive")
        bound = function.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        try:
            result = type(self)(self.translation, function, self.depth + 1).run([*bound.arguments.values()])
        except CompileError as error:
            if not self.depth:  # the fault may lie in the arguments, and the helper in a library
                error.args = (*error.args, f"(called from {self.place})")
            raise
        self.b.where = self.place
        return result

    def statements(self, nodes: Sequence[ast.stmt]) -> None:
        scope = self.scopes[-1]
        jumps = scope.jumps
        for node in nodes:
            if not self.reachable:
                return
            jumps = scope.guard_rest(jumps)
            self.line = node.lineno
            try:
                self.statement(node)
            except CompileError as error:
                raise error.at(self.place) from None
            except (TypeError, ValueError, ArithmeticError, AttributeError, LookupError) as error:
                raise CompileError(error).at(self.place) from error

    def nested(self, nodes: Sequence[ast.stmt]) -> list[Path]:
        """Translate statements that may not run. Returns the path through them, unless they always jump."""
        # A name that is assigned here and read elsewhere must be mutable, so it counts as assigned twice.
        inside, certain = self.count(nodes, ast.Load), self.certain
        self.assignments.update(
            name for name in self.count(nodes, ast.Store) if self.reads[name] > inside[name]
        )
        self.nesting, self.certain = self.nesting + 1, set(certain)
        self.statements(nodes)
        paths = [self.path()] if self.reachable else []
        self.nesting, self.certain, self.reachable = self.nesting - 1, certain & self.certain, True
        return paths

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
            case ast.For(target, iterable, body, []):
                self.for_loop(target, iterated(self, iterable), body)
            case ast.While(test, body, []):
                self.while_loop(test, body)
            case ast.Continue():
                self.jump("continue", len(self.scopes) - 1)
            case ast.Break():
                self.jump("break", len(self.scopes) - 2)
            case ast.Return(value):
                result = value and self.frozen(self.value(value))
                self.returns.append(Return(self.b.block, result, self.place))
                self.jump("return", 0)
            case ast.For() | ast.While():
                raise CompileError("the `else` of a loop is not in the kernel language")
            case _:
                raise CompileError(f"`{ast.unparse(node).splitlines()[0]}` is not in the kernel language")

    def jump(self, word: str, depth: int) -> None:
        """Leave the scope at this depth, and all within it."""
        left = self.scopes[depth:]
        if any(scope.parallel for scope in left):
            raise CompileError(
                f"`{word}` cannot leave a `lanes` loop, whose iterations run at once; use `range`"
            )
        if depth or self.b.block is not left[0].block:
            left[0].paths.append(self.path())
            for scope in left:
                scope.leave()
        self.reachable = False

    @contextmanager
    def scope(self, parallel: bool = False) -> Iterator[Scope]:
        self.scopes.append(Scope(self.b, parallel))
        yield self.scopes[-1]
        self.scopes.pop()

    def branch(self, condition: Any, then: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        if not isinstance(condition, Expr):
            self.statements(then if condition else otherwise)
            return
        with self.b.when(condition) as statement:
            paths = self.nested(then)
        with self.b.into(statement.otherwise):
            paths += self.nested(otherwise)
        self.join(paths)
        self.reachable = bool(paths)

    def while_loop(self, test: ast.expr, body: list[ast.stmt]) -> None:
        self.forget(*self.loop_variables(body))
        block, line = self.b.block, self.line
        with self.scope() as whole, self.b.repeat(lambda: self.truth(self.value(test))), self.scope():
            self.nested(body)
        self.line, loop = line, block[-1]
        assert isinstance(loop, tree.While)
        if loop.condition.constant:  # only a `break` leads on from `while True`
            self.join(whole.paths)
            self.reachable = bool(whole.paths)
        whole.guard_loop(loop)

    def for_loop(self, target: ast.expr, items: Counted | tuple[Any, ...], body: list[ast.stmt]) -> None:
        if isinstance(items, tuple):
            self.unrolled(target, items, body)
            return
        self.forget(*names_in(target), *self.loop_variables(body))
        if items.parallel:
            self.lanes(target, items, body)
        else:
            block = self.b.block
            with (
                self.scope() as whole,
                self.b.loop(items.start, items.stop, items.step, items.independent) as i,
                self.scope(),
            ):
                self.bind_item(target, items.at(i))
                self.nested(body)
            assert isinstance(block[-1], tree.For)
            whole.guard_loop(block[-1])
        self.forget(*names_in(target))

    def unrolled(self, target: ast.expr, items: tuple[Any, ...], body: list[ast.stmt]) -> None:
        self.assignments.update(set(self.count(body, ast.Store)))
        may_skip = _skips(body)
        self.nesting += may_skip
        with self.resumed() as whole:
            jumps = 0
            for item in self.frozen(items):
                if self.reachable:
                    jumps = whole.guard_rest(jumps)
                    with self.resumed():
                        self.bind_item(target, item)
                        self.statements(body)
        if self.nesting:
            self.forget(*names_in(target))
        self.nesting -= may_skip

    @contextmanager
    def resumed(self) -> Iterator[Scope]:
        """A scope for an unrolled loop or one of its iterations. The jumps that leave it land at its end."""
        with self.scope() as scope:
            yield scope
        if scope.paths:
            self.join(scope.paths + [self.path()] * self.reachable)
            self.b.block, self.reachable = scope.block, True

    def lanes(self, target: ast.expr, items: Counted, body: list[ast.stmt]) -> None:
        outer = (
            dict(self.names),
            dict(self.flags),
            set(self.certain),
            self.assignments,
            self.reads,
            self.start,
        )
        shared, line = self.translation, self.line
        with self.scope(parallel=True), self.b.lanes_loop(items.start, items.stop) as loop, self.scope():
            shared.touched = []
            self.bind_item(target, items.at(tree.ramp(loop.var)))
            self.nesting += 1
            self.open_scope(body)
            self.statements(body)
            self.nesting, self.reachable = self.nesting - 1, True
        self.names, self.flags, self.certain, self.assignments, self.reads, self.start = outer
        self.line, reductions = line, loop.reductions
        for statement in tree.walk(loop.body) if reductions else ():
            reduces = isinstance(statement, tree.Reduce)
            if isinstance(statement, tree.Reduce) and reductions[statement.var] != statement.op:
                raise CompileError("a `lanes` loop can reduce a variable in only one way")
            if any(part in reductions for part in tree.parts_of(*tree.expressions_in(statement)[reduces:])):
                raise CompileError("a variable that a `lanes` loop reduces can be read only after the loop")
        loop.serial = may_collide(loop, shared.touched, self.b.definitions, shared.aliases)


def _skips(body: Sequence[ast.stmt]) -> bool:
    """Whether a loop's body has a `break` or a `continue` of its own."""
    return any(
        isinstance(node, ast.Break | ast.Continue)
        or (isinstance(node, ast.If) and _skips(node.body + node.orelse))
        for node in body
    )
