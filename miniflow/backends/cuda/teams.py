"""Chooses the sizes of a group's teams and chunks. They follow from sizes alone, so sums are repeatable.

A team is the threads, from one to a whole thread block, that run one chunk of the group's items together.
"""

import math
from dataclasses import dataclass

import numpy as np

from miniflow.compiler.nodes import Group, Launch
from miniflow.compiler.scratch import Term, largest, terms_of, total
from miniflow.compiler.sums import SUM_ROWS
from miniflow.core.dims import ONE, Dim, as_dim
from miniflow.jit.language import Sum
from miniflow.jit.tensor import WIDE

WARP = 32
MAX_TEAM = 256  # threads; the prelude's `warp_results` is sized for it
BLOCK = 128  # threads in a block of teams that are no larger than a warp
RESIDENT = 2**18  # about as many threads as a large GPU runs at once
MAX_PARTIALS = 2**22  # elements in all chunks' totals for one Sum
MAX_SCRATCH = 2**26  # elements in all chunks' scratch, where only a run knows its size
BLOCK_ROWS = 16  # that a team takes through a `per_block` body
LOOP_ROWS = 4  # sequences that a team takes through a loop with products: few, so that a step is quick
FAN = 128  # how many chunks' sums one team joins


def teams_in_block(team: int) -> int:
    return BLOCK // max(team, 1) if team <= WARP else 1


def _team(threads: int) -> int:
    """The next power of two, up to MAX_TEAM."""
    team = 1
    while team < min(threads, MAX_TEAM):
        team *= 2
    return team


def _team_for_width(vector: int, width: int, least: int) -> int:
    """Two vectors for each thread, or four numbers, keep enough loads in flight."""
    return max(_team(-(-width // max(2 * vector, 4))), least)


def _team_for_lengths(rows: int, sequences: int, longest: int) -> int:
    """Suits the mean length, and grows while the longest sequence would keep an idle GPU waiting."""
    sequences = max(sequences, 1)
    balanced = int(math.sqrt(longest * RESIDENT // 16 // sequences))
    return _team(max(rows // sequences // 8, min(balanced, longest // 4), 2))


def _step(rows: int, sequences: int, team: int, least: int, most: int, partial: int) -> int:
    """The items in a chunk: enough chunks to fill the GPU, but few enough for their totals of a Sum."""
    items = rows + sequences
    step = max(min(items * team // RESIDENT, most), least, items * partial // MAX_PARTIALS)
    return step + -step % least


def _step_for_scratch(rows: int, sequences: int, step: int, least: int, scratch: int) -> int:
    chunks = max(MAX_SCRATCH // max(scratch, 1), 1)
    step = max(step, -(-(rows + sequences) // chunks))
    return step + -step % least


def _chunks(rows: int, sequences: int, step: int) -> int:
    return max(-(-(rows + sequences) // step), 1)


@dataclass(frozen=True)
class Teams:
    team: Dim  # threads that run a chunk together
    vector: int  # consecutive iterations of a `lanes` loop that a thread takes at once
    step: Dim  # items in a chunk
    chunks: Dim


def teams_of(group: Group) -> Teams:
    rows, kinds = group.rows, {launch.kind for launch in group.launches}
    team, vector = _team_of(group)
    # Items are rows; sequences, for a per-sequence body; or both, where rows are summed by sequence.
    counts = [as_dim(0) if "sequence" in kinds else rows, rows.parent if group.items == "sequences" else 0]
    partials = [operand.tensor.size for operand in group.operands if operand.role is Sum]
    if group.loop:
        least = most = LOOP_ROWS if group.has_blocks else 1
    elif kinds == {"flat"}:  # a multiple of the vector, so that chunks start aligned
        width = max(launch.shape[0].size or 1 for launch in group.launches)
        least = most = vector * (2 * MAX_TEAM // width)
    elif group.has_blocks:
        least = most = BLOCK_ROWS
    elif "sequence" in kinds:
        least = most = 1
    elif any(operand.role.sums for operand in group.operands):
        least, most = 4, min(max(8 * (team.size or WARP), 16), SUM_ROWS)
    else:  # finding a row's sequence costs a search for each chunk
        least, most = 1, 8 if any(launch.needs_lod for launch in group.launches) else 1
    limits = (least, 2**62, _widest(partials)) if partials else (least, most, 0)
    step = as_dim(least)
    if limits[1] > least:
        step = rows.derive(_step, *map(as_dim, (*counts, team, *limits)))
    if scratch := _chunk_scratch(group):
        step = rows.derive(_step_for_scratch, *map(as_dim, (*counts, step, least, total(scratch))))
    return Teams(team, vector, step, rows.derive(_chunks, *map(as_dim, counts), step))


def conditions_of(launches: list[Launch]) -> list[tuple[Dim, bool]]:
    """The conditions, each a size and a truth, under which the launches run. Empty if one always runs."""
    conditions = [launch.when for launch in launches if launch.when]
    return [*dict.fromkeys(conditions)] if len(conditions) == len(launches) else []


def _either(so_far: int, size: int, truth: int) -> int:
    return so_far != 0 or (size != 0) == (truth != 0)


def any_holds(conditions: list[tuple[Dim, bool]]) -> Dim:
    """1 in the runs that such conditions allow, and else 0."""
    holds = as_dim(not conditions)
    for size, truth in conditions:
        holds = size.derive(_either, holds, size, as_dim(truth))
    return holds


def packs(launch: Launch, terms: list[Term]) -> bool:
    """Whether scratch of this size is laid out by the sequences' offsets, instead of by chunk."""
    return launch.kind == "sequence" and max(len(term.lengths) for term in terms) == 1


def _chunk_scratch(group: Group) -> list[Dim]:
    """The sizes of each chunk's scratch that only a run knows."""
    launches = [launch for launch in group.launches if launch.kind != "block"]
    sizes = [(n, terms_of(n, size, ONE)) for n in launches for size in n.body.scratch.values()]
    needs = [largest(terms) for launch, terms in sizes if not packs(launch, terms)]
    return [size for size in needs if size.size is None]


def _widest(dims: list[Dim]) -> Dim:
    return max(dims, key=lambda dim: (dim.size is None, dim.size))


def _team_of(group: Group) -> tuple[Dim, int]:
    """The `team` and the `vector` of a group's `Teams`."""
    rows, vector = group.rows, 16 // np.dtype(group.launches[0].real).itemsize
    launches = [launch for launch in group.launches if launch.kind != "flat"]
    if not launches:
        return as_dim(MAX_TEAM), vector
    if any(launch.body.effects.multiplies for launch in launches):
        return as_dim(MAX_TEAM), 1
    widths = [
        w for launch in launches for w in launch.shape[-1:] or [o.tensor.width for o in launch.operands]
    ]
    width = _widest([ONE, *widths])
    if width.size is None:
        team = ONE
        for each in dict.fromkeys(widths):
            team = width.derive(_team_for_width, as_dim(vector), each, team)
        return team, vector
    if width is ONE and launches[0].kind == "sequence":
        return rows.derive(_team_for_lengths, rows, rows.parent, rows.longest), vector
    if width.size < WIDE:
        return as_dim(1 if width is ONE else 4), 1
    vector = 1 if width.size % vector or any(launch.repeat > 1 for launch in launches) else vector
    return as_dim(_team_for_width(vector, width.size, 1)), vector
