"""Cuts a group that multiplies blocks of rows into the parts that each suit one kernel."""

from miniflow.compiler.nodes import Group, Launch
from miniflow.jit.language import Siblings, Sum


def around_products(group: Group) -> list[Group]:
    """Cut a group where a row needs rows of other blocks, and leave its sums across rows to a later one.

    Without sums, the warps of a team take a block's rows side by side.
    """
    if not group.has_blocks:
        return [group]
    parts, sums = [Group([])], Group([])
    for index, launch in enumerate(group.launches):
        if _can_wait(launch, group.launches[index + 1 :]):
            sums.launches.append(launch)
            continue
        if any(o.role is Siblings and o.storage in parts[-1].writes for o in launch.operands):
            parts.append(Group([]))
        parts[-1].launches.append(launch)
    return [*parts, sums] if sums.launches else parts


def _can_wait(launch: Launch, later: list[Launch]) -> bool:
    """Whether it only sums across rows, and can run after the later launches."""
    only_sums = launch.writes and all(o.role is Sum for o in launch.operands if o.role.writes)
    overwritten = {storage for other in later for storage in other.writes}
    return launch.kind != "block" and bool(only_sums) and overwritten.isdisjoint(launch.reads + launch.writes)
