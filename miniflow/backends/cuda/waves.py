"""The order of a GPU's launches. Each takes all the tasks that are ready and that suit one kernel.

The order is that of list scheduling: the task that the longest chain of launches must wait for goes first.
A guarded task seldom has work, and so is not counted. It shares a launch if it can wait for one, and
otherwise gets one that most runs skip.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from miniflow.backends.cuda.merging import is_heavy, merged
from miniflow.backends.cuda.schedule import routine_of
from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Node, Task, Wave, in_commit
from miniflow.jit.tensor import Storage


def gather_waves(graph: Graph) -> Graph:
    """No task passes a node that is no wave, or enters the commit."""
    nodes: list[Node] = []
    for are_waves, run in groupby(graph.nodes, lambda node: isinstance(node, Wave)):
        if not are_waves:
            nodes += run
            continue
        tasks = [task for wave in run for task in wave.tasks]  # type: ignore[union-attr]
        commit = next((index for index, task in enumerate(tasks) if in_commit(task)), len(tasks))
        nodes += [Wave(merged(wave)) for part in (tasks[:commit], tasks[commit:]) for wave in _waves(part)]
    return graph.with_nodes(nodes)


def _waves(tasks: list[Task]) -> Iterator[list[Task]]:
    followers = _followers(tasks)
    awaited = dict.fromkeys(tasks, 0)
    urgency: dict[Task, tuple[int, bool]] = {}  # the launches from this one on, and whether it is guarded
    for task in reversed(tasks):
        guarded = bool(routine_of(task).guards)
        behind = max((urgency[follower][0] for follower in followers[task]), default=0)
        urgency[task] = behind + (not guarded), guarded
        for follower in followers[task]:
            awaited[follower] += 1
    ready = [task for task in tasks if not awaited[task]]
    while ready:
        ready.sort(key=urgency.__getitem__, reverse=True)  # urgent tasks also get a kernel's first blocks
        first = ready[0]
        wave = [task for task in ready if is_heavy(task) == is_heavy(first)]
        if routine_of(first).guards:
            wave = [task for task in wave if urgency[task] == urgency[first]]
        yield wave
        taken = set(wave)
        ready = [task for task in ready if task not in taken]
        for follower in (follower for task in wave for follower in followers[task]):
            awaited[follower] -= 1
            ready += [] if awaited[follower] else [follower]


def _followers(tasks: list[Task]) -> dict[Task, list[Task]]:
    """For each task, those that must wait for it."""
    followers: dict[Task, list[Task]] = {task: [] for task in tasks}
    writer: dict[Storage, Task] = {}
    readers: dict[Storage, list[Task]] = defaultdict(list)  # since it was last written
    for task in tasks:
        earlier = {writer[storage] for storage in task.reads if storage in writer}
        for other in earlier.union(*(readers.pop(storage, ()) for storage in task.writes)):
            followers[other].append(task)
        for storage in task.reads:
            readers[storage].append(task)
        writer.update(dict.fromkeys(task.writes, task))
    return followers
