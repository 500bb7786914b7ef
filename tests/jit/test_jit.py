"""The kernel language: what it computes, and what it refuses."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ragged, throwaway_op

import miniflow as mf
from miniflow import jit
from miniflow.jit import In, Out, Shared, Siblings, lanes


def by_element(body, x, *constants, device="cpu"):
    with throwaway_op(lambda x, out: body(x, *constants, out=out)) as op:
        return np.asarray(mf.evaluate(op, x, device=device))


def by_item(body, x, device="cpu", **options):
    with throwaway_op(body) as op, mf.Program() as program:
        x = mf.LoDTensor(x)
        out = op(mf.data("x", [-1, *x.shape[1:]], x.dtype, len(x.lod)))
        return mf.Executor(device, **options).run(program, {"x": x}, [out])[0]


@jit.per_element
def call(x, function):
    return function(x)


@pytest.mark.parametrize("dtype", mf.FLOATS)
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sqrt", "sin"])
def test_maths_is_within_a_few_ulp(name, dtype, device):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.exp(rng.uniform(np.log(info.tiny), np.log(info.max), 2000).clip(max=np.log(info.max) - 1e-3))
    special = [0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.tiny, 88.7, 88.8, -87, 709.7, -708]
    x = np.concatenate([sizes, -sizes, rng.normal(0, 3, 4000), rng.uniform(-90, 90, 2000), special]).astype(
        dtype
    )
    with np.errstate(all="ignore"):
        exact = (
            np.vectorize(math.erf)(x.astype(float)) if name == "erf" else getattr(np, name)(x.astype(float))
        )
        got = by_element(call, x, getattr(math, name), device=device)
        assert_allclose(got, exact.astype(dtype), rtol=4 * info.eps, atol=info.tiny)


@pytest.mark.parametrize("dtype", mf.FLOATS)
def test_exp_underflows_gradually_in_whole_vectors_and_alone(dtype):
    info = np.finfo(dtype)
    x = np.linspace(np.log(info.smallest_subnormal) - 2, np.log(info.tiny), 64, dtype=dtype)
    together = by_element(call, x, math.exp)
    assert_allclose(together, np.exp(x), rtol=4 * info.eps, atol=info.smallest_subnormal)
    assert [by_element(call, x[i : i + 1], math.exp)[0] for i in range(0, 64, 9)] == together[::9].tolist()


@jit.per_element
def integer_maths(n):
    return n // 3 + 100 * (n % -4) + (n >> 1 ^ 5) * 10_000 + abs(n) * n**2 + (7 // n if n else 0)


def test_integers_behave_as_in_python(device):
    numbers = list(range(-20, 21))
    expected = [integer_maths.function(n) for n in numbers]
    assert by_element(integer_maths, np.array(numbers), device=device).tolist() == expected


@jit.per_element
def defaults(x, fallback):
    return (x or fallback or 5.0) + (x and 10) + (x > 1 and x)


def test_and_and_or_give_an_operand(device):
    x = np.array([0.0, 0.5, 3.0])
    assert by_element(defaults, x, None, device=device).tolist() == [defaults.function(n, None) for n in x]


@jit.per_sequence
def smooth(x: In, out: Out):
    for i in lanes(len(x)):
        total, count = x[i], 1
        if i > 0:
            total, count = total + x[i - 1], count + 1
        if i + 1 < len(x):
            total += x[i + 1]
            count += 1
        out[i] = total / count


def test_branches_guard_their_loads(device):
    sequences = [np.arange(n, dtype="float32") ** 2 for n in (0, 1, 2, 16, 17, 50)]
    got = by_item(smooth, ragged(sequences), device, check_bounds=True).tolist()
    for x, out in zip(sequences, got, strict=True):
        assert_allclose(out, [x[max(i - 1, 0) : i + 2].mean() for i in range(len(x))], rtol=1e-6)


@jit.per_row
def spread(x: In, out: Out):
    low, high, positives = math.inf, -math.inf, 0
    for j in lanes(len(x)):
        low = min(low, x[j])
        high = max(high, x[j])
        if x[j] > 0:
            positives += 1
    for j in lanes(len(x)):
        out[len(x) - 1 - j] = (x[j] - low) / (high - low) + positives


@pytest.mark.parametrize("width", [3, 16, 37, 5000])
def test_reductions(width, device):
    x = np.random.default_rng(0).normal(size=(5, width)).astype("float32")
    x[0, 1] = np.nan
    expected = (x - x.min(1, keepdims=True)) / np.ptp(x, 1, keepdims=True) + (x > 0).sum(1, keepdims=True)
    assert_allclose(by_item(spread, x, device), expected[:, ::-1], rtol=1e-6)


@jit.per_row
def from_the_end(x: Siblings, whole: Shared, out: Out):
    out[0] = x[jit.length() - 1 - jit.position()] + 10 * jit.sequence() + 100 * whole[jit.row()]


def test_rows_know_their_place(device):
    out = by_item(lambda x, out: from_the_end(x, x, out), ragged([[], [1, 2], [], [3]]), device)
    assert out.tolist() == [[], [112, 211], [], [333]]


@jit.per_element
def tenth(x):
    return x * 0.1


def test_literals_take_the_kernels_type(device):
    x = np.random.default_rng(0).random(100)
    assert_array_equal(by_element(tenth, x, device=device), x * 0.1)
    assert_array_equal(by_element(tenth, x.astype("float32"), device=device), x.astype("float32") * 0.1)


@jit.per_row
def one_too_far(x: In, out: Out):
    for j in lanes(len(x)):
        out[j] = x[j + 1]


def test_bounds_can_be_checked():
    with pytest.raises(IndexError, match=r"throwaway.*test_jit.py:\d+, in one_too_far: index 5 .* size 5"):
        by_item(one_too_far, np.zeros((2, 5)), check_bounds=True)


def writes_input(x: In, out: Out):
    x[0] = 1


def sums(x: In, out: Out):
    out[0] = sum(x)


def builds_a_list(x: In, out: Out):
    out[0] = [x[0]][0]


def races(x: In, out: Out):
    for j in lanes(len(x)):
        out[0] = x[j]


def scans(x: In, out: Out):
    total = 0.0
    for j in lanes(len(x)):
        total += x[j]
        out[j] = total


def overwrites(x: In, out: Out):
    last = 0.0
    for j in lanes(len(x)):
        last = x[j]
    out[0] = last


def truncates(x: In, out: Out):
    total = 0
    total += x[0]


def counts_back(x: In, out: Out):
    out[0] = x[-1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (writes_input, "cannot be written"),
        (sums, "cannot be called"),
        (builds_a_list, "not in the kernel language"),
        (races, "all lanes would write"),
        (scans, "only after the loop"),
        (overwrites, "all lanes share 'last'"),
        (truncates, r"start it from 0\.0"),
        (counts_back, "counted from 0"),
    ],
)
def test_refusals_give_the_line(body, message):
    with pytest.raises(mf.MiniflowError, match=rf"test_jit.py:\d+, in {body.__name__}: .*{message}"):
        by_item(jit.per_row(body), np.zeros((2, 5)))
