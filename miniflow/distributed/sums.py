"""Sums the gradients of a round's lookups by distinct id, before they travel."""

from collections.abc import Sequence
from typing import NamedTuple

from miniflow import jit
from miniflow.backends.cpu import pool
from miniflow.core.dims import ONE, Dim, product
from miniflow.jit import In, Out, Scatter, Shared, SharedOut, lanes, prefetch, row
from miniflow.jit.language import LOOKAHEAD, InTurn
from miniflow.jit.standard import add_rows, copy
from miniflow.ops.concat import total

# On one thread, each term is added straight to its id's row. Rounding errors grow with the number of terms,
# so a row takes at most TERM_MASK of them. An id with more moves on to a spare row, which is added in last.
# A cursor says where an id's next term goes: it is `row << TERM_BITS | terms already in that row`.
TERM_BITS = 11
TERM_MASK = 2**TERM_BITS - 1


class Terms(NamedTuple):
    """One lookup's gradient."""

    values: jit.Tensor
    numbers: jit.Tensor  # the row of the sum that each of its rows goes to
    ids: jit.Tensor | None  # given if the lookup has a padding id, whose rows count as zeros
    padding_idx: int


@jit.per_row
def add_by_id(values: In, factor: float, sums: Scatter, ids: In, padding_idx: int) -> None:
    is_padding = ids is not None and ids[0] == padding_idx
    for j in lanes(len(values)):
        sums[j] += 0.0 if is_padding else factor * values[j]


@jit.per_row
def add_in_turn(values: In, factor: float, sums: InTurn, targets: Shared, ids: In, padding_idx: int) -> None:
    """A row's first term replaces what it held, so the sums need no zeroing."""
    prefetch(sums, targets[min(row() + LOOKAHEAD, len(targets) - 1)] >> TERM_BITS)
    target, is_first = sums.row(targets[row()] >> TERM_BITS), targets[row()] & TERM_MASK == 0
    is_padding = ids is not None and ids[0] == padding_idx
    for j in lanes(len(values)):
        target[j] = (0.0 if is_first else target[j]) + (0.0 if is_padding else factor * values[j])


@jit.per_element
def first_cursor() -> int:
    return jit.element() << TERM_BITS


@jit.per_row
def choose_targets(
    numbers: Shared, cursors: SharedOut, spares: SharedOut, taken: SharedOut, targets: SharedOut
) -> None:
    """Give each term the cursor of its id, and advance that cursor.

    `taken` counts the spare rows in use, and `spares` says which row each of them must be added to.
    """
    for i in range(numbers.size):
        number = numbers[i]
        cursor = cursors[number]
        if cursor & TERM_MASK == TERM_MASK:
            spares[taken[0]], cursor = number, cursors.size + taken[0] << TERM_BITS
            taken[0] += 1
        targets[i], cursors[number] = cursor, cursor + 1


@jit.per_row
def copy_spare_rows(sums: Shared, first: int, taken: Shared, out: Out) -> None:
    for j in lanes(len(out)):
        out[j] = sums[first + row(), j] if row() < taken[0] else 0.0


def _spare_rows(terms: int) -> int:
    return terms // TERM_MASK


def with_spare_rows(rows: Dim, ids: Sequence[jit.Tensor]) -> Dim:
    """`rows`, plus the most spare rows that the sums for these columns of ids can need."""
    return total([rows, Dim.computed(_spare_rows, total([column.rows for column in ids]))])


def _difference(first: int, second: int) -> int:
    return first - second


def summed(ctx: jit.Context, gradients: Sequence[Terms], rows: Dim, room: Dim, factor: float) -> jit.Tensor:
    """For each of `rows` distinct ids, `factor` times the sum of its terms. `room` is from `with_spare_rows`.

    Several threads must first sort the terms by id. One thread is faster with the batch's own order.
    """
    width, dtype = gradients[0].values.width, gradients[0].values.dtype
    sums = ctx.temporary([room, width], dtype)
    if not ctx.on_host or pool.threads() > 1:
        copy(0.0, out=(sums := sums.reshape(rows, width)))
        for values, numbers, *padding in gradients:
            add_by_id(values, factor, sums, *padding, ids=numbers)
        return sums
    spare_rows = Dim.computed(_difference, room, rows)
    cursors, spares, taken = (ctx.temporary([size], "int64") for size in (rows, spare_rows, 1))
    first_cursor(out=cursors)
    all_targets = [ctx.temporary([terms.numbers.rows], "int64") for terms in gradients]
    copy(0, out=spares)
    copy(0, out=taken)
    for (_, numbers, *_), targets in zip(gradients, all_targets, strict=True):
        choose_targets(numbers, cursors, spares, taken, targets, over=ONE, cost=product([numbers.rows, 8]))
    for (values, _, *padding), targets in zip(gradients, all_targets, strict=True):
        add_in_turn(values, factor, sums, targets, *padding)
    copy_spare_rows(sums, rows, taken, overflow := ctx.temporary([spare_rows, width], dtype))
    add_rows(overflow, sums, ids=spares)
    return sums.reshape(rows, width)
