"""Cases for the ops on one score or id a row. The peers get their index arrays ready made."""

from typing import Any

import numpy as np

from benchmarks.case import Case
from benchmarks.data import Ragged
from benchmarks.op_case import Inputs
from benchmarks.ragged_batch import SORTED, SURE, UNIQUE, Batch, indexed, padded_sources, runs
from benchmarks.segments import jax_softmax, scatter_softmax

K = 10
STOP_WORDS = 0, 3, 7, 12, 20


def softmax(b: Batch) -> Case:
    return b.case(
        "sequence_softmax",
        lambda: indexed(b.ragged(), b.normal(b.rows)),
        miniflow=lambda L, x: L.sequence_softmax(x),
        torch={"scatter": scatter_softmax},
        compiled="scatter",
        jax={"segments": jax_softmax},
    )


def log_softmax(b: Batch) -> Case:
    def scatter(torch: Any, x: Any, segments: Any, lengths: Any) -> Any:
        top = x.new_full(lengths.shape, -torch.inf).scatter_reduce_(0, segments, x.detach(), "amax")
        x = x - top.index_select(0, segments)
        return x - x.new_zeros(lengths.shape).scatter_add(0, segments, x.exp()).log().gather(0, segments)

    def by_segment(jax: Any, x: Any, segments: Any, lengths: Any) -> Any:
        top = jax.ops.segment_max(jax.lax.stop_gradient(x), segments, len(lengths), **SORTED)
        x = x - top.at[segments].get(**SORTED)
        total = jax.ops.segment_sum(jax.numpy.exp(x), segments, len(lengths), **SORTED)
        return x - jax.numpy.log(total).at[segments].get(**SORTED)

    return b.case(
        "sequence_log_softmax",
        lambda: indexed(b.ragged(), b.normal(b.rows)),
        miniflow=lambda L, x: L.sequence_log_softmax(x),
        torch={"scatter": scatter},
        compiled="scatter",
        jax={"segments": by_segment},
    )


def topk(b: Batch) -> Case:
    k = min(K, int(b.lengths.max()))

    def inputs() -> Inputs:
        x, kept = b.ragged(), runs(np.arange(len(b.lengths)) * k, np.minimum(b.lengths, k))
        return indexed(x, b.normal(len(kept)), sources=padded_sources(x), kept=kept)

    def torch_padded(torch: Any, x: Any, sources: Any, offsets: Any, kept: Any) -> Any:
        padded = torch.nn.functional.pad(x.detach(), (0, 1), value=-torch.inf).take(sources)
        return x.gather(0, (padded.topk(k).indices + offsets[:-1, None]).take(kept))

    def jax_padded(jax: Any, x: Any, sources: Any, offsets: Any, kept: Any) -> Any:
        padded = jax.lax.stop_gradient(x).at[sources].get(mode="fill", fill_value=-np.inf)
        best = jax.lax.top_k(padded, k)[1] + offsets[:-1, None]
        return x.at[best.ravel().at[kept].get(**SORTED)].get(**UNIQUE)

    return b.case(
        "sequence_topk",
        inputs,
        miniflow=lambda L, x: L.sequence_topk(x, K)[0],
        torch={"padded": torch_padded},
        jax={"padded": jax_padded},
    )


