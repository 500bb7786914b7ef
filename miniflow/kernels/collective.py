"""Kernels that exchange tensors between ranks. CUDA tensors pass through the host."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from miniflow import jit
from miniflow.core.device import Device, to_host
from miniflow.core.dims import Dim
from miniflow.core.dtypes import DTYPES, NUMBERS, Array
from miniflow.core.lod import Offsets, lengths_of
from miniflow.core.unnamed import given_name
from miniflow.distributed.communicator import World
from miniflow.distributed.world import world
from miniflow.kernels.lookup import merged
from miniflow.ops import collective as ops

_name_of = cache(str)  # of a dtype: NumPy takes longer to print one than the ranks take to meet


def _on_host(device: Device, exchange: Callable[..., None], array: Array, *arguments: Any) -> None:
    """Apply an exchange that works in place."""
    host = to_host(array)
    exchange(host, *arguments)
    if host is not array:
        array[...] = device.place(host)


def _always_compute(ctx: jit.Context, out: jit.Tensor) -> None:
    """Compute `out` even if this rank has no use for it, since the others would be left waiting."""
    ctx.call(lambda _: None, out, writes=[])


def _rows_exchange(ctx: jit.Context) -> tuple[World, str]:
    """The ranks whose rows an op joins, and the name of its output. A test clone joins only its own rows."""
    out = (ctx.operation.forward or ctx.operation).outputs["Out"]
    return World() if ctx.is_test else world(), out.name


def _own_rows(ranks: World, counts: list[int]) -> slice:
    return slice(sum(counts[: ranks.rank]), sum(counts[: ranks.rank + 1]))


@jit.kernel(ops.all_gather, DTYPES)
def all_gather(ctx: jit.Context) -> None:
    (ranks, name), device = _rows_exchange(ctx), ctx.device
    x, count, out = ctx.input("X"), ctx.output("Count"), ctx.output("Out")

    def add_up(mine: int, total: Array) -> None:
        total[...] = sum(ranks.meet(f"count the rows of {name}, with {len(x.rows.levels)} LoD levels", mine))

    def gather(mine: Array, joined: Array) -> None:
        counts = ranks.meet(
            f"gather {_name_of(mine.dtype)} rows of {list(mine.shape[1:])} for {name}", len(mine)
        )
        joined[_own_rows(ranks, counts)] = mine
        _on_host(device, ranks.gather, joined, counts)

    def gather_lengths(offsets: Offsets, joined: Array) -> None:
        gather(device.place(lengths_of(offsets)), joined)

    ctx.call(add_up, x.rows.levels[0].parent if x.rows.ragged else x.rows, count, writes=[count])
    for index, level in enumerate(x.rows.levels):
        lengths = ctx.output(f"Lengths{index}")
        ctx.call(gather_lengths, level.offsets, lengths, writes=[lengths])
    ctx.call(gather, x, out, writes=[out])
    _always_compute(ctx, out)


@jit.kernel(ops.all_gather.grad)
def all_gather_grad(ctx: jit.Context) -> None:
    (ranks, name), device, d_x = _rows_exchange(ctx), ctx.device, ctx.grad("X")

    def sum_back(d_out: Array, d_x: Array) -> None:
        counts = ranks.meet(f"sum the gradient of {name}", len(d_x))
        d_x[...] = device.place(ranks.sum_own(to_host(d_out), counts))

    ctx.call(sum_back, ctx.grad("Out"), d_x, writes=[d_x])
    _always_compute(ctx, d_x)


@jit.kernel(ops.row_offset, DTYPES)
def row_offset(ctx: jit.Context) -> None:
    (ranks, name), out = _rows_exchange(ctx), ctx.output("Out")

    def locate(rows: int, out: Array) -> None:
        out[...] = _own_rows(ranks, ranks.meet(f"find {name}", rows)).start

    ctx.call(locate, ctx.input("X").rows, out, writes=[out])
    _always_compute(ctx, out)


@jit.kernel(ops.per_rank, DTYPES)
def per_rank(ctx: jit.Context) -> None:
    ctx.alias("Out", ctx.input("X"))


@jit.kernel(ops.c_padding, DTYPES)
def padding(ctx: jit.Context) -> None:
    ranks, count, out = world(), ctx.output("Count"), ctx.output("Out")

    def measure(length: int, count: Array) -> None:
        count[...] = max(ranks.meet("find the longest sequence", length)) - length

    ctx.call(measure, ctx.input("X").dims[ctx.attr("axis")], count, writes=[count])
    ctx.call(lambda out: out.fill(0), out, writes=[out])


def _sum(ranks: World, device: Device, x: Array, out: Array) -> None:
    ranks.meet(f"sum {_name_of(x.dtype)} {list(x.shape)}")
    out[...] = x
    _on_host(device, ranks.sum, out.reshape(-1))


@jit.kernel(ops.c_allreduce_sum, NUMBERS)
def allreduce_sum(ctx: jit.Context) -> None:
    out = ctx.output("Out")
    ctx.call(_sum, world(), ctx.device, ctx.input("X"), out, writes=[out])
    _always_compute(ctx, out)


def _lone_number(x: Array) -> float:
    """The value of a tensor of one element. It travels with the roll call, and needs no other exchange."""
    return x.item() if x.size == 1 else 0.0


def _weighted_mean(ranks: World, device: Device, x: Array, count: int, out: Array) -> None:
    counts, numbers = ranks.meet_with(f"weigh a mean {list(x.shape)}", count, _lone_number(x))
    if not (total := sum(counts)):
        out[...] = np.nan
    elif x.size == 1:
        out[...] = sum(number * (n / total) for n, number in zip(counts, numbers, strict=True) if n)
    else:
        out[...] = x * (count / total) if count else 0  # an empty rank's X is NaN
        _sum(ranks, device, out, out)


@jit.kernel(ops.c_allreduce_mean)
def allreduce_mean(ctx: jit.Context) -> None:
    out, count = ctx.output("Out"), ctx.input("Batch").size
    ctx.allow_nan(ctx.input("X"))  # a rank with an empty batch has NaN for its own mean, which gets no weight
    ctx.call(_weighted_mean, world(), ctx.device, ctx.input("X"), count, out, writes=[out])
    _always_compute(ctx, out)


def _weighted_gradient(ranks: World, device: Device, d_out: Array, count: int, d_x: Array) -> None:
    purpose = f"weigh the gradient of a mean {list(d_out.shape)}"
    counts, numbers = ranks.meet_with(purpose, count, _lone_number(d_out))
    if d_out.size != 1:
        _sum(ranks, device, d_out, d_x)
    d_x[...] = (sum(numbers) if d_out.size == 1 else d_x) * (count / sum(counts)) if count else 0


@jit.kernel(ops.c_allreduce_mean.grad)
def allreduce_mean_grad(ctx: jit.Context) -> None:
    d_x, count = ctx.grad("X"), ctx.input("Batch").size
    ctx.call(_weighted_gradient, world(), ctx.device, ctx.grad("Out"), count, d_x, writes=[d_x])


@jit.kernel(ops.c_average_gradients)
def average_gradients(ctx: jit.Context) -> None:
    ranks = world()
    outputs = ctx.outputs("Out") + (ctx.outputs("Rest") if ctx.has_output("Rest") else [])
    dense = []
    for x, out in zip(ctx.inputs("X"), outputs, strict=True):
        if rows := ctx.sparse(x):
            ctx.set_sparse(out, _average_rows(ctx, ranks, *merged(ctx, rows, x)))
        else:
            dense.append((x, out))
    if dense:
        _average_bucket(ctx, ranks, *zip(*dense, strict=True))


def _average_bucket(
    ctx: jit.Context, ranks: World, inputs: tuple[jit.Tensor, ...], outputs: tuple[jit.Tensor, ...]
) -> None:
    size = Dim.computed(lambda *sizes: sum(sizes), *(x.size for x in inputs))
    bucket, xp, device = ctx.temporary([size], inputs[0].dtype), ctx.xp, ctx.device

    def average(bucket: Array, *arrays: Array) -> None:
        sources, results = arrays[: len(inputs)], arrays[len(inputs) :]
        bounds = pairwise(accumulate((source.size for source in sources), initial=0))
        parts = [bucket[start:stop] for start, stop in bounds]
        for source, part in zip(sources, parts, strict=True):
            xp.multiply(source.reshape(-1), 1 / ranks.size, out=part)
        ranks.meet(f"average {len(bucket)} dense {_name_of(bucket.dtype)} gradients")
        _on_host(device, ranks.sum, bucket)
        for result, part in zip(results, parts, strict=True):
            result[...] = part.reshape(result.shape)

    ctx.call(average, bucket, *inputs, *outputs, writes=[bucket, *outputs])


def _average_rows(ctx: jit.Context, ranks: World, ids: jit.Tensor, values: jit.Tensor) -> jit.SparseRows:
    """Every rank's rows, in the order of the ranks, so that all of them add up the same bits."""
    counts, xp, device = ctx.temporary([ranks.size], "int64"), ctx.xp, ctx.device

    def count(rows: int, width: int, counts: Array) -> None:
        counts[...] = device.place(np.array(ranks.meet(f"average {values.dtype} rows of {width}", rows)))

    ctx.call(count, values.rows, values.width, counts, writes=[counts])
    total = Dim.computed(lambda counts: int(counts.sum()), counts)
    all_ids, all_values = ctx.temporary([total], "int64"), ctx.temporary([total, values.width], values.dtype)

    def gather(counts: Array, ids: Array, values: Array, all_ids: Array, all_values: Array) -> None:
        sizes = counts.tolist()
        mine = _own_rows(ranks, sizes)
        all_ids[mine] = ids
        xp.multiply(values, 1 / ranks.size, out=all_values[mine])
        _on_host(device, ranks.gather, all_ids, sizes)
        _on_host(device, ranks.gather, all_values, sizes)

    ctx.call(gather, counts, ids, values, all_ids, all_values, writes=[all_ids, all_values])
    return jit.SparseRows(((all_ids, all_values),))


@jit.kernel(ops.c_sync_state, DTYPES)
def sync_state(ctx: jit.Context) -> None:
    ranks, device = world(), ctx.device
    state = [x for x in ctx.inputs("X") if x.storage.kind == "state"]
    names = [f"{given_name(x.storage.source.name)} {x.dtype} {list(x.dims)}" for x in state]
    purpose = f"start a step on {', '.join(names)}"
    synced: list[Array] = [None] * len(state)  # assigning replaces a scope's array

    def sync(*arrays: Array) -> None:
        fresh = [array is not seen for array, seen in zip(arrays, synced, strict=True)]
        if any(ranks.meet(purpose, any(fresh))):
            anywhere = np.array(fresh, np.int64)
            ranks.sum(anywhere)
            for index in np.flatnonzero(anywhere):
                _on_host(device, ranks.broadcast, arrays[index])
                synced[index] = arrays[index]

    if ranks.size > 1:
        ctx.call(sync, *state, writes=[])
