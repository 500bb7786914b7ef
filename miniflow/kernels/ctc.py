"""Kernels for CTC.

An alignment passes through two states for each label i: the blank before it, and the label itself. One more
blank ends it. The forward pass sums the probability of reaching each state, frame by frame, in memory linear
in the labels. The backward pass runs it again, noting which share of each sum came from an earlier state. By
those shares it then hands each state's posterior probability back from the last frame to the first.
"""

from math import exp, inf

from miniflow import jit
from miniflow.core.dims import Dim, product
from miniflow.jit import In, InOut, Out, SeqIn, SeqOut, View, finfo, lanes, local, require
from miniflow.kernels.extended_range import add, from_log, load, multiply, store, to_log
from miniflow.kernels.losses import checked_label
from miniflow.kernels.reductions import row_extreme
from miniflow.kernels.sequence_edit import compact
from miniflow.kernels.softmax import log_of_total, softmax
from miniflow.ops import ctc as ops

VECTOR = 16  # labels are padded to a multiple of this, since a partial vector costs more than a whole one
STATE_COST = 16  # the work of one label in one frame, in elements


@jit.per_row
def normalize(logits: In, normalizer: Out) -> None:
    """Write the two numbers to subtract from a logit, one after the other, to get its log-probability."""
    shift, total = softmax(logits, None)
    normalizer[0], normalizer[1] = shift, log_of_total(total)


