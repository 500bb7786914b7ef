"""Cases for the ops that count, pick and pair the rows of lists."""

from typing import Any

import numpy as np

from benchmarks.case import Case
from benchmarks.data import Ragged
from benchmarks.op_case import Inputs
from benchmarks.ragged_batch import SORTED, SURE, UNIQUE, Batch, indexed, padded_sources


def lengths(b: Batch) -> Case:
    def difference(_: Any, offsets: Any) -> Any:
        return offsets[1:] - offsets[:-1]

    forms = {"difference": difference}
    return b.case(
        "sequence_lengths",
        lambda: indexed(b.ragged()),
        wrt=(),
        miniflow=lambda L, x: L.sequence_lengths(x),
        torch=forms,
        jax=forms,
    )


def positions(b: Batch) -> Case:
    return b.case(
        "sequence_positions",
        lambda: indexed(b.ragged(), rows=np.arange(b.rows)),
        wrt=(),
        miniflow=lambda L, x: L.sequence_positions(x),
        torch={"gather": lambda _, rows, offsets, segments: rows - offsets.gather(0, segments)},
        jax={"gather": lambda _, rows, offsets, segments: rows - offsets.at[segments].get(**SORTED)},
    )


def cumsum(b: Batch) -> Case:
    """The peers take one running sum of the batch, less its value before each list. That loses digits."""

    def in_torch(torch: Any, x: Any, starts: Any) -> Any:
        total = x.cumsum(0)
        return total - (total - x).gather(0, starts)

    def in_jax(jax: Any, x: Any, starts: Any) -> Any:
        total = x.cumsum()
        return total - (total - x).at[starts].get(**SORTED)

    def scan(jax: Any, x: Any, starts: Any) -> Any:
        def combine(left: Any, right: Any) -> Any:
            return jax.numpy.where(right[1], right[0], left[0] + right[0]), left[1] | right[1]

        return jax.lax.associative_scan(combine, (x, starts == jax.numpy.arange(len(x))))[0]

    def inputs() -> Inputs:
        x = b.ragged()
        return indexed(x, b.normal(b.rows), starts=x.offsets[x.segments])

    return b.case(
        "sequence_cumsum",
        inputs,
        miniflow=lambda L, x: L.sequence_cumsum(x),
        torch={"difference": in_torch},
        jax={"difference": in_jax, "scan": scan},
    )


def pool_min(b: Batch) -> Case:
    def bag(torch: Any, x: Any, rows: Any, offsets: Any) -> Any:
        return -torch.nn.functional.embedding_bag(rows, -x, offsets, mode="max", include_last_offset=True)

    def segments(jax: Any, x: Any, segments: Any, lengths: Any) -> Any:
        return jax.ops.segment_min(x, segments, len(lengths), **SORTED)

    return b.case(
        "sequence_pool min",
        lambda: indexed(b.ragged(b.width), b.normal(len(b.lengths), b.width), rows=np.arange(b.rows)),
        miniflow=lambda L, x: L.sequence_pool(x, "min"),
        torch={
            "segment_reduce": lambda t, x, offsets: t.segment_reduce(x, "min", offsets=offsets, unsafe=True),
            "embedding_bag": bag,
        },
        jax={"segments": segments},
    )


def shift(b: Batch) -> Case:
    def inputs() -> Inputs:
        x = b.ragged(b.width)
        return indexed(x, b.normal(b.rows, b.width), inside=(x.positions > 0).astype(b.dtype)[:, None])

    return b.case(
        "sequence_shift",
        inputs,
        miniflow=lambda L, x: L.sequence_shift(x, 1),
        torch={"roll": lambda _, x, inside: x.roll(1, 0) * inside},
        jax={"pad": lambda jax, x, inside: jax.numpy.pad(x[:-1], ((1, 0), (0, 0))) * inside},
    )


def filter_rows(b: Batch) -> Case:
    """The peers are spared the new lengths, and JAX is told how many rows are left."""
    mask = b.ids(2).data > 0
    kept = int(mask.sum())
    return b.case(
        "sequence_filter",
        lambda: indexed(b.ragged(b.width), b.normal(kept, b.width), mask=mask),
        miniflow=lambda L, x, mask: L.sequence_filter(x, mask),
        torch={"nonzero": lambda _, x, mask: x.index_select(0, mask.nonzero().ravel())},
        jax={"nonzero": lambda _, x, mask: x.at[mask.nonzero(size=kept)[0]].get(**SORTED | UNIQUE)},
    )


def gather(b: Batch) -> Case:
    def inputs() -> Inputs:
        x = b.ragged(b.width)
        at = Ragged(np.random.default_rng(0).integers(b.lengths[x.segments]), b.lengths)
        return indexed(x, b.normal(b.rows, b.width), at=at, starts=x.offsets[x.segments])

    return b.case(
        "sequence_gather",
        inputs,
        miniflow=lambda L, x, at: L.sequence_gather(x, at),
        torch={"gather": lambda _, x, at, starts: x.index_select(0, at + starts)},
        jax={"gather": lambda _, x, at, starts: x.at[at + starts].get(**SURE)},
    )


