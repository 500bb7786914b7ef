"""A training step on two MPI ranks of one machine, against one plain process. Each has one core.

The ranks split each batch in halves. In the "miniflow" column they shard the table, so Ratio is the speed-up.
The ranker is that of its own suite. The perceptron has dense layers of 256, 512, 512 and 1. "peak memory" is
the largest of any rank's, as it starts, trains, saves and resumes a table of 2**20 by 128 under Adagrad.
"bytes" are the ids, rows and gradients that the busiest rank sends to others in a step.
"""

import dataclasses
import gc
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.case import MINIFLOW, Case, Options, Side
from benchmarks.data import Ragged, feeds, normal, zipf
from benchmarks.measures import MEMORY, TIME, Measure, Step, high_water_mark
from benchmarks.suites import ranker

ALONE, UNSHARDED = Side("one process", "miniflow", rival=True), Side("not sharded", "miniflow")
CYCLE, LARGE_TABLE = 4, [2**20, 128]
SECONDS = 3.0  # of timing for each figure. On a shared host, speed changes from one second to the next.


class Job:
    """A step that runs a whole job, which measures itself."""

    def __init__(self, ranks: int, tables: str, arguments: list[str], device: str) -> None:
        mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
        launcher = [mpiexec, "-n", str(ranks), "--bind-to", "core"]
        self.command = [*launcher, sys.executable, "-m", __name__, tables, *arguments]

    def __call__(self) -> list[Any]:
        settings = dict.fromkeys(["MINIFLOW_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
        with tempfile.TemporaryDirectory() as directory:
            settings["CHECKPOINT"] = str(Path(directory, "model.safetensors"))
            printed = subprocess.check_output(self.command, env=os.environ | settings, timeout=600)
        self.value, changes = json.loads(printed)
        return [changes]


def cases(options: Options) -> Iterator[Case]:
    if options.device != "cpu":
        return
    sharded, whole = ({"two ranks": partial(Job, 2, tables)} for tables in ("sharded", "whole"))
    alone = {ALONE: {"plain": partial(Job, 1, "whole")}}

    def case(name: str, arguments: list[object], forms: dict[Side, Any], measure: Measure) -> Case:
        reported = Measure(lambda job, *_: job.value, measure.show)
        return Case(name, partial(list, [*map(str, arguments)]), forms, measure=reported)

    all_three = {MINIFLOW: sharded, UNSHARDED: whole, **alone}
    for size in 256, 1024, 4096:
        yield case(f"ranker, batch {size}", ["time", "ranker", size], all_three, TIME)
    yield case("perceptron, batch 1024", ["time", "perceptron", 1024], {MINIFLOW: whole, **alone}, TIME)
    yield case("peak memory", ["memory", "bag", 256], {MINIFLOW: sharded, **alone}, MEMORY)
    for size in 256, 1024, 4096:
        yield case(f"bytes, ranker, batch {size}", ["bytes", "ranker", size], {MINIFLOW: sharded}, MEMORY)


@dataclasses.dataclass(frozen=True)
class Rank:
    """One process's place in the job."""

    number: int
    ranks: int
    shards: bool

    def share(self, column: Any) -> Any:
        if not isinstance(column, Ragged):
            return np.array_split(column, self.ranks)[self.number]
        offsets = column.offsets[[0, *np.cumsum([*map(len, np.array_split(column.lengths, self.ranks))])]]
        return Ragged(
            column.data[offsets[self.number] : offsets[self.number + 1]], self.share(column.lengths)
        )

    def parallel(self, optimizer: Any) -> Any:
        from miniflow import distributed

        return distributed.data_parallel(optimizer, ["table"] * self.shards) if self.ranks > 1 else optimizer


def ranker_training(size: int, rank: Rank) -> ranker.Training:
    given = ranker.inputs([size] * CYCLE, 128)
    batches = [{name: rank.share(column) for name, column in batch.items()} for batch in given.batches]
    rows = slice(rank.number, None, rank.ranks) if rank.shards else slice(None)
    return ranker.miniflow(dataclasses.replace(given, batches=batches), "cpu", wrap=rank.parallel, rows=rows)


def perceptron_training(size: int, rank: Rank) -> ranker.Training:
    import miniflow as mf
    from miniflow import layers as L

    with mf.Program(seed=0) as program:
        hidden = L.fc(L.fc(mf.data("x", [-1, 256]), 512, "relu"), 512, "relu")
        error = L.fc(hidden, 1, name="out") - 1
        rank.parallel(mf.optimizer.SGD(0.001)).minimize(L.mean(error * error))
    executor, feed = mf.Executor(), {"x": rank.share(normal(np.random.default_rng(0), size, 256))}
    return partial(executor.run, program, feed), lambda: [executor.scope["out.b"]]


def timed(step: Step) -> float:
    start = time.perf_counter()
    for _ in range(CYCLE):
        step()
    return (time.perf_counter() - start) / CYCLE


def step_time(step: Step) -> float:
    """The median over whole cycles. Rank 0 decides when to stop, so that all ranks take the same steps."""
    from mpi4py import MPI

    gc.freeze()  # so that collections do not walk what importing and compiling left behind
    samples: list[float] = []
    deadline = time.perf_counter() + SECONDS
    while MPI.COMM_WORLD.bcast(len(samples) < 9 or time.perf_counter() < deadline):
        samples.append(timed(step))
    return statistics.median(samples)


def bytes_sent(step: Step) -> float:
    from miniflow.distributed.world import world

    ranks, sent = world(), []
    all_to_all = ranks.all_to_all

    def counting(source: np.ndarray, parts: Any, *target: Any) -> None:
        sent.append(sum(parts.counts) * source[:1].nbytes)
        all_to_all(source, parts, *target)

    with mock.patch.object(ranks, "all_to_all", counting):
        timed(step)
    return sum(sent) / CYCLE


def peak_memory(rank: Rank, size: int) -> tuple[float, Any]:
    import miniflow as mf
    from miniflow import layers as L

    with mf.Program(seed=0) as program:
        words = L.embedding(mf.data("ids", [-1], "int64", lod_level=1), LARGE_TABLE, name="table")
        error = L.fc(L.sequence_pool(words, "mean"), 1, name="out") - 1
        rank.parallel(mf.optimizer.Adagrad(0.01)).minimize(L.mean(error * error))
    ids = Ragged(zipf(np.random.default_rng(0), 60 * size, LARGE_TABLE[0]), np.full(size, 60))
    feed, path = next(feeds([{"ids": rank.share(ids)}], "cpu")), Path(os.environ["CHECKPOINT"])

    def train(scope: mf.Scope) -> Any:
        mf.Executor(scope=scope).run(program, feed)
        mf.save(path, program, scope)
        return scope["out.b"]

    train(mf.Scope())
    gc.collect()
    learnt = train(mf.load(path)[1])
    return high_water_mark(), learnt


def work(tables: str, figure: str, model: str, batch: str) -> None:
    from mpi4py import MPI

    rank, size = Rank(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, tables == "sharded"), int(batch)
    if figure == "memory":
        value, learnt = peak_memory(rank, size)
    else:
        step, changes = {"ranker": ranker_training, "perceptron": perceptron_training}[model](size, rank)
        timed(step)
        learnt, value = changes()[-1], {"time": step_time, "bytes": bytes_sent}[figure](step)
    if values := MPI.COMM_WORLD.gather(value):
        print(json.dumps([max(values), np.asarray(learnt).tolist()]))


if __name__ == "__main__":
    work(*sys.argv[1:])
