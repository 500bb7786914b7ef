"""Runs that write no state go in parallel on one executor, between those that do."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support import run_python

import miniflow as mf
from miniflow import layers as L

PATIENCE = 60  # seconds, after which a wait counts as a deadlock


@contextmanager
def pausing():
    """A program whose `total` is `a + b`, with a call of `hooks[0]` between reading the two.

    Also gives a program that adds 1 to both.
    """
    hooks = [lambda: None]

    @mf.op
    def pause(x: mf.Variable) -> mf.Variable:
        return x.like()

    @mf.kernel(pause, "cpu", "float32")
    def _(ctx):
        ctx.output("Out").data[...] = ctx.input("X").data
        hooks[0]()

    with mf.Program() as reading:
        (pause(mf.parameter("a", [1], init=0)) + mf.parameter("b", [1], init=0)).named("total")
    with mf.Program() as training:
        mf.optimizer.SGD(1).minimize(-L.mean(mf.parameter("a", [1], init=0) + mf.parameter("b", [1], init=0)))
    executor = mf.Executor()

    def read(_=None):
        return float(executor.run(reading, {}, "total")[0])

    try:
        read()
        yield executor, read, training, hooks
    finally:
        mf.registry.remove_op("pause")


def test_readers_are_in_their_runs_at_once():
    with pausing() as (_, read, _, hooks), ThreadPoolExecutor(3) as threads:
        hooks[0] = threading.Barrier(3, timeout=PATIENCE).wait
        assert list(threads.map(read, range(6))) == [0] * 6


@pytest.mark.parametrize("update", ["step", "assignment"])
def test_a_reader_sees_none_of_an_update_that_begins_during_it(update):
    with pausing() as (executor, read, training, hooks), ThreadPoolExecutor(2) as threads:
        inside, go_on = threading.Event(), threading.Event()
        hooks[0] = lambda: (inside.set(), go_on.wait(PATIENCE), executor.scope["a"])
        reader = threads.submit(read)
        assert inside.wait(PATIENCE)
        if update == "step":
            writer = threads.submit(executor.run, training)
            while not (executor.scope.runs.waiting or writer.done()):
                go_on.wait(0.001)
        else:
            (writer := threads.submit(executor.scope.update, a=[1.0], b=[1.0])).result(PATIENCE)
        go_on.set()
        assert reader.result(PATIENCE) == 0
        writer.result(PATIENCE)
        assert read() == 2


def test_kernels_on_two_threads_may_run_the_executor_again():
    with mf.Program() as inner:
        three = 3 * mf.parameter("c", [1], init=1)
    with pausing() as (executor, read, _, hooks), ThreadPoolExecutor(2) as threads:
        both, found = threading.Barrier(2, timeout=PATIENCE), []
        hooks[0] = lambda: (both.wait(), found.append(float(executor.run(inner, {}, three)[0])))
        assert [job.result(PATIENCE) for job in [threads.submit(read) for _ in range(2)]] == [0, 0]
        assert found == [3, 3]


def two_layers(width):
    """A step lowers each weight of the first by 1, and raises each of the second, so the result stays 0."""
    with mf.Program() as program:
        x = mf.data("x", [-1, width])
        first, second = (L.fc(x, width, name=name, init=0, bias=False) for name in ("first", "second"))
        out = first + second
        mf.optimizer.SGD(1).minimize((first - second).sum())
    return program, program.prune(out), out


def test_readers_of_packed_weights_never_see_half_a_step():
    (training, serving, out), executor, done = two_layers(384), mf.Executor(), threading.Event()
    executor.run(training, {"x": np.ones((1, 384))})

    def ask(rows):
        seen = {0.0}
        while not done.is_set():
            seen.update(np.unique(executor.run(serving, {"x": np.ones((rows, 384))}, [out])[0]))
        return seen

    with ThreadPoolExecutor(3) as threads:
        answers = threads.map(ask, [1, 8, 50])
        try:
            for _ in range(40):
                executor.run(training, {"x": np.ones((1, 384))})
                done.wait(0.002)
        finally:
            done.set()
        assert list(answers) == [{0}] * 3
    assert executor.scope["second.w"].data[0, 0] == 41


def test_threads_share_one_copy_of_the_packed_weights():
    (training, serving, out), executor = two_layers(1024), mf.Executor()
    feed = {"x": np.ones((8, 1024), np.float32)}
    executor.run(training, feed)
    executor.run(serving, feed, [out])
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(4) as threads:
            while len(executor._workspaces) < 3:
                list(threads.map(lambda _: executor.run(serving, feed, [out]), range(20)))
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20  # one matrix
    finally:
        tracemalloc.stop()


def test_a_forked_child_trains_though_another_thread_was_reading():
    code = """
        import os, signal, threading, miniflow as mf
        @mf.op
        def pause(x: mf.Variable) -> mf.Variable:
            return x.like()
        inside, go_on = threading.Event(), threading.Event()
        @mf.kernel(pause, "cpu", "float32")
        def _(ctx):
            inside.set(), go_on.wait()
        with mf.Program() as reading:
            out = pause(mf.data("x", [1]))
        with mf.Program() as training:
            mf.optimizer.SGD(1).minimize(-mf.layers.mean(mf.parameter("a", [1], init=0)))
        executor = mf.Executor()
        threading.Thread(target=executor.run, args=(reading, {"x": [0]}, out)).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(60)
            executor.run(training)
            os._exit(int(float(executor.scope["a"]) != 1))
        print(os.waitpid(child, 0)[1])
        go_on.set()
    """
    assert run_python(code) == "0"


def test_an_update_with_a_bad_value_changes_nothing():
    with pausing() as (executor, read, _, _):
        with pytest.raises(mf.MiniflowError, match="parameter 'b'"):
            executor.scope.update(a=[1.0], b=[1.0, 2.0])
        assert read() == 0


def test_an_update_from_a_scope_in_training_takes_one_steps_values():
    class Busy(mf.Scope):
        def __getitem__(self, key):
            """No other thread could start a step now."""
            assert not threads.submit(self.lock.acquire, blocking=False).result(PATIENCE)
            return super().__getitem__(key)

    source, served = Busy(), mf.Scope()
    source.update(a=[1.0], b=[2.0])
    with ThreadPoolExecutor(1) as threads:
        served.update(source)
    assert [float(served[name]) for name in "ab"] == [1, 2]
