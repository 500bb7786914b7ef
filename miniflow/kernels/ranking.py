"""Kernels for ranking."""

from math import inf

from miniflow import jit
from miniflow.core.dtypes import NUMBERS
from miniflow.jit import In, Out, SeqIn, SeqSum, Siblings, lanes, length, position
from miniflow.kernels.losses import logistic_loss, logistic_loss_slope
from miniflow.kernels.softmax import log_softmax, log_softmax_grad, softmax_columns, softmax_columns_grad
from miniflow.kernels.top_k import top_k
from miniflow.ops import ranking as ops


@jit.per_sequence
def log_softmax_sequence(x: In, out: Out) -> None:
    if len(x) == 1 and abs(x[0]) < inf:
        out[0] = 0.0
    else:
        log_softmax(x, out)


@jit.per_sequence
def log_softmax_sequence_grad(out: In, d_out: In, d_x: Out) -> None:
    if len(out) == 1 and out[0] == 0.0:
        d_x[0] = d_out[0] - d_out[0]  # NaN, if that is not finite
    else:
        log_softmax_grad(out, d_out, d_x)


@jit.kernel(ops.sequence_log_softmax)
def sequence_log_softmax(ctx: jit.Context) -> None:
    x, out = ctx.input("X"), ctx.output("Out")
    if x.width.size == 1:
        log_softmax_sequence(x, out)
    else:
        softmax_columns(x, out, logarithm=True)


@jit.kernel(ops.sequence_log_softmax.grad)
def sequence_log_softmax_grad(ctx: jit.Context) -> None:
    out, d_out, d_x = ctx.input("Out"), ctx.grad("Out"), ctx.grad("X")
    if out.width.size == 1:
        log_softmax_sequence_grad(out, d_out, d_x)
    else:
        softmax_columns_grad(out, d_out, d_x, logarithm=True)


@jit.kernel(ops.sequence_topk, NUMBERS)
def sequence_topk(ctx: jit.Context) -> None:
    top_k(ctx.input("X"), ctx.output("Out"), ctx.output("Indices"))


@jit.per_row
def pair_losses(scores: Siblings, labels: Siblings, loss: SeqSum, pairs: SeqSum) -> None:
    """Each row takes its pairs with the rows before it."""
    score, label, total, count = scores[position()], labels[position()], 0.0, 0
    for j in lanes(position()):
        other = labels[j]
        if label > other or label < other:
            total += logistic_loss(score - scores[j], float(label > other))
            count += 1
    loss[0] += total
    pairs[0] += count


@jit.per_row
def pair_losses_grad(scores: Siblings, labels: Siblings, d_loss: SeqIn, d_score: Out) -> None:
    score, label, total = scores[position()], labels[position()], 0.0
    for j in lanes(length()):
        other = labels[j]
        if label > other or label < other:
            total += logistic_loss_slope(score - scores[j], float(label > other))
    d_score[0] = total * d_loss[0]


@jit.per_element
def per_pair(total: float, pairs: int, normalize: bool) -> float:
    return total / float(max(pairs, 1)) if normalize else total


def scored_lists(ctx: jit.Context) -> tuple[jit.Tensor, jit.Tensor]:
    """The scores and labels, each with the LoD that either has."""
    scores, labels = ctx.input("Score"), ctx.input("Label")
    rows = scores.rows if scores.rows.ragged else labels.rows
    return scores.reshape(rows), labels.reshape(rows)


@jit.kernel(ops.sequence_rank_loss)
def sequence_rank_loss(ctx: jit.Context) -> None:
    (scores, labels), out, pairs = scored_lists(ctx), ctx.output("Out"), ctx.output("Pairs")
    pair_losses(scores, labels, total := ctx.temporary(out.dims, out.dtype), pairs, over=scores.rows)
    per_pair(total, pairs, ctx.attr("normalize"), out=out)


@jit.kernel(ops.sequence_rank_loss.grad)
def sequence_rank_loss_grad(ctx: jit.Context) -> None:
    (scores, labels), d_out = scored_lists(ctx), ctx.grad("Out")
    d_total = ctx.temporary(d_out.dims, d_out.dtype)
    per_pair(d_out, ctx.input("Pairs"), ctx.attr("normalize"), out=d_total)
    pair_losses_grad(scores, labels, d_total, ctx.grad("Score").reshape(scores.rows))
