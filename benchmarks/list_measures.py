"""Cases for the ops that order and judge lists. None has a gradient."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from benchmarks.case import Case
from benchmarks.data import Ragged
from benchmarks.op_case import Function, Inputs
from benchmarks.ragged_batch import SORTED, SURE, Batch, indexed, padded_sources

K = 10


def _case(
    b: Batch, op: str, miniflow: Function, torch: Mapping[str, Function], jax: Mapping[str, Function]
) -> Case:
    def inputs() -> Inputs:
        x, label = b.ragged(), (b.ids(8).data - 4).clip(min=0).astype(b.dtype)
        ranks, k = x.positions.astype(b.dtype) + 1, min(K, b.lengths.max())
        discounts = (1 / np.log2(np.arange(k) + 2)).astype(b.dtype)
        ready = {"sources": padded_sources(x), "starts": x.offsets[x.segments], "ranks": ranks}
        return indexed(x, label=Ragged(label, b.lengths), discounts=discounts, **ready)

    return b.case(op, inputs, wrt=(), miniflow=miniflow, torch=torch, jax=jax)


def _torch_order(torch: Any, x: Any, segments: Any) -> Any:
    """One sort of integer keys: the list, and then the score's bits in an order that follows its value."""
    bits = x.view(torch.int32)
    return ((segments << 32) + (bits ^ (bits >> 31 & 0x7FFFFFFF))).sort(stable=True).indices


def _torch_sums(values: Any, segments: Any, lengths: Any) -> Any:
    return values.new_zeros(len(lengths)).scatter_add_(0, segments, values)


def _jax_sums(jax: Any, values: Any, segments: Any, lengths: Any) -> Any:
    return jax.ops.segment_sum(values, segments, len(lengths), **SORTED)


def argsort(b: Batch) -> Case:
    def in_jax(jax: Any, x: Any, segments: Any, starts: Any) -> Any:
        return jax.lax.sort((segments, x, jax.numpy.arange(len(x))), num_keys=2)[2] - starts

    return _case(
        b,
        "sequence_argsort",
        lambda L, x: L.sequence_argsort(x),
        {"keys": lambda torch, x, segments, starts: _torch_order(torch, x, segments) - starts},
        {"keys": in_jax},
    )


def ndcg(b: Batch) -> Case:
    def torch_padded(torch: Any, x: Any, label: Any, sources: Any, discounts: Any) -> Any:
        scores = torch.nn.functional.pad(x, (0, 1), value=-torch.inf).take(sources)
        gains, k = torch.nn.functional.pad(label.exp2() - 1, (0, 1)).take(sources), len(discounts)
        found, ideal = gains.gather(1, scores.topk(k).indices) @ discounts, gains.topk(k).values @ discounts
        return (found / ideal.clamp(min=1e-9))[:, None]

    def torch_sorted(torch: Any, x: Any, label: Any, segments: Any, lengths: Any, ranks: Any) -> Any:
        gains, discounts = label.exp2() - 1, (ranks <= K) / (ranks + 1).log2()
        found, ideal = (
            _torch_sums(gains[_torch_order(torch, -key, segments)] * discounts, segments, lengths)
            for key in (x, label)
        )
        return (found / ideal.clamp(min=1e-9))[:, None]

    def jax_padded(jax: Any, x: Any, label: Any, sources: Any, discounts: Any) -> Any:
        scores = x.at[sources].get(mode="fill", fill_value=-np.inf)
        gains, k = (jax.numpy.exp2(label) - 1).at[sources].get(mode="fill", fill_value=0), len(discounts)
        found = jax.numpy.take_along_axis(gains, jax.lax.top_k(scores, k)[1], 1, **SURE) @ discounts
        return (found / (jax.lax.top_k(gains, k)[0] @ discounts).clip(min=1e-9))[:, None]

    return _case(
        b,
        "ndcg",
        lambda L, x, label: L.ndcg(x, label, K),
        {"padded": torch_padded, "sorted": torch_sorted},
        {"padded": jax_padded},
    )


def reciprocal_rank(b: Batch) -> Case:
    def in_torch(torch: Any, x: Any, label: Any, segments: Any, lengths: Any) -> Any:
        relevant = x.masked_fill(label <= 0, -torch.inf)
        best = x.new_full(lengths.shape, -torch.inf).scatter_reduce_(0, segments, relevant, "amax")
        above = _torch_sums((x > best.gather(0, segments)).float(), segments, lengths)
        return ((best > -torch.inf) / (above + 1))[:, None]

    def in_jax(jax: Any, x: Any, label: Any, segments: Any, lengths: Any) -> Any:
        best = jax.ops.segment_max(jax.numpy.where(label > 0, x, -np.inf), segments, len(lengths), **SORTED)
        above = _jax_sums(jax, (x > best.at[segments].get(**SORTED)).astype(x.dtype), segments, lengths)
        return ((best > -np.inf) / (above + 1))[:, None]

    return _case(
        b,
        "reciprocal_rank",
        lambda L, x, label: L.reciprocal_rank(x, label),
        {"count": in_torch},
        {"count": in_jax},
    )


def auc(b: Batch) -> Case:
    """By the sum of the relevant results' ranks."""

    def area(where: Any, hits: Any, rank_sums: Any, lengths: Any) -> Any:
        pairs = hits * (lengths - hits)
        return where(pairs > 0, (rank_sums - hits * (hits + 1) / 2) / pairs, 0.5)[:, None]

    def in_torch(torch: Any, x: Any, label: Any, segments: Any, lengths: Any, ranks: Any) -> Any:
        hit = (label > 0).float().gather(0, _torch_order(torch, x, segments))
        return area(torch.where, *(_torch_sums(v, segments, lengths) for v in (hit, hit * ranks)), lengths)

    def in_jax(jax: Any, x: Any, label: Any, segments: Any, lengths: Any, ranks: Any) -> Any:
        hit = jax.lax.sort((segments, x, (label > 0).astype(x.dtype)), is_stable=False, num_keys=2)[2]
        return area(
            jax.numpy.where, *(_jax_sums(jax, v, segments, lengths) for v in (hit, hit * ranks)), lengths
        )

    return _case(b, "auc", lambda L, x, label: L.auc(x, label), {"sorted": in_torch}, {"sorted": in_jax})


ALL = argsort, ndcg, reciprocal_rank, auc
