"""Tries a user's op on a made-up batch, whole and in two shards, to see whether it mixes examples."""

from collections import Counter

import numpy as np

from miniflow.core.dims import Dim
from miniflow.core.dtypes import FLOATS
from miniflow.core.leaves import data
from miniflow.core.program import Program, append_op, flatten
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import Variable
from miniflow.distributed.splits import Trace
from miniflow.runtime.executor import Executor

_LENGTHS = [3, 2, 4, 2, 5]  # of every sequence in each example
_WHOLE, _SHARDS = slice(None), (slice(2), slice(2, None))
_OTHER_SIZE = 4  # of an unknown axis that is not the batch's


def depends_on_the_cut(trace: Trace, kept: dict[Variable, int]) -> bool:
    """Whether the shards' outputs, joined along the axes in `kept`, differ from those of the whole batch."""
    operation, batch = trace.operation, _MadeUpBatch(trace)
    with Program(seed=0) as program:
        inputs = {
            slot: [data(v.name, v.shape, v.dtype, v.lod_level) for v in flatten({slot: held})]
            for slot, held in operation.inputs.items()
        }
        outputs = flatten(append_op(operation.op.saved_name, inputs, operation.attrs))
    fetches = [output for output, real in zip(outputs, trace.outputs, strict=True) if real in kept]
    executor = Executor(check_bounds=True)
    with np.errstate(all="ignore"):
        results = [executor.run(program, batch.feed(part), fetches) for part in (_WHOLE, *_SHARDS)]
    for axis, whole, *shards in zip(kept.values(), *results, strict=True):
        joined = np.concatenate([shard.data for shard in shards], axis)
        if joined.shape != whole.shape or not np.allclose(joined, whole.data, 1e-4, 1e-6, equal_nan=True):
            return True
    return False


class _MadeUpBatch:
    """Inputs that most ops accept: floats between 0 and 1, and integers that are 0 or 1."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.rng = trace, np.random.default_rng(0)
        self.axes = {batch.variable: batch.axis for batch in trace.batch_axes()}
        self.depths = _depths(trace)
        self.pieces = {  # an array for each example, or a single one for an input without the batch
            variable: [
                self._values(variable, length) for length in _LENGTHS[: None if variable in self.axes else 1]
            ]
            for variable in flatten(trace.operation.inputs)
        }

    def _values(self, variable: Variable, length: int) -> np.ndarray:
        shape = [*map(self._size, variable.dims)]
        if (axis := self.axes.get(variable)) is not None:
            shape[axis] = length ** self.depths[variable.dims[axis]]
        values = self.rng.uniform(0.1, 0.9, shape)
        return (values if variable.dtype in FLOATS else values.round()).astype(variable.dtype)

    def _size(self, dim: Dim) -> int:
        known = (other.size for other in (dim, *self.trace.paired(dim)) if other.size is not None)
        return next(known, _OTHER_SIZE)

    def feed(self, part: slice) -> dict[str, LoDTensor]:
        feed = {}
        for variable, pieces in self.pieces.items():
            axis = self.axes.get(variable)
            array = pieces[0] if axis is None else np.concatenate(pieces[part], axis)
            levels = variable.rows.levels if variable.dims else ()
            lod = [self._lengths(level, part) if axis == 0 else [1] * len(array) for level in levels]
            feed[variable.name] = LoDTensor.from_lengths(array, lod)
        return feed

    def _lengths(self, level: Dim, part: slice) -> list[int]:
        return [length for length in _LENGTHS[part] for _ in range(length ** self.depths[level.parent])]


def _depths(trace: Trace) -> Counter[Dim]:
    """How many LoD levels lie between each dimension and the examples. Equal dimensions get equal depths."""
    ragged = [level for v in flatten(trace.operation.inputs) if v.dims for level in v.rows.levels]
    equal = [*trace.agreements, *((level, level.dense) for level in ragged)]
    depths: Counter[Dim] = Counter()
    for _ in equal:
        for level in ragged:
            depths[level] = max(depths[level], depths[level.parent] + 1)
        for first, second in equal:
            depths[first] = depths[second] = max(depths[first], depths[second])
    return depths
