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
    with mf.Program() as program:
        loss = L.mean(L.fc(mf.data("x", [-1, 3]), 2, name="layer"))
        mf.optimizer.SGD(0.1).minimize(loss)
    executor = mf.Executor(place)
    executor.run(program, {"x": np.ones((4, 3), np.float32)}, [])
    return program, executor


@pytest.mark.parametrize("reader", ["scope", "save"])
def test_reading_state_waits_for_a_run_on_another_stream(reader, emulated, monkeypatch, tmp_path):
    waits = []

    class Other(emulated.Stream):
        ptr = 1

        def synchronize(self):
            waits.append(self)

    other = Other()
    with monkeypatch.context() as patch:
        patch.setattr(emulated.cuda, "get_current_stream", lambda: other)
        program, executor = train_once("cuda")
    waits.clear()
    if reader == "scope":
        executor.scope["layer.w"]
    else:
        mf.save(tmp_path / "model.safetensors", program, executor.scope)
    assert other in waits


def test_a_second_gpu_leaves_the_first_alone(emulated, monkeypatch, tmp_path):
    runtime, chosen, used = emulated.cuda.runtime, [], set()
    allocate, upload = emulated.empty, emulated.array

    def current():
        return chosen[-1] if chosen else 0

    def recorded(function):
        return lambda *arguments, **keywords: (used.add(current()), function(*arguments, **keywords))[1]

    monkeypatch.setattr(runtime, "getDeviceCount", lambda: 2)
    monkeypatch.setattr(runtime, "getDevice", current)
    monkeypatch.setattr(runtime, "setDevice", chosen.append)
    monkeypatch.setattr("emulator.arrays.MemoryPointer.device_id", 1)
    monkeypatch.setattr(emulated, "empty", recorded(allocate))
    monkeypatch.setattr(emulated, "array", recorded(upload))
    program, executor = train_once("cuda:1")
    executor.scope["layer.w"] = np.zeros((3, 2), np.float32)
    mf.save(tmp_path / "model.safetensors", program, executor.scope)
    assert set(chosen) == used == {1}
