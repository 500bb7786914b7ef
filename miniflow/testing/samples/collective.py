"""These run in a job of one rank, where every collective gives back what it got."""

import numpy as np

from miniflow.testing import Sample, Value, floats, reference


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
