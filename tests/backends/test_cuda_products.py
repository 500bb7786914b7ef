"""Matrix products on CUDA: the tiles of `dot`, and which products fuse, split or go to cuBLAS."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import throwaway_op, value_and_grads

import miniflow as mf
from miniflow import jit
from miniflow import layers as L
from miniflow.core.dims import ONE
from miniflow.jit import Shared, SharedOut, dot
from miniflow.jit.standard import copy


def whole_numbers(*shapes, dtype="float32"):
    """Their products are exact, in whatever order they are summed."""
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype(dtype) for shape in shapes]


@jit.per_row
def many_products(x: Shared, out: SharedOut):
    """Each transposition, in tiles of several shapes, from starts that are not aligned."""
    dot(x[1:, 3:38], x[2:37, 1:], out[: len(x) - 1, 1:])
    dot(x[:9, 1:4].T, x[:9], out[:3], add=True)
    dot(x[:, :5], x[:2, :5].T, out[:, 5:7], add=True)
    dot(x[:0, :20].T, x[:20, :0].T, out[30:50, 30:50])
    dot(x[:3, :139], x[:50, 1:140].T, out[60:63, :50], add=True)  # these are deep, so the team splits
    dot(x[9:10], x[:1].T, out[64:65, 3:4])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dot_at_ragged_edges(cuda, dtype):
    (x,) = whole_numbers((67, 141), dtype=dtype)

    def declare(x, out):
        copy(x, out=out)
        many_products(x, out, over=ONE)

    with throwaway_op(declare) as op:
        result = mf.evaluate(op, x, device=cuda)
    expected = x.copy()
    expected[:-1, 1:] = x[1:, 3:38] @ x[2:37, 1:]
    expected[:3] += x[:9, 1:4].T @ x[:9]
    expected[:, 5:7] += x[:, :5] @ x[:2, :5].T
    expected[30:50, 30:50] = 0
    expected[60:63, :50] += x[:3, :139] @ x[:50, 1:140].T
    expected[64, 3] = x[9] @ x[0]
    assert_array_equal(np.asarray(result), expected, strict=True)


def test_fc_is_one_kernel_and_its_weight_gradient_is_split(cuda):
    w, b = whole_numbers((17, 70), 70)
    with mf.Program() as program:
        given = mf.data("x", [-1, 17])
        out = L.fc(given, 70, "relu", name="fc", init=w, bias=mf.parameter("b", [70], init=b))
        inputs = [given, program.var("fc.w"), program.var("b")]
        grads = mf.gradients([out], inputs, [mf.data("d_out", [-1, 70])])
    executor = mf.Executor(cuda)
    for rows in 0, 1, 401:
        x, d_out = whole_numbers((rows, 17), (rows, 70))
        results = executor.run(program, {"x": x, "d_out": d_out}, [out, *grads])
        d_sum = d_out * (x @ w + b > 0)
        expected = np.maximum(x @ w + b, 0), d_sum @ w.T, x.T @ d_sum, d_sum.sum(0)
        for result, wanted in zip(results, expected, strict=True):
            assert_array_equal(np.asarray(result), wanted, strict=True)
    assert executor.explain(program, [out], "code").count("__global__") == 1


def test_rows_after_a_product_see_the_other_blocks_of_their_sequence(cuda):
    x, w = whole_numbers((50, 16), (16, 24))
    x = mf.LoDTensor.from_lengths(x, [[3, 47]])

    def model(x):
        return L.layer_norm(L.sequence_shift(L.fc(x, 24, init=w), 20) + 1)

    for result, wanted in zip(value_and_grads(model, x, device=cuda), value_and_grads(model, x), strict=True):
        assert_allclose(result, wanted, atol=1e-5)


def test_a_large_matrix_goes_to_cublas(cuda):
    x, w = whole_numbers((3, 600), (600, 700))
    with mf.Program() as program:
        out = L.fc(mf.data("x", [-1, 600]), 700, init=w, bias=False)
    executor = mf.Executor(cuda)
    assert_array_equal(np.asarray(executor.run(program, {"x": x}, [out])[0]), x @ w)
    assert "__global__" not in executor.explain(program, [out], "code")
