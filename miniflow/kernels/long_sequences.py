"""Launches that cut very long sequences into pieces, so that a whole GPU, or all threads, can work on one.

Sums by sequence need nothing here: the GPU's back end cuts those itself. Softmax and max pooling reduce each
piece, and then merge a sequence's pieces. In a step without a long sequence, only the merging body is
launched, and it takes each sequence whole.
"""

from math import exp

from miniflow import jit
from miniflow.core.dims import Dim, as_dim, product
from miniflow.jit import In, Out, SeqOut, Shared, SharedOut, lanes, length, row, sequence
from miniflow.kernels.maxima import better_in_column, pool_max
from miniflow.kernels.softmax import highest, reciprocal, shift_for, softmax, softmax_grad

SOFTMAX_PIECE = 8192  # rows, which the threads of a block share
MAX_PIECE = 512  # rows, which each thread reads in turn
START, STOP, SEQUENCE = range(3)  # the columns that describe a piece


@jit.helper
def own_pieces(size: int) -> tuple[int, int]:
    """Which rows of the table of pieces belong to this long sequence.

    The table has two rows for every `size` rows of the batch, so the ranges of two sequences never overlap.
    """
    first = 2 * row() // max(size, 1)
    return first, first + (length() + size - 1) // max(size, 1)


@jit.per_element
def empty_pieces() -> int:
    return 0


@jit.per_sequence
def cut(pieces: SharedOut, size: int) -> None:
    if length() > size:
        first, last = own_pieces(size)
        for k in lanes(first, last):
            start = (k - first) * size
            pieces[k, START], pieces[k, STOP] = row() + start, row() + min(start + size, length())
            pieces[k, SEQUENCE] = sequence()


def _exceeds(longest: int, size: int) -> int:
    return longest > size


def _places(rows: int, size: int) -> int:
    return 2 * rows // size


def _pieces(ctx: jit.Context, rows: Dim, size: int) -> tuple[jit.Tensor, Dim]:
    """The table of pieces, and whether any sequence is longer than `size`. Unused rows are empty pieces."""
    any_long = rows.derive(_exceeds, rows.longest, as_dim(size))
    pieces = ctx.temporary([rows.derive(_places, rows, as_dim(size)), 3], "int64")
    empty_pieces(out=pieces, when=any_long)
    cut(pieces, size, over=rows, when=any_long)
    return pieces, any_long


def _flat(*tensors: jit.Tensor) -> list[jit.Tensor]:
    """View each tensor as one row. The back end gives wide rows its largest team of threads."""
    return [tensor.reshape(1, tensors[0].size) for tensor in tensors]


@jit.per_row
def weigh_piece(piece: In, x: Shared, top: Out, total: Out) -> None:
    top[0] = best = highest(x, piece[START], piece[STOP])
    shift, weight = shift_for(best), 0.0
    for i in lanes(piece[START], piece[STOP]):
        weight += exp(x[i] - shift)
    total[0] = weight


@jit.per_sequence
def softmax_or_merge(x: In, tops: Shared, totals: Shared, out: Out, shift: SeqOut, factor: SeqOut) -> None:
    if length() <= SOFTMAX_PIECE:
        softmax(x, out)
    else:
        first, last = own_pieces(SOFTMAX_PIECE)
        own, total = shift_for(highest(tops, first, last)), 0.0
        for k in lanes(first, last):
            total += totals[k] * exp(tops[k] - own)
        shift[0], factor[0] = own, reciprocal(total)


@jit.per_row
def softmax_piece(piece: In, x: Shared, shifts: Shared, factors: Shared, out: SharedOut) -> None:
    shift, factor = shifts[piece[SEQUENCE]], factors[piece[SEQUENCE]]
    for i in lanes(piece[START], piece[STOP]):
        out[i] = exp(x[i] - shift) * factor


