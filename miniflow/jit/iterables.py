"""What a `for` can run over: ranges, lanes, views and tuples, and `reversed` and `enumerate` of them."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from miniflow.core.errors import CompileError
from miniflow.jit import language
from miniflow.jit.tree import INT, ZERO, Expr, apply, cast, is_float
from miniflow.jit.variables import VariableTranslator
from miniflow.jit.views import Window


@dataclass(frozen=True)
class Counted:
    """The items `at(i)` for `i in range(start, stop, step)`."""

    start: Expr
    stop: Expr
    step: int = 1
    at: Callable[[Expr], Any] = lambda index: index
    parallel: bool = False  # it is a `lanes` loop
    independent: bool = False  # it is a `prange` loop


def iterated(translator: VariableTranslator, node: ast.expr) -> Counted | tuple[Any, ...]:
    function = translator.value(node.func) if isinstance(node, ast.Call) else None
    if isinstance(node, ast.Call) and function in (range, language.lanes):
        return _range(translator, node, function is not range)
    if isinstance(node, ast.Call) and function is language.prange and len(node.args) == 1:
        return replace(_range(translator, node, False), independent=True)
    if isinstance(node, ast.Call) and function is reversed and len(node.args) == 1:
        return _reversed(translator, iterated(translator, node.args[0]))
    if isinstance(node, ast.Call) and function is enumerate and node.args:
        items = iterated(translator, node.args[0])
        keywords = {str(keyword.arg): translator.value(keyword.value) for keyword in node.keywords}
        return _enumerated(translator, items, *map(translator.value, node.args[1:]), **keywords)
    items = translator.present(node)
    if isinstance(items, Window) and not items.transposed:
        return Counted(ZERO, items.rows or items.width, at=partial(translator.item_of, items))
    if not isinstance(items, tuple | list):
        raise CompileError(
            "a `for` runs over `lanes`, `range`, a view or a tuple, or `reversed` or `enumerate` of one"
        )
    return tuple(items)


def _integer(translator: VariableTranslator, value: Any) -> Expr:
    """A bound, with the value that it has before the loop, whatever the loop assigns."""
    if is_float((number := translator.b.let(translator.number(value))).dtype):
        raise CompileError("the bounds of a loop must be integers, and the same for all lanes")
    return cast(number, INT)


def _range(translator: VariableTranslator, node: ast.Call, parallel: bool) -> Counted:
    if node.keywords or not 1 <= len(node.args) <= 3:
        raise CompileError(f"`{ast.unparse(node)}` has too many or too few arguments")
    bounds = [translator.value(argument) for argument in node.args]
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not isinstance(step, int) or not step or (parallel and step != 1):
        raise CompileError("the step of `range` must be a constant, and `lanes` takes none")
    return Counted(_integer(translator, start), _integer(translator, stop), step, parallel=parallel)


def _reversed(translator: VariableTranslator, items: Counted | tuple[Any, ...]) -> Counted | tuple[Any, ...]:
    if isinstance(items, tuple):
        return items[::-1]
    if items.parallel:
        raise CompileError("the iterations of `lanes` have no order to reverse; use `range`")
    sign = 1 if items.step > 0 else -1
    end = items.stop - sign
    beyond = 0 if items.step == sign else translator.binary(ast.Mod(), end - items.start, items.step)
    return Counted(end, items.start - sign, -items.step, lambda index: items.at(index - beyond))


def _enumerated(
    translator: VariableTranslator, items: Counted | tuple[Any, ...], start: Any = 0
) -> Counted | tuple[Any, ...]:
    first = _integer(translator, start)
    if isinstance(items, tuple):
        return tuple((first + count, item) for count, item in enumerate(items))

    def at(index: Expr) -> tuple[Expr, Any]:
        distance = index - items.start if items.step > 0 else items.start - index
        count = distance if abs(items.step) == 1 else apply("div", distance, abs(items.step))
        return count + first, items.at(index)

    return replace(items, at=at)
