"""What fusion gives a model that it was not designed round: a text classifier's training step, in float32.

Words are embedded, gated by a learned vector and pooled by `decay_pool`, which docs/add-an-op.md defines
outside the package. Ids follow Zipf's law over 30,000 words, lengths are log-normal with a mean of 40, and
rows are 64 wide.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import MINIFLOW, UNFUSED, Case, Options
from benchmarks.data import Ragged, long_tailed, to_miniflow, zipf
from benchmarks.measures import Step
from benchmarks.suites.new_op import guide_op

VOCABULARY, WIDTH, CLASSES, CYCLE = 30_000, 64, 10, 4

Batches = list[dict[str, Any]]


def cases(options: Options) -> Iterator[Case]:
    forms = {MINIFLOW: {"ops": partial(classifier, True)}, UNFUSED: {"ops": partial(classifier, False)}}
    for size in 32, 256, 1024:
        yield Case(f"batch {size}", partial(batches, size), forms, CYCLE)


def batches(size: int) -> Batches:
    rng = np.random.default_rng(0)
    return [
        {"ids": Ragged(zipf(rng, n.sum(), VOCABULARY), n), "label": rng.integers(CLASSES, size=(size, 1))}
        for n in (long_tailed(rng, size, 40) for _ in range(CYCLE))
    ]


def classifier(fuse: bool, given: Batches, device: str) -> Step:
    import miniflow as mf
    from miniflow import layers as L

    with mf.Program(seed=0) as program:
        words = L.embedding(mf.data("ids", [-1], "int64", lod_level=1), [VOCABULARY, WIDTH])
        gate = L.sigmoid(L.reshape(L.mv(words, mf.parameter("gate", [WIDTH])), [-1, 1]))
        text = guide_op()(L.relu(words + mf.parameter("shift", [WIDTH])) * gate, decay=0.95)
        label = mf.data("label", [-1, 1], "int64")
        loss = L.mean(L.softmax_with_cross_entropy(L.fc(text, CLASSES), label))
        mf.optimizer.SGD(0.1).minimize(loss)

    executor = mf.Executor(device, fuse=fuse)
    feeds = itertools.cycle([{name: to_miniflow(value, device) for name, value in b.items()} for b in given])
    return lambda: executor.run(program, next(feeds), [loss])