def softmax_in_pieces(ctx: jit.Context, x: jit.Tensor, out: jit.Tensor) -> None:
    pieces, any_long = _pieces(ctx, x.rows, SOFTMAX_PIECE)
    tops, totals = (ctx.temporary([pieces.rows], x.dtype) for _ in range(2))
    shifts, factors = (ctx.temporary([x.rows.parent], x.dtype) for _ in range(2))
    all_x, all_out = _flat(x, out)
    weigh_piece(pieces, all_x, tops, totals, when=any_long)
    softmax_or_merge(x, tops, totals, out, shifts, factors)
    softmax_piece(pieces, all_x, shifts, factors, all_out, when=any_long)


@jit.per_row
def dot_piece(piece: In, out: Shared, d_out: Shared, dot: Out) -> None:
    total = 0.0
    for i in lanes(piece[START], piece[STOP]):
        total += out[i] * d_out[i]
    dot[0] = total


@jit.per_sequence
def softmax_grad_or_merge(out: In, d_out: In, dots: Shared, d_x: Out, dot: SeqOut) -> None:
    if length() <= SOFTMAX_PIECE:
        softmax_grad(out, d_out, d_x)
    else:
        first, last = own_pieces(SOFTMAX_PIECE)
        total = 0.0
        for k in lanes(first, last):
            total += dots[k]
        dot[0] = total


@jit.per_row
def softmax_grad_piece(piece: In, out: Shared, d_out: Shared, dots: Shared, d_x: SharedOut) -> None:
    dot = dots[piece[SEQUENCE]]
    for i in lanes(piece[START], piece[STOP]):
        d_x[i] = out[i] * (d_out[i] - dot)


def softmax_grad_in_pieces(ctx: jit.Context, out: jit.Tensor, d_out: jit.Tensor, d_x: jit.Tensor) -> None:
    pieces, any_long = _pieces(ctx, out.rows, SOFTMAX_PIECE)
    by_piece, by_sequence = (ctx.temporary([rows], out.dtype) for rows in (pieces.rows, out.rows.parent))
    all_out, all_d_out, all_d_x = _flat(out, d_out, d_x)
    dot_piece(pieces, all_out, all_d_out, by_piece, when=any_long)
    softmax_grad_or_merge(out, d_out, by_piece, d_x, by_sequence)
    softmax_grad_piece(pieces, all_out, all_d_out, by_sequence, all_d_x, when=any_long)


@jit.per_row
def max_piece(piece: In, x: Shared, best: Out, at: Out) -> None:
    if piece[START] < piece[STOP]:
        pool_max(x[piece[START] : piece[STOP]], best, at, 0.0)


@jit.per_sequence
def max_or_merge(x: In, bests: Shared, rows: Shared, out: SeqOut, index: SeqOut, pad_value: float) -> None:
    if length() <= MAX_PIECE:
        pool_max(x, out, index, pad_value)
    else:
        first, last = own_pieces(MAX_PIECE)
        for j in lanes(len(out)):
            out[j], k = better_in_column(bests, first + 1, last, j, bests[first, j], first)
            index[j] = (k - first) * MAX_PIECE + rows[k, j]


def column_maxima(
    ctx: jit.Context, x: jit.Tensor, out: jit.Tensor, index: jit.Tensor, pad_value: float = 0.0
) -> None:
    """Declare each sequence's maxima and their rows. A CPU needs pieces only to share a lone sequence."""
    if ctx.on_host and x.rows.parent.size != 1:
        pool_max(x, out, index, pad_value)
        return
    pieces, any_long = _pieces(ctx, x.rows, MAX_PIECE)
    bests, rows = (ctx.temporary([pieces.rows, x.width], dtype) for dtype in (x.dtype, "int64"))
    max_piece(pieces, x, bests, rows, when=any_long, cost=product([MAX_PIECE, x.width]))
    # A cost keeps it out of fusion. On a CPU, whatever fused with it would run on one thread too.
    max_or_merge(x, bests, rows, out, index, pad_value, cost=x.width if ctx.on_host else None)
