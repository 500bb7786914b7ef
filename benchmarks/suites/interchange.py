"""Taking data in, and putting it on disk. Sequences have log-normal lengths that average 60.

A batching step is one shuffled epoch in batches of 256. Saving is synced to disk on both sides.
"""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import MINIFLOW, TORCH, Case, Options, Side
from benchmarks.data import Ragged, cut, normal, to_miniflow
from benchmarks.measures import MEMORY, TIME, Step

ARROW = Side("pyarrow", "pyarrow", rival=True)
BATCH = 256


def cases(options: Options) -> Iterator[Case]:
    if options.device != "cpu":
        return
    converters = {
        MINIFLOW: {"from_sequences": from_sequences},
        ARROW: {"inferred": partial(arrow_array, False), "typed": partial(arrow_array, True)},
    }
    for dtype in "int64", "float64":
        yield Case(f"lists of 1M {dtype}", partial(sequences, 10**6, dtype), converters)
    for name, measure in ("time", TIME), ("memory", MEMORY):
        inputs, viewers = partial(sequences, 10**7, "float64"), {MINIFLOW: {"from_arrow": from_arrow}}
        yield Case(f"view 80 MB of Arrow: {name}", inputs, viewers, measure=measure)
    batchers = {MINIFLOW: {"batches": batches}, ARROW: {"take": arrow_batches}}
    yield Case("batching 5M ids", partial(sequences, 5 * 10**6, "int64"), batchers)
    for name, reads in ("save", False), ("load", True):
        forms = {MINIFLOW: {name: partial(miniflow_file, reads)}, TORCH: {name: partial(torch_file, reads)}}
        yield Case(f"{name} 102 MB", lambda: normal(np.random.default_rng(0), 200_000, 128), forms)


def sequences(count: int, dtype: str) -> Ragged:
    rng = np.random.default_rng(0)
    return cut(rng, (50_000 * rng.random(count)).astype(dtype), 60)


def lists(given: Ragged) -> list[list[Any]]:
    return [part.tolist() for part in np.split(given.data, given.offsets[1:-1])]


def as_arrow(given: Ragged) -> Any:
    import pyarrow as pa

    return pa.LargeListArray.from_arrays(given.offsets, given.data)


def from_sequences(given: Ragged, device: str) -> Step:
    import miniflow as mf

    nested = lists(given)
    return lambda: [mf.LoDTensor.from_sequences(nested)]


def arrow_array(typed: bool, given: Ragged, device: str) -> Step:
    import pyarrow as pa

    nested, kind = lists(given), pa.list_(pa.from_numpy_dtype(given.data.dtype)) if typed else None
    return lambda: [pa.array(nested, kind).values]


def from_arrow(given: Ragged, device: str) -> Step:
    import miniflow as mf

    array = as_arrow(given)
    return lambda: [mf.LoDTensor.from_arrow(array)]


def batches(given: Ragged, device: str) -> Step:
    import miniflow as mf

    columns = {"ids": to_miniflow(given, device)}
    return lambda: [[feed["ids"].data[0] for feed in mf.batches(columns, BATCH, seed=0)]]


def arrow_batches(given: Ragged, device: str) -> Step:
    array = as_arrow(given)

    def epoch() -> list[Any]:
        order = np.random.default_rng(0).permutation(len(array))
        return [[array.take(order[i : i + BATCH]).values.to_numpy()[0] for i in range(0, len(order), BATCH)]]

    return epoch


def scratch() -> Path:
    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory)
    return Path(directory, "model")


def miniflow_file(reads: bool, table: np.ndarray, device: str) -> Step:
    import miniflow as mf

    with mf.Program() as program:
        mf.parameter("table", table.shape)
    path, scope = scratch(), mf.Scope()
    scope["table"] = table
    mf.save(path, program, scope)

    def step() -> list[Any]:
        mf.load(path) if reads else mf.save(path, program, scope)
        return []

    return step


def torch_file(reads: bool, table: np.ndarray, device: str) -> Step:
    import torch

    path, state = scratch(), {"table": torch.from_numpy(table)}
    torch.save(state, path)

    def save() -> None:
        with path.with_suffix(".new").open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        path.with_suffix(".new").replace(path)

    def step() -> list[Any]:
        torch.load(path) if reads else save()
        return []

    return step
