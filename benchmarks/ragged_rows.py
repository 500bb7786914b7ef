"""Cases for the ops on rows of any width. The peers get their index arrays ready made."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.case import Case
from benchmarks.data import Ragged
from benchmarks.op_case import Function, Inputs
from benchmarks.ragged_batch import SORTED, SURE, UNIQUE, Batch, indexed, runs


def _pooled(b: Batch) -> Inputs:
    return indexed(b.ragged(b.width), b.normal(len(b.lengths), b.width), rows=np.arange(b.rows))


def _segment_reduce(how: str) -> Function:
    return lambda torch, x, offsets: torch.segment_reduce(x, how, offsets=offsets, unsafe=True)


def pool_sum(b: Batch) -> Case:
    return b.case(
        "sequence_pool sum",
        lambda: _pooled(b),
        miniflow=lambda L, x: L.sequence_pool(x, "sum"),
        torch={
            "scatter": lambda _, x, segments, lengths: x.new_zeros(len(lengths), b.width).index_add(
                0, segments, x
            ),
            "segment_reduce": _segment_reduce("sum"),
        },
        compiled="scatter",
        jax={
            "segments": lambda jax, x, segments, lengths: jax.ops.segment_sum(
                x, segments, len(lengths), **SORTED
            )
        },
    )


def pool_max(b: Batch) -> Case:
    def bag(torch: Any, x: Any, rows: Any, offsets: Any) -> Any:
        return torch.nn.functional.embedding_bag(rows, x, offsets, mode="max", include_last_offset=True)

    return b.case(
        "sequence_pool max",
        lambda: _pooled(b),
        miniflow=lambda L, x: L.sequence_pool(x, "max"),
        torch={"segment_reduce": _segment_reduce("max"), "embedding_bag": bag},
        jax={
            "segments": lambda jax, x, segments, lengths: jax.ops.segment_max(
                x, segments, len(lengths), **SORTED
            )
        },
    )


def _gather(b: Batch, op: str, miniflow: Function, make: Callable[[], Inputs], hints: Inputs) -> Case:
    """An op whose rows are the rows `sources` of X."""

    def inputs() -> Inputs:
        made = make()
        return {**made, "cotangent": b.normal(len(made["sources"]), b.width)}

    return b.case(
        op,
        inputs,
        miniflow=miniflow,
        torch={"gather": lambda _, x, sources: x.index_select(0, sources)},
        compiled="gather",
        jax={"gather": lambda _, x, sources: x.at[sources].get(**hints)},
    )


def last_step(b: Batch) -> Case:
    def inputs() -> Inputs:
        return {"x": b.ragged(b.width), "sources": b.lengths.cumsum() - 1}

    return _gather(b, "sequence_last_step", lambda L, x: L.sequence_last_step(x), inputs, SORTED | UNIQUE)


def expand_as(b: Batch) -> Case:
    def inputs() -> Inputs:
        y = b.ragged()
        return {"x": b.normal(len(b.lengths), b.width, seed=1), "y": y, "sources": y.segments}

    return _gather(b, "sequence_expand_as", lambda L, x, y: L.sequence_expand_as(x, y), inputs, SORTED)


def expand(b: Batch) -> Case:
    def inputs() -> Inputs:
        x, copies = b.ragged(b.width), (np.arange(len(b.lengths)) + 1) % 3 + 1
        sources = runs(x.offsets[:-1].repeat(copies), b.lengths.repeat(copies))
        return {"x": x, "y": Ragged(b.normal(copies.sum()), copies), "sources": sources}

    return _gather(b, "sequence_expand", lambda L, x, y: L.sequence_expand(x, y), inputs, SURE)


def reverse(b: Batch) -> Case:
    def inputs() -> Inputs:
        x = b.ragged(b.width)
        return {"x": x, "sources": x.offsets[1:][x.segments] - 1 - x.positions}

    return _gather(b, "sequence_reverse", lambda L, x: L.sequence_reverse(x), inputs, UNIQUE)


def _ranges(b: Batch, op: str, miniflow: Function, make: Callable[[], Inputs]) -> Case:
    """An op that takes `length` rows from `starts + offset` on. Both are data, so no index is ready made."""

    def torch_gather(torch: Any, x: Any, starts: Any, offset: Any, length: Any, steps: Any) -> Any:
        shifts = starts + offset + length - length.cumsum(0)
        sources = shifts.repeat_interleave(length, output_size=len(steps)) + steps
        return x.view(-1, b.width).index_select(0, sources)

    def jax_gather(jax: Any, x: Any, starts: Any, offset: Any, length: Any, steps: Any) -> Any:
        shifts = starts + offset + length - length.cumsum()
        sources = jax.numpy.repeat(shifts, length, total_repeat_length=len(steps)) + steps
        return x.reshape(-1, b.width).at[sources].get(**SORTED | UNIQUE)

    def inputs() -> Inputs:
        made = make()
        rows = made["length"].sum()
        return {**made, "steps": np.arange(rows), "cotangent": b.normal(rows, b.width)}

    return b.case(
        op,
        inputs,
        miniflow=miniflow,
        torch={"gather": torch_gather},
        compiled="gather",
        jax={"gather": jax_gather},
    )


def slice_(b: Batch) -> Case:
    def inputs() -> Inputs:
        x = b.ragged(b.width)
        return {"x": x, "starts": x.offsets[:-1], "offset": b.lengths // 4, "length": (b.lengths + 1) // 2}

    return _ranges(
        b, "sequence_slice", lambda L, x, offset, length: L.sequence_slice(x, offset, length), inputs
    )


def _padded_starts(b: Batch) -> np.ndarray:
    return np.arange(len(b.lengths)) * b.lengths.max()


def unpad(b: Batch) -> Case:
    def inputs() -> Inputs:
        x = b.normal(len(b.lengths), b.lengths.max(), b.width)
        return {"x": x, "starts": _padded_starts(b), "offset": np.array(0), "length": b.lengths}

    return _ranges(b, "sequence_unpad", lambda L, x, length: L.sequence_unpad(x, length), inputs)


def pad(b: Batch) -> Case:
    shape = len(b.lengths), int(b.lengths.max()), b.width
    flat = shape[0] * shape[1], b.width

    def nested(torch: Any, x: Any, offsets: Any) -> Any:
        return torch.nested.nested_tensor_from_jagged(x, offsets, max_seqlen=shape[1]).to_padded_tensor(
            0, shape
        )

    def scatter(jax: Any, x: Any, places: Any) -> Any:
        return jax.numpy.zeros(flat, x.dtype).at[places].add(x, **SORTED | UNIQUE).reshape(shape)

    return b.case(
        "sequence_pad",
        lambda: indexed(b.ragged(b.width), b.normal(*shape), places=runs(_padded_starts(b), b.lengths)),
        miniflow=lambda L, x: L.sequence_pad(x, 0)[0],
        torch={
            "scatter": lambda _, x, places: x.new_zeros(flat).index_copy_(0, places, x).view(shape),
            **({"nested": nested} if shape[0] < 10_000 else {}),  # it takes microseconds a sequence
        },
        compiled="scatter",
        jax={"scatter": scatter},
    )


def sequence_concat(b: Batch) -> Case:
    def inputs() -> Inputs:
        x, y = b.ragged(b.width), Ragged(b.normal(len(b.lengths) * 2, b.width), np.full_like(b.lengths, 2))
        starts = x.offsets[:-1] + y.offsets[:-1]
        places = {"x_places": runs(starts, x.lengths), "y_places": runs(starts + x.lengths, y.lengths)}
        return {"x": x, "y": y, "cotangent": b.normal(b.rows + len(y.data), b.width), **places}

    def torch_scatter(_: Any, x: Any, y: Any, x_places: Any, y_places: Any) -> Any:
        return x.new_zeros(len(x) + len(y), b.width).index_add_(0, x_places, x).index_add_(0, y_places, y)

    def jax_scatter(jax: Any, x: Any, y: Any, x_places: Any, y_places: Any) -> Any:
        out = jax.numpy.zeros((len(x) + len(y), b.width), x.dtype)
        return out.at[x_places].add(x, **SORTED | UNIQUE).at[y_places].add(y, **SORTED | UNIQUE)

    return b.case(
        "sequence_concat",
        inputs,
        wrt=["x", "y"],
        miniflow=lambda L, x, y: L.sequence_concat([x, y]),
        torch={"scatter": torch_scatter},
        compiled="scatter",
        jax={"scatter": jax_scatter},
    )


def concat(b: Batch) -> Case:
    return b.case(
        "concat",
        lambda: {"x": b.ragged(b.width), "y": b.ragged(b.width), "cotangent": b.normal(b.rows, 2 * b.width)},
        wrt=["x", "y"],
        miniflow=lambda L, x, y: L.concat([x, y], axis=1),
        torch={"cat": lambda torch, x, y: torch.cat([x, y], 1)},
        jax={"concatenate": lambda jax, x, y: jax.numpy.concatenate([x, y], 1)},
    )


def reshape(b: Batch) -> Case:
    """A view costs no side anything, so its result is doubled. `lod_reset` has the same kernels."""
    forms = {"view": lambda _, x: 2 * x.reshape(-1, 1)}
    return b.case(
        "2 * sequence_reshape",
        lambda: indexed(b.ragged(b.width), b.normal(b.rows * b.width, 1)),
        miniflow=lambda L, x: 2 * L.sequence_reshape(x, 1),
        torch=forms,
        compiled="view",
        jax=forms,
    )


def conv(b: Batch) -> Case:
    """A window of three rows. In the `spaced` forms, the sequences are one signal, parted by zeros."""
    filters = min(b.width, 128)

    def inputs() -> Inputs:
        x, weights = b.ragged(b.width), b.normal(3 * b.width, filters) / (3 * b.width) ** 0.5
        steps = np.stack([x.positions > 0, x.positions < b.lengths[x.segments] - 1]).astype(b.dtype)[
            ..., None
        ]
        places = np.arange(b.rows) + x.segments
        return indexed(x, b.normal(b.rows, filters), weights=weights, steps=steps, places=places)

    def torch_windows(torch: Any, x: Any, weights: Any, steps: Any) -> Any:
        return torch.cat([x.roll(1, 0) * steps[0], x, x.roll(-1, 0) * steps[1]], 1) @ weights

    def torch_spaced(torch: Any, x: Any, weights: Any, places: Any) -> Any:
        signal = x.new_zeros(b.rows + len(b.lengths), b.width).index_copy_(0, places, x)
        kernel = weights.view(1, 3, b.width, filters).permute(3, 2, 0, 1)
        out = torch.conv2d(signal[None, None].permute(0, 3, 1, 2), kernel, padding=(0, 1))
        return out.permute(0, 2, 3, 1).reshape(-1, filters).index_select(0, places)

    def jax_windows(jax: Any, x: Any, weights: Any, steps: Any) -> Any:
        roll = jax.numpy.roll
        return jax.numpy.hstack([roll(x, 1, 0) * steps[0], x, roll(x, -1, 0) * steps[1]]) @ weights

    def miniflow(L: Any, x: Any, weights: Any) -> Any:
        attrs = {"context_length": 3, "context_start": -1}
        return x.program.append_op("sequence_conv", {"X": x, "Filter": weights}, attrs)["Out"]

    return b.case(
        "sequence_conv",
        inputs,
        wrt=["x", "weights"],
        miniflow=miniflow,
        torch={"windows": torch_windows, "spaced": torch_spaced},
        compiled="windows",
        jax={"windows": jax_windows},
    )


PACKED = (
    pool_sum,
    pool_max,
    last_step,
    expand_as,
    expand,
    reverse,
    slice_,
    sequence_concat,
    concat,
    reshape,
    conv,
)
PADDED = pad, unpad
