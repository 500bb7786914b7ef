"""The CUDA back end round its kernels: errors, feeds, launches and waiting."""

import contextlib
import signal
import sys
from functools import partial

import numpy as np
import pytest
from emulator.counting import counted
from numpy.testing import assert_allclose, assert_array_equal
from support import ragged, ranker, ranker_batch, run_python

import miniflow as mf
from miniflow import layers as L


def test_every_cpu_kernel_has_a_cuda_twin():
    keys = set(mf.registry.keys())
    assert not [key for key in keys if key[1] == "cpu" and (key[0], "cuda", key[2]) not in keys]


def test_the_cpu_never_imports_cupy():
    code = """
        import sys, miniflow as mf
        mf.evaluate(mf.layers.mean, [1.0])
        print("cupy" in sys.modules)
    """
    assert run_python(code) == "False"


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "CUDA", None])
def test_unknown_device(name):
    with pytest.raises(mf.MiniflowError, match=r"'cpu', 'interpreter', .*'cuda' or 'cuda:N'"):
        mf.Executor(name)


def test_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(mf.MiniflowError, match=r"needs CuPy.*cuda12"):
        mf.Executor("cuda")


def test_without_a_driver():
    if pytest.importorskip("cupy").cuda.is_available():
        pytest.skip("this machine has a driver")
    with pytest.raises(mf.MiniflowError, match=r"no GPU can be used.*nvidia-smi"):
        mf.Executor("cuda")


def test_no_such_gpu(cuda):
    with pytest.raises(mf.MiniflowError, match=r"no device 'cuda:99'.*CUDA_VISIBLE_DEVICES"):
        mf.Executor("cuda:99")


def test_out_of_memory_loses_nothing(cuda):
    with mf.Program() as program:
        total = mf.data("column", [-1, 1]) + mf.data("row", [1, -1])
    executor, side = mf.Executor(cuda), np.ones(2**23, "float32")
    with pytest.raises(MemoryError, match="smaller batches") as caught:
        executor.run(program, {"column": side[:, None], "row": side[None]}, [total])
    assert isinstance(caught.value, mf.MiniflowError)
    assert executor.run(program, {"column": [[1]], "row": [[2, 3]]}, [total])[0].tolist() == [[3, 4]]


def test_cupy_feeds_are_used_in_place(cuda):
    import cupy

    @mf.op
    def address(x: mf.Variable) -> mf.Variable:
        return x.like(dtype="int64")

    mf.kernel(address, "cuda", "float32")(
        lambda ctx: ctx.output("Out").data.fill(ctx.input("X").data.data.ptr)
    )
    try:
        x = cupy.ones(1, "float32")
        assert mf.evaluate(address, x, device=cuda).tolist() == [x.data.ptr]
    finally:
        mf.registry.remove_op("address")


def test_cupy_feeds_of_any_layout(cuda):
    import cupy

    with mf.Program() as program:
        doubled = 2 * mf.data("x", [-1])
    executor, numbers = mf.Executor(cuda), cupy.arange(20, dtype="float32")
    for x in (numbers, numbers[1:], numbers[::2], numbers[:0], numbers.astype("int32")):
        (result,) = executor.run(program, {"x": x}, [doubled])
        assert isinstance(result.data, cupy.ndarray)
        assert_array_equal(result, 2 * x.get())


def test_a_host_feed_may_change_once_the_run_returns(cuda):
    with mf.Program() as program:
        same = mf.data("x", [-1])
    executor, x, results = mf.Executor(cuda), np.zeros(300_000, "float32"), []
    for value in range(3):
        x[:] = value
        results += executor.run(program, {"x": x}, [same])
    assert [np.unique(result).tolist() for result in results] == [[0], [1], [2]]


def test_a_scope_moves_between_devices(cuda):
    program, loss = ranker()
    feed, cpu, scope = ranker_batch(np.random.default_rng(0), 3), mf.Executor("cpu"), mf.Scope()
    executors = mf.Executor(cuda, scope), mf.Executor("cpu", scope)
    for executor in executors * 2:
        assert_allclose(executor.run(program, feed, [loss])[0], cpu.run(program, feed, [loss])[0], rtol=1e-4)


def test_plain_kernels_never_run_after_a_bad_id(cuda):
    calls = []

    @mf.op
    def watched(x: mf.Variable) -> mf.Variable:
        return x.like()

    mf.kernel(watched, "cuda", "float32")(calls.append)
    try:
        with pytest.raises(IndexError, match="id 5"):
            mf.evaluate(lambda table, ids: watched(L.lookup_table(table, ids)), [[1.0]], [5], device=cuda)
    finally:
        mf.registry.remove_op("watched")
    assert not calls


@pytest.mark.cuda_emulated
def test_launches_do_not_grow_with_the_batch(emulated):
    with mf.Program() as program:
        out = L.sequence_softmax(mf.data("x", [-1], lod_level=1))
    executor = mf.Executor("cuda")
    for count in (1, 500):
        assert counted(partial(executor.run, program, {"x": ragged([[1, 2]] * count)}, [out])).launches == 1


def test_interrupts_leave_whole_steps(cuda):
    with mf.Program() as program:
        weights = [mf.parameter(f"w{i}", [1], init=[0]) for i in range(20)]
        mf.optimizer.SGD(1.0).minimize(L.mean(sum(weights[1:], weights[0])))
    executor = mf.Executor(cuda)
    executor.run(program)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.linspace(0.001, 0.02, 10):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    executor.run(program)
            assert len({float(executor.scope[weight]) for weight in weights}) == 1
    finally:
        signal.signal(signal.SIGALRM, previous)
