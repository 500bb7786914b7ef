"""Translates the calls in a body: of built-ins, of `math`, and of the language's own functions."""

from __future__ import annotations

import ast
import functools
import inspect
import math
from typing import Any

import numpy as np

from miniflow.core.errors import CompileError
from miniflow.jit import arithmetic, language, tree
from miniflow.jit.arithmetic import MATH, compute
from miniflow.jit.expressions import ExpressionTranslator, Primitive
from miniflow.jit.function import Function
from miniflow.jit.print_calls import translate_print
from miniflow.jit.scratch import allocate
from miniflow.jit.tree import BOOL, INT, Expr, apply, cast, is_float
from miniflow.jit.views import UnwantedError, Window

MATH_FUNCTIONS = {getattr(module, n): n for module in (math, np) for n in MATH if hasattr(module, n)}
ITEM = (language.row, language.element, language.sequence, language.position, language.length)


class CallTranslator(ExpressionTranslator):
    def value(self, node: ast.expr) -> Any:
        if (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Name)
            and self.name(node.func.id) is print
        ):
            return translate_print(self, node)
        return super().value(node)

    def call_helper(self, function: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any], node: ast.Call) -> Any:
        if isinstance(function, Function):
            return self.call_helper(function, args, kwargs)
        if function is language.dot:
            return self.dot(*inspect.signature(function).bind(*args, **kwargs).args)
        if function is language.local:
            return self.local(*args, **kwargs)
        if kwargs:
            raise CompileError(f"`{ast.unparse(node.func)}` takes no keywords in a body")
        if isinstance(function, functools.partial) and function.func == self.row_of:
            return function(*args)
        if isinstance(function, Primitive):
            return self.primitive(function, args)
        if function in ITEM:
            if function not in self.translation.item:
                raise CompileError(f"`{ast.unparse(node)}` has no meaning in this kind of body")
            return self.translation.item[function]
        if function in MATH_FUNCTIONS:
            if len(args) != (2 if MATH_FUNCTIONS[function] in ("pow", "fmod") else 1):
                raise CompileError(f"`{ast.unparse(node)}` has too many or too few arguments")
            if function is math.floor and not is_float(self.b.typed(self.number(args[0])).dtype):
                return cast(args[0], INT)  # a float would drop its last digits
            return compute(self.b, MATH_FUNCTIONS[function], *map(self.number, args))
        return self.builtin(function, args, node)

    def primitive(self, function: Primitive, given: list[Any]) -> Expr:
        args = [self.b.typed(arg) for arg in given if not isinstance(arg, Window)]
        buffers = tuple(arg.buffer for arg in given if isinstance(arg, Window))
        if not function.effects:
            return cast(args[0], INT) if function.name == "truncate" else apply(function.name, *args)
        self.b.block.append(tree.Intrinsic(result := self.b.var(INT), function.name, tuple(args), buffers))
        return result

    def builtin(self, function: Any, args: list[Any], node: ast.Call) -> Any:
        if function is len and not isinstance(args[0], Expr):
            if isinstance(view := args[0], Window):
                return view.shape[0] if view.rows or view.transposed else view.width
            return len(self.present(node.args[0]))
        if function is language.finfo:
            return np.finfo(self.b.real)
        if function is language.prefetch:
            wanted = args[0] is not None and not self.b.in_lanes
            return self.b.prefetch(args[0].row(self.b.typed(args[1])).region) if wanted else None
        if function is language.require:
            return self.require(*args)
        if function in (min, max):
            numbers = [*map(self.number, args[0] if len(args) == 1 else args)]
            if any(isinstance(number, Expr) for number in numbers):
                return compute(self.b, function.__name__, *numbers)
            return math.nan if any(map(math.isnan, numbers)) else function(numbers)
        if function not in (abs, int, float, bool, math.isnan):
            name = ast.unparse(node.func)
            raise CompileError(
                f"`{name}` cannot be called here; mark a function of your own with @jit.helper"
            )
        if function is int and args and isinstance(args[0], float) and math.isfinite(args[0]):
            return cast(args[0], INT)
        if not any(isinstance(arg, Expr | Window) for arg in args):
            return function(*args)
        (value,) = map(self.number, args)
        if function is int:
            return arithmetic.to_integer(self.b, value, self.where)
        if function in (float, abs):
            return compute(self.b, "cast" if function is float else "abs", value)
        return cast(value, BOOL) if function is bool else apply("ne", value, value)

    def require(self, condition: Any, message: Any, *values: Any) -> None:
        try:
            str.format(message, *[0] * len(values[:2]))  # now, and not when the run has already failed
        except (TypeError, ValueError, LookupError):
            raise CompileError(
                "the message of `require` must be a string with at most two `{}`, and an integer for each"
            ) from None
        self.b.require(self.truth(condition), message, *map(self.number, values))

    def local(self, size: Any, width: Any = None, /, dtype: Any = None) -> Window:
        shape = [self.b.typed(self.number(n)) for n in ([size] if width is None else [size, width])]
        return allocate(self.b, shape, dtype, self.translation.sizes, self.translation.scratch)

    def dot(self, a: Any, b: Any, out: Any, add: Any = False) -> None:
        if out is None:
            return
        if a is None or b is None:
            raise UnwantedError("a matrix of `dot` is None here")
        if self.b.in_lanes or not all(isinstance(view, Window) for view in (a, b, out)):
            raise CompileError("`dot` takes three views, outside `lanes` loops")
        if not out.role.writes or out.transposed or a.role.sums or b.role.sums:
            raise CompileError("`dot` reads two views, and writes a third that is not transposed")
        if not is_float(out.buffer.dtype) or len({view.buffer.dtype for view in (a, b, out)}) > 1:
            raise CompileError("`dot` takes views of one float type")
        aliases = self.translation.aliases
        if aliases.get(out.buffer, out.buffer) in (aliases.get(view.buffer, view.buffer) for view in (a, b)):
            raise CompileError("`dot` cannot write to a tensor that it reads")
        for first, second in (
            (a.shape[0], out.shape[0]),
            (a.shape[1], b.shape[0]),
            (b.shape[1], out.shape[1]),
        ):
            if (equal := apply("eq", first, second)).constant is False:
                raise CompileError(
                    f"the sizes of `dot` must agree, not {first.constant} and {second.constant}"
                )
            if not equal.constant:
                self.b.block.append(tree.InBounds(first, second + 1, self.where))
                self.b.block.append(tree.InBounds(second, first + 1, self.where))
        adds = cast(out.role.sums or self.truth(add), BOOL)
        (rows, columns), depth = out.shape, a.shape[1]
        self.b.block.append(tree.Dot(a.tile, b.tile, out.tile, rows, columns, depth, adds, self.place))
