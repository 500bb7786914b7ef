import functools
import gc
import importlib.util
import os
import shutil
import sys
from collections import Counter, defaultdict

import emulator
import pytest
from fuzzing import outcomes
from mpi_jobs import MPIEXEC
from support import FULL, GC_THRESHOLD

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
EMULATED = pytest.param("emulated", marks=pytest.mark.cuda_emulated)


def pytest_configure():
    gc.set_threshold(GC_THRESHOLD)


def pytest_collection_finish():
    gc.freeze()  # modules and tests live to the end, so later collections need not visit them


def pytest_runtest_setup(item):
    marks = {marker.name for marker in item.iter_markers()}
    if not FULL and ("slow" in marks or {"slow_to_emulate", "cuda_emulated"} <= marks):
        pytest.skip("runs with MINIFLOW_TEST_FULL=1")
    if "mpi" in marks and not (MPIEXEC and importlib.util.find_spec("mpi4py")):
        pytest.skip("needs mpi4py and mpiexec (the mpich wheel)")
    for marker in item.iter_markers("needs"):
        for name in marker.args:
            if not (importlib.util.find_spec(name) or shutil.which(name)):
                pytest.skip(f"needs {name}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item, call):
    if call.when == "call" and item.get_closest_marker("generated") and not call.excinfo:
        item.user_properties.append(("cases", dict(outcomes) or {"checked": 1}))
    outcomes.clear()


def pytest_terminal_summary(terminalreporter):
    """With MINIFLOW_TEST_FUZZ, list how many generated cases each test passed."""
    counts = defaultdict(Counter)
    for report in terminalreporter.stats.get("passed", []):
        if cases := dict(report.user_properties).get("cases"):
            counts[report.nodeid.partition("[")[0]].update(cases)
    if counts and "MINIFLOW_TEST_FUZZ" in os.environ:
        total = sum(cases.total() for cases in counts.values())
        terminalreporter.section(f"{total:,} generated cases passed")
        for test, cases in sorted(counts.items()):
            parts = ", ".join(f"{count:,} {outcome}" for outcome, count in cases.most_common())
            terminalreporter.line(f"{cases.total():>8,} {test}: {parts}")


@functools.cache
def has_gpu():
    try:
        import cupy
    except ImportError:
        return False
    return cupy.cuda.is_available()


@pytest.fixture
def emulated():
    """Puts the emulator in CuPy's place, and returns it."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the CUDA emulator needs g++ on Linux")
    with emulator.installed() as cupy:
        yield cupy


def device_name(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    elif request.param == "gpu" and not has_gpu():
        pytest.skip("no CUDA device")
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture(params=["cpu", EMULATED, GPU])
def device(request):
    """The name of each device that a test should pass on."""
    return device_name(request)


@pytest.fixture(params=[EMULATED, GPU])
def cuda(request):
    """The name "cuda", once for the emulator and once for a real GPU."""
    return device_name(request)
