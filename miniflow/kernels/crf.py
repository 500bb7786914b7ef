"""Kernels for the linear-chain CRF.

Scores stay in the log domain, and each step takes out its own maximum, so neither large scores nor long
sequences lose precision. With K tags, a row of the trellis holds three parts of K:

- alpha: the log-sum of the paths that end here in each tag, less the largest;
- for each tag, the shift and the factor that turn its incoming scores into probabilities.
"""

from math import exp, inf, log

from miniflow import jit
from miniflow.jit import In, Out, SeqIn, SeqOut, Shared, Sum, View, lanes, require
from miniflow.kernels.maxima import exceeds
from miniflow.kernels.softmax import highest, reciprocal, shift_for
from miniflow.ops import crf as ops

START, END, PAIRS = range(3)  # rows of Transition


@jit.helper
def checked_tag(tag: int, tags: int) -> int:
    require(0 <= tag < tags, "label {} is outside the {} tags", tag, tags)
    return tag


@jit.helper
def best_incoming(before: View, transition: View, j: int) -> float:
    top = -inf
    for i in range(transition.width):
        top = max(top, before[i] + transition[PAIRS + i, j])
    return top


@jit.helper
def lower_to_zero(scores: View, tags: int) -> None:
    """Subtract the largest score from all."""
    shift = shift_for(highest(scores, 0, tags))
    for j in lanes(tags):
        scores[j] -= shift


@jit.helper
def ending(alpha: View, transition: View) -> tuple[float, float]:
    """The shift of the last row's scores, and the sum of their exponentials."""
    top, total = -inf, 0.0
    for j in lanes(transition.width):
        top = max(top, alpha[j] + transition[END, j])
    shift = shift_for(top)
    for j in lanes(transition.width):
        total += exp(alpha[j] + transition[END, j] - shift)
    return shift, total


@jit.per_sequence
def forward(emission: In, transition: Shared, label: In, trellis: Out, costs: Out, out: SeqOut) -> None:
    """The cost sums each label's -log probability, given the next. No term is negative, so none cancel."""
    tags, last, tag, cost = transition.width, len(emission) - 1, 0, 0.0
    for t in range(last + 1):
        before, tag = tag, checked_tag(label[t], tags)
        if t:
            for j in lanes(tags):
                shift, total = shift_for(best_incoming(trellis.row(t - 1), transition, j)), 0.0
                for i in range(tags):
                    total += exp(trellis[t - 1, i] + transition[PAIRS + i, j] - shift)
                trellis[t, j] = shift + emission[t, j] + log(total)
                trellis[t, tags + j], trellis[t, 2 * tags + j] = shift, reciprocal(total)
            costs[t] = trellis[t, tags + tag] - (trellis[t - 1, before] + transition[PAIRS + before, tag])
        else:
            for j in lanes(tags):
                trellis[0, j] = transition[START, j] + emission[0, j]
                trellis[0, tags + j] = trellis[0, 2 * tags + j] = 0.0
        lower_to_zero(trellis.row(t), tags)
    if last >= 0:
        for t in lanes(1, last + 1):
            cost += costs[t] - log(trellis[t, 2 * tags + label[t]])
        last_shift, last_total = ending(trellis.row(last), transition)
        cost += last_shift - (trellis[last, tag] + transition[END, tag]) + shift_for(log(last_total))
    out[0] = cost


@jit.kernel(ops.linear_chain_crf)
def linear_chain_crf(ctx: jit.Context) -> None:
    emission = ctx.input("Emission")
    costs = ctx.temporary([emission.rows], emission.dtype)
    outputs = ctx.output("Trellis"), costs, ctx.output("LogLikelihood")
    forward(emission, ctx.input("Transition"), ctx.input("Label"), *outputs)


@jit.per_sequence
def backward(
    trellis: In, transition: Shared, label: In, d_out: SeqIn, belief: Out, d_emission: Out, d_transition: Sum
) -> None:
    """Passes each tag's probability, `belief`, back from the end. A gradient is belief less truth."""
    tags, last, weight = transition.width, len(trellis) - 1, d_out[0]
    if last >= 0:
        shift, total = ending(trellis.row(last), transition)
        for j in lanes(tags):
            belief[last, j] = exp(trellis[last, j] + transition[END, j] - shift)
    for t in range(last, -1, -1):
        tag, factor = label[t], reciprocal(total)  # it also undoes the drift of rounding
        for j in lanes(tags):
            probability = belief[t, j] * factor
            d_emission[t, j] = gradient = weight * (probability - (1.0 if j == tag else 0.0))
            if t == 0:
                d_transition[START, j] += gradient
            if t == last:
                d_transition[END, j] += gradient
            belief[t, j] = probability * trellis[t, 2 * tags + j]
        total = 0.0
        for i in range(tags if t else 0):
            alpha, followed_by, outgoing = trellis[t - 1, i], tag if label[t - 1] == i else -1, 0.0
            for j in lanes(tags):
                pair = belief[t, j] * exp(alpha + transition[PAIRS + i, j] - trellis[t, tags + j])
                d_transition[PAIRS + i, j] += weight * (pair - (1.0 if j == followed_by else 0.0))
                outgoing += pair
            belief[t - 1, i] = outgoing
            total += outgoing


@jit.kernel(ops.linear_chain_crf.grad)
def linear_chain_crf_grad(ctx: jit.Context) -> None:
    trellis, transition = ctx.input("Trellis"), ctx.input("Transition")
    belief = ctx.temporary([trellis.rows, transition.width], trellis.dtype)
    grads = ctx.grad("Emission"), ctx.grad("Transition")
    backward(trellis, transition, ctx.input("Label"), ctx.grad("LogLikelihood"), belief, *grads)


@jit.per_sequence
def viterbi(emission: In, transition: Shared, label: In, scores: Out, path: Out) -> None:
    """Keeps no back pointers: the way back finds the one that it needs in each row."""
    tags, last, tag = transition.width, len(emission) - 1, 0
    for t in range(last + 1):
        for j in lanes(tags):
            incoming = best_incoming(scores.row(t - 1), transition, j) if t else transition[START, j]
            scores[t, j] = incoming + emission[t, j]
        lower_to_zero(scores.row(t), tags)
    for t in range(last, -1, -1):
        following, best = tag, -inf
        tag = 0
        for i in range(tags):
            score = scores[t, i] + (transition[END, i] if t == last else transition[PAIRS + i, following])
            better = exceeds(score, best)
            best, tag = score if better else best, i if better else tag
        path[t] = tag if label is None else int(tag == checked_tag(label[t], tags))


@jit.kernel(ops.crf_decoding)
def crf_decoding(ctx: jit.Context) -> None:
    emission = ctx.input("Emission")
    scores = ctx.temporary(emission.dims, emission.dtype)
    viterbi(emission, ctx.input("Transition"), ctx.optional("Label"), scores, ctx.output("ViterbiPath"))
