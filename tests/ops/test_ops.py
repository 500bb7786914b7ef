"""Every kernel of every built-in op passes check_op. A key without samples fails.

One body serves all dtypes, so by default only an op's main dtype is checked everywhere. Of its other dtypes,
the CPU takes most and the emulator a few. The interpreter takes half the ops. Stretched samples need code of
their own, so few ops get them. MINIFLOW_TEST_FULL=1 checks everything.
"""

import pytest
from support import FULL

import miniflow as mf

BUILT_IN = {type for type, op in mf.registry.ops.items() if op.built_in}
KEYS = sorted({(type, dtype) for type, _, dtype in mf.registry.keys() if type in BUILT_IN})  # noqa: SIM118
MAIN_DTYPE = dict(KEYS) | {op: dtype for op, dtype in KEYS if dtype == "float32"}
STRETCHED = {("cos_sim", "float32", "cpu"), ("sequence_reverse", "int64", "cpu")}
LARGE = {"sequence_attention", "gru", "lstm"}  # each takes seconds to compile or to interpret


def on_devices(index, op, dtype):
    if dtype == MAIN_DTYPE[op]:
        return op, dtype
    if op in LARGE or (dtype == "int32" and index % 3):
        return pytest.param(op, dtype, marks=pytest.mark.slow)
    return pytest.param(op, dtype, marks=[pytest.mark.slow_to_emulate] if index % 5 else [])


@pytest.mark.parametrize(("op", "dtype"), [on_devices(index, *key) for index, key in enumerate(KEYS)])
def test_op(op, dtype, device):
    mf.testing.check_op(op, device=device, dtype=dtype, stretch=FULL or (op, dtype, device) in STRETCHED)


INTERPRETED = KEYS if FULL else [key for key in MAIN_DTYPE.items() if key[0] not in LARGE][::2]


@pytest.mark.parametrize(("op", "dtype"), INTERPRETED)
def test_op_on_the_interpreter(op, dtype):
    if not isinstance(mf.registry.find((op, "cpu", dtype)), mf.jit.context.Declared):
        pytest.skip("it has no body")
    mf.testing.check_op(op, device="interpreter", dtype=dtype, stretch=FULL)


def test_every_op_has_a_kernel():
    assert {op for op, _ in KEYS} == BUILT_IN
