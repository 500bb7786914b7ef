"""A translated body: its typed tree for one kind of arguments, and the effects that the tree has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from miniflow.core.errors import CompileError
from miniflow.jit import language, printer, tree
from miniflow.jit.arithmetic import MATH
from miniflow.jit.builder import Builder
from miniflow.jit.expressions import Translation, is_number
from miniflow.jit.function import Function
from miniflow.jit.scratch import Bound
from miniflow.jit.statements import Translator
from miniflow.jit.tree import INT, Block, Buffer, Expr, apply, cast
from miniflow.jit.views import Window

_COSTLY = set(MATH) - {"sqrt", "floor"}
_BY_SEQUENCE = language.sequence, language.position, language.length
_ITEM: dict[str, tuple[object, ...]] = {  # what each kind of body may ask
    "helper": (),
    "element": (language.element,),
    "row": (language.row, *_BY_SEQUENCE),
    "block": (language.row,),
    "sequence": (language.row, language.sequence, language.length),
}


@dataclass(frozen=True)
class ViewType:
    """All that a translation knows of a tensor argument."""

    role: type[language.View]
    dtype: str
    width: int | None  # None if a run decides
    one_row: bool = False
    memory: int | None = None  # equal for the arguments that are views of one storage
    part: int | None = None  # equal for the arguments that are the very same view
    axes: tuple[int | None, ...] | None = None  # of a row


@dataclass(frozen=True)
class NumberType:
    dtype: str
    varying: bool = False


@dataclass(frozen=True)
class Effects:
    can_fail: bool
    needs_lod: bool  # it asks about its sequence
    cheap: bool  # it has no serial loop and no costly function, so repeating it beats storing its result
    multiplies: bool  # it holds a `dot`
    loads: frozenset[Buffer]


@dataclass(eq=False)
class Body:
    """A function's typed tree. Inlining gives its parameters memory and values."""

    name: str
    parameters: tuple[Window | Expr | None, ...]  # None for a constant, which is now part of the tree
    item: dict[object, Expr]  # the variables that stand for `row()` and its like
    locals: list[Buffer]
    scratch: dict[Buffer, Expr]  # locals that are not on the stack, each with its `Bound.most`
    block: Block
    results: tuple[Expr | float | None, ...]
    in_lanes: bool
    where: str = ""  # the file and line of its definition

    @cached_property
    def effects(self) -> Effects:
        statements = list(tree.walk(self.block))
        roots = [e for s in statements if not isinstance(s, tree.InBounds) for e in tree.expressions_in(s)]
        parts = set(tree.parts_of(*roots, *(r for r in self.results if isinstance(r, Expr))))
        parts.update(tree.parts_of(*self.scratch.values()))
        kinds = set(map(type, statements))
        return Effects(
            can_fail=tree.Require in kinds,
            needs_lod=any(self.item.get(question) in parts for question in _BY_SEQUENCE),
            cheap=kinds.isdisjoint((tree.For, tree.While, tree.Dot, tree.Intrinsic))
            and all(p.op not in _COSTLY for p in parts),
            multiplies=tree.Dot in kinds,
            loads=frozenset(buffer for buffer, writes in tree.accesses(self.block) if not writes),
        )

    @cached_property
    def checked(self) -> Body:
        """The same body, with every index tested."""
        return replace(self, block=tree.copied(self.block, _with_check))

    @property
    def routine(self) -> tree.Routine:
        """The body by itself: each view is a buffer, followed by those of its sizes that a run decides."""
        given = [(p.buffer, p.rows, p.width) if isinstance(p, Window) else (p,) for p in self.parameters]
        flat = [item for items in given for item in items if item and getattr(item, "op", "var") == "var"]
        return tree.Routine([*dict.fromkeys(flat)], [*self.locals, *self.scratch], self.block)

    def verify(self) -> None:
        printer.verify(self.routine, self.item.values(), self.in_lanes)

    def __str__(self) -> str:
        results = [printer.show_expr(r) if isinstance(r, Expr) else repr(r) for r in self.results]
        return printer.show(self.name, self.routine) + f"\n    return {', '.join(results)}" * bool(results)


