"""`break`, `continue` and `return`, as flags. The tree has no jumps, so lanes and gradients need none.

A jump clears the flag of each scope that it leaves, and what it would skip runs under an `If` on that flag.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from miniflow.core.errors import CompileError
from miniflow.jit import tree
from miniflow.jit.arithmetic import compute
from miniflow.jit.builder import Builder
from miniflow.jit.expressions import is_number
from miniflow.jit.tree import BOOL, Block, Expr, cast
from miniflow.jit.variables import Path


class Scope:
    """What a jump can leave: a call, a loop, or one iteration. It begins where the builder is."""

    def __init__(self, b: Builder, parallel: bool = False) -> None:
        self.b, self.block, self.start, self.varying = b, b.block, len(b.block), b.in_lanes
        self.parallel = parallel  # it is a whole `lanes` loop
        self.flag: Expr | None = None  # true until a jump leaves it
        self.jumps = 0  # how many leave it, so far
        self.paths: list[Path] = []  # one for each jump that lands at its end

    def declare(self, var: Expr, value: bool | int) -> Expr:
        self.block.insert(self.start, tree.Assign(var, cast(value, var.dtype)))
        return var

    def leave(self) -> None:
        self.flag = self.flag or self.declare(self.b.var(BOOL, self.varying, mutable=True), True)
        self.b.assign(self.flag, False)
        self.jumps += 1

    def guard_rest(self, guarded: int) -> int:
        """Put the rest of the builder's block under the flag, if there were more jumps than `guarded`."""
        if self.flag and self.jumps > guarded:
            self.b.block.append(rest := tree.If(self.flag, []))
            self.b.block = rest.then
        return self.jumps

    def guard_loop(self, loop: tree.For | tree.While) -> None:
        """Skip the iterations that follow a jump out of the loop which this scope stands for."""
        if not self.flag:
            return
        if isinstance(loop, tree.For):
            loop.body = [tree.If(self.flag, loop.body)]
            return
        if self.varying:
            raise CompileError("all lanes must leave a `while` together; loop over a `range` instead")
        with self.b.into([]) as head:
            goes_on = self.b.variable(False)
            with self.b.when(self.flag) as test:
                test.then += [*loop.head, tree.Assign(goes_on, loop.condition)]
        loop.head, loop.condition = head, goes_on


@dataclass(frozen=True)
class Return:
    block: Block  # the block that the `return` ends
    value: Any
    place: str


def joined_result(b: Builder, call: Scope, returns: list[Return]) -> Any:
    """The result of a call with these `return`s: a variable that each assigns, in their common type."""
    values = [site.value for site in returns]
    if not returns or (len(returns) == 1 and returns[0].block is call.block):
        return values[0] if values else None
    if all(map(is_number, values)):
        typed = [*map(b.typed, values)]
        model = typed[0] if all(value.dtype == BOOL for value in typed) else compute(b, "max", *values)
        result = call.declare(b.var(model.dtype, call.varying, mutable=True), 0)
        result.narrow = model.narrow and cast(result, model.narrow.dtype)
        for site in returns:
            site.block.append(tree.Assign(result, cast(site.value, result.dtype)))
        return result
    if all(isinstance(value, tuple) and len(value) == len(values[0]) for value in values):
        return tuple(
            joined_result(b, call, [replace(site, value=site.value[index]) for site in returns])
            for index in range(len(values[0]))
        )
    if other := next((site for site in returns if site.value != values[0]), None):
        message = "every path must return as many numbers; a view, None or a string must be the same on all"
        raise CompileError(message).at(other.place)
    return values[0]
