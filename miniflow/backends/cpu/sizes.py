"""Size functions as native routines, so that binding new lengths takes no Python.

A routine that meets a `raise`, or any other failure, only reports it. Python then calls the function itself.
"""

import ast
import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

from miniflow.backends.cpu.intrinsics import FRAME
from miniflow.core import lod
from miniflow.core.dims import MAX_SIZE, Check
from miniflow.core.errors import CompileError
from miniflow.jit.body import NumberType, ViewType, simplified, translate
from miniflow.jit.builder import Builder, Region
from miniflow.jit.function import Function
from miniflow.jit.inlining import inline
from miniflow.jit.language import Shared, lanes
from miniflow.jit.statements import Translator
from miniflow.jit.tree import INT, ZERO, Buffer, Expr, Routine, apply, cast

# In the place of a dtype: an int64 array, for which the routine gets its number of sequences.
OFFSETS = "offsets"

# The offsets that a generator's lengths add up to, and how many lengths it must yield.
_MADE, _SEQUENCES = Buffer("made", INT), Expr("var", (), INT, value="sequences")


def is_own(function: object) -> bool:
    return inspect.isfunction(function) and function.__module__.startswith("miniflow.")


class _SizeTranslator(Translator):
    """The kernel language, with `raise`, `yield`, `in`, and calls to miniflow's plain functions."""

    def run(self, arguments: Sequence[Any]) -> Any:
        if not inspect.isgeneratorfunction(self.function.function):
            return super().run(arguments)
        self.yielded, self.total = self.b.variable(0), self.b.variable(0)
        self.end_sequence()
        super().run(arguments)
        self.b.require(apply("eq", self.yielded, _SEQUENCES), "")
        return self.b.let(self.total)

    def statement(self, node: ast.stmt) -> None:
        b = self.b
        match node:
            case ast.Raise():
                b.require(False, "")
            case ast.Expr(ast.Yield(value)) if value:
                length = b.let(self.number(self.value(value)))
                b.require(apply("lt", self.yielded, _SEQUENCES), "")
                b.require(apply("ge", length, 0), "")
                b.require(apply("le", length, cast(MAX_SIZE, INT) - self.total), "")
                b.assign(self.yielded, self.yielded + 1)
                b.assign(self.total, self.total + length)
                self.end_sequence()
            case _:
                super().statement(node)

    def end_sequence(self) -> None:
        self.b.store(Region(_MADE, ZERO, None, ZERO), self.yielded, self.total)

    def binary(self, op: ast.AST, left: Any, right: Any) -> Any:
        if not (isinstance(op, ast.In | ast.NotIn) and isinstance(left, Expr)):
            return super().binary(op, left, right)
        found = reduce(partial(apply, "or"), (apply("eq", left, self.number(item)) for item in right))
        return found if isinstance(op, ast.In) else apply("not", found)

    def name(self, name: str) -> Any:
        found = super().name(name)
        is_plain = is_own(found) and found.__module__ != lanes.__module__
        return Function(found, "helper") if is_plain else found


def _longest(offsets: Shared) -> int:
    most = 0
    for i in lanes(len(offsets) - 1):
        most = max(most, offsets[i + 1] - offsets[i])
    return most


def equal_offsets(first: Any, second: Any) -> None:
    differences = abs(len(first) - len(second))
    for i in lanes(min(len(first), len(second))):
        differences += first[i] != second[i]
    if differences:
        raise ValueError


def routine_of(function: Callable[..., object], dtypes: tuple[str | None, ...]) -> Routine | None:
    """None unless it is miniflow's own, and in the kernel language. `dtypes` has None for each size.

    The routine takes each size, or each array and its length; for a generator, the offsets to fill and
    their number of sequences; then its failure's code and its result's slot.
    """
    is_check = isinstance(function, Check)
    function = function.condition if isinstance(function, Check) else function
    if not is_own(function):
        return None
    return _translated(_longest if function is lod.longest else function, dtypes, is_check)


@lru_cache(maxsize=256)
def _translated(
    function: Callable[..., object], dtypes: tuple[str | None, ...], is_check: bool
) -> Routine | None:
    stored = [INT if dtype == OFFSETS else dtype for dtype in dtypes]
    types = [ViewType(Shared, dtype, None, one_row=True) if dtype else NumberType(INT) for dtype in stored]
    try:
        body = simplified(translate(Function(function, "helper"), types, translator=_SizeTranslator))
    except (CompileError, ValueError):  # the second for `*sizes`
        return None
    b, parameters, arguments = Builder(), list[Expr | Buffer](), list[Region | Expr]()
    for dtype, given in zip(stored, dtypes, strict=True):
        size = b.var(INT)
        parameters += [buffer := Buffer(b.name("p"), dtype), size] if dtype else [size]
        arguments.append(Region(buffer, ZERO, None, size + (given == OFFSETS)) if dtype else size)
    outputs: dict[Expr | Buffer, Region | Expr] = {}
    if inspect.isgeneratorfunction(function):
        parameters += [made := Buffer(b.name("p"), INT), sequences := b.var(INT)]
        body, outputs = body.checked, {_MADE: Region(made, ZERO, None, ZERO), _SEQUENCES: sequences}
    code, slot = b.var(INT), b.var(INT)
    results = inline(b, body, arguments, outputs, failure_code=lambda _: code)
    if not is_check:
        if len(results) != 1 or not results[0] or results[0].dtype not in (INT, "bool"):
            return None
        b.store(Region(FRAME, ZERO, None, ZERO), slot, cast(results[0], INT))
    return Routine([*parameters, code, slot], b.locals, b.block)
