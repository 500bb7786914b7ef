"""Comparisons build bool variables, which count as 0 and 1."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ragged, value_and_grads

import miniflow as mf
from miniflow import layers as L

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_a_mask_takes_the_dtype_that_it_meets(dtype, device):
    masked = mf.evaluate(lambda x: x * (x != 5), ragged([[5, 7], [], [5]], dtype), device=device)
    assert masked.tolist() == [[0, 7], [], [0]] and masked.dtype == dtype


@pytest.mark.parametrize(
    "values",
    [np.array([1, 2, np.nan, np.inf, -0.0], "float32"), np.array([2**62, 2**62 + 1, 2, 0])],
    ids=["floats", "integers"],
)
def test_comparisons_are_numpys(values, device):
    def everything(x, y):
        pairs = (x, y), (x, 2), (2, x), (np.int64(2), x)
        return [compare(*pair) for compare in COMPARISONS for pair in pairs]

    results = mf.evaluate(everything, values, values[:, None], device=device)
    for got, want in zip(results, everything(values, values[:, None]), strict=True):
        assert_array_equal(np.asarray(got), want, strict=True)


def test_logic(device):
    def everything(x):
        low, high = x < 3, x > 1
        return [low & high, low | high, ~low, low & True, np.False_ | high, low == high, low > high]

    x = np.array([1, 2, 3], "float32")
    for got, want in zip(mf.evaluate(everything, x, device=device), everything(x), strict=True):
        assert_array_equal(np.asarray(got), want, strict=True)


@pytest.mark.parametrize(
    ("function", "wanted", "dtype"),
    [
        (lambda x: (x > 1) + (x > 2), [0, 1, 2], "int64"),
        (lambda x: -(x > 1), [0, -1, -1], "int64"),
        (lambda x: (x > 1) / 2, [0, 0.5, 0.5], "float32"),
        (lambda x: (1 - (x > 1)) * -0.5, [-0.5, 0, 0], "float32"),
        (lambda x: x * (1 - (x > 1)), [1, 0, 0], "float64"),
        (lambda x: L.elementwise_sub(x > 1, x), [-1, -1, -2], "float64"),
        (lambda x: L.mean(x > 1), 2 / 3, "float32"),
        (lambda x: L.reduce_sum(x * (x > 1)) / L.reduce_sum(x > 1), 2.5, "float64"),
        (lambda x: L.reshape(x > 1, [1, 3]) @ L.reshape(x, [3, 1]), [[5]], "float64"),
    ],
)
def test_bools_count_as_0_and_1(function, wanted, dtype):
    result = mf.evaluate(function, np.array([1.0, 2.0, 3.0]))
    assert_allclose(result, wanted, rtol=1e-6)
    assert result.dtype == dtype


def test_numbers_beside_a_mask_keep_their_digits_in_a_float64_model():
    def terms(x, xp):
        mask = x > 0
        gate = 0.1 * mask
        both = xp.stack([gate, gate * gate + 0.3]).sum(axis=0)
        return (
            gate,
            (1 - mask) / 3,
            xp.where(mask, 0.1, -np.inf),
            both,
            xp.exp(mask * 1),
            gate.astype("float64"),
        )

    x = np.array([-1.0, 2.0])
    found = mf.evaluate(lambda x: [x + term for term in terms(x, L)], x)
    np.testing.assert_allclose([*map(np.asarray, found)], [x + term for term in terms(x, np)], rtol=1e-15)
    rounded = mf.evaluate(lambda x: x * (0.1 * (x > 0).astype("float32")), x)
    assert rounded.tolist() == [0, 2 * float(np.float32(0.1))]
    with mf.Program():
        gate = 0.1 * ((x := mf.data("x", [2], "float64")) > 0)
        assert gate.dtype == "float32"
        with pytest.raises(mf.MiniflowError, match="give it a dtype"):
            mf.gradients(x * gate, gate)


def test_elementary_functions_take_integers_and_masks():
    names, ids = ["cos", "exp", "log", "sqrt", "tanh"], np.array([1, 4], "int32")
    found = mf.evaluate(lambda ids: [getattr(L, name)(ids) for name in names], ids)
    np.testing.assert_allclose([*map(np.asarray, found)], [getattr(np, name)(ids) for name in names], 1e-14)
    assert mf.evaluate(lambda ids: L.sqrt(ids > 1), ids).dtype == "float32"


def test_no_gradient_flows_through_a_mask(device):
    _, slope = value_and_grads(lambda x: x * (x > 0), np.array([-1.0, 2.0]), device=device)
    assert slope.tolist() == [0, 1]


def test_only_a_bool_has_no_truth_and_all_are_hashable():
    with mf.Program():
        x, y, wide = mf.data("x", [2]), mf.data("y", [2]), mf.data("wide", [3])
    mask = x == 5
    for question in (lambda: bool(mask), lambda: 0 < x < 1, lambda: x in [y], lambda: x in [wide]):
        with pytest.raises(mf.MiniflowError, match="use `is` or a set"):
            question()
    assert x and x in {x, mask} and y not in {x, mask} and {mask: 1}[mask] == 1
    assert x not in [None, "x"] and x != "x"


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x == [1, 2],
        lambda x: np.array(["a", "b"]) != x,
        lambda x: x < None,
        lambda x: x & x,
        lambda x: ~x,
    ],
)
def test_other_operands_are_refused(build):
    with mf.Program(), pytest.raises(mf.MiniflowError):
        build(mf.data("x", [2]))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_compare_with_numbers_outside_their_range(dtype):
    def everything(x):
        return [compare(x, number) for compare in COMPARISONS for number in (high + 1, low - 1)]

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([low, 0, high], dtype)
    got = [result.tolist() for result in mf.evaluate(everything, values)]
    assert got == [result.tolist() for result in everything(values.astype(object))]
