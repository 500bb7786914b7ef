"""The arrays that a scope takes: assigned values, and parameters' first values."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from miniflow.core.device import CPU, to_host
from miniflow.core.dtypes import FLOATS, Array, as_array
from miniflow.core.errors import InvalidError, MiniflowError
from miniflow.core.initializer import Normal, Uniform, Xavier
from miniflow.core.shares import Shard, block_rows, blocks_of
from miniflow.core.tensor import unpacked
from miniflow.core.variable import Initializer, Parameter

DISTRIBUTIONS = (Normal, Uniform, Xavier)
_BLOCK = 2**16  # numbers drawn at once


def dense_array(name: str, value: Any, dtype: Any = None, shape: tuple[int, ...] | None = None) -> Array:
    """`value` as an array for the parameter `name`, of this dtype and shape if they are given."""
    try:
        rows, lod = unpacked(value, 0)
        if lod:
            raise InvalidError(
                "expected a dense value, but it has a LoD; store the value's `.data` and its offsets apart"
            )
        array = as_array(rows, dtype)
        if shape is not None and array.shape != shape:
            raise InvalidError(f"expected shape {list(shape)}, but the value has {list(array.shape)}")
    except MiniflowError as error:
        raise error.at(f"parameter {name!r}") from None
    return array


def first_value(parameter: Parameter, init: Initializer) -> np.ndarray:
    """What `init` gives this parameter, in new, aligned memory."""
    name, shape, dtype = parameter.name, parameter.shape, np.dtype(parameter.dtype)
    rng = np.random.default_rng(parameter.seed)
    out = CPU.aligned(shape, dtype)
    converted = None if parameter.dtype in FLOATS else dtype  # assigning converts to floats without a copy
    if distribution := _distribution(init, shape):
        flat = out.reshape(-1)  # they draw float64, and a second, wider table would cost memory
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            block[...] = dense_array(name, _drawn(name, distribution, block.shape, rng), converted)
    else:
        out[...] = to_host(dense_array(name, _drawn(name, init, shape, rng), converted, shape))
    return out


def _drawn(name: str, init: Initializer, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
    """Call an initializer. That happens only at the first run, so an error names the parameter."""
    try:
        return init(shape, rng)
    except Exception as error:
        error.add_note(f"in the initializer of parameter {name!r}, which is called with (shape, generator)")
        raise


def _distribution(init: Initializer, shape: tuple[int, ...]) -> Initializer | None:
    """An initializer that can be called block by block to draw the same numbers as `init`, or None."""
    if type(init) in DISTRIBUTIONS and all(map(np.isscalar, vars(init).values())):
        return init.for_shape(shape) if isinstance(init, Xavier) else init
    return None


def first_share(shard: Shard) -> np.ndarray:
    """A rank's rows of `first_value`. Only an initializer that is the user's function makes all at once."""
    name, shape, init = shard.name, shard.whole.shape, shard.init
    rng, step = np.random.default_rng(shard.whole.seed), block_rows(shape, np.dtype("float64"))
    blocks: Iterator[np.ndarray]
    if distribution := _distribution(init, shape):
        heights = (min(step, shape[0] - start) for start in range(0, shape[0], step))
        blocks = (_drawn(name, distribution, (height, *shape[1:]), rng) for height in heights)
    else:
        blocks = blocks_of(to_host(dense_array(name, _drawn(name, init, shape, rng), None, shape)))
    return shard.own_rows(dense_array(name, block, shard.dtype) for block in blocks)
