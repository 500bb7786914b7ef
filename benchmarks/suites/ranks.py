"""A training step on two MPI ranks of one machine, against one plain process. Each has one thread.

The "miniflow" column is the two ranks, which split each batch in halves, so Ratio is the speed-up.
The ranker is that of its own suite. The perceptron has dense layers of 256, 512, 512 and 1.
"""

import dataclasses
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import MINIFLOW, Case, Options, Side
from benchmarks.data import Ragged, normal
from benchmarks.measures import TIME, Measure, Step
from benchmarks.suites import ranker

ALONE = Side("one process", "miniflow", rival=True)
CYCLE, SAMPLES = 4, 9


class Job:
    """A step that runs a whole job, which times itself."""

    def __init__(self, ranks: int, arguments: list[str], device: str) -> None:
        mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
        self.command = [mpiexec, "-n", str(ranks), sys.executable, "-m", __name__, *arguments]

    def __call__(self) -> list[Any]:
        one_thread = dict.fromkeys(["MINIFLOW_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
        printed = subprocess.check_output(self.command, env=os.environ | one_thread, timeout=600)
        self.seconds, changes = json.loads(printed)
        return [changes]


def cases(options: Options) -> Iterator[Case]:
    forms = {MINIFLOW: {"two ranks": partial(Job, 2)}, ALONE: {"plain": partial(Job, 1)}}
    reported = Measure(lambda job, *_: job.seconds, TIME.show)
    for model, size in ("ranker", 256), ("ranker", 1024), ("ranker", 4096), ("perceptron", 1024):
        if options.device == "cpu":
            yield Case(f"{model}, batch {size}", partial(list, [model, str(size)]), forms, measure=reported)


def share(column: Any, rank: int, ranks: int) -> Any:
    if not isinstance(column, Ragged):
        return np.array_split(column, ranks)[rank]
    offsets = column.offsets[[0, *np.cumsum([len(part) for part in np.array_split(column.lengths, ranks)])]]
    return Ragged(column.data[offsets[rank] : offsets[rank + 1]], share(column.lengths, rank, ranks))


def ranker_training(size: int, mine: Callable[[Any], Any], wrap: Callable[[Any], Any]) -> ranker.Training:
    given = ranker.inputs([size] * CYCLE, 128)
    batches = [{name: mine(column) for name, column in batch.items()} for batch in given.batches]
    return ranker.miniflow(dataclasses.replace(given, batches=batches), "cpu", wrap=wrap)


def perceptron_training(size: int, mine: Callable[[Any], Any], wrap: Callable[[Any], Any]) -> ranker.Training:
    import miniflow as mf
    from miniflow import layers as L

    with mf.Program(seed=0) as program:
        hidden = L.fc(L.fc(mf.data("x", [-1, 256]), 512, "relu"), 512, "relu")
        error = L.fc(hidden, 1, name="out") - 1
        wrap(mf.optimizer.SGD(0.001)).minimize(L.mean(error * error))
    executor, feed = mf.Executor(), {"x": mine(normal(np.random.default_rng(0), size, 256))}
    return partial(executor.run, program, feed), lambda: [executor.scope["out.b"]]


def timed(step: Step) -> float:
    start = time.perf_counter()
    for _ in range(CYCLE):
        step()
    return (time.perf_counter() - start) / CYCLE


def work(model: str, size: str) -> None:
    from miniflow import distributed

    rank, ranks = distributed.rank(), distributed.world_size()
    wrap = distributed.data_parallel if ranks > 1 else lambda optimizer: optimizer
    training = {"ranker": ranker_training, "perceptron": perceptron_training}[model]
    step, changes = training(int(size), partial(share, rank=rank, ranks=ranks), wrap)
    timed(step)
    learnt = np.asarray(changes()[-1]).tolist()
    seconds = statistics.median(timed(step) for _ in range(SAMPLES))
    if rank == 0:
        print(json.dumps([seconds, learnt]))


if __name__ == "__main__":
    work(*sys.argv[1:])
