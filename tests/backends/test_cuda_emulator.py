"""The emulator must catch faults that are planted in the back end, and offer nothing that CuPy lacks."""

import inspect
from types import SimpleNamespace

import pytest
from emulator import driver
from paddle_cases import CASES, assert_matches_paddle
from support import ragged

import miniflow as mf
from miniflow import layers as L
from miniflow.backends.cuda import nvrtc, teams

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
    compare(type(emulated.empty(1).data), real.cuda.MemoryPointer)
