"""Copies a translated body into a larger tree, with real memory and values for its parameters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from miniflow.jit import language, tree
from miniflow.jit.body import Body
from miniflow.jit.builder import Builder, Region
from miniflow.jit.tree import Buffer, Expr, apply
from miniflow.jit.views import Window

Argument = Region | Expr | None  # None for a constant
DISCARDED = Buffer("discarded", "float32")  # stores to it are dropped


def inline(
    b: Builder,
    body: Body,
    arguments: Sequence[Argument],
    given: Mapping[Expr | Buffer, Region | Expr] | None = None,
    failure_code: Callable[[str], Expr] | None = None,
) -> list[Expr | None]:
    """Returns the body's results. `given` has the values of its item's variables, and its scratch."""
    copier = _Copier(b, failure_code, body.where)
    for local in body.locals:
        copier.regions[local] = b.local(local.size or 0, local.dtype)
    for parameter, argument in [*zip(body.parameters, arguments, strict=True), *(given or {}).items()]:
        if isinstance(parameter, Window) and isinstance(argument, Region):
            copier.regions[parameter.buffer] = argument
            for size, value in ((parameter.rows, argument.rows), (parameter.width, argument.width)):
                if size and value and size.op == "var":
                    copier.values[size] = b.let(value)
        elif isinstance(parameter, Buffer) and isinstance(argument, Region):
            copier.regions[parameter] = argument
        elif isinstance(parameter, Expr) and isinstance(argument, Expr):
            copier.values[parameter] = b.let(argument)
    if b.traces and language.row in body.item:
        unit = language.row if language.position in body.item else language.sequence
        text = f"{unit.__name__} {{}}" if unit in body.item else "the block from row {}"
        number = copier.values[body.item.get(unit, body.item[language.row])]
        b.block.append(tree.Intrinsic(b.var(tree.INT), "item", (number,), text=text))
    outer = b.where
    copier.block(body.block)
    b.where = outer
    return [None if r is None else b.let(copier.value(r) if isinstance(r, Expr) else r) for r in body.results]


def _is_flag(condition: Expr) -> bool:
    return condition.op == "var" and condition.mutable


class _Copier:
    def __init__(self, b: Builder, failure_code: Callable[[str], Expr] | None, where: str) -> None:
        self.b, self.failure_code, self.where = b, failure_code, where
        self.values: dict[Expr, Expr] = {}  # by the body's variable
        self.regions: dict[Buffer, Region] = {}

    def value(self, expr: Expr) -> Expr:
        return tree.rebuilt(expr, self.values.__getitem__, self.b.in_lanes)

    def tile(self, tile: tree.Tile) -> tree.Tile:
        region = self.regions[tile.buffer]
        index = region.offset + self.value(tile.index)
        return tree.Tile(region.buffer, index, self.value(tile.stride), tile.transposed)

    def block(self, block: tree.Block) -> None:
        for statement in block:
            self.statement(statement)

    def leaving_early(self, loop: tree.For, flag: Expr, body: tree.Block) -> None:
        """A loop that is all under one flag does nothing once that is false, so it can end there."""
        b, stop = self.b, self.b.let(self.value(loop.stop))
        index, order = b.variable(self.value(loop.start)), "lt" if loop.step > 0 else "gt"
        with b.repeat(lambda: apply("and", self.value(flag), apply(order, index, stop))):
            self.values[loop.var] = b.let(index)
            b.assign(index, index + loop.step)
            self.block(body)

    def statement(self, statement: tree.Statement) -> None:
        b, value = self.b, self.value
        b.where = getattr(statement, "where", "") or self.where
        match statement:
            case tree.Assign(var, new) if not var.mutable:
                self.values[var] = b.let(value(new))
            case tree.Assign(var, new):
                if var not in self.values:
                    self.values[var] = b.var(var.dtype, b.in_lanes, mutable=True)
                b.assign(self.values[var], value(new))
            case tree.Load(var, buffer, index):
                self.values[var] = b.load(self.regions[buffer], value(index))
            case tree.Store(buffer, index, new) if self.regions[buffer].buffer is not DISCARDED:
                b.store(self.regions[buffer], value(index), value(new))
            case tree.Reduce(var, op, term):
                b.reduce(self.values[var], op, value(term))
            case tree.Prefetch(buffer, index, count) if self.regions[buffer].buffer is not DISCARDED:
                region = self.regions[buffer]
                b.block.append(tree.Prefetch(region.buffer, region.offset + value(index), count))
            case tree.Dot(first, second, out) if self.regions[out.buffer].buffer is not DISCARDED:
                rows, columns, depth, adds = map(value, tree.expressions_in(statement)[-4:])
                tiles = self.tile(first), self.tile(second), self.tile(out)
                b.block.append(tree.Dot(*tiles, rows, columns, depth, adds, b.where))
            case tree.Require(condition, message, (first, second)) if not value(condition).constant:
                code = self.failure_code(message) if self.failure_code else None
                values = value(first), value(second)
                b.block.append(replace(statement, condition=value(condition), values=values, code=code))
            case tree.InBounds(index, limit, where) if b.traces:
                b.block.append(tree.InBounds(value(index), value(limit), where))
            case tree.Intrinsic(var, name, args, _, text) if b.traces or name != "print":
                self.values[var] = b.var(var.dtype)
                b.block.append(tree.Intrinsic(self.values[var], name, tuple(map(value, args)), text=text))
            case tree.If(condition, then, otherwise):
                with b.when(value(condition)) as branch:
                    self.block(then)
                with b.into(branch.otherwise):
                    self.block(otherwise)
            case tree.For(var, body=[tree.If(flag, body, [])]) if _is_flag(flag) and not b.in_lanes:
                self.leaving_early(statement, flag, body)
            case tree.For(var, start, stop, step, body):
                with b.loop(value(start), value(stop), step, statement.parallel) as self.values[var]:
                    self.block(body)
            case tree.While(head, condition, body):
                with b.repeat(lambda: self.block(head) or value(condition)):  # type: ignore[func-returns-value]
                    self.block(body)
            case tree.Lanes(var, start, stop, _, body, serial):
                with b.lanes(value(start), value(stop), serial) as index:
                    self.values[var] = index.args[0] if b.in_lanes else index
                    self.block(body)
