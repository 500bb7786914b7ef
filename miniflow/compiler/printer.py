"""A graph as text, and the rules that a well-formed one keeps."""

from collections.abc import Callable, Iterator

from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import (
    Agreement,
    Bind,
    Call,
    Copy,
    Demand,
    Group,
    Launch,
    Loop,
    Node,
    Number,
    Operand,
    Repeat,
    Wave,
    commits,
    ungrouped,
)
from miniflow.core.dims import Dim
from miniflow.jit import printer as tree_printer
from miniflow.jit.tensor import Storage, Tensor
from miniflow.jit.tree import Routine


def routines(graph: Graph) -> dict[Routine, str]:
    """A name for each distinct routine."""
    found = dict.fromkeys(
        task.routine for node in graph.nodes if isinstance(node, Wave) for task in node.tasks
    )
    return {routine: f"routine{number}" for number, routine in enumerate(found)}


class _Printer:
    """Tensors take their variables' names where they can. Sizes that a run decides are n0, n1 and so on."""

    def __init__(self, graph: Graph) -> None:
        self.names = {tensor.storage: variable.name for variable, tensor in reversed(graph.tensors.items())}
        self.named, self.dims, self.routines = len(self.names), dict[Dim, str](), routines(graph)

    def show(self, item: object) -> str:
        match item:
            case Dim():
                return (
                    self.dims.setdefault(item, f"n{len(self.dims)}") if item.size is None else str(item.size)
                )
            case Storage():
                return self.names.setdefault(item, f"t{len(self.names) - self.named}")
            case Tensor(storage, dims):
                return f"{self.show(storage)}[{self.join(dims)}]"
            case Operand(tensor, role):
                return f"{'discarded' if item.discarded else role.__name__} {self.show(tensor)}"
            case Number(value):
                return self.show(value)
            case Agreement(first, second, _, lods):
                return f"{self.show(first)} == {self.show(second)}{' with LoDs' * lods}"
        return str(item)

    def join(self, items: object) -> str:
        return ", ".join(self.show(item) for item in items if item is not None)  # type: ignore[attr-defined]

    def lines(self, node: Node) -> Iterator[str]:
        match node:
            case Launch():
                when = (
                    f" {'when' if node.when[1] else 'unless'} {self.show(node.when[0])}" if node.when else ""
                )
                call = f"{node.body.name}({self.join((*node.arguments, *node.results))})"
                yield f"launch {call} by {node.kind} of {self.show(node.rows)}{when}"
            case Copy(source, target):
                yield f"copy {self.show(source)} to {self.show(target)}"
            case Call():
                name = node.operation.type if node.operation else "Python"
                yield f"call {name}({self.join(node.reads)}), writing ({self.join(node.writes)})"
            case Demand(items) if wanted := [item for item in items if getattr(item, "size", None) is None]:
                yield f"demand {self.join(dict.fromkeys(wanted))}"
            case Bind(items, reads):
                yield f"bind {self.join(items) or 'nothing more'} from {self.join(reads) or 'the feeds'}"
            case Loop(time, steps, backward):
                yield f"loop {self.show(time)} {'down from' if backward else 'up to'} {self.show(steps)}"
            case Repeat(more):
                yield "repeat" + f" while {self.show(more)}" * (more.size is None)
            case Group(launches, private, loop):
                yield from (f"{line}, for each block of:" for line in (self.lines(loop) if loop else ()))
                hidden = self.join(storage for storage in dict.fromkeys(node.writes) if storage in private)
                yield f"group by {node.items}{f', keeping {hidden} private' * bool(private)}:"
                yield from (f"    {line}" for launch in launches for line in self.lines(launch))
            case Wave(tasks):
                yield "wave:"
                for task in tasks:
                    call = f"{self.routines[task.routine]}({self.join(task.reads)})"
                    yield f"    {call} in {self.show(task.chunks)} chunks"


def show(graph: Graph) -> str:
    printer = _Printer(graph)
    lines = [line for node in graph.nodes for line in printer.lines(node)]
    return "\n".join([*lines, f"return {printer.join(graph.results)}"])


def show_bodies(graph: Graph) -> str:
    bodies = dict.fromkeys(node.body for node in ungrouped(graph.nodes) if isinstance(node, Launch))
    return "\n\n".join(map(str, bodies))


def show_routines(graph: Graph, source: Callable[[Routine], str] | None = None) -> str:
    """As typed trees, or as the code that `source` gives."""
    named = [*routines(graph).items()]
    if not source:
        parts = (
            ((p, f"{name}_{i}") for i, p in enumerate(r.parts)) if r.parts else [(r, name)]
            for r, name in named
        )
        named = [pair for own in parts for pair in own]
    return "\n\n".join(
        f"# {name}\n{source(r)}" if source else tree_printer.show(name, r) for r, name in named
    )


def verify(graph: Graph) -> None:
    """Raise AssertionError at the first node that breaks a rule."""
    written: set[Storage] = set()
    private = {storage: node for node in graph.nodes if isinstance(node, Group) for storage in node.private}
    in_order = any(isinstance(node, Group | Wave) for node in graph.nodes)
    committing = False
    for body in {node.body for node in ungrouped(graph.nodes) if isinstance(node, Launch)}:
        body.verify()
    for node in graph.nodes:
        committing |= in_order and commits(node)
        if fault := _fault(node, written, private, committing):
            raise AssertionError(f"{fault}: {' '.join(_Printer(graph).lines(node))}")


def _fault(node: Node, written: set[Storage], private: dict[Storage, Group], committing: bool) -> str | None:
    for part in ungrouped([node]):
        written.update(part.writes)
        if not isinstance(part, Wave) and any(s.kind == "temporary" and s not in written for s in part.reads):
            return "a temporary is read before it is written"
        if any(storage.kind in ("feed", "constant", "table") for storage in part.writes):
            return "an input is written"
        if committing and (
            isinstance(part, Call | Bind) or (isinstance(part, Launch) and part.body.effects.can_fail)
        ):
            return "the commit can fail"
    if any(private.get(storage, node) is not node for storage in (*node.reads, *node.writes)):
        return "a group's private value is used outside it"
    for task in node.tasks if isinstance(node, Wave) else ():
        if any(not set(task.writes).isdisjoint(other.reads) for other in node.tasks if other is not task):  # type: ignore[union-attr]
            return "the tasks of a wave depend on each other"
        if committing and task.failures:
            return "the commit can fail"
    return None
