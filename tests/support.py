"""Shorthands that many tests share."""

import numpy as np

import miniflow as mf


def ragged(sequences, dtype="float32", lod_level=1):
    return mf.LoDTensor.from_sequences(sequences, lod_level, dtype)


def value_and_grads(function, *values, seed=None, device="cpu", **options):
    """A graph function's result, then its gradient for each float argument, as NumPy arrays."""
    feed = {f"x{index}": mf.LoDTensor(value) for index, value in enumerate(values)}
    with mf.Program(seed=0) as program:
        inputs = [mf.data(name, t.shape, t.dtype, len(t.lod)) for name, t in feed.items()]
        out = function(*inputs)
        if seed is not None:
            feed["seed"] = seed
            seed = [mf.data("seed", seed.shape, out.dtype)]
        grads = mf.gradients([out], [x for x in inputs if x.dtype in mf.FLOATS], seed)
    return [np.asarray(result) for result in mf.Executor(device, **options).run(program, feed, [out, *grads])]
