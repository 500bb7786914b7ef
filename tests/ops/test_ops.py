"""Every kernel of every built-in op passes check_op. A key without samples fails.

The emulator takes float32 kernels and a quarter of the rest, and the interpreter one dtype of half the ops.
Stretched samples need code of their own, so few ops get them. MINIFLOW_TEST_FULL=1 checks everything.
"""

import os

import pytest

import miniflow as mf

BUILT_IN = {type for type, op in mf.registry.ops.items() if op.built_in}
KEYS = sorted({(type, dtype) for type, _, dtype in mf.registry.keys() if type in BUILT_IN})  # noqa: SIM118
QUICK = {*(key for key in KEYS if key[1] == "float32"), *[key for key in KEYS if key[1] != "float32"][::4]}
STRETCHED = {("cos_sim", "float32", "cpu"), ("sequence_reverse", "int64", "cpu")}
SLOW_TO_INTERPRET = {"sequence_attention", "gru", "lstm"}
FULL = bool(os.environ.get("MINIFLOW_TEST_FULL"))


@pytest.mark.parametrize(("op", "dtype"), KEYS)
def test_op(op, dtype, device, request):
    emulated = request.node.get_closest_marker("cuda_emulated")
    if emulated and (op, dtype) not in QUICK and not FULL:
        pytest.skip("runs with MINIFLOW_TEST_FULL=1")
    mf.testing.check_op(op, device=device, dtype=dtype, stretch=FULL or (op, dtype, device) in STRETCHED)


@pytest.mark.parametrize(("op", "dtype"), KEYS if FULL else [*dict(reversed(KEYS)).items()][::2])
def test_op_on_the_interpreter(op, dtype):
    if not isinstance(mf.registry.find((op, "cpu", dtype)), mf.jit.context.Declared):
        pytest.skip("it has no body")
    if op in SLOW_TO_INTERPRET and not FULL:
        pytest.skip("runs with MINIFLOW_TEST_FULL=1")
    mf.testing.check_op(op, device="interpreter", dtype=dtype, stretch=FULL)


def test_every_op_has_a_kernel():
    assert {op for op, _ in KEYS} == BUILT_IN
