"""What else users call, small and at ten times the size. Starting up is timed in a new process.

A graph is a chain of `fc` layers with `tanh`. Feeds are rows of 64 floats, or sequences of 20 ids.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import MINIFLOW, Case, Options
from benchmarks.measures import Step

WIDTH = 64
FIRST_RESULT = """
import miniflow as mf
with mf.Program() as program:
    out = mf.layers.sequence_pool(mf.layers.fc(mf.data("x", [-1, 2], lod_level=1), 3), "sum")
mf.Executor({device!r}).run(program, dict(x=[[[1, 2], [3, 4]]]), [out])
"""
FEEDS: dict[str, Callable[[int], Any]] = {
    "float32 rows": lambda count: np.ones((count, WIDTH), "float32"),
    "float64 rows": lambda count: np.ones((count, WIDTH)),
    "strided rows": lambda count: np.ones((count, 2 * WIDTH), "float32")[:, ::2],
    "rows as lists": lambda count: np.ones((count, WIDTH)).tolist(),
    "id sequences as lists": lambda count: [list(range(20)) for _ in range(count)],
}


def cases(options: Options) -> Iterator[Case]:
    def case(name: str, inputs: Callable[[], Any], form: Any, limit: float | None = None) -> Case:
        return Case(name, inputs, {MINIFLOW: {"as users write it": form}}, limit=limit)

    yield case("start Python and import", lambda: "import miniflow", process, limit=0.5)
    yield case("first result, warm cache", lambda: FIRST_RESULT, process, limit=1.5)
    for name, form in ("build", build), ("build and backward", backward), ("first training run", first_run):
        for layers in 10, 100:
            yield case(f"{name}, {layers} layers", partial(int, layers), form)
    for name, make in FEEDS.items():
        for count in 256, 2560:
            yield case(f"feed {count} {name}", partial(make, count), partial(feed, "sequences" in name))
    for count in 256, 2560:
        yield case(f"fetch {count} rows", partial(FEEDS["float32 rows"], count), fetch)


def timed(work: Callable[[], object]) -> Step:
    """A step with no results to compare."""

    def step() -> list[Any]:
        work()
        return []

    return step


def process(code: str, device: str) -> Step:
    return timed(partial(subprocess.run, [sys.executable, "-c", code.format(device=device)], check=True))


def network(layers: int) -> Any:
    """The loss of a new program."""
    import miniflow as mf

    with mf.Program(seed=0):
        x = mf.data("x", [-1, WIDTH])
        for _ in range(layers):
            x = mf.layers.tanh(mf.layers.fc(x, WIDTH))
        return mf.layers.mean(x)


def build(layers: int, device: str) -> Step:
    return timed(partial(network, layers))


def backward(layers: int, device: str) -> Step:
    import miniflow as mf

    return timed(lambda: mf.append_backward(network(layers)))


def first_run(layers: int, device: str) -> Step:
    """A new executor plans the step, initialises the parameters and runs it. Its kernels are loaded."""
    import miniflow as mf

    loss, rows = network(layers), FEEDS["float32 rows"](8)
    mf.optimizer.SGD(0.1).minimize(loss)
    return lambda: mf.Executor(device).run(loss.program, {"x": rows}, [loss])


def feed(ragged: bool, value: Any, device: str) -> Step:
    """The program picks one row, so nearly all of the time goes to taking the value in."""
    import miniflow as mf

    with mf.Program() as program:
        x = mf.data("x", [-1], "int64", lod_level=1) if ragged else mf.data("x", [-1, WIDTH])
        first = mf.layers.gather(x, mf.layers.fill_constant([1], 0, "int64"))
    return partial(mf.Executor(device).run, program, {"x": value}, [first])


def fetch(rows: np.ndarray, device: str) -> Step:
    import miniflow as mf

    with mf.Program() as program:
        x = mf.data("x", [-1, WIDTH])
    return partial(mf.Executor(device).run, program, {"x": rows}, [x])
