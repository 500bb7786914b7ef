"""Loops that a thread block takes through all their steps, and those that are too wide for that."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import value_and_grads
from training_steps import lstm

import miniflow as mf
from miniflow import layers as L

LENGTHS = [2, 0, 5, 1, 1, 3, 0, 5, 2]  # several blocks, of which the last has only an empty sequence


def gru(x, weight):
    return L.gru(x, weight, is_reverse=True)


def decay(x, rate):
    """It has no product, so that each team takes one sequence and several teams share a block."""
    return L.scan(lambda h, x: (L.tanh(h * rate + x),) * 2, L.fill_constant([1, x.shape[1]], 0), x)[1]


def elman(x, weight):
    return L.scan(lambda h, x: (L.tanh(h @ weight + x),) * 2, L.fill_constant([1, x.shape[1]], 0), x)[1]


@pytest.mark.parametrize(
    ("cell", "width", "shape", "lengths"),
    [
        (gru, 60, (20, 60), LENGTHS),
        (gru, 60, (20, 60), []),
        (decay, 1, (1,), LENGTHS),
        (decay, 40, (40,), LENGTHS),
        (elman, 520, (520, 520), [1, 2]),  # too wide for one kernel
    ],
)
def test_a_cell_matches_the_cpu(cell, width, shape, lengths, cuda):
    rng = np.random.default_rng(0)
    x = mf.LoDTensor.from_lengths(rng.standard_normal((sum(lengths), width), np.float32), [lengths])
    weight = rng.standard_normal(shape, np.float32) / shape[0]
    results = [value_and_grads(cell, x, weight, device=device) for device in (cuda, "cpu")]
    for found, wanted in zip(*results, strict=True):
        assert_allclose(found, wanted, 1e-4, 1e-5)


@pytest.mark.parametrize("scanned", [False, True])
def test_an_lstm_trains_as_on_the_cpu(scanned, cuda):
    program, loss, feed = lstm(4, scanned)
    executors = mf.Executor(cuda), mf.Executor()
    for _ in range(2):
        found, wanted = (float(executor.run(program, feed, [loss])[0]) for executor in executors)
        assert found == pytest.approx(wanted, 1e-5)
