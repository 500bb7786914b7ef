"""Python source for a routine. Each buffer is a `Memory`, and the iterations of `lanes` take turns."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from miniflow.backends.interpreter import memory
from miniflow.backends.interpreter.arithmetic import NAMES, text
from miniflow.backends.interpreter.schedule import WatchedRoutine
from miniflow.jit import tree
from miniflow.jit.tree import Buffer


def source(routine: WatchedRoutine) -> str:
    """A function `run`, which returns the code and the values of a failed `require`."""
    numbers = [parameter.value for parameter in routine.parameters if not isinstance(parameter, Buffer)]
    sizes = routine.sizes | {local: tree.cast(local.size or 0, tree.INT) for local in routine.locals}
    lines = ["chunk = 0"]
    lines += [f"{buffer.name} = memory({buffer.name!r}, {text(size)})" for buffer, size in sizes.items()]
    head = f"def run({', '.join(['watch', 'memory', *numbers])}):"
    return "\n".join([head, *_indented([*lines, *_block(routine.block)])])


@lru_cache(maxsize=256)
def compiled(source: str) -> Callable[..., Any]:
    names: dict[str, Any] = NAMES | {"dot": memory.dot, "out_of_bounds": memory.out_of_bounds}
    exec(source, names)
    return np.errstate(all="ignore")(names["run"])


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines or ["pass"]]


def _block(block: tree.Block) -> list[str]:
    return [line for statement in block for line in _statement(statement)]


def _statement(statement: tree.Statement) -> Iterator[str]:
    values = [*map(text, tree.expressions_in(statement))]
    match statement:
        case tree.Assign(var):
            yield f"{var.value} = {values[0]}"
        case tree.Reduce(var, op, value):
            yield f"{var.value} = {text(tree.apply(op, var, value))}"
        case tree.Load(var, buffer, _, where):
            yield f"{var.value} = {buffer.name}.load({values[0]}, {where!r})"
        case tree.Store(buffer, _, _, where):
            stored = f"wrap({values[1]}, 2**31)" if buffer.dtype == "int32" else values[1]
            yield f"{buffer.name}.store({values[0]}, {stored}, {where!r})"
        case tree.Dot(a, b, out):
            tiles = (
                f"({t.buffer.name}, {text(t.index)}, {text(t.stride)}, {t.transposed})" for t in (a, b, out)
            )
            yield f"dot({', '.join([*tiles, *values[-4:]])}, {statement.where!r})"
        case tree.InBounds(_, _, where):
            yield "if not 0 <= {0} < {1}: raise out_of_bounds({2!r}, {0}, {1})".format(
                *values, where.format()
            )
        case tree.Require():
            yield "if not {0}: return {3}, {1}, {2}".format(*values)
        case tree.Intrinsic(_, "print"):
            yield f"print({statement.text!r}.format({', '.join(values)}), end='')"
        case tree.Intrinsic(_, "item"):
            yield f"watch.begin_item({statement.text!r}.format({values[0]}))"
        case tree.Intrinsic(_, name):
            raise NotImplementedError(f"the interpreter has no {name!r}")
        case tree.If(_, then, otherwise):
            yield from [f"if {values[0]}:", *_indented(_block(then))]
            yield from ["else:", *_indented(_block(otherwise))] if otherwise else []
        case tree.While(head, _, body):
            yield from [
                "while True:",
                *_indented([*_block(head), f"if not {values[0]}: break", *_block(body)]),
            ]
        case tree.For(var, body=body) | tree.Lanes(var, body=body, serial=True):
            yield f"for {var.value} in range({values[0]}, {values[1]}, {getattr(statement, 'step', 1)}):"
            yield from _indented(_block(body))
        case tree.Lanes(var, body=body):
            yield f"for {var.value} in range({values[0]}, {values[1]}):"
            yield from _indented([f"watch.lanes.worker = f'lane {{{var.value}}}'", *_block(body)])
            yield "watch.reset_lanes()"
