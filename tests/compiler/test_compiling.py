"""What is compiled once, and what survives an interruption."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import run_python

import miniflow as mf
from miniflow import layers as L
from miniflow.backends.cpu import machine_code
from miniflow.jit import printer


@pytest.mark.parametrize(
    ("function", "shape", "reference"),
    [
        (L.softmax, lambda n: [n], lambda x: np.exp(x) / np.exp(x).sum()),
        (L.softmax, lambda n: [n, n + 3], lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        (L.tanh, lambda n: [n, 4], np.tanh),
        (L.mean, lambda n: [3, n], np.mean),
    ],
)
def test_new_lengths_compile_nothing(function, shape, reference, monkeypatch):
    def watching(routines):
        seen.update(printer.show("entry", routine) for routine in routines)
        return load(routines)

    load, seen, counts = machine_code.load, set(), []
    monkeypatch.setattr(machine_code, "load", lambda routines: watching(list(routines)))
    for length in range(2, 32):
        x = np.random.default_rng(length).random(shape(length), "float32")
        assert_allclose(mf.evaluate(function, x), reference(x), rtol=1e-5)
        counts.append(len(seen))
    assert counts[-1] == counts[0] > 0


def test_a_function_that_reads_a_size_gets_the_real_one():
    for length in (2, 5):
        assert mf.evaluate(lambda x: x * x.shape[0], np.ones(length)).tolist() == [length] * length


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_the_run_after_ctrl_c_works(tmp_path):
    """Each attempt is interrupted in the first compilation that it needs, until none is left."""
    code = """
        import os, signal
        import miniflow as mf
        from miniflow.backends.cpu import machine_code

        def interrupted(*args, compile_for=machine_code.compile_for):
            if armed and armed.pop():
                os.kill(os.getpid(), signal.SIGINT)
            return compile_for(*args)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        machine_code.compile_for = interrupted
        with mf.Program() as program:
            x = mf.data("x", [-1, 2])
            out = mf.layers.relu(x @ mf.parameter("w", [2, 2], init=[[1, 2], [3, -4]]))
        executor = mf.Executor()
        for attempt in range(20):
            armed = [True]
            try:
                result = executor.run(program, {"x": [[1, 1]]}, [out])[0]
                break
            except KeyboardInterrupt:
                pass
        print(attempt > 0, result.tolist())
    """
    assert run_python(code, MINIFLOW_CACHE_DIR=str(tmp_path)) == "True [[4.0, 0.0]]"


def test_a_last_vector_of_one_lane_compiles():
    """LLVM 22 aborts the process on this graph if that lane is taken out by a shuffle."""
    x = np.random.default_rng(0).normal(size=(5, 33))

    def graph(x):
        return L.softmax(x), L.tanh(x), L.sigmoid(x), L.sequence_softmax(L.sigmoid(x))

    with mf.Program() as program:
        outs = graph(mf.data("x", [-1, 33], "float64", 1))
    results = mf.Executor().run(program, {"x": mf.LoDTensor(x, [[0, 5]])}, outs)
    gates = 1 / (1 + np.exp(-x))
    expected = np.exp(x) / np.exp(x).sum(1)[:, None], np.tanh(x), gates, np.exp(gates) / np.exp(gates).sum(0)
    assert_allclose([*map(np.asarray, results)], expected)


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux puts a new mapping")
def test_code_links_where_the_free_pages_lie_far_apart():
    """As they come to in a long-lived process. A routine must stay within reach of its constants."""
    printed = run_python("""
        import ctypes, mmap
        import miniflow as mf
        from miniflow.backends.cpu import machine_code

        libc, link, flags = ctypes.CDLL(None), machine_code._linked, mmap.MAP_PRIVATE | mmap.MAP_ANON
        libc.mmap.restype = ctypes.c_void_p

        def link_among_holes(*arguments):
            start = libc.mmap(None, ctypes.c_size_t(16 << 32), 0, flags, -1, 0)
            for _ in range(10**6):  # fill the gaps that come before it
                if libc.mmap(None, mmap.PAGESIZE, 0, flags, -1, 0) < start:
                    break
            for hole in range(1, 16):
                libc.munmap(ctypes.c_void_p(start + (hole << 32)), mmap.PAGESIZE)
            return link(*arguments)

        mf.evaluate(mf.layers.relu, [1.0])
        machine_code._linked = link_among_holes
        print(mf.evaluate(mf.layers.tanh, [1.0] * 300).data[0])
    """)
    assert float(printed) == pytest.approx(np.tanh(1))
