"""`print` in a body. It becomes Intrinsics, which only a builder that `traces` keeps when it inlines them."""

from __future__ import annotations

import ast
from typing import Any

from miniflow.core.errors import CompileError
from miniflow.jit import tree
from miniflow.jit.builder import Builder
from miniflow.jit.expressions import ExpressionTranslator
from miniflow.jit.tree import INT, Expr
from miniflow.jit.views import Window

Piece = tuple[Any, str]  # a value, and its format


def translate_print(translator: ExpressionTranslator, call: ast.Call) -> None:
    arguments = [_pieces(translator, argument) for argument in call.args]
    options = {"sep": " ", "end": "\n"} | {
        keyword.arg: translator.value(keyword.value) for keyword in call.keywords
    }
    if len(options) > 2 or not all(isinstance(option, str) for option in options.values()):
        raise CompileError("the only keywords of `print` are `sep` and `end`, which are strings")
    for number, pieces in enumerate(arguments):
        for value, form in [(options["sep"], "")] * bool(number) + pieces:
            _show(translator, value, form)
    _write(translator.b, options["end"])


def _pieces(translator: ExpressionTranslator, node: ast.expr) -> list[Piece]:
    if isinstance(node, ast.JoinedStr):
        return [piece for part in node.values for piece in _pieces(translator, part)]
    if not isinstance(node, ast.FormattedValue):
        return [(translator.value(node), "")]
    form = _pieces(translator, node.format_spec) if node.format_spec else []
    if any(isinstance(value, Expr) for value, _ in form):
        raise CompileError("a format must be a constant")
    return [(translator.value(node.value), "".join(format(*piece) for piece in form))]


def _show(translator: ExpressionTranslator, value: Any, form: str) -> None:
    b = translator.b
    if isinstance(value, Expr):
        format(0.0 if tree.is_float(value.dtype) else 0, form)  # a bad format fails now, with its line
        b.block.append(tree.Intrinsic(b.var(INT), "print", (value,), text=f"{{:{form}}}" if form else "{!s}"))
    elif isinstance(value, tuple):
        _write(b, "(")
        for number, item in enumerate(value):
            _write(b, ", " * bool(number))
            _show(translator, item, form)
        _write(b, ",)" if len(value) == 1 else ")")
    elif isinstance(value, Window):
        if value.transposed:
            raise CompileError("a transpose can only be sliced or given to `dot`")
        _write(b, "[")
        with b.loop(0, value.rows or value.width) as index:
            with b.when(index):
                _write(b, ", ")
            _show(translator, translator.item_of(value, index), form)
        _write(b, "]")
    else:
        _write(b, format(value, form))


def _write(b: Builder, text: str) -> None:
    b.block.append(tree.Intrinsic(b.var(INT), "print", (), text=text.replace("{", "{{").replace("}", "}}")))
