"""Loops that a thread block takes through all their steps, and those that are too wide for that."""

from functools import partial

import numpy as np
import pytest
from emulator.counting import counted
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


def costs(program, loss, feeds):
    """Of a step on each feed. The first must be the largest."""
    run = partial(mf.Executor("cuda").run, program)
    for _ in range(2):
        run(feeds[0], [loss])
    return [counted(partial(run, feed, [loss])) for feed in feeds]


@pytest.mark.cuda_emulated
@pytest.mark.parametrize("scanned", [False, True])
def test_an_lstm_takes_as_few_launches_at_any_length(scanned, emulated):
    program, loss, feed = lstm(9, scanned)
    long, short = costs(program, loss, [feed, lstm(4, scanned)[2]])
    assert long.launches == short.launches <= 30
    assert (long.library_calls, long.waits) == (0, 1) and long.python_calls < 150


@pytest.mark.cuda_emulated
def test_the_steps_of_a_wide_cell_need_no_python(emulated):
    with mf.Program() as program:
        loss = L.mean(elman(mf.data("x", [-1, 520], lod_level=1), mf.parameter("weight", [520, 520])))
    feeds = [{"x": mf.LoDTensor.from_lengths(np.ones((n, 520), np.float32), [[n]])} for n in (3, 2)]
    long, short = costs(program, loss, feeds)
    assert long.launches > short.launches
    assert (long.python_calls, long.waits, long.library_calls) == (short.python_calls, short.waits, 0)
