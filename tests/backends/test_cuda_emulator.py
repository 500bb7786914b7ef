"""The emulator must catch faults that are planted in the back end, and offer nothing that CuPy lacks."""

import ctypes
import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from emulator import arrays, driver
from paddle_cases import CASES, assert_matches_paddle
from support import ragged

import miniflow as mf
from miniflow import layers as L
from miniflow.backends.cuda import device, nvrtc, teams
from miniflow.core.errors import DeviceError

pytestmark = [pytest.mark.cuda_emulated, pytest.mark.usefixtures("emulated")]


@pytest.fixture
def plant(monkeypatch):
    """Replaces text in the prelude."""

    def replace(right, wrong):
        assert right in nvrtc.PRELUDE
        monkeypatch.setattr(nvrtc, "PRELUDE", nvrtc.PRELUDE.replace(right, wrong))
        monkeypatch.setattr(nvrtc, "_modules", {})

    return replace


def run_paddle_vectors(op):
    for case in CASES:
        if case["op"] == op:
            assert_matches_paddle(case, "cuda")


def test_fault_in_a_reduction(plant):
    run_paddle_vectors("cos_sim")
    plant("distance = 16; distance;", "distance = 16; distance > 1;")
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        run_paddle_vectors("cos_sim")


def test_fault_in_a_launch_size(monkeypatch):
    run_paddle_vectors("sequence_softmax")
    right = teams._chunks
    monkeypatch.setattr(teams, "_chunks", lambda *sizes: max(right(*sizes) - 1, 1))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        run_paddle_vectors("sequence_softmax")


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("value;\n    __syncthreads();", "value;", "a race"),
        ("if (distance < width)", "if (distance < width && threadIdx.x)", "others never reach"),
        ("(from + index);", "(from + index + 1);", "a misaligned access"),
        ("from[index + k]", "from[index + k + (1LL << 40)]", "out of bounds"),  # past any other array
        ("a + b; }", "a + b + (1 << ((int)b + 40)); }", "undefined behaviour"),
    ],
    ids=["missing barrier", "divergent shuffle", "misaligned vector", "stray load", "wide shift"],
)
def test_faults_that_may_leave_results_right(right, wrong, report, plant):
    plant(right, wrong)
    with pytest.raises(mf.MiniflowError, match=report):
        mf.evaluate(L.sequence_softmax, ragged([[0] * 1001, [0] * 5]), device="cuda").tolist()
    driver.call("reset")


def doubling():
    """A function from a host feed to its result. It launches one kernel, which cannot fail."""
    with mf.Program() as program:
        out = 2 * mf.data("x", [-1])
    executor = mf.Executor("cuda")
    return lambda *numbers: executor.run(program, {"x": np.array(numbers, "float32")}, [out])[0]


def assert_found(report, work):
    with pytest.raises(mf.MiniflowError, match=report):
        work()
    driver.call("reset")


@pytest.fixture
def tapes_never_wait(monkeypatch):
    class Hasty:
        def __getitem__(self, name):
            return ctypes.CDLL(None).sched_yield if name == "cuEventSynchronize" else driver.library()[name]

        def __getattr__(self, name):
            return self[name]

    monkeypatch.setattr("miniflow.backends.cuda.driver.library", Hasty)


def test_a_launch_runs_only_once_something_waits():
    result = doubling()(1, 2)
    assert np.isnan(result.data._host).all()
    assert result.tolist() == [2, 4]


def test_a_missing_wait_overlooks_a_bad_id(request):
    def look_up():
        mf.evaluate(L.lookup_table, [[1.0]], [5], device="cuda")

    assert_found("id 5", look_up)
    request.getfixturevalue("tapes_never_wait")
    look_up()


def test_a_missing_wait_reuses_pinned_memory_too_early(tapes_never_wait):
    run = doubling()
    assert_found("changed before its copy had finished", lambda: [run(1), run(2)][1].tolist())


