"""Converts a body's tree to SSA form."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from miniflow.jit import tree
from miniflow.jit.body import Body
from miniflow.jit.builder import Builder
from miniflow.jit.derive.ssa import (
    Access,
    Branch,
    Carry,
    Loop,
    Path,
    Product,
    Read,
    Steps,
    Write,
    flows,
    loops_in,
    refusal,
)
from miniflow.jit.tree import INT, Buffer, Expr, apply, cast, is_float, select


class Form:
    """A body in SSA form: its `steps`, and what is known of their variables and accesses.

    Each float operation gets a step of its own. Integer and boolean expressions stay nested, and equal ones
    are the same object. `equal` pairs a size with another that has the same value.
    """

    def __init__(self, body: Body, b: Builder, equal: Iterable[tuple[Expr, Expr]]) -> None:
        self.body, self.b = body, b
        # `_follow_winner` adds statements: to the loops of this copy, and before them, by the loop's id.
        self.block = tree.copied(body.block, lambda _, copy: [copy])
        self.before: dict[int, tree.Block] = defaultdict(list)
        self.definitions: dict[Expr, Expr] = {}
        self.homes: dict[Expr, Path] = {}  # where each variable gets its value
        self.accesses: list[Access] = []  # in program order
        self.steps: Steps = []
        self._path: Path = ()
        self._values = dict(equal)  # of the tree's variables
        self._known: dict[Any, Expr] = {}  # available values: by expression, or by (buffer, index)
        self._interned: dict[object, Expr] = {}
        self._escaping = tree.escaping(self.block)
        self._assigned = set(_assigned_in(self.block))
        self._sums = {p.buffer for p in body.parameters if hasattr(p, "role") and p.role.sums}  # type: ignore[union-attr]
        self._convert(self.block)
        self.results = [self.value(r) if isinstance(r, Expr) else None for r in body.results]

    def sources(self, expr: Expr) -> set[Expr]:
        """The variables that an expression depends on, other than through a definition."""
        seen: set[Expr] = set()
        pending = [expr]
        while pending:
            if (part := pending.pop()) not in seen:
                seen.add(part)
                pending += [self.definitions[part]] if part in self.definitions else part.args
        return {part for part in seen if part.op == "var" and part not in self.definitions}

    def is_inside(self, var: Expr, loop: Loop) -> bool:
        return loop in self.homes.get(var, ())

    @property
    def _lanes(self) -> Loop | None:
        return next((loop for loop in loops_in(self._path) if loop.lanes), None)

    def _var(self, dtype: str, varying: bool | None = None) -> Expr:
        var = self.b.var(dtype, bool(self.body.in_lanes or self._lanes) if varying is None else varying)
        self.homes[var] = self._path
        return var

    def value(self, expr: Expr) -> Expr:
        if expr.op == "var":  # the body has checked that it uses no variable before it is assigned
            return self._values.get(expr) or (cast(0, expr.dtype) if expr in self._assigned else expr)
        args = map(self.value, expr.args)
        return self._operation(expr.op, expr.dtype, *args, value=expr.value, in_power=expr.in_power)

    def _operation(self, op: str, dtype: str, *args: Expr, value: Any = None, in_power: bool = False) -> Expr:
        if op == "div" and args[0].constant == 1 and (exponent := self._one_plus_exp(args[1])):
            op, args = "logistic", (exponent,)  # as one operation, its slope follows from its result
        new = Expr(
            op, args, dtype, op == "ramp" or any(arg.varying for arg in args), value, in_power=in_power
        )
        expr = self._interned.setdefault((op, dtype, repr(value), in_power, *args), new)
        return self._let(expr) if is_float(dtype) else expr

    def _one_plus_exp(self, var: Expr) -> Expr | None:
        """The x, if this is `1 + exp(x)`."""
        total = self.definitions.get(var, var)
        for one, other in (total.args, total.args[::-1]) if total.op == "add" else ():
            if one.constant == 1 and (power := self.definitions.get(other, other)).op == "exp":
                return power.args[0]
        return None

    def _let(self, expr: Expr) -> Expr:
        if not expr.args or expr.op == "ramp":
            return expr
        if expr not in self._known:
            var = self._known[expr] = self._var(expr.dtype, expr.varying)
            self.definitions[var] = expr
            self.steps.append(tree.Assign(var, expr))
        return self._known[expr]

    def _convert(self, block: tree.Block) -> None:
        for statement in block:
            match statement:
                case tree.Assign(var, value):
                    self._values[var] = self._let(self.value(value))
                case tree.Reduce(var, op, value):
                    before, term = self._values[var], self.value(value)
                    is_first = before.constant == tree.identity(op, var.dtype).value
                    self._values[var] = term if is_first else self._operation(op, var.dtype, before, term)
                case tree.Load(var, buffer, index):
                    self._values[var] = self._read(statement, buffer, self.value(index))
                case tree.Store(buffer, index, value):
                    self._write(statement, buffer, self.value(index), self.value(value))
                case tree.Dot():
                    self._product(statement)
                case tree.If():
                    self._branch(statement)
                case tree.For() | tree.Lanes() | tree.While():
                    self._loop(statement)
                case tree.Intrinsic(_, name) if name != "print":
                    raise refusal(self.body.where, f"`{name}` has effects", "Move it to another launch")

    def _read(self, load: tree.Load, buffer: Buffer, index: Expr) -> Expr:
        if buffer in self._sums:  # it is read only in order to add to it
            return cast(0, load.var.dtype)
        if (buffer, index) not in self._known:
            var = self._known[buffer, index] = self._var(load.var.dtype, index.varying)
            self.steps.append(read := Read(buffer, index, self._path, load, var=var))
            self.accesses.append(read)
        return self._known[buffer, index]

    def _write(self, store: tree.Store, buffer: Buffer, index: Expr, value: Expr) -> None:
        write = Write(buffer, index, self._path, store, value=value, adds=buffer in self._sums)
        total, before = self.definitions.get(value, value), self._known.get((buffer, index))
        if before and before.op == "var" and total.op == "add" and total.args[0] is before:
            write.value, write.adds = total.args[1], True
        self._forget([buffer])
        if is_float(buffer.dtype):
            self._known[buffer, index] = value
        self.steps.append(write)
        self.accesses.append(write)

    def _forget(self, buffers: Iterable[Buffer]) -> None:
        changed = set(buffers)
        self._known = {k: v for k, v in self._known.items() if isinstance(k, Expr) or k[0] not in changed}

    def _product(self, dot: tree.Dot) -> None:
        rows, columns, depth, adds = map(self.value, (dot.rows, dot.columns, dot.depth, dot.adds))
        a, b, out = (
            replace(tile, index=self.value(tile.index), stride=self.value(tile.stride))
            for tile in (dot.a, dot.b, dot.out)
        )

        def place(tile: tree.Tile, *shape: Expr) -> tuple[Any, ...]:
            height, width = shape[::-1] if tile.transposed else shape
            return tile.buffer, tile.index, self._path, dot, ((tile.stride, height), (cast(1, INT), width))

        product = Product(
            tree.Dot(a, b, out, rows, columns, depth, adds),
            Read(*place(a, rows, depth)),
            Read(*place(b, depth, columns)),
            Write(*place(out, rows, columns), adds=adds.constant is True),
        )
        if adds.op != "const":  # it may add, or overwrite, so it counts as both
            self.accesses.append(replace(product.out, adds=True))
        self._forget([out.buffer])
        self.steps.append(product)
        self.accesses += product.a, product.b, product.out

    def _region(self, region: Any, steps: Steps, convert: Callable[[], None]) -> dict[Expr, Expr]:
        """Convert an arm or a loop's body. Returns the variables' values at its end."""
        outer = self.steps, self._path, self._values, self._known
        self.steps, self._path = steps, (*self._path, region)
        self._values, self._known = dict(self._values), dict(self._known)
        convert()
        values = self._values
        self.steps, self._path, self._values, self._known = outer
        return values

    def _outliving(self, statement: tree.Statement) -> list[Expr]:
        """The variables that a statement assigns, and that exist outside of it."""
        inside = _assigned_in([inner for block in tree.blocks_in(statement) for inner in block])
        return [var for var in inside if var in self._values or var in self._escaping]

    def _branch(self, statement: tree.If) -> None:
        branch = Branch(self._let(self.value(statement.condition)), ([], []))
        then = self._region((branch, 0), branch.arms[0], lambda: self._convert(statement.then))
        otherwise = self._region((branch, 1), branch.arms[1], lambda: self._convert(statement.otherwise))
        pure = all(isinstance(step, tree.Assign) for arm in branch.arms for step in arm)
        self.steps += [*branch.arms[0], *branch.arms[1]] if pure else [branch]
        for var in self._outliving(statement):
            first, second = (values.get(var) or cast(0, var.dtype) for values in (then, otherwise))
            if pure:
                self._values[var] = self._let(
                    self._operation("select", var.dtype, branch.condition, first, second)
                )
            else:
                self._values[var] = self._var(var.dtype)
                branch.merges[self._values[var]] = first, second
        self._forget(_written_in(statement))

    def _loop(self, origin: tree.For | tree.Lanes | tree.While) -> None:
        start, stop = (tree.ZERO,) * 2
        if not isinstance(origin, tree.While):
            start, stop = self.value(origin.start), self.value(origin.stop)
        loop = Loop(origin, self._path, self.b.var(INT), start, stop, getattr(origin, "step", 1))
        reductions = origin.reductions if isinstance(origin, tree.Lanes) else {}
        shared = getattr(self._lanes and self._lanes.origin, "reductions", ())
        variables = [*reductions] if loop.lanes else self._outliving(origin)
        carries = {var: self._carry(loop, var, self.value(var), var in shared) for var in variables}
        for var, op in reductions.items():
            carries[var].reduction, carries[var].current = op, tree.identity(op, var.dtype)
        self.homes[loop.var] = (*self._path, loop)

        def convert_body() -> None:
            self._values |= {var: carry.current for var, carry in carries.items()}
            self._values[getattr(origin, "var", loop.var)] = loop.var
            self._convert([statement for block in tree.blocks_in(origin) for statement in block])
            for var, carry in carries.items():
                carry.next = self._values[var]
            for carry in carries.values() if isinstance(origin, tree.For) else ():
                self._classify(loop, carry)

        self._forget(_written_in(origin))
        self._region(loop, loop.body, convert_body)
        self.steps.append(loop)
        self._values |= {var: carry.result for var, carry in carries.items()}

    def _carry(self, loop: Loop, variable: Expr, initial: Expr, shared: bool = False) -> Carry:
        current, result = self._var(variable.dtype), self._var(variable.dtype)
        self.homes[current], self.homes[result] = (*loop.path, loop), loop.path
        loop.carries.append(Carry(None if shared else variable, initial, current, current, result))
        return loop.carries[-1]

    def _classify(self, loop: Loop, carry: Carry) -> None:
        """Notice a variable that only sums some values, or only keeps the greatest or least of them."""
        update, own = self.definitions.get(carry.next, carry.next), (carry.current, carry.next)
        others = set(update.args[-2:]) - {carry.current}
        uses = [pair for pair in flows(loop.body) if pair[0] in own]
        passed_on = any(other.next in own for other in loop.carries if other is not carry)
        if len(others) != 1 or uses != [own] or passed_on:
            return
        test = self.definitions.get(update.args[0], update.args[0])
        is_strict = test.op in ("gt", "lt") and set(test.args) == set(update.args[1:])
        by_test = update.op == "select" and is_strict and update.args[2] is carry.current
        if update.op == "add":
            carry.term = others.pop()
        elif carry.variable and (update.op in ("max", "min") or by_test):
            carry.extremum = others.pop(), self._follow_winner(loop, carry)

    def _follow_winner(self, loop: Loop, carry: Carry) -> Carry:
        """Add a variable to the loop, here and in the tree: the last iteration that changed the carry."""
        origin, variable = loop.origin, carry.variable
        assert isinstance(origin, tree.For) and variable
        last, before = self.b.var(INT, variable.varying, True), self.b.var(variable.dtype, variable.varying)
        changed = apply("and", apply("ne", variable, before), apply("eq", before, before))
        origin.body[:] = [
            tree.Assign(before, variable),
            *origin.body,
            update := tree.Assign(last, select(changed, origin.var, last)),
        ]
        self.before[id(origin)].append(tree.Assign(last, origin.start - origin.step))
        winner = self._carry(loop, last, loop.start - loop.step)
        self._values |= {before: carry.current, last: winner.current}
        self._convert([update])
        winner.next = self._values[last]
        return winner


def _assigned_in(block: tree.Block) -> list[Expr]:
    return [*dict.fromkeys(statement.var for statement in tree.walk(block) if hasattr(statement, "var"))]


def _written_in(statement: tree.Statement) -> list[Buffer]:
    return [buffer for buffer, writes in tree.accesses([statement]) if writes]
