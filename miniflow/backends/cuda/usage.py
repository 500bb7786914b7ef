"""How a routine uses memory: what each statement touches, and where local buffers can live."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Literal

import numpy as np

from miniflow.backends.cuda.product import stage_bytes, tilings
from miniflow.backends.cuda.teams import WARP, teams_in_block
from miniflow.jit import tree
from miniflow.jit.tree import Buffer, Expr, walk

MAX_REGISTERS = 32  # elements of one local that a thread holds
MAX_SHARED = 40_000  # bytes for a block; below the 48 KiB that every GPU gives without being asked
SPARE_SHARED = 8_000  # more bytes, which only the stage of products may take

# In registers, with a "copy" in every lane or "spread" over the lanes; or in the block's "shared" memory.
Home = Literal["copy", "spread", "shared"]
Access = tree.Load | tree.Store


def accesses(block: tree.Block) -> Iterator[Access]:
    return (statement for statement in walk(block) if isinstance(statement, Access))


def assigned(block: tree.Block) -> dict[str, Expr]:
    """The variables that get a value in a block, by name."""
    found = [
        statement.var
        for statement in walk(block)
        if hasattr(statement, "var") and not isinstance(statement, tree.Reduce)
    ]
    return {var.value: var for var in found}


def can_fail(block: tree.Block) -> bool:
    return any(isinstance(statement, tree.Require) for statement in walk(block))


def writes_of(block: tree.Block) -> Counter[Expr]:
    """How many statements give each variable a value."""
    return Counter(statement.var for statement in walk(block) if hasattr(statement, "var"))


def subteam(loop: tree.For, writes: Counter[Expr]) -> int | None:
    """How many threads take each iteration of a parallel loop. None if it needs the whole team.

    `writes` is of the whole routine. A variable that is also set outside the loop joins its iterations.
    """
    inside = [*walk(loop.body)]
    if any(isinstance(statement, tree.Dot | tree.Require) for statement in inside):
        return None
    if any(count < writes[var] for var, count in writes_of(loop.body).items()):
        return None
    counts = [(s.stop - s.start).constant or WARP for s in inside if isinstance(s, tree.Lanes)]
    return min(1 << (max(counts, default=1) - 1).bit_length(), WARP)


def padded(local: Buffer) -> int:
    """A local's size, such that one after another they stay aligned."""
    return -(-(local.size or 0) // 16) * 16


def origins(loop: tree.Lanes) -> dict[int, Expr]:
    """By id of access: for those at `origin + index`, an origin that can be computed before the loop."""
    inner = assigned(loop.body)
    lets = {
        s.var.value: s.value for s in walk(loop.body) if isinstance(s, tree.Assign) and not s.var.mutable
    } | {loop.var.value: tree.cast(0, tree.INT)}

    def outside(expr: Expr) -> Expr | None:
        if expr.op == "var" and expr.value in lets:
            return outside(lets[expr.value])
        if expr.op in ("var", "const"):
            return None if expr.value in inner else expr
        args = [found for arg in expr.args if (found := outside(arg))]
        if len(args) < len(expr.args):
            return None
        if expr.op in ("add", "sub", "mul"):
            return tree.apply(expr.op, *args)
        return Expr(expr.op, tuple(args), expr.dtype)

    found = {id(a): outside(a.index.args[0]) for a in accesses(loop.body) if a.index.op == "ramp"}
    return {key: origin for key, origin in found.items() if origin}


def homes_of(block: tree.Block, locals: list[Buffer], team: int) -> dict[Buffer, Home | None]:
    """The quickest place for each local. None if it is too large for all of them."""
    own_column = set()  # accesses in which iteration j touches element j, so that lanes exchange nothing
    for loop in (statement for statement in walk(block) if isinstance(statement, tree.Lanes)):
        if loop.start.constant == 0 and not loop.serial and not can_fail(loop.body):
            at, stop = origins(loop), loop.stop.constant
            for access in accesses(loop.body):
                size = access.buffer.size or 0
                within = any(access is s for s in loop.body) if stop is None else stop <= size
                if within and id(access) in at and at[id(access)].constant == 0:
                    own_column.add(id(access))
    homes: dict[Buffer, Home | None] = {}
    shared, every = max(stage_bytes(tilings(block, team)) - SPARE_SHARED, 0), list(accesses(block))
    multiplied = {buffer for buffer, _ in tree.accesses([s for s in walk(block) if isinstance(s, tree.Dot)])}
    for local in locals:
        uses, size = [access for access in every if access.buffer == local], local.size or 0
        needed = padded(local) * np.dtype(local.dtype).itemsize * teams_in_block(team)
        fits = shared + needed <= MAX_SHARED
        if local in multiplied:
            homes[local] = "shared" if fits else None
        elif size == 1 and not any(isinstance(a, tree.Store) and a.index.varying for a in uses):
            homes[local] = "copy"
        elif 1 < size <= MAX_REGISTERS * team and all(id(access) in own_column for access in uses):
            homes[local] = "spread"
        else:
            homes[local] = "shared" if size > 1 and fits else None
        shared += needed if homes[local] == "shared" else 0
    return homes