@jit.helper
def padded_labels(labels: View, blank: int, classes: int) -> tuple[View, View]:
    """The labels and at least one blank; and for each, 1 if it repeats the one before, else 0."""
    size = (len(labels) // VECTOR + 1) * VECTOR
    ids, repeats = local(size, dtype=int), local(size)
    for i in lanes(size):
        ids[i], repeats[i] = blank, 0.0
    for i in range(len(labels)):
        require(
            labels[i] != blank, "the labels of sequence {} hold the blank, which is {}", jit.sequence(), blank
        )
        ids[i] = checked_label(labels[i], classes)
        repeats[i] = 1.0 if labels[i] == (labels[i - 1] if i else blank) else 0.0
    return ids, repeats


@jit.helper
def flushed(probability: float) -> float:
    """Zero for what is negligible, so that no product is subnormal: those are slow on many CPUs."""
    return 0.0 if probability < finfo().eps ** 1.5 else probability


@jit.helper
def sum_alignments(
    logits: View,
    normalizer: View,
    ids: View,
    repeats: View,
    count: int,
    blank: int,
    from_label: View | None,
    entered: View | None,
) -> tuple[float, float]:
    """The log-probability of `count` labels, and the share of it that ends in a label, not a blank.

    In frame t, `from_label[t, i]` is the share of blank i that came from the label before it, and
    `entered[t, i]` the share of label i that came from another state.
    """
    size = len(ids)
    at_blank, entering = local(2, size), local(2, size)
    at_label = local(2, size + 1)  # label i is at i + 1, so that the first has one before it
    for i in lanes(size):
        store(at_blank, i, (1.0, 0.0 if i == 0 else -inf))
    for i in lanes(size + 1):
        store(at_label, i, (1.0, -inf))
    for t in range(len(logits)):
        shift, log_total = normalizer[t, 0], normalizer[t, 1]
        emit_blank = from_log(logits[t, blank] - shift - log_total)
        for i in lanes(size):
            alone = load(at_blank, i)
            both, share = add(alone, load(at_label, i))
            needs_blank = repeats[i] != 0.0
            store(entering, i, (alone[0] if needs_blank else both[0], alone[1] if needs_blank else both[1]))
            store(at_blank, i, multiply(both, emit_blank))
            if from_label is not None:
                from_label[t, i] = flushed(share)
        for i in lanes(size):
            both, share = add(load(at_label, i + 1), load(entering, i))
            store(at_label, i + 1, multiply(both, from_log(logits[t, ids[i]] - shift - log_total)))
            if entered is not None:
                entered[t, i] = flushed(share)
    total, ends_in_label = add(load(at_blank, count), load(at_label, count))
    return to_log(total), ends_in_label


@jit.per_sequence
def forward(logits: In, normalizer: In, labels: In, blank: int, loss: SeqOut) -> None:
    ids, repeats = padded_labels(labels, blank, logits.width)
    log_probability, _ = sum_alignments(logits, normalizer, ids, repeats, len(labels), blank, None, None)
    loss[0] = max(-log_probability, 0.0)


def _cost(labels: jit.Tensor) -> Dim:
    return product([labels.rows.longest, STATE_COST])


@jit.kernel(ops.ctc_loss)
def ctc_loss(ctx: jit.Context) -> None:
    logits, labels, normalizer = ctx.input("Logits"), ctx.input("Labels"), ctx.output("Normalizer")
    normalize(logits, normalizer)
    forward(logits, normalizer, labels, ctx.attr("blank"), ctx.output("Loss"), cost=_cost(labels))


@jit.per_row
def weighted_softmax(logits: In, normalizer: In, loss: SeqIn, d_loss: SeqIn, d_logits: Out) -> None:
    shift, factor = normalizer[0], 0.0 if loss[0] == inf else d_loss[0] * exp(-normalizer[1])
    for j in lanes(len(logits)):
        d_logits[j] = factor * exp(logits[j] - shift)


@jit.helper
def subtract_from_labels(d_logits: View, t: int, ids: View, amounts: View, count: int) -> None:
    for i in range(count):
        d_logits[t, ids[i]] -= amounts[t, i]


@jit.per_sequence
def subtract_posteriors(
    logits: In,
    normalizer: In,
    labels: In,
    blank: int,
    loss: SeqIn,
    d_loss: SeqIn,
    on_host: bool,
    d_logits: InOut,
) -> None:
    """A logit's gradient is its softmax, less the posterior probability of its class in that frame."""
    ids, repeats = padded_labels(labels, blank, logits.width)
    frames, count, size = len(logits), len(labels), len(ids)
    from_label, entered = local(frames, size), local(frames, size)
    amounts = entered  # each share is read once, and then makes room for its label's part of the gradient
    at_blank, at_label, to_label = local(size), local(size), local(size + 1)
    if loss[0] != inf:
        _, ends_in_label = sum_alignments(logits, normalizer, ids, repeats, count, blank, from_label, entered)
        for i in lanes(size):
            at_blank[i] = 1.0 - ends_in_label if i == count else 0.0
            at_label[i] = ends_in_label if i == count - 1 else 0.0
        to_label[size] = 0.0  # entry i goes back to label i - 1
        for t in range(frames - 1, -1, -1):
            blanks, others = 0.0, 0.0
            for i in lanes(size):
                blanks += at_blank[i]
                others += at_label[i]
            weight = d_loss[0] / (blanks + others)  # which undoes the drift of rounding
            d_logits[t, blank] -= weight * blanks
            for i in lanes(size):
                entering = at_label[i] * entered[t, i]
                amounts[t, i] = weight * at_label[i]
                at_label[i] -= entering
                both = at_blank[i] + entering * (1.0 - repeats[i])
                to_label[i] = both * from_label[t, i]
                at_blank[i] = flushed(both - to_label[i] + entering * repeats[i])
            for i in lanes(size):
                at_label[i] = flushed(at_label[i] + to_label[i + 1])
            if on_host:
                subtract_from_labels(d_logits, t, ids, amounts, count)
        if not on_host:  # labels may share a class, so a team of threads shares out the frames instead
            for t in lanes(frames):
                subtract_from_labels(d_logits, t, ids, amounts, count)


@jit.kernel(ops.ctc_loss.grad)
def ctc_loss_grad(ctx: jit.Context) -> None:
    logits, normalizer, labels = map(ctx.input, ("Logits", "Normalizer", "Labels"))
    loss, d_loss, d_logits = ctx.input("Loss"), ctx.grad("Loss"), ctx.grad("Logits")
    weighted_softmax(logits, normalizer, loss, d_loss, d_logits)
    subtract_posteriors(
        logits, normalizer, labels, ctx.attr("blank"), loss, d_loss, ctx.on_host, d_logits, cost=_cost(labels)
    )


@jit.per_sequence
def mark_emitted(best: In, blank: int, kept: Out, length: SeqOut) -> None:
    count = 0
    for t in lanes(len(best)):
        kept[t] = keep = best[t] != blank and best[t] != (best[t - 1] if t else blank)
        count += keep
    length[0] = count


@jit.kernel(ops.ctc_greedy_decoder)
def ctc_greedy_decoder(ctx: jit.Context) -> None:
    logits = ctx.input("Logits")
    best, kept = (ctx.temporary([logits.rows], dtype) for dtype in ("int64", "bool"))
    row_extreme(logits, None, best, lowest=False)
    mark_emitted(best, ctx.attr("blank"), kept, ctx.output("Length"))
    compact(best, kept, ctx.output("Out"))