def _pairs(b: Batch) -> Inputs:
    """Queries and documents, the rows that pad each side, and the places of the real products."""
    x, counts = b.ragged(b.width), np.random.default_rng(2).integers(30, 181, len(b.lengths))
    y = Ragged(b.normal(counts.sum(), b.width), counts)
    x_real, y_real = (padded_sources(side) < len(side.data) for side in (x, y))
    x_rows, y_rows = (np.minimum(padded_sources(side), side.offsets[1:, None] - 1) for side in (x, y))
    real = np.flatnonzero(x_real[:, :, None] & y_real[:, None])
    padding = {"x_rows": x_rows, "y_rows": y_rows, "x_real": x_real.astype(b.dtype), "real": real}
    return {"x": x, "y": y, **padding}


def _torch_padded(x: Any, y: Any, x_rows: Any, y_rows: Any) -> Any:
    left, right = (
        v.index_select(0, at.ravel()).unflatten(0, at.shape) for v, at in ((x, x_rows), (y, y_rows))
    )
    return left @ right.mT


def _jax_padded(x: Any, y: Any, x_rows: Any, y_rows: Any) -> Any:
    return x.at[x_rows].get(**SORTED) @ y.at[y_rows].get(**SORTED).mT


def _each_pair(b: Batch) -> Any:
    """A function that gives PyTorch's product for each pair in turn."""
    x_sizes, y_sizes = (_pairs(b)[side].lengths.tolist() for side in "xy")
    return lambda x, y: (q @ d.T for q, d in zip(x.split(x_sizes), y.split(y_sizes), strict=True))


def matmul(b: Batch) -> Case:
    each_pair = _each_pair(b)

    def inputs() -> Inputs:
        made = _pairs(b)
        return {**made, "cotangent": b.normal(len(made["real"]), 1)}

    def in_torch(_: Any, x: Any, y: Any, x_rows: Any, y_rows: Any, real: Any) -> Any:
        return _torch_padded(x, y, x_rows, y_rows).ravel().gather(0, real)[:, None]

    def in_jax(_: Any, x: Any, y: Any, x_rows: Any, y_rows: Any, real: Any) -> Any:
        return _jax_padded(x, y, x_rows, y_rows).ravel().at[real].get(**SORTED | UNIQUE)[:, None]

    return b.case(
        "sequence_matmul",
        inputs,
        wrt=("x", "y"),
        miniflow=lambda L, x, y: L.sequence_matmul(x, y),
        torch={"padded": in_torch, "loop": lambda t, x, y: t.cat([p.view(-1, 1) for p in each_pair(x, y)])},
        jax={"padded": in_jax},
    )


def maxsim(b: Batch) -> Case:
    """The padding repeats a document's last row, which changes no maximum."""
    each_pair = _each_pair(b)

    def in_torch(_: Any, x: Any, y: Any, x_rows: Any, y_rows: Any, x_real: Any) -> Any:
        return (_torch_padded(x, y, x_rows, y_rows).max(2).values * x_real).sum(1, keepdim=True)

    def loop(torch: Any, x: Any, y: Any) -> Any:
        return torch.stack([products.max(1).values.sum() for products in each_pair(x, y)])[:, None]

    def in_jax(_: Any, x: Any, y: Any, x_rows: Any, y_rows: Any, x_real: Any) -> Any:
        return (_jax_padded(x, y, x_rows, y_rows).max(2) * x_real).sum(1, keepdims=True)

    def by_argmax(jax: Any, x: Any, y: Any, x_rows: Any, y_rows: Any, x_real: Any) -> Any:
        """Backward then needs no matrix product."""
        best = _jax_padded(*jax.lax.stop_gradient((x, y)), x_rows, y_rows).argmax(2) + y_rows[:, :1]
        products = (x.at[x_rows].get(**SORTED) * y.at[best].get(**SURE)).sum(2)
        return (products * x_real).sum(1, keepdims=True)

    return b.case(
        "MaxSim",
        lambda: {**_pairs(b), "cotangent": b.normal(len(b.lengths), 1)},
        wrt=("x", "y"),
        miniflow=lambda L, x, y: L.sequence_pool(L.sequence_pool(L.sequence_matmul(x, y), "max"), "sum"),
        torch={"padded": in_torch, "loop": loop},
        jax={"padded": in_jax, "argmax": by_argmax},
    )


ON_ROWS = pool_min, shift, filter_rows, gather
ON_SCORES = lengths, positions, cumsum
PRODUCTS = matmul, maxsim
