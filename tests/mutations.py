"""Nearly valid calls of an op: its samples, changed at random. Each change takes (op, case, random)."""

from dataclasses import replace

import numpy as np
from fuzzing import pick

import miniflow as mf
from miniflow.core.dtypes import DTYPES
from miniflow.testing.sampling import Case

SIZES = [0, 0, 1, 1, 1, *range(2, 18), 31, 32, 33, 70]  # the last few span several vectors
INTEGERS = [-3, -2, -1, -1, 0, 0, 1, 1, 2, 3, 5, 2**40, 2**63 - 1, -(2**63)]
REALS = [0.0, -1.0, 0.25, 1.0, 3.0, np.inf, -np.inf, np.nan]
WORDS = ["", "sum", "average", "sqrt", "max", "first", "last", "tanh", "sigmoid", "identity", *DTYPES]


def cut(random, total, count):
    """Offsets that cut `total` items into about `count` sequences."""
    if not total and not count:
        return [0]
    return [0, *np.sort(random.integers(0, total + 1, max(count - 1, 0))), total]


def rebuilt(random, tensor, shape, lod=None):
    """A tensor with new values from the same range. The LoD stays if it still fits."""
    values, lod = tensor.data[np.isfinite(tensor.data)], tensor.lod if lod is None else lod
    if not values.size:
        values = np.zeros(1, tensor.dtype)
    is_real = tensor.dtype.kind == "f"
    data = random.uniform(values.min(), values.max(), shape) if is_real else random.choice(values, shape)
    if lod and (not shape or lod[-1][-1] != shape[0]):
        lod = [*lod[:-1], cut(random, shape[0], len(lod[-1]) - 1)] if shape and len(lod[-1]) > 1 else []
    return mf.LoDTensor(np.asarray(data, tensor.dtype), lod)


def new_batch(op, case, random):
    """Other sequences and row counts, with equal sizes and equal LoDs kept equal."""
    sizes, levels, count = {}, {}, pick(random, [0, 1, 1, 2, 3, 5, 9])

    def change(tensor):
        lod = []
        for old in tensor.lod:
            sequences = lod[-1][-1] if lod else sizes.setdefault(len(old) - 1, count)
            lengths = random.integers(0, pick(random, [1, 2, 2, 4, 4, 9, 9, 20 if lod else 70]), sequences)
            lod.append(levels.setdefault((sequences, *old), np.cumsum([0, *lengths])))
            sizes.setdefault(old[-1], lod[-1][-1])
        return rebuilt(random, tensor, (lod[-1][-1], *tensor.shape[1:]), lod) if lod else tensor

    def follow(tensor):
        if tensor.lod or not case.is_batch(tensor):
            return tensor
        return rebuilt(random, tensor, (sizes.get(tensor.shape[0], count), *tensor.shape[1:]))

    return case.mapped(change).mapped(follow)


def new_width(op, case, random):
    """One size changes wherever it occurs, and perhaps its multiples with it."""
    old = pick(random, [size for t in case.tensors for size in t.shape[bool(t.lod) :] if size] or [1])
    new, factors = pick(random, SIZES), pick(random, [[1], [1, 2, 3, 4]])
    sizes = {old * factor: new * factor for factor in factors}
    if "crf" in op.type:
        sizes = {old: new, old + 2: new + 2}

    def change(t):
        shape = [size if t.lod and not axis else sizes.get(size, size) for axis, size in enumerate(t.shape)]
        return rebuilt(random, t, tuple(shape))

    return case.mapped(change)


def tensors(change):
    """Make `change(tensor, random)` a change of one input, or in the same way of all."""

    def mutation(op, case, random):
        seed, chosen = random.integers(2**32), pick(random, [None, *case.tensors, *case.tensors])
        return case.mapped(lambda t: change(t, np.random.default_rng(seed)) if chosen in (None, t) else t)

    return mutation


@tensors
def new_shape(tensor, random):
    shape, size = list(tensor.shape), pick(random, SIZES)
    axis = pick(random, [0, 1, len(shape) - 1, len(shape)])
    shape[axis : axis + pick(random, [0, 1, 1])] = pick(random, [[], [1], [size], [size]])
    return rebuilt(random, tensor, tuple(shape))


@tensors
def new_lod(tensor, random):
    lod = list(tensor.lod[random.integers(3) :])
    for _ in range(random.integers(3) if tensor.shape else 0):
        lod.insert(0, cut(random, len(lod[0]) - 1 if lod else tensor.shape[0], random.integers(5)))
    return mf.LoDTensor(tensor.data, lod)


@tensors
def new_dtype(tensor, random):
    modest = np.nan_to_num(tensor.data).clip(-999, 999)  # so that float32 does not overflow
    return mf.LoDTensor(modest.astype(pick(random, DTYPES)), tensor.lod)


@tensors
def odd_value(tensor, random):
    data = tensor.data.copy()
    if data.size:
        value = pick(random, REALS if data.dtype.kind == "f" else [*INTEGERS, *tensor.shape])
        data.flat[random.integers(data.size)] = np.array(value).astype(data.dtype)
    return mf.LoDTensor(data, tensor.lod)


def new_inputs(op, case, random):
    """A slot loses its input, or a list slot gets another number of them."""
    if not case.inputs:
        return case
    inputs = dict(case.inputs)
    held = inputs.pop(slot := pick(random, list(inputs)))
    if isinstance(held, tuple):
        inputs[slot] = tuple(pick(random, held) for _ in range(random.integers(1, 5)))
    return Case({name: inputs[name] for name in op.slots if name in inputs}, case.attrs)


def new_attribute(op, case, random):
    if not op.attributes:
        return new_batch(op, case, random)
    name = pick(random, list(op.attributes))
    old = case.attrs.get(name, op.attributes[name][1])
    if not random.integers(8):
        old = pick(random, [True, 1, 1.0, "", [1], None])
    if isinstance(old, list | tuple):
        new = list(old)
        at = random.integers(len(new) + 1)
        new[at : at + 1] = pick(random, [[], *([[pick(random, INTEGERS)]] * 3)])
    else:
        options = {bool: [not old], int: [*INTEGERS, 2**64], float: REALS, str: WORDS}
        new = pick(random, options.get(type(old), [None, *INTEGERS]))
    return replace(case, attrs=case.attrs | {name: new})


MUTATIONS = {
    "batch": new_batch,
    "width": new_width,
    "shape": new_shape,
    "lod": new_lod,
    "dtype": new_dtype,
    "value": odd_value,
    "inputs": new_inputs,
    "attribute": new_attribute,
}


def laid_out(tensor, random):
    """The same values, as they may lie in a user's memory."""
    data = tensor.data
    unaligned = np.frombuffer(b"\0" + data.tobytes(), data.dtype, offset=1).reshape(data.shape)  # read-only
    layouts = [
        data,
        unaligned,
        data.copy(order="F"),
        np.stack([data, data], -1)[..., 0],
        np.flip(np.flip(data).copy()),
        data.astype(data.dtype.newbyteorder()),
    ]
    return mf.LoDTensor(pick(random, layouts), tensor.lod)