def rank_loss(b: Batch) -> Case:
    """The peers get the list of pairs ready made, or else take all pairs of a padded batch."""

    def inputs() -> Inputs:
        x, label = b.ragged(), b.ids(5).data.astype(b.dtype)
        counts = b.lengths[x.segments]
        better, worse = np.arange(b.rows).repeat(counts), runs(x.offsets[x.segments], counts)
        pairs = np.stack([better, worse])[:, label[better] > label[worse]].copy()
        sources = padded_sources(x)
        padded = {
            "sources": sources.clip(max=b.rows - 1),
            "labels": np.append(label, np.nan)[sources].astype(b.dtype),
        }
        return indexed(x, b.normal(len(b.lengths), 1), label=Ragged(label, b.lengths), pairs=pairs, **padded)

    # Summing by row first keeps the rounding of a long list within bounds.
    def torch_pairs(torch: Any, x: Any, pairs: Any, segments: Any, lengths: Any) -> Any:
        losses = torch.nn.functional.softplus(x.gather(0, pairs[1]) - x.gather(0, pairs[0]))
        by_row = torch.zeros_like(x).scatter_add(0, pairs[0], losses)
        return x.new_zeros(lengths.shape).scatter_add(0, segments, by_row)[:, None]

    def jax_pairs(jax: Any, x: Any, pairs: Any, segments: Any, lengths: Any) -> Any:
        losses = jax.nn.softplus(x.at[pairs[1]].get(**SURE) - x.at[pairs[0]].get(**SORTED))
        by_row = jax.ops.segment_sum(losses, pairs[0], len(x), **SORTED)
        return jax.ops.segment_sum(by_row, segments, len(lengths), **SORTED)[:, None]

    def jax_padded(jax: Any, x: Any, sources: Any, labels: Any) -> Any:
        scores = x.at[sources].get(**SURE)
        losses = jax.nn.softplus(scores[:, None] - scores[:, :, None])
        return jax.numpy.where(labels[:, :, None] > labels[:, None], losses, 0).sum((1, 2))[:, None]

    padding_is_modest = len(b.lengths) * b.lengths.max() ** 2 <= 10 * (b.lengths**2).sum()
    return b.case(
        "sequence_rank_loss",
        inputs,
        miniflow=lambda L, x, label: L.sequence_rank_loss(x, label),
        torch={"pairs": torch_pairs},
        compiled="pairs",
        jax={"pairs": jax_pairs} | ({"padded": jax_padded} if padding_is_modest else {}),
    )


def enumerate_(b: Batch) -> Case:
    def inputs() -> Inputs:
        x, steps = b.ids(50_000), np.arange(3)
        inside = x.positions[:, None] + steps < b.lengths[x.segments, None]
        return {"x": x, "inside": inside}

    def windows(jax: Any, x: Any, inside: Any) -> Any:
        return jax.numpy.stack([jax.numpy.roll(x, -step) for step in range(3)], 1) * inside

    return b.case(
        "sequence_enumerate",
        inputs,
        wrt=(),
        miniflow=lambda L, x: L.sequence_enumerate(x, 3),
        torch={
            "unfold": lambda torch, x, inside: torch.nn.functional.pad(x, (0, 2)).unfold(0, 3, 1) * inside
        },
        compiled="unfold",
        jax={"windows": windows},
    )


def erase(b: Batch) -> Case:
    """The peers are spared the new offsets, and JAX is told how many ids remain."""

    def inputs() -> Inputs:
        x = b.ids(25)
        return {
            "x": x,
            "tokens": np.array(STOP_WORDS),
            "room": np.zeros(np.isin(x.data, STOP_WORDS, invert=True).sum()),
        }

    def compress(jax: Any, x: Any, tokens: Any, room: Any) -> Any:
        return jax.numpy.compress(jax.numpy.isin(x, tokens, invert=True), x, size=len(room))

    return b.case(
        "sequence_erase",
        inputs,
        wrt=(),
        miniflow=lambda L, x: L.sequence_erase(x, STOP_WORDS),
        torch={"isin": lambda torch, x, tokens: x[torch.isin(x, tokens, invert=True)]},
        jax={"compress": compress},
    )


def mask(b: Batch) -> Case:
    longest = int(b.lengths.max())
    forms = {"compare": lambda _, lengths, steps: steps < lengths[:, None]}
    return b.case(
        "sequence_mask",
        lambda: {"lengths": b.lengths, "steps": np.arange(longest)},
        wrt=(),
        miniflow=lambda L, lengths: L.sequence_mask(lengths, longest, "bool"),
        torch=forms,
        compiled="compare",
        jax=forms,
    )


ON_SCORES = softmax, log_softmax, topk
ON_IDS = enumerate_, erase, mask
