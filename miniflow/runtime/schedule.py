"""Orders a plan's steps: everything that can fail first, then the commit that writes state."""

from collections import defaultdict
from typing import Any

from miniflow.jit.launching import Recorder, copy
from miniflow.jit.steps import Group, Launch, Storage, Tensor, commits
from miniflow.runtime.declare import Declaration
from miniflow.runtime.fusion import fuse, live, mark_private
from miniflow.runtime.recompute import recompute


def schedule(declaration: Declaration, fused: bool) -> list[Any]:
    """Groups, calls and stages, in the order that they run."""
    declared = live(declaration.steps)
    compute = [step for step in declared if not commits(step)]
    commit = [Group([step]) for step in declared if commits(step)]
    if fused:
        compute = fuse(compute, declaration.sizes)
        recompute(compute + commit, declaration.sizes)
    else:
        compute = [Group([step]) if isinstance(step, Launch) else step for step in compute]
    steps = live(compute + _snapshots(commit, declaration) + commit)
    if fused:
        mark_private(steps, declaration.sizes)
    return steps


def _snapshots(commit: list[Group], declaration: Declaration) -> list[Group]:
    """Copies of the state that one operation reads in the commit and another changes there."""
    updaters: dict[Storage, set[object]] = defaultdict(set)
    for launch in (launch for group in commit for launch in group.launches):
        for storage in (storage for storage in launch.writes if storage.kind == "state"):
            updaters[storage].add(launch.operation)
    recorder = Recorder(declaration.device, declaration.sizes.need)
    copies: dict[Storage, Storage] = {}
    with recorder.recording(None):
        for group in commit:
            for index, launch in enumerate(group.launches):
                stale = [s for s in launch.reads if s in updaters and launch.operation not in updaters[s]]
                for storage in stale:
                    if storage not in copies:
                        copies[storage] = Storage(storage.dims, storage.dtype)
                        copy(Tensor(storage, storage.dims), out=Tensor(copies[storage], storage.dims))
                group.launches[index] = launch.with_storages({storage: copies[storage] for storage in stale})
    return [Group([step]) for step in recorder.steps if isinstance(step, Launch)]
