"""`fc` in float32, forward plus backward, fetching the output and the gradients of input, weight and bias.

A case is rows x inputs x outputs. NumPy has its gradients written by hand, and like the other sides it
returns new arrays. "Of peak" is miniflow's share of the machine's FMA peak.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.case import JAX, MINIFLOW, TORCH, Case, Options, Side
from benchmarks.data import normals, to_miniflow
from benchmarks.measures import Step
from benchmarks.op_case import Inputs, in_jax, in_torch

NUMPY = Side("NumPy", "numpy", rival=True)
SHAPES = {  # for each number of rows, the widths of input and output
    1: [(1, 1), (64, 64), (4096, 4096)],
    12: [(384, 1536)],
    48: [(128, 512), (4096, 1000)],
    100: [(7, 13), (1, 4096), (4096, 1)],
    256: [(1024, 4096)],
    1000: [(100, 100), (1024, 1024), (4096, 10)],
    3840: [(384, 1536)],
    10_000: [(64, 64), (6, 400), (300, 50)],
    100_000: [(1, 1), (17, 33), (128, 1), (100, 128)],
}


def cases(options: Options) -> Iterator[Case]:
    for rows, widths in SHAPES.items():
        for inputs, outputs in widths:
            yield fc(rows, inputs, outputs, options.device)


def fc(rows: int, inputs: int, outputs: int, device: str) -> Case:
    forms = {
        MINIFLOW: {"fc": layer},
        TORCH: {"addmm": partial(in_torch, lambda torch, x, w, b: torch.addmm(b, x, w), "xwb")},
        JAX: {"product": partial(in_jax, lambda _, x, w, b: x @ w + b, "xwb")},
    }
    if device == "cpu":
        forms[NUMPY] = {"by hand": by_hand}
    return Case(
        f"{rows} x {inputs} x {outputs}",
        partial(normals, x=(rows, inputs), w=(inputs, outputs), b=(outputs,), cotangent=(rows, outputs)),
        forms,
        flops=lambda _: 6 * rows * inputs * outputs,
    )


def layer(given: Inputs, device: str) -> Step:
    import miniflow as mf

    inputs, outputs = given["w"].shape
    with mf.Program() as program:
        x, cotangent = mf.data("x", [-1, inputs]), mf.data("cotangent", [-1, outputs])
        w, b = (mf.parameter(f"fc.{name}", given[name].shape, init=given[name]) for name in "wb")
        out = mf.layers.fc(x, outputs, name="fc")
        fetches = [out, *mf.gradients([out], [x, w, b], [cotangent])]
    feed = {name: to_miniflow(given[name], device) for name in ("x", "cotangent")}
    return partial(mf.Executor(device).run, program, feed, fetches)


def by_hand(given: Inputs, device: str) -> Step:
    x, w, b, cotangent = (given[name] for name in ("x", "w", "b", "cotangent"))
    ones = np.ones(len(x), x.dtype)  # BLAS sums narrow columns faster than `sum` does

    def step() -> list[np.ndarray]:
        out = product(x, w)
        out += b
        return [out, product(cotangent, w.T), product(x.T, cotangent), ones @ cotangent]

    return step


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`dot` first zeroes its result, but `matmul` does not hand an outer product to BLAS."""
    return np.dot(a, b) if len(b) == 1 else a @ b
