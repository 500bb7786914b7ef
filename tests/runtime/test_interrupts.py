"""Ctrl-C, at each point in turn where Python can deliver it, leaves whole steps and a working executor."""

import contextlib
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import run_python

import miniflow as mf
from miniflow import layers as L
from miniflow.backends import cache


def interrupted(work, point):
    """Interrupts `work` where a Python function starts or a built-in one ends. False if it has too few."""
    points = count()

    def count_down(frame, event, _):
        is_finalizer = frame.f_code.co_flags & inspect.CO_GENERATOR or "weakref" in frame.f_code.co_filename
        if event in ("call", "c_return") and not is_finalizer and next(points) == point:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(count_down)
            work()
        finally:
            sys.setprofile(None)
    return next(points) > point


@pytest.mark.parametrize("watching", [contextlib.nullcontext, mf.profile])
def test_steps_stay_whole(watching):
    with mf.Program() as program:
        first, second = (mf.parameter(name, [size], init=0) for name, size in (("first", 4), ("second", 1)))
        mf.optimizer.SGD(1).minimize(-(mf.data("x", [4]) * first).sum() - second.sum())
    executor = mf.Executor()
    step = partial(executor.run, program, {"x": np.ones(4, "float32")})
    with watching():
        step(), step()
        for point in count():
            if not interrupted(step, point):
                break
            assert_array_equal(executor.scope["first"], float(executor.scope["second"]))
    assert point > 5 and 2 < float(executor.scope["second"]) < 2 + point


@pytest.mark.parametrize("then", ["the same batch", "the one before"])
def test_memory_that_was_being_replaced(then):
    """The larger batch needs new offsets, temporaries and a new result."""
    with mf.Program() as program:
        out = L.sequence_reshape(mf.data("x", [-1, 2], lod_level=1) + 1, 1) * 2
    executor = mf.Executor(fuse=False)

    def check(rows):
        (result,) = executor.run(program, {"x": batches[rows]}, [out])
        assert (result.data == 2).all() and np.array_equal(result.lod[0], 2 * batches[rows].lod[0])

    batches = {n: mf.LoDTensor(np.zeros((n, 2), "float32"), [np.arange(n + 1)]) for n in (10_000, 140_000)}
    for point in count():
        check(10_000)
        if not interrupted(partial(executor.run, program, {"x": batches[140_000]}, [out]), point):
            break
        check(140_000 if then == "the same batch" else 10_000)
    assert point > 20


def test_telling_a_waiting_thread_frees_the_lock():
    scope = mf.Scope()
    while_waiting = partial(interrupted, scope.runs.notify)
    assert [while_waiting(point) for point in range(20)][-1] is False
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(scope.lock.acquire, blocking=False).result()


def test_no_compilation_outlives_an_interrupt():
    running = []

    def job(number):
        running.append(number)
        threading.Event().wait(0.001)
        running.remove(number)
        return number

    compile_all = partial(cache.in_background, [partial(job, number) for number in range(3)], 2)
    for point in count():
        if not interrupted(compile_all, point):
            break
        assert not running and compile_all() == [0, 1, 2]
    assert point > 5


def test_a_thread_compiles_after_the_main_one_has_ended():
    code = """
        import threading, miniflow as mf
        def work():
            threading.main_thread().join()
            print(float(mf.evaluate(mf.layers.mean, [1.0, 2.0])))
        threading.Thread(target=work).start()
    """
    assert run_python(code) == "1.5"
