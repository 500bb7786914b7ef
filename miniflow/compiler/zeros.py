"""Guesses which values hold many zeros, so that a product can put them where `dot` skips zeros."""

from miniflow.compiler.nodes import Launch, Operand
from miniflow.jit import tree
from miniflow.jit.tree import Expr


def mark_often_zero(launch: Launch) -> None:
    """Zeros start where a body chooses between zero and something else, and they survive multiplication."""
    body = launch.body
    operands: dict[object, Operand] = {
        getattr(parameter, "buffer", parameter): given
        for parameter, given in zip(body.parameters, launch.arguments, strict=True)
        if isinstance(given, Operand)
    }
    found = {key for key, given in operands.items() if given.storage.often_zero}

    def often_zero(value: Expr) -> bool:
        if value.op in ("select", "max"):
            return any(choice.constant == 0 or often_zero(choice) for choice in value.args[-2:])
        factors = value.args if value.op == "mul" else value.args[:1] if value.op in ("div", "neg") else ()
        return value in found or any(map(often_zero, factors))

    for statement in tree.walk(body.block) if body.effects.cheap else ():
        match statement:
            case tree.Load(var, buffer) if buffer in found:
                found.add(var)
            case tree.Assign(var, value) if often_zero(value):
                found.add(var)
            case tree.Store(buffer, _, value) if buffer in operands and often_zero(value):
                operands[buffer].storage.often_zero = True
    for output, result in zip(launch.results, body.results, strict=False):
        if output and isinstance(result, Expr) and often_zero(result):
            output.storage.often_zero = True
