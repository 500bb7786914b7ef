"""The passes from groups to tasks, and from tasks to waves."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from miniflow.compiler.graph import Graph
from miniflow.compiler.loop_nest import lower_group
from miniflow.compiler.nodes import Group, Node, Number, Operand, Source, Task, Wave, in_commit
from miniflow.compiler.schedule import Schedule
from miniflow.core.dims import Dim
from miniflow.jit.tensor import Storage

MAX_TASKS = 32  # in a wave


def lower(graph: Graph, schedule: Callable[[Group], Schedule]) -> Graph:
    """Each group becomes tasks, each in a wave by itself. Groups of one form share their routines."""
    known: dict[Hashable, tuple[list[Task], list[Source]]] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if not isinstance(node, Group):
            nodes.append(node)
            continue
        form, values = _form(node)
        if form not in known:
            known[form] = lower_group(schedule(node)), values
        tasks, model = known[form]
        nodes += [Wave([task]) for task in _rebound(tasks, dict(zip(model, values, strict=True)), node)]
    return graph.with_nodes(nodes)


def _form(group: Group) -> tuple[Hashable, list[Source]]:
    """A key that is equal for groups with the same routines, and the storages and numbers that it omits."""
    values: dict[Source, int] = {}

    def form(item: Operand | Number | None) -> object:
        if isinstance(item, Operand):
            number = values.setdefault(item.storage, len(values))
            return (
                number,
                item.tensor.dims,
                item.role,
                item.axes,
                item.discarded,
                item.storage in group.private,
            )
        if item is None or isinstance(item.value, Dim):
            return item and item.value
        return values.setdefault(item, len(values))

    forms = tuple(
        (
            n.body,
            n.kind,
            n.rows,
            n.shape,
            n.when,
            n.repeat,
            n.cost,
            *map(form, (*n.arguments, *n.results, *n.operands)),
        )
        for n in group.launches
    )
    return (forms, group.loop, *map(form, group.operands if group.loop else ())), list(values)


def _rebound(tasks: list[Task], values: dict[Source, Source], group: Group) -> list[Task]:
    """Another group's tasks, with this group's storages and numbers."""

    def value(source: Source) -> Source:
        if isinstance(source, Storage) and source not in values:  # the routine's own temporary
            values[source] = replace(source)
        return values.get(source, source)

    return [
        replace(task, sources=[*map(value, task.sources)], writes=[*map(value, task.writes)], group=group)  # type: ignore[list-item]
        for task in tasks
    ]


def gather_waves(graph: Graph) -> Graph:
    """Move each task to the earliest wave that it can join. None passes a call, or enters the commit."""
    nodes: list[Node] = []
    read: dict[Storage, int] = {}  # for each storage: the place of the last wave that reads it
    written: dict[Storage, int] = {}
    floor, committing = 0, False
    for node in graph.nodes:
        if not isinstance(node, Wave):
            nodes.append(node)
            floor = len(nodes)
            continue
        for task in node.tasks:
            if not committing and in_commit(task):
                floor, committing = len(nodes), True
            after = [written.get(s, -1) for s in task.reads] + [read.get(s, -1) for s in task.writes]
            place = max(floor, max(after, default=-1) + 1)
            while place < len(nodes) and len(nodes[place].tasks) >= MAX_TASKS:  # type: ignore[union-attr]
                place += 1
            if place == len(nodes):
                nodes.append(Wave([]))
            nodes[place].tasks.append(task)  # type: ignore[union-attr]
            read.update({storage: max(place, read.get(storage, 0)) for storage in task.reads})
            written.update(dict.fromkeys(task.writes, place))
    return graph.with_nodes(nodes)
