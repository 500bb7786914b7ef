"""The kernel of `beam_search`: a loop in which each source has `beam_size` rows, best first.

A row without a hypothesis has the score -inf. One that has ended stays in the beam for as long as it is
among the best. Each step notes where its rows came from, and the ids are read backwards from those notes.
"""

from math import inf

from miniflow import jit
from miniflow.compiler.nodes import Loop
from miniflow.core.dims import Dim, product
from miniflow.core.dtypes import DTYPES
from miniflow.jit import In, Out, SeqIn, Shared, SharedOut, Sum, View, length, position, require, row
from miniflow.jit.standard import copy
from miniflow.kernels.lookup import first_value
from miniflow.kernels.loops import declare_step, seeds_at, slot
from miniflow.kernels.steps import Selection, repeating
from miniflow.ops import loops as ops

NO_ID = -1  # what a hypothesis that has ended adds


@jit.per_row
def start_beam(
    beam_size: int, start_id: int, source: Out, last: Out, score: Out, size: Out, live: Out
) -> None:
    first = row() % beam_size == 0
    source[0], last[0], size[0] = row() // beam_size, start_id, 0
    score[0], live[0] = 0.0 if first else -inf, int(first)


@jit.helper
def offer(score: float, parent: int, id: int, best: View, parents: View, ids: View) -> None:
    """Put a candidate in its place among the best. Of equals, the earlier stays ahead."""
    place = best.size - 1
    if score > best[place]:
        while place and score > best[place - 1]:
            best[place], parents[place], ids[place] = best[place - 1], parents[place - 1], ids[place - 1]
            place -= 1
        best[place], parents[place], ids[place] = score, parent, id


@jit.per_row
def choose(logs: Shared, scores: In, live: In, end_id: int, best: Out, parents: Out, ids: Out) -> None:
    """One source's next beam."""
    require(0 <= end_id < logs.width, "end_id is {}, but the step scores only {} ids", end_id, logs.width)
    first = row() * len(scores)
    for k in range(len(scores)):
        best[k], parents[k], ids[k] = -inf, first + k, NO_ID
    for k in range(len(scores)):
        if not live[k]:
            offer(scores[k], first + k, NO_ID, best, parents, ids)
        for id in range(logs.width if live[k] else 0):
            score = scores[k] + logs[first + k, id]
            require(score == score, "the step gave NaN for id {} of source {}", id, row())
            offer(score, first + k, id, best, parents, ids)


@jit.per_row
def extend(
    parent: In, id: In, sizes: Shared, start_id: int, end_id: int, size: Out, last: Out, live: Out, count: Sum
) -> None:
    """Add the chosen id to a hypothesis. The step also runs on ended rows, so those get `start_id`."""
    goes_on = id[0] != NO_ID and id[0] != end_id
    size[0], last[0] = sizes[parent[0]] + (id[0] != NO_ID), id[0] if goes_on else start_id
    live[0] = int(goes_on)
    count[0] += int(goes_on)


@jit.per_row
def note(parent: In, id: In, time: int, parents: SharedOut, ids: SharedOut, steps: Out) -> None:
    parents[time - 1, row()], ids[time - 1, row()], steps[0] = parent[0], id[0], time


@jit.per_element
def length_if_found(size: int, score: float) -> int:
    return size if score > -inf else 0


@jit.per_row
def list_found(scores: SeqIn, beam_size: int, score: Out, place: Out) -> None:
    score[0], place[0] = scores[position()], jit.sequence() * beam_size + position()


@jit.per_sequence
def trace_back(place: SeqIn, steps: Shared, parents: Shared, ids: Shared, out: Out) -> None:
    at, left = place[0], length()
    for time in range(steps[at] - 1, -1, -1):
        if ids[time, at] != NO_ID:
            left -= 1
            out[left] = ids[time, at]
        at = parents[time, at]


def _same(size: int) -> int:
    return size


@jit.kernel(ops.beam_search, DTYPES)
def beam_search(ctx: jit.Context) -> None:
    body, beam_size, start_id, end_id = map(ctx.attr, ("step", "beam_size", "start_id", "end_id"))
    lengths, real = ctx.output("Lengths"), ctx.output("Scores").dtype
    rows, time = product(lengths.dims), Dim("the number of the step")
    rows = rows if rows.size is None else Dim.computed(_same, rows)  # the step was built for any number

    def column(dtype: str = "int64") -> jit.Tensor:
        return ctx.temporary([rows], dtype)

    def by_source(*columns: jit.Tensor) -> list[jit.Tensor]:
        return [column.reshape(*lengths.dims) for column in columns]

    sources, last, scores, sizes, live, steps = column(), column(), column(real), column(), column(), column()
    start_beam(beam_size, start_id, sources, last, scores, sizes, live)
    beams = Selection(ctx, sources)
    states = [*map(beams.take, slot(ctx, "Init"))]
    outer = zip(slot(ctx, "Outer"), ctx.attr("outer_depths"), strict=True)
    given = [*states, last, *(t if depth is None else beams.take(t, depth) for t, depth in outer)]
    step = ops.Step(rows, lambda own, depth: beams.indices(own, depth).rows)
    values = step.call(body, ops.beam_inputs(ctx.operation.inputs, ctx.operation.attrs))
    inputs, results = ([values[name] for name in names] for names in (body.inputs, body.results))
    all_parents, all_ids = (ctx.temporary([ctx.attr("max_length"), rows], "int64") for _ in range(2))

    with repeating(ctx, Loop(time, all_ids.rows)) as repeat:
        tensors = dict(zip(inputs, given + seeds_at(ctx, time), strict=True))
        declare_step(ctx, step, tensors, results)
        *next_states, logs = (tensors[result] for result in results)
        best, parents, ids, next_sizes = column(real), column(), column(), column()
        cost = product([beam_size, logs.width, 4])
        choose(logs, *by_source(scores, live), end_id, *by_source(best, parents, ids), cost=cost)
        chosen = [*map(Selection(ctx, parents).take, next_states)]
        live_count = ctx.temporary([1], "int64")
        extend(parents, ids, sizes, start_id, end_id, next_sizes, last, live, live_count)
        note(parents, ids, time, all_parents, all_ids, steps)
        for value, state in zip([*chosen, best, next_sizes], [*states, scores, sizes], strict=True):
            copy(value, out=state)
        repeat.more = Dim.computed(first_value, live_count)

    length_if_found(*by_source(sizes, scores), out=lengths)
    found = ctx.output("Scores")
    list_found(*by_source(scores), beam_size, found, places := ctx.temporary(found.dims, "int64"))
    trace_back(places, steps, all_parents, all_ids, ctx.output("Ids"))