def translate(
    function: Function,
    types: Sequence[Any],
    real: str = "float64",
    in_lanes: bool = False,
    translator: type[Translator] = Translator,
) -> Body:
    """Each of `types` is a ViewType, a NumberType or a constant. Float literals take the type `real`."""
    b, views = Builder(real, in_lanes=in_lanes), dict[object, Window]()
    item = {q: Expr("var", (), INT, in_lanes, q.__name__) for q in _ITEM[function.kind]}  # type: ignore[attr-defined]
    translation = Translation(b, item, {}, {})
    if length := item.get(language.length):
        translation.sizes[length] = Bound(length, True)

    def argument(name: str, given: Any) -> Any:
        if isinstance(given, NumberType):
            number = Expr("var", (), tree.computed_as(given.dtype), given.varying, b.name(f"{name}_"))
            if number.dtype == INT:
                translation.sizes[number] = Bound(number, False)
            return number
        if not isinstance(given, ViewType):
            return given
        if (key := name if given.part is None else given.part) not in views:
            name = b.name(f"{name}_")
            rows, width = (Expr("var", (), INT, value=f"{name}_{size}") for size in ("rows", "width"))
            width = width if given.width is None else cast(given.width, INT)
            buffer = Buffer(name, given.dtype)
            views[key] = Window(buffer, None if given.one_row else rows, width, width, axes=given.axes)
            translation.sizes.update({size: Bound(size, True) for size in (rows, width)})
            translation.aliases[views[key].buffer] = name if given.memory is None else given.memory
        return replace(views[key], role=given.role)

    arguments = [*map(argument, function.signature.parameters, types)]
    returned = translator(translation, function).run(arguments)
    values = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    results = tuple(value if is_number(value) else None for value in values)
    parameters = tuple(
        a if isinstance(t, ViewType | NumberType) else None for a, t in zip(arguments, types, strict=True)
    )
    scratch, where = translation.scratch, function.where
    return Body(function.name, parameters, item, b.locals, scratch, b.block, results, in_lanes, where)


def returning(body: Body, dtypes: Sequence[str | None]) -> Body:
    """A per-element body with its results in these types, and without what only the others need."""
    pairs = list(zip(body.results, dtypes, strict=False))
    if len(body.results) != len(dtypes) or any(result is None for result, dtype in pairs if dtype):
        raise CompileError(f"{body.name} must return a number for each of the {len(dtypes)} tensors in out=")
    results = [None if r is None or not dtype else cast(r, tree.computed_as(dtype)) for r, dtype in pairs]
    return simplified(replace(body, results=tuple(results)))


def simplified(body: Body) -> Body:
    """Remove, in place, the assignments and loads that nothing uses."""
    definitions: dict[Expr, list[Expr]] = {}
    pending = [result for result in body.results if isinstance(result, Expr)]
    for statement in tree.walk(body.block):
        if isinstance(statement, tree.Assign | tree.Load | tree.Reduce):
            definitions.setdefault(statement.var, []).extend(tree.expressions_in(statement))
        else:
            pending += tree.expressions_in(statement)
    used: set[Expr] = set()
    while pending:
        if (expr := pending.pop()) not in used:
            used.add(expr)
            pending += definitions.get(expr, expr.args)

    def prune(block: Block) -> None:
        block[:] = [
            s for s in block if not isinstance(s, tree.Assign | tree.Load | tree.Reduce) or s.var in used
        ]
        for inner in (inner for statement in block for inner in tree.blocks_in(statement)):
            prune(inner)

    prune(body.block)
    return body


def _with_check(_: tree.Statement, statement: tree.Statement) -> Block:
    if not isinstance(statement, tree.InBounds):
        return [statement]
    index, limit = statement.index, statement.limit
    inside = apply("and", apply("ge", index, 0), apply("lt", index, limit))
    message = f"{statement.where}: index {{}} is out of bounds for size {{}}"
    return [tree.Require(inside, message, (index, limit))]
