"""The op that docs/add-an-op.md adds, against the same loops written directly in Numba.

float32, with long-tailed lengths of mean 32. Numba writes into arrays that it is given, and is credited with
the best of its serial and parallel builds, with a power for each row or with a running product.
"""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import MINIFLOW, Case, Options, Side
from benchmarks.data import Ragged, cut, normal, to_miniflow
from benchmarks.measures import Step

GUIDE = Path(__file__).parents[2] / "docs" / "add-an-op.md"
NUMBA = Side("Numba", "numba", rival=True)
DECAY = 0.9

Inputs = tuple[Ragged, np.ndarray]  # X, and the gradient of Out


def cases(options: Options) -> Iterator[Case]:
    for width in (7, 8, 32, 128, 512) if options.device == "cpu" else ():
        for backward in False, True:
            loops = {
                f"{'parallel' if parallel else 'serial'}, {'product' if running else 'power'}": partial(
                    by_hand, backward, parallel, running
                )
                for parallel in (False, True)
                for running in (False, True)
            }
            forms = {MINIFLOW: {"guide": partial(from_guide, backward)}, NUMBA: loops}
            name = f"decay_pool{'_grad' * backward}, {2**24 // width} x {width}"
            yield Case(name, partial(inputs, width), forms)


def inputs(width: int) -> Inputs:
    rng = np.random.default_rng(0)
    x = cut(rng, normal(rng, 2**24 // width, width), 32)
    return x, normal(rng, len(x.lengths), width)


@cache
def guide_op() -> Any:
    """Runs the guide's first block, at its own line numbers so that `jit` finds the source."""
    before, rest = GUIDE.read_text("utf-8").split("```python", 1)
    names: dict[str, Any] = {"__name__": "guide"}
    exec(compile("\n" * before.count("\n") + rest.split("```")[0], GUIDE, "exec"), names)
    return names["decay_pool"]


def from_guide(backward: bool, given: Inputs, device: str) -> Step:
    import miniflow as mf

    decay_pool, shape = guide_op(), [-1, given[1].shape[1]]
    with mf.Program() as program:
        x, d_out = mf.data("x", shape, lod_level=1), mf.data("d_out", shape)
        out = decay_pool(x, DECAY)
        fetches = mf.gradients([out], [x], [d_out]) if backward else [out]
    feed = {"x": to_miniflow(given[0], device), "d_out": given[1]}
    return partial(mf.Executor(device).run, program, feed, fetches)


def by_hand(backward: bool, parallel: bool, running: bool, given: Inputs, device: str) -> Step:
    import numba

    @numba.njit(parallel=parallel, fastmath=True)
    def loops(rows: np.ndarray, offsets: np.ndarray, pooled: np.ndarray, decay: np.float32) -> None:
        for i in numba.prange(len(pooled)):
            one, weight = pooled[i], np.float32(1)
            if not backward:
                for j in range(len(one)):
                    one[j] = 0
            for t in range(offsets[i + 1] - offsets[i]):
                row = rows[offsets[i] + t]
                if not running:
                    weight = decay ** np.float32(t)
                for j in range(len(row)):
                    if backward:
                        row[j] = weight * one[j]
                    else:
                        one[j] += weight * row[j]
                weight *= decay

    rows, offsets, pooled = given[0].data.copy(), given[0].offsets, given[1].copy()

    def step() -> list[np.ndarray]:
        loops(rows, offsets, pooled, np.float32(DECAY))
        return [rows if backward else pooled]

    return step
