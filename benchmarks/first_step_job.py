"""`python first_step_job.py MODEL DEVICE` prints the seconds to build a program and run its first step.

It imports nothing of the benchmarks, so that it runs on any checkout's miniflow.
"""

import sys
import time
from typing import Any

import numpy as np

import miniflow as mf
from miniflow import layers as L

VOCABULARY, WIDTH, TAGS, BATCH = 8000, 128, 17, 24
LENGTHS = 1 + np.arange(BATCH)


def ids(count: int) -> mf.LoDTensor:
    return mf.LoDTensor.from_lengths(np.arange(LENGTHS.sum()) % count, [LENGTHS])


def ranker() -> tuple[mf.Variable, dict[str, Any]]:
    table, attention = mf.parameter("table", [VOCABULARY, WIDTH]), mf.parameter("attention", [WIDTH])

    def encode(name: str) -> mf.Variable:
        words = L.lookup_table(table, mf.data(name, [-1], "int64", lod_level=1))
        words = L.add_position_encoding(words, alpha=1.0, beta=0.1)
        return L.sequence_pool(words * L.reshape(L.sequence_softmax(L.mv(words, attention)), [-1, 1]), "sum")

    texts = {"query": ids(50), "good": ids(70), "bad": ids(90)}
    query, good, bad = map(encode, texts)
    scores = 10 * L.cos_sim(query, good), 10 * L.cos_sim(query, bad)
    loss = L.mean(L.rank_loss(mf.data("label", [-1, 1]), *scores))
    mf.optimizer.SGD(0.1).minimize(loss)
    return loss, texts | {"label": np.ones((BATCH, 1), np.float32)}


def transformer() -> tuple[mf.Variable, dict[str, Any]]:
    words, tags = (mf.data(name, [-1], "int64", lod_level=1) for name in ("words", "tags"))
    rows = L.transformer_encoder(L.embedding(words, [VOCABULARY, WIDTH]), 8, 4)
    loss = L.mean(L.softmax_with_cross_entropy(L.fc(rows, TAGS), tags))
    mf.optimizer.Adam().minimize(loss)
    return loss, {"words": ids(VOCABULARY), "tags": ids(TAGS)}


def main(model: str, device: str) -> None:
    start = time.perf_counter()
    with mf.Program(seed=0) as program:
        loss, feed = {"ranker": ranker, "Transformer": transformer}[model]()
    (value,) = mf.Executor(device).run(program, feed, [loss])
    print(time.perf_counter() - start)
    assert np.isfinite(np.asarray(value)).all()


if __name__ == "__main__":
    main(*sys.argv[1:])
