"""What a plan keeps alive, and which fetches it takes."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import miniflow as mf
from miniflow import layers as L
from miniflow.runtime import executor as executors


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


@pytest.mark.parametrize("trains", [False, True])
def test_an_executor_does_not_keep_a_program_alive(trains):
    def used():
        with mf.Program() as program:
            x = mf.data("x", [-1, 2], lod_level=1)
            out, _ = L.scan(lambda h, x: (L.fc(h + x, 2, name="cell"), None), L.fill_constant([1, 2], 0), x)
            if trains:
                mf.optimizer.SGD(0.1).minimize(L.mean(out))
        for _ in range(2):
            executor.run(program, {"x": [[[1, 2]]]}, [out])
        return weakref.ref(program)

    executor = mf.Executor()
    program = used()
    gc.collect()
    assert program() is None


def test_a_program_keeps_only_the_newest_plans_of_living_executors(monkeypatch):
    monkeypatch.setattr(executors, "MAX_PLANS", 2)
    with mf.Program() as program:
        weight = mf.parameter("w", [1], init=1)
    first, second = mf.Executor(), mf.Executor()
    second.scope["w"] = [2.0]
    for count in 1, 2, 3:
        assert [float(each.run(program, {}, [weight] * count)[0]) for each in (first, second)] == [1, 2]
    assert len(program.plans) == 4 and not program.clone().plans
    scope = weakref.ref(first.scope)
    del first
    assert len(program.plans) == 2 and scope() is None


def test_fetches_of_the_wrong_type():
    with pytest.raises(mf.MiniflowError, match="fetch_list must list variables"):
        mf.Executor().run(mf.Program(), {}, 3)
    with pytest.raises(mf.MiniflowError, match="must return a variable or a tuple of them, not dict"):
        mf.evaluate(lambda x: {"x": x}, [1.0])