def test_pinned_memory_freed_too_early(monkeypatch):
    monkeypatch.setattr(device, "_release", lambda *_: None)
    run = doubling()
    assert_found("freed before its copy had finished", lambda: [run(1), run(*range(1000))][1].tolist())


def test_device_memory_freed_too_early(monkeypatch):
    def keep_only_the_address(frame, storage, array):
        frame.words[frame.slot(storage)] = frame.device.address(array)

    monkeypatch.setattr("miniflow.runtime.frame.Frame.set_array", keep_only_the_address)
    with pytest.raises(DeviceError, match=r"freed before the launch|out of bounds"):
        mf.evaluate(lambda x: x - np.arange(2), [1.0, 2.0], device="cuda").tolist()
    driver.call("reset")


def test_a_missing_wait_between_streams(emulated, monkeypatch):
    def across_streams():
        with emulated.cuda.Stream():
            first = doubling()(1)
        return mf.evaluate(L.relu, first, device="cuda").tolist()

    assert across_streams() == [2]
    monkeypatch.setattr(emulated.cuda.Stream, "wait_event", lambda *_: None)
    assert np.isnan(across_streams())


def test_a_thread_without_a_context(emulated, monkeypatch):
    run = doubling()
    run(1)
    with ThreadPoolExecutor() as thread:
        assert thread.submit(run, 2).result().tolist() == [4]
    monkeypatch.setattr(emulated.cuda.runtime, "setDevice", lambda _: None)
    with ThreadPoolExecutor() as thread:
        assert_found("CUDA_ERROR_INVALID_CONTEXT", thread.submit(run, 3).result)


@pytest.mark.parametrize("waiter", ["the end of the run", "a later op", "the reader", "a later run"])
def test_a_fault_is_a_device_error_that_blames_no_op(waiter, plant):
    @mf.op
    def innocent(x: mf.Variable) -> mf.Variable:
        return x.like()

    mf.kernel(innocent, "cuda", "float32")(lambda ctx: ctx.input("X").data.get())
    plant("from[index + k]", "from[index + k + (1LL << 40)]")
    try:
        with mf.Program() as program:
            out = 2 * mf.data("x", [-1])
            if waiter == "the end of the run":
                out = L.gather(out, L.fill_constant([1], 0, "int64"))
            out = innocent(out) if waiter == "a later op" else out
        executor = mf.Executor("cuda")
        with pytest.raises(DeviceError, match=r"^(cuda:0|the GPU) failed: .*out of bounds"):
            (result,) = executor.run(program, {"x": [1.0]}, [out])
            if waiter == "the reader":
                float(result)
            for _ in range(2 * (waiter == "a later run")):  # each waits for the upload of the one before
                executor.run(program, {"x": [2.0]}, [out])
    finally:
        mf.registry.remove_op("innocent")
        driver.call("reset")


@pytest.fixture(scope="module")
def real():
    return pytest.importorskip("cupy")


def test_cupy_has_all_that_the_emulator_offers(real, emulated):
    def compare(mine, theirs):
        for name, member in vars(mine).items():
            if name.startswith("_"):
                continue
            assert hasattr(theirs, name), name
            if isinstance(member, SimpleNamespace):
                compare(member, getattr(theirs, name))
            elif inspect.isclass(member) and not issubclass(member, Exception | bytearray):
                functions = {key: value for key, value in vars(member).items() if callable(value)}
                compare(SimpleNamespace(**functions), getattr(theirs, name))

    compare(emulated.cuda, real.cuda)
    assert not [name for name in (*emulated.TYPES, *emulated.ROUTINES) if not hasattr(real, name)]
    assert not [name for name in (*arrays.VIEWING, *arrays.COMPUTING) if not hasattr(real.ndarray, name)]
    assert not hasattr(emulated, "busday_count") and not hasattr(emulated.empty(1), "ctypes")
    compare(type(emulated.empty(1).data), real.cuda.MemoryPointer)
