"""Dropout's masks: fair, independent, repeatable, and part of the saved state."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import miniflow as mf
from miniflow import layers as L

FEED = {"x": np.ones((512, 64), np.float32)}


def two_dropouts(seed=0, probability=0.25):
    with mf.Program(seed) as program:
        x = mf.data("x", [-1, 64])
        first = L.dropout(x, probability).named("first")
        L.dropout(x, probability).named("second")
        mf.gradients([first], [x])
    return program


def run(executor, program, *names):
    return np.array(executor.run(program, FEED, names or ["first"]))


def test_masks_are_fair_and_independent(device):
    program, executor = two_dropouts(), mf.Executor(device)
    masks = np.concatenate([run(executor, program, "first", "second") for _ in range(4)])
    assert_allclose(np.unique(masks), [0, 4 / 3], rtol=1e-6)
    assert_allclose((masks == 0).mean((1, 2)), 0.25, atol=0.012)
    neighbours = [np.roll(masks[0], 1, axis) for axis in (0, 1)]
    correlations = np.corrcoef([mask.ravel() for mask in (*masks, *neighbours)])
    assert_allclose(correlations, np.eye(10), atol=0.028)  # five standard errors


def test_backward_uses_the_steps_own_mask(device):
    program, executor = two_dropouts(), mf.Executor(device)
    for _ in range(2):
        assert_array_equal(*run(executor, program, "first", "x@GRAD"))


def test_a_sparse_update_uses_the_steps_own_mask(device):
    with mf.Program(seed=0) as program:
        table = mf.parameter("table", [8, 64], init=1)
        out = L.dropout(L.lookup_table(table, mf.data("ids", [-1], "int64")), 0.5)
        mf.optimizer.SGD(1).minimize(L.reduce_sum(out))
    executor = mf.Executor(device)
    (mask,) = executor.run(program, {"ids": np.arange(8)[::-1]}, [out])
    assert_array_equal(np.asarray(executor.scope["table"])[::-1], 1 - np.asarray(mask))


def test_only_the_programs_seed_decides_the_masks(device):
    mask = run(mf.Executor("cpu", fuse=False), two_dropouts(seed=1))
    assert_array_equal(run(mf.Executor(device), two_dropouts(seed=1)), mask)
    assert not np.array_equal(run(mf.Executor(device), two_dropouts(seed=2)), mask)


def test_a_mask_does_not_depend_on_how_the_work_is_cut(device):
    x, seed = np.ones(300 * 1024, np.float32), np.array([12345])
    wanted = np.asarray(mf.testing.expected("dropout", x, seed, 0.5)["Out"])
    for shape in (-1,), (-1, 3), (-1, 1024):
        out = mf.evaluate(
            lambda x, seed: mf.append_op("dropout", {"X": x, "Seed": seed})["Out"],
            x.reshape(shape),
            seed,
            device=device,
        )
        assert_array_equal(np.ravel(out), wanted)


def test_a_test_clone_is_the_identity_and_draws_nothing(device):
    program, executor = two_dropouts(), mf.Executor(device)
    assert_array_equal(run(executor, program.clone(for_test=True)), 1)
    assert_array_equal(run(executor, program), run(mf.Executor(device), program))


def test_a_loaded_program_goes_on_with_the_same_masks(tmp_path, device):
    program, executor = two_dropouts(), mf.Executor(device)
    run(executor, program)
    mf.save(tmp_path / "model", program, executor.scope)
    loaded, scope = mf.load(tmp_path / "model")
    resumed = mf.Executor(device, scope)
    for _ in range(2):
        assert_array_equal(run(resumed, loaded), run(executor, program))


@pytest.mark.parametrize(("probability", "wanted"), [(0, np.inf), (1, 0)])
def test_the_extreme_probabilities(probability, wanted, device):
    out = mf.evaluate(lambda x: L.dropout(x, probability), np.full(99, np.inf, np.float32), device=device)
    assert_array_equal(out, wanted)
