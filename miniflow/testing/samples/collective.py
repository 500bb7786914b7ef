"""These run in a job of one rank, where every collective gives back what it got."""

import numpy as np

from miniflow.testing import NESTED, Sample, Value, floats, ragged, reference


@reference("all_gather", Sample(ragged(floats(7, 3), NESTED)), Sample(floats(4)))
@reference("per_rank", Sample(ragged(floats(7, 3))))
def identity(x: Value) -> object:
    return x.like(x)


@reference("row_offset", Sample(ragged(floats(7, 3))))
def row_offset(x: Value) -> object:
    return np.int64(0)


@reference("c_padding", Sample(floats(4, 3, 2), 1))
def c_padding(x: Value, axis: int) -> object:
    return x.data.take([], axis)


@reference("c_allreduce_sum", Sample(floats(4, 3)), Sample(floats()))
def c_allreduce_sum(x: Value) -> object:
    return x


@reference("c_allreduce_mean", Sample(floats(), floats(4, 3)), Sample(floats(1, 3), floats(4, 3)))
def c_allreduce_mean(x: Value, batch: Value) -> object:
    return x if batch.size else np.full(x.shape, np.nan)


@reference("c_average_gradients", Sample([floats(4, 3)]), Sample([floats(4, 3), floats(), floats(2)]))
def c_average_gradients(x: list[Value], after: list[Value] | None) -> object:
    return {"Out": x[0]} | {f"Rest[{index}]": other for index, other in enumerate(x[1:])}


@reference("c_sync_state", Sample([floats(4, 3), floats(2)]))
def c_sync_state(x: list[Value]) -> object:
    return np.empty(0, np.int64)
