"""The kernel for the edit distance."""

from miniflow import jit
from miniflow.core.dtypes import INTS
from miniflow.jit import In, SeqOut, lanes, local
from miniflow.ops import edit_distance as ops

WORD, ALL = 64, -1  # the bits in an integer, and all of them set


@jit.per_sequence
def levenshtein(a: In, b: In, out: SeqOut) -> None:
    """Myers's bit-vector algorithm, on the table of distances between prefixes, in bands of 64 rows.

    Neighbours in that table differ by 1, 0 or -1. Bit i of `rises` or `falls` tells how row i of the band
    differs from the row above, in the current column. `steps` has the differences along the last row so far.
    """
    steps = local(len(b), dtype="int32")
    for j in lanes(len(b)):
        steps[j] = 1
    for first in range(0, len(a), WORD):
        rows, rises, falls = min(len(a) - first, WORD), ALL, 0
        for j in range(len(b)):
            matches, step = 0, steps[j]
            for i in lanes(rows):
                matches += int(a[first + i] == b[j]) << (i & 63)
            free = matches | falls | int(step < 0)
            same_as_diagonal = (((free & rises) + rises) ^ rises) | free
            grows, shrinks = falls | (same_as_diagonal | rises) ^ ALL, rises & same_as_diagonal
            steps[j] = (grows >> (rows - 1 & 63) & 1) - (shrinks >> (rows - 1 & 63) & 1)
            grows, shrinks = grows << 1 | int(step > 0), shrinks << 1 | int(step < 0)
            rises, falls = shrinks | (same_as_diagonal | grows) ^ ALL, grows & same_as_diagonal
    distance = len(a)
    for j in lanes(len(b)):
        distance += steps[j]
    out[0] = distance


@jit.kernel(ops.edit_distance, INTS)
def edit_distance(ctx: jit.Context) -> None:
    b = ctx.input("B")
    levenshtein(ctx.input("A"), b, ctx.output("Out"), cost=b.rows.longest)
