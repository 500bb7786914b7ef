"""Layers that change the scope on each run: `assign`, `batch_norm` and the random ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import miniflow as mf
from miniflow import layers as L


def test_assignments_take_effect_together_at_the_end_of_a_run(device):
    with mf.Program() as program:
        a, b, c = (mf.parameter(name, [2], init=start) for name, start in zip("abc", (1, 2, 3), strict=True))
        L.assign(a, b)
        L.assign(b, a)
        L.assign(c, 5)
        total = a + 10 * b + 100 * c
    executor = mf.Executor(device)
    runs = program, program.clone(for_test=True), program, program
    assert [executor.run(run, {}, [total])[0].tolist()[0] for run in runs] == [321, 512, 512, 521]


def normalizer(shape, **options):
    with mf.Program() as program:
        x = mf.data("x", shape, "float64")
        out = L.batch_norm(x, name="norm", **options)
        weights = mf.data("weights", shape, "float64")
        gradients = mf.gradients(out, [x, program.var("norm.scale")], weights)
    return program, out, gradients


def test_batch_norm_trains_on_its_batch_and_tests_on_its_statistics():
    x, weights = np.random.default_rng(0).normal(1e4, 2, (2, 5, 2, 3))
    program, out, gradients = normalizer([-1, 2, 3], momentum=0.75, epsilon=0.1)
    executor, rows = mf.Executor(), (0, 1)
    got, d_x, d_scale = map(
        np.asarray, executor.run(program, {"x": x, "weights": weights}, [out, *gradients])
    )
    std = np.sqrt(x.var(rows) + 0.1)
    unit = (x - x.mean(rows)) / std
    assert_allclose(got, unit, 1e-9)
    assert_allclose(d_scale, (weights * unit).sum(rows), 1e-6)
    assert_allclose(d_x, (weights - weights.mean(rows) - unit * (weights * unit).mean(rows)) / std, 1e-6)

    mean, variance = 0.25 * x.mean(rows), 0.75 + 0.25 * x.var(rows, ddof=1)
    for test in program.clone(for_test=True), program.prune(out):
        (got,) = executor.run(test, {"x": x[:1]}, [out])
        assert_allclose(np.asarray(got), (x[:1] - mean) / np.sqrt(variance + 0.1))


@pytest.mark.parametrize("rows", [0, 1])
def test_a_batch_without_a_variance_leaves_the_statistics(rows):
    program, out, gradients = normalizer([-1, 3])
    executor, x = mf.Executor(), np.full((rows, 3), 7.0)
    assert not any(r.data.any() for r in executor.run(program, {"x": x, "weights": x}, [out, *gradients]))
    assert (executor.scope["norm.mean"].tolist(), executor.scope["norm.variance"].tolist()) == (
        [0] * 3,
        [1] * 3,
    )


def test_each_use_of_a_shared_batch_norm_counts():
    with mf.Program() as program:
        x = mf.data("x", [-1, 1])
        for rows in x, 3 * x:
            L.batch_norm(rows, momentum=0.5, name="norm")
    (executor := mf.Executor()).run(program, {"x": [[3], [5]]})
    assert executor.scope["norm.mean"].tolist() == [(4 / 2 + 12) / 2]


def draws(seed, dtype):
    """Two runs' uniform, normal and integer numbers."""
    with mf.Program(seed=seed) as program:
        x = mf.data("x", [-1], dtype)
        fetches = [L.uniform_like(x, 1, 3), L.normal_like(x, 1, 2), L.randint_like(x, -2, 3)]
    executor = mf.Executor()
    return [[*map(np.asarray, executor.run(program, {"x": np.zeros(40_000)}, fetches))] for _ in range(2)]


@pytest.mark.parametrize("dtype", mf.FLOATS)
def test_random_numbers_have_their_distributions(dtype):
    (uniform, normal, integers), second = draws(0, dtype)
    assert (uniform.dtype, normal.dtype, integers.dtype) == (dtype, dtype, "int64")
    assert_allclose(np.quantile(uniform, [0, 0.25, 0.9, 1]), [1, 1.5, 2.8, 3], atol=0.02)
    assert_allclose(np.quantile(normal, [0.02275, 0.15866, 0.5, 0.97725]), [-3, -1, 1, 5], atol=0.1)
    assert_allclose(np.bincount(integers + 2) / integers.size, [0.2] * 5, atol=0.01)
    assert_allclose(
        np.corrcoef([uniform, normal, integers, np.roll(normal, 1), *second]), np.eye(7), atol=0.025
    )


def test_random_numbers_follow_the_programs_seed():
    assert np.array_equal(draws(0, "float32"), draws(0, "float32"))
    assert not np.array_equal(draws(0, "float32"), draws(1, "float32"))


def test_a_uniform_number_is_never_rounded_up_to_the_end():
    assert (
        mf.evaluate(L.uniform_like, np.zeros(100, "float32"), low=2.0**24, high=2.0**24 + 2).data.max()
        == 2**24
    )


def test_an_epsilon_too_small_for_float32_gives_no_nan():
    with mf.Program() as program:
        x = mf.data("x", [-1, 2])
        out = L.layer_norm(x, epsilon=1e-50)
        with pytest.raises(mf.MiniflowError, match="epsilon of at least"):
            L.batch_norm(x, epsilon=1e-50)
    assert mf.Executor().run(program, {"x": [[3, 3], [1, 3]]}, [out])[0].tolist() == [[0, 0], [-1, 1]]
