"""What a plan keeps alive."""

import gc
import tracemalloc

import numpy as np

import miniflow as mf
from miniflow import layers as L


def test_a_clone_each_epoch_keeps_memory_flat():
    with mf.Program() as program:
        scores = L.softmax(L.fc(mf.data("x", [-1, 8]), 256, act="tanh"))
        loss = L.mean(L.matmul(scores, scores, trans_x=True))
        mf.optimizer.SGD(0.1).minimize(loss)
    executor, feed = mf.Executor(), {"x": np.ones((4096, 8), np.float32)}

    def memory_after(epochs):
        for _ in range(epochs):
            executor.run(program.clone(for_test=True), feed, [loss])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    executor.run(program, feed, [loss])
    memory_after(1)
    tracemalloc.start()
    try:
        before = memory_after(1)
        assert memory_after(12) - before < 2**20  # one run's scores are 4 MiB
    finally:
        tracemalloc.stop()
