"""Every kernel of every built-in op passes check_op. A key without samples fails."""

import pytest

import miniflow as mf

BUILT_IN = {type for type, op in mf.registry.ops.items() if op.infer.__module__.startswith("miniflow.")}
KEYS = sorted({(type, dtype) for type, _, dtype in mf.registry.keys() if type in BUILT_IN})  # noqa: SIM118


@pytest.mark.parametrize(("op", "dtype"), KEYS)
def test_op(op, dtype, device):
    mf.testing.check_op(op, device=device, dtype=dtype)


def test_every_op_has_a_kernel():
    assert {op for op, _ in KEYS} == BUILT_IN
