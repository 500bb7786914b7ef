import functools
import importlib.util
import shutil
import sys

import pytest

DEVICES = [
    "cpu",
    pytest.param("emulated", marks=pytest.mark.cuda_emulated),
    pytest.param("gpu", marks=pytest.mark.gpu),
]


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for name in marker.args:
            if not (importlib.util.find_spec(name) or shutil.which(name)):
                pytest.skip(f"needs {name}")


@functools.cache
def has_gpu():
    try:
        import cupy
    except ImportError:
        return False
    return cupy.cuda.is_available()


@pytest.fixture
def emulated(monkeypatch):
    """Puts the emulator in CuPy's place, and returns it."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the CUDA emulator needs g++ on Linux")
    from emulator import cupy, machine

    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr("miniflow.kernels.cudnn.library", lambda: machine.support_library("cudnn.cpp"))
    machine.machine().reset()
    yield cupy
    cupy.synchronize()  # a fault in a kernel that nothing waited for


def device_name(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    elif request.param == "gpu" and not has_gpu():
        pytest.skip("no CUDA device")
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture(params=DEVICES)
def device(request):
    """The name of each device that a test should pass on."""
    return device_name(request)


@pytest.fixture(params=DEVICES[1:])
def cuda(request):
    """The name "cuda", once for the emulator and once for a real GPU."""
    return device_name(request)
