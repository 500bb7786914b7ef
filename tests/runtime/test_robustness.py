"""Threads, forks, the disk cache, long sums and long programs."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import ranker, ranker_batch, run_python, value_and_grads

import miniflow as mf
from miniflow import layers as L
from miniflow.backends import cache

TRAIN = """
import hashlib, numpy as np, miniflow as mf, support
def train(_=None):
    program, loss = support.ranker()
    executor, rng = mf.Executor(), np.random.default_rng(0)
    for _ in range(3):
        executor.run(program, support.ranker_batch(rng, 600, 100), [loss])
    return hashlib.sha1(b"".join(value.data.tobytes() for value in executor.scope.values())).hexdigest()
"""


def test_same_bits_for_every_thread_count():
    assert len({run_python(TRAIN + "print(train())", MINIFLOW_NUM_THREADS=n) for n in "125"}) == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_after_kernels_have_run(method, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""{TRAIN}
if __name__ == "__main__":
    import multiprocessing
    first = train()
    with multiprocessing.get_context("{method}").Pool(2) as pool:
        print(pool.map(train, range(2)) == [first, train()])
""")
    assert run_python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')") == "True"


def test_fork_while_another_thread_trains():
    code = """
        import os, signal, threading, miniflow as mf
        with mf.Program() as program:
            first, second = (mf.parameter(name, [500_000], init=0) for name in "ab")
            mf.optimizer.SGD(1).minimize(mf.layers.mean(first + second))
        executor, started, stop = mf.Executor(), threading.Event(), threading.Event()
        def train():
            while not stop.is_set():
                executor.run(program)
                started.set()
        threading.Thread(target=train).start()
        started.wait()
        for _ in range(5):
            if not (child := os.fork()):
                signal.alarm(10)
                executor.run(program)
                os._exit(int((executor.scope["a"].data != executor.scope["b"].data).any()))
            print(os.waitpid(child, 0)[1], end="")
        stop.set()
    """
    assert run_python(code) == "00000"


def test_threads_share_an_executor():
    with mf.Program() as program:
        total = L.sequence_pool(2 * mf.data("x", [-1, 16], lod_level=1), "sum")
    executor = mf.Executor()

    def work(rows):
        x = mf.LoDTensor(np.ones((rows, 16), "float32"), [[0, 1, rows]])
        return all(
            executor.run(program, {"x": x}, [total])[0].data[1, 0] == 2 * (rows - 1) for _ in range(30)
        )

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, [2, 50, 9000, 20_000] * 2))


def test_threads_build_and_train_their_own():
    def train(_):
        program, loss = ranker()
        executor, rng = mf.Executor(), np.random.default_rng(0)
        for _ in range(5):
            executor.run(program, ranker_batch(rng, 200, 60), [loss])
        return executor.scope["table"].data.tobytes()

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(train, range(4)))) == 1


def test_cache_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIFLOW_CACHE_DIR", str(tmp_path))
    assert cache.fetch("key", lambda: b"first") == cache.fetch("key", lambda: b"second") == b"first"
    entry = (tmp_path / "key").read_bytes()
    for damaged in (b"", entry[:-1], entry[:-1] + b"?"):
        (tmp_path / "key").write_bytes(damaged)
        assert cache.fetch("key", lambda: b"rebuilt") == b"rebuilt"


def test_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MINIFLOW_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cache.fetch("key", lambda: b"code") == b"code"


def test_processes_fill_the_cache_together_and_then_compile_nothing(tmp_path):
    code = """
        import sys, miniflow as mf
        print(float(mf.evaluate(mf.layers.mean, [1.0, 2.0])), "miniflow.backends.cpu.emit" in sys.modules)
    """
    with ThreadPoolExecutor(3) as threads:
        printed = list(threads.map(lambda _: run_python(code, MINIFLOW_CACHE_DIR=str(tmp_path)), range(3)))
    assert [line.split()[0] for line in printed] == ["1.5"] * 3
    assert run_python(code, MINIFLOW_CACHE_DIR=str(tmp_path)) == "1.5 False"


def test_new_lengths_compile_nothing(monkeypatch):
    program, loss = ranker()
    executor, rng = mf.Executor(), np.random.default_rng(0)
    executor.run(program, ranker_batch(rng, 5), [loss])
    monkeypatch.setattr("miniflow.backends.cpu.machine_code.load", lambda *_: pytest.fail("compiled again"))
    for size, longest in ((1, 1), (300, 4), (2, 50_000)):
        assert np.isfinite(float(executor.run(program, ranker_batch(rng, size, longest), [loss])[0]))


@pytest.mark.parametrize("shape", [(100_000_000,), (1, 100_000_000), (6_250_000, 16)])
def test_long_mean_is_accurate(shape):
    assert float(mf.evaluate(L.mean, np.full(shape, 0.1, "float32"))) == pytest.approx(0.1, rel=1e-6)


def test_one_long_sequence_is_accurate():
    x = mf.LoDTensor(np.random.default_rng(0).normal(size=10_000_000).astype("float32"), [[0, 10_000_000]])
    exact = np.exp(x.data.astype("float64"))
    assert_allclose(mf.evaluate(L.sequence_softmax, x), exact / exact.sum(), rtol=1e-5)
    positive = mf.LoDTensor(exact.astype("float32"), x.lod)
    assert_allclose(mf.evaluate(L.sequence_pool, positive, "sum"), exact.sum(), rtol=1e-6)


def test_chain_of_ten_thousand_ops():
    def chain(x):
        for _ in range(10_000):
            x = x * 1.0001
        return x

    out, d_x = value_and_grads(chain, np.ones(3))
    assert_allclose([out, d_x], 1.0001**10_000, rtol=1e-9)


def test_memory_is_given_back_after_a_huge_batch():
    program, loss = ranker()
    executor, rng = mf.Executor(fuse=False), np.random.default_rng(0)

    def held_after(size):
        executor.run(program, ranker_batch(rng, size, 40), [loss])
        (plan,) = program.plans.values()
        return sum(
            {id(array): array.nbytes for array in plan.frame.arrays.values() if array is not None}.values()
        )

    usual, huge, again = held_after(100), held_after(10_000), held_after(100)
    assert again - usual < (huge - usual) / 10


def test_dropped_executor_frees_its_memory_without_the_collector():
    x = np.ones((1000, 1000), "float32")

    def run():
        mf.evaluate(lambda x: (2 * x) @ x, x)

    run()
    gc.disable()
    tracemalloc.start()
    try:
        run()
        assert tracemalloc.get_traced_memory()[0] < x.nbytes / 2
    finally:
        tracemalloc.stop()
        gc.enable()
