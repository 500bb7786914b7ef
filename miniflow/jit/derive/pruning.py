"""Dead code elimination, down to whole loops and to stores that nothing loads."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from miniflow.jit import tree
from miniflow.jit.tree import Block, Buffer, Expr


def closure(start: Iterable[Hashable], edges: Iterable[tuple[Any, Any]]) -> set[Any]:
    """All that can be reached along the edges."""
    following = defaultdict(list)
    for source, target in edges:
        following[source].append(target)
    reached, pending = set(), list(start)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += following[node]
    return reached


def pruned(block: Block, outputs: Iterable[Buffer], results: Iterable[Expr]) -> Block:
    """Only the statements that these depend on. Checks and hints go too."""
    needs: list[tuple[Hashable, Hashable]] = []  # among variables, buffers and the ids of statements
    for statement in tree.walk(block):
        key, inner = id(statement), tree.blocks_in(statement)
        needs += [(key, part) for part in tree.parts_of(*tree.expressions_in(statement)) if part.op == "var"]
        needs += [(id(nested), key) for nested_block in inner for nested in nested_block]
        needs += [(statement.var, key)] if hasattr(statement, "var") else []
        for buffer, writes in () if inner else tree.accesses([statement]):
            needs.append((buffer, key) if writes else (key, buffer))
    live = closure([*outputs, *tree.parts_of(*results)], needs)
    return tree.copied(block, lambda statement, copy: [copy] if id(statement) in live else [])
