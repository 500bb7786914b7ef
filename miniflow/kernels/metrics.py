"""Kernels for measures of a ranking."""

from math import exp, expm1, inf, log, nan

import numpy as np

from miniflow import jit
from miniflow.core.dims import MAX_SIZE, ONE
from miniflow.jit import In, SeqOut, Shared, View, lanes, local
from miniflow.kernels.ranking import scored_lists
from miniflow.ops import metrics as ops


@jit.helper
def unless_nan(value: float, score: View, label: View) -> float:
    nans = 0
    for i in lanes(score.size):
        nans += score[i] != score[i] or label[i] != label[i]
    return nan if nans else value


@jit.helper
def end_of_ties(x: View, order: View, start: int) -> int:
    """Where the run of equal values that begins at `start` ends, in this order."""
    stop = start + 1
    while stop < x.size and x[order[stop]] == x[order[start]]:
        stop += 1
    return stop


@jit.helper
def discounted_gain(score: View, gains: View, discounts: View, k: int) -> float:
    """Tied results share their gains."""
    order, start, total = jit.argsort(score, True), 0, 0.0
    while start < min(k, score.size):
        stop, gain, discount = end_of_ties(score, order, start), 0.0, 0.0
        for rank in range(start, stop):
            gain += gains[order[rank]]
            discount += discounts[rank] if rank < k else 0.0
        total += gain * discount / float(stop - start)
        start = stop
    return total


@jit.per_sequence
def normalized_gain(score: In, label: In, discounts: Shared, out: SeqOut, k: int) -> None:
    top, gains = 0.0, local(label.size)
    for i in lanes(label.size):
        top = max(top, float(label[i]))
    for i in lanes(label.size):  # over 2**top, so that no gain overflows
        own = float(label[i])
        gains[i] = exp((own - top) * log(2.0)) * -expm1(-own * log(2.0)) if own > 0.0 else 0.0
    ideal = discounted_gain(gains, gains, discounts, k)
    ratio = min(discounted_gain(score, gains, discounts, k) / ideal, 1.0) if top > 0.0 else 0.0
    out[0] = unless_nan(ratio, score, label)


def _discounts(ranks: int, width: int) -> np.ndarray:
    return 1 / np.log2(np.arange(ranks)[:, None] + 2)


@jit.kernel(ops.ndcg)
def ndcg(ctx: jit.Context) -> None:
    score, label = scored_lists(ctx)
    discounts = ctx.table(_discounts, score.rows.longest, ONE, score.dtype)
    normalized_gain(score, label, discounts, ctx.output("Out"), ctx.attr("k") or MAX_SIZE)


@jit.per_sequence
def expected_reciprocal_rank(score: In, label: In, out: SeqOut) -> None:
    best, above, tied, hits = -inf, 0, 0, 0
    for i in lanes(score.size):
        best = max(best, score[i] if label[i] > 0 else -inf)
    for i in lanes(score.size):
        above += score[i] > best
        tied += score[i] == best
        hits += score[i] == best and label[i] > 0
    total, none_yet = 0.0, 1.0  # the chance that all tied results so far were misses
    for misses in range(tied - hits + 1 if hits else 0):
        total += none_yet * (hits / (tied - misses) / (above + misses + 1))
        none_yet *= (tied - hits - misses) / (tied - misses)
    out[0] = unless_nan(total, score, label)


@jit.kernel(ops.reciprocal_rank)
def reciprocal_rank(ctx: jit.Context) -> None:
    expected_reciprocal_rank(*scored_lists(ctx), ctx.output("Out"))


@jit.per_sequence
def area(score: In, label: In, out: SeqOut) -> None:
    """Counts in halves the pairs that are in the right order; a tie is one half."""
    order, start, negatives, halves = jit.argsort(score), 0, 0, 0
    while start < score.size:
        stop, hits = end_of_ties(score, order, start), 0
        for rank in range(start, stop):
            hits += label[order[rank]] > 0
        misses = stop - start - hits
        start, negatives, halves = stop, negatives + misses, halves + hits * (2 * negatives + misses)
    pairs = negatives * (score.size - negatives)
    out[0] = unless_nan(halves / (2 * pairs) if pairs else 0.5, score, label)


@jit.kernel(ops.auc)
def auc(ctx: jit.Context) -> None:
    area(*scored_lists(ctx), ctx.output("Out"))
