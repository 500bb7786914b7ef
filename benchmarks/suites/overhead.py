"""A whole `Executor.run` on 4 rows of 16, with one dense feed and one fetch.

The ops are alternately `scale` and a product with the feed. The limit is 6 µs plus 1.5 µs an op.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.case import MINIFLOW, UNFUSED, Case, Options
from benchmarks.data import to_miniflow
from benchmarks.measures import Step


def cases(options: Options) -> Iterator[Case]:
    for ops in 1, 4, 16, 64:
        forms = {
            MINIFLOW: {"chain": partial(chain, ops)},
            UNFUSED: {"chain": partial(chain, ops, fuse=False)},
        }
        yield Case(f"chain of {ops}", inputs, forms, limit=6e-6 + 1.5e-6 * ops)


def inputs() -> np.ndarray:
    return np.random.default_rng(0).random((4, 16), np.float32)


def chain(ops: int, rows: np.ndarray, device: str, fuse: bool = True) -> Step:
    import miniflow as mf

    with mf.Program() as program:
        out = x = mf.data("x", [-1, 16])
        for i in range(ops):
            out = out * x if i % 2 else mf.layers.scale(out, scale=0.9, bias=0.1)
    return partial(mf.Executor(device, fuse=fuse).run, program, {"x": to_miniflow(rows, device)}, [out])
