"""The passes, in the order that they run."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Protocol

from miniflow.compiler.checks import check_bounds, check_nan
from miniflow.compiler.commit import commit_last, launch_copies, snapshot_state, update_in_place
from miniflow.compiler.dead_code import drop_dead_code
from miniflow.compiler.declare import declare
from miniflow.compiler.fusion import fuse, group_singly, hoist_preparations, mark_private
from miniflow.compiler.graph import Graph, Pass
from miniflow.compiler.lowering import lower
from miniflow.compiler.nodes import Group
from miniflow.compiler.recompute import recompute
from miniflow.compiler.schedule import Schedule
from miniflow.compiler.sizes import bind_sizes
from miniflow.compiler.steps import fuse_loops, hoist_invariants
from miniflow.core.device import Device
from miniflow.core.program import Operation, Program
from miniflow.core.variable import Variable


class Target(Protocol):
    """What the compiler asks of a back end."""

    device: Device
    passes: Sequence[Pass]  # its own passes, which run just before `lower`
    schedule: Callable[[Group], Schedule]
    gather_waves: Pass
    runs_loops: bool


@dataclass(frozen=True)
class Options:
    library: str = "plain"
    fuse: bool = True
    check_bounds: bool = False
    check_nan: bool = False
    rewrite: Callable[[list[Operation]], list[Operation]] = list  # edits the operations that the run needs
    first: tuple[Pass, ...] = ()  # more passes, for the nodes as they were declared
    last: tuple[Pass, ...] = ()  # and for the tasks, before they are gathered in waves


def passes(target: Target, options: Options) -> list[Pass]:
    return [
        *options.first,
        *([check_nan] if options.check_nan else []),
        *([check_bounds] if options.check_bounds else []),
        bind_sizes,
        update_in_place,
        launch_copies,
        drop_dead_code,
        commit_last,
        hoist_invariants,
        *([fuse_loops] if options.fuse and target.runs_loops else []),
        *([hoist_preparations, fuse, recompute, drop_dead_code] if options.fuse else [group_singly]),
        snapshot_state,
        *([mark_private] if options.fuse else []),
        *target.passes,
        update_wrapper(partial(lower, schedule=target.schedule), lower),
        *options.last,
        *([target.gather_waves] if options.fuse else []),
    ]


def stages(
    program: Program, fetches: Sequence[Variable], target: Target, options: Options
) -> Iterator[tuple[str, Graph]]:
    """The graph as declared, and after each pass."""
    graph = declare(program, fetches, target.device, options.library, options.rewrite)
    yield "declare", graph
    for apply in passes(target, options):
        graph = apply(graph)
        yield apply.__name__, graph


def compiled(program: Program, fetches: Sequence[Variable], target: Target, options: Options) -> Graph:
    return deque(stages(program, fetches, target, options), maxlen=1)[0][1]
