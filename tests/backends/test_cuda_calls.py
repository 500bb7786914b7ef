"""Which streams and GPUs the back end touches, by the calls that it makes to the emulator."""

import numpy as np
import pytest

import miniflow as mf
from miniflow import layers as L
from miniflow.backends.cuda import device

pytestmark = pytest.mark.cuda_emulated


@pytest.fixture(autouse=True)
def fresh_gpus(emulated):
    device._gpu.cache_clear()
    yield
    device._gpu.cache_clear()


def train_once(place):
    with mf.Program(seed=0) as program:
        loss = L.mean(L.fc(mf.data("x", [-1, 3]), 2, name="layer"))
        mf.optimizer.SGD(0.1).minimize(loss)
    executor = mf.Executor(place)
    executor.run(program, {"x": np.ones((4, 3), np.float32)}, [])
    return program, executor


@pytest.mark.parametrize("reader", ["scope", "save"])
def test_reading_state_waits_for_a_run_on_another_stream(reader, emulated, tmp_path):
    with emulated.cuda.Stream():
        program, executor = train_once("cuda")
    expected = train_once("cpu")[1].scope["layer.w"]
    scope = executor.scope
    if reader == "save":
        mf.save(tmp_path / "model.safetensors", program, scope)
        scope = mf.load(tmp_path / "model.safetensors")[1]
    np.testing.assert_allclose(scope["layer.w"], expected, rtol=1e-6)


def test_reading_state_waits_for_a_run_that_another_overtook(emulated):
    @mf.op(no_grad=True)
    def overtaken(x: mf.Variable) -> mf.Variable:
        return x.like()

    @mf.kernel(overtaken, "cuda", "float32")
    def run_another(ctx):
        ctx.output("Out").data[...] = ctx.input("X").data
        with emulated.cuda.Stream():
            train_once("cuda")

    try:
        with mf.Program() as program:
            mf.optimizer.SGD(1.0).minimize(
                L.mean(mf.parameter("w", [1], init=0) * overtaken(mf.data("x", [1])))
            )
        executor = mf.Executor("cuda")
        with emulated.cuda.Stream():
            executor.run(program, {"x": [3.0]})
    finally:
        mf.registry.remove_op("overtaken")
    assert executor.scope["w"].tolist() == [-3]


def test_a_second_gpu_leaves_the_first_alone(emulated, monkeypatch, tmp_path):
    runtime, chosen, used = emulated.cuda.runtime, [], set()
    allocate, upload, set_device = emulated.empty, emulated.array, runtime.setDevice

    def current():
        return chosen[-1] if chosen else 0

    def recorded(function):
        return lambda *arguments, **keywords: (used.add(current()), function(*arguments, **keywords))[1]

    monkeypatch.setattr(runtime, "getDeviceCount", lambda: 2)
    monkeypatch.setattr(runtime, "getDevice", current)
    monkeypatch.setattr(runtime, "setDevice", lambda number: (chosen.append(number), set_device(number)))
    monkeypatch.setattr("emulator.arrays.MemoryPointer.device_id", 1)
    monkeypatch.setattr(emulated, "empty", recorded(allocate))
    monkeypatch.setattr(emulated, "array", recorded(upload))
    program, executor = train_once("cuda:1")
    executor.scope["layer.w"] = np.zeros((3, 2), np.float32)
    mf.save(tmp_path / "model.safetensors", program, executor.scope)
    assert set(chosen) == used == {1}
    chosen.clear()
    mf.testing.check_op(L.relu, device="cuda:1", dtype="float32", stretch=False)
    assert set(chosen) == used == {1}
