"""Ops that count, pick, pair and judge the rows of lists, at their edges."""

import tracemalloc
from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ragged, value_and_grads

import miniflow as mf
from miniflow import distributed
from miniflow import layers as L

NAN, INF = np.nan, np.inf
ON_ONE_COLUMN = {
    "lengths": L.sequence_lengths,
    "positions": L.sequence_positions,
    "shift": lambda x: L.sequence_shift(x, 1),
    "cumsum": L.sequence_cumsum,
    "filter": lambda x: L.sequence_filter(x, x > 0),
    "argsort": L.sequence_argsort,
    "gather": lambda x: L.sequence_gather(x, L.cast(x, "int64")),
    "matmul": lambda x: L.sequence_matmul(x, x),
    "ndcg": lambda x: L.ndcg(x, x, 3),
    "reciprocal_rank": lambda x: L.reciprocal_rank(x, x),
    "auc": lambda x: L.auc(x, x),
}


@pytest.mark.parametrize("name", ON_ONE_COLUMN)
def test_a_dense_input_is_refused_and_a_ragged_one_can_be_shared_among_ranks(name):
    with mf.Program():
        with pytest.raises(mf.MiniflowError, match=r"test_list_ops.py:\d+.*LoD"):
            ON_ONE_COLUMN[name](mf.data("dense", [-1, 1]))
        out = ON_ONE_COLUMN[name](mf.data("x", [-1, 1], lod_level=1))
        loss = L.mean(L.cast(out, "float32") * mf.parameter("w", []))
        distributed.DataParallel(mf.optimizer.SGD(0.1)).minimize(loss)


@pytest.mark.parametrize("function", [L.auc, lambda x, y: L.sequence_filter(x, y > 0)])
def test_different_lods_are_refused(function):
    with pytest.raises(mf.MiniflowError, match=r"\[0, 1, 3\].*\[0, 2, 3\]"):
        mf.evaluate(function, ragged([[1], [2, 3]]), ragged([[1, 2], [3]]))


def test_a_minimum_takes_the_first_tie_and_keeps_a_nan(device):
    x = ragged([[7, 1, 1], [], [1, NAN], [INF]])
    out, d_x = value_and_grads(lambda x: L.sequence_pool(x, "min"), x, device=device)
    assert_array_equal(out, [1, 0, NAN, INF])
    assert d_x.tolist() == [0, 1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("by", "wanted"),
    [(0, [[1, 2, 3], [], [4]]), (-1, [[2, 3, 2**60], [], [2**60]]), (2**63 - 1, [[2**60] * 3, [], [2**60]])],
)
def test_ids_shift_within_their_sequence(by, wanted):
    ids = ragged([[1, 2, 3], [], [4]], "int64")
    assert mf.evaluate(L.sequence_shift, ids, by=by, pad_value=2**60).tolist() == wanted
    with pytest.raises(mf.MiniflowError, match="expected int64"):
        mf.evaluate(L.sequence_shift, ids, by=by, pad_value=0.5)


def test_a_running_sum_neither_drifts_nor_spills_into_the_next_sequence():
    x = mf.LoDTensor.from_lengths(np.r_[np.full(10**6, 0.1), INF, [1] * 40, 2].astype("f"), [[10**6, 41, 1]])
    sums = mf.evaluate(L.sequence_cumsum, x)
    assert_allclose(sums[0], np.arange(1, 10**6 + 1) * 0.1, rtol=1e-6)
    assert sums[1:].tolist() == [[INF] * 41, [2]]


@pytest.mark.parametrize("position", [-1, 2])
def test_a_position_outside_its_own_sequence_changes_no_parameter(position, device):
    with mf.Program() as program:
        x = mf.data("x", [-1], lod_level=1) + mf.parameter("w", [], init=1)
        picked = L.sequence_gather(x, mf.data("at", [-1], "int64", lod_level=1))
        mf.optimizer.SGD(1.0).minimize(L.reduce_sum(picked))
    executor, x = mf.Executor(device), [[1], [2, 3], [4]]
    executor.run(program, {"x": x, "at": [[0], [], []]})
    with pytest.raises(mf.MiniflowError, match=f"position {position} is outside a sequence of 2 rows"):
        executor.run(program, {"x": x, "at": [[0], [position], [0]]})
    assert float(executor.scope["w"]) == 0


def test_sorting_is_stable_both_ways_and_a_nan_is_the_largest():
    x = ragged([[2, NAN, 1, 2, -INF], []])
    assert mf.evaluate(L.sequence_argsort, x).tolist() == [[4, 2, 0, 3, 1], []]
    assert mf.evaluate(L.sequence_argsort, x, descending=True).tolist() == [[1, 0, 3, 2, 4], []]


MEASURES = {"ndcg": lambda s, label: L.ndcg(s, label, 3), "rr": L.reciprocal_rank, "auc": L.auc}


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("ndcg", [(3 / np.log2(3)) / (3 + 1 / np.log2(3)), 0, 0, 1]),
        ("rr", [0.5, 0, 0, 1]),
        ("auc", [0.25, 0.5, 0.5, 0.5]),
    ],
)
def test_measures_by_hand(name, wanted):
    score = ragged([[4, 3, 2, -INF], [], [1, 2], [INF], [NAN, 1], [1, 2]])
    label = ragged([[0, 2, -1, 1], [], [0, 0], [500], [0, 1], [NAN, 1]])
    assert_allclose(np.ravel(mf.evaluate(MEASURES[name], score, label)), [*wanted, NAN, NAN], rtol=1e-6)


@pytest.mark.parametrize("name", MEASURES)
def test_ties_give_the_mean_over_their_orders(name):
    broken = [[9, *order, 0] for order in permutations([1, 2, 3, 4])]
    label = ragged([[0, 2, 0, 1, 0, 3]] * 25)
    tied, *each = np.ravel(mf.evaluate(MEASURES[name], ragged([[9, 1, 1, 1, 1, 0], *broken]), label))
    assert tied == pytest.approx(np.mean(each), rel=1e-6)


def best_products(x, y, stored=False):
    products = L.sequence_matmul(x, y)
    return L.sequence_pool(products * 1 if stored else products, "max", pad_value=-5)


def test_the_greatest_products_are_the_same_whether_or_not_all_are_stored(device):
    rng, x_lengths, y_lengths = np.random.default_rng(0), [70, 0, 3, 2, 33], [400, 5, 0, 1, 192]
    x, y = (  # small integers, so that products tie
        mf.LoDTensor.from_lengths(rng.integers(-2, 3, (sum(n), 3)).astype("f"), [n])
        for n in (x_lengths, y_lengths)
    )
    seed = rng.integers(1, 5, (108, 1)).astype("f")
    fused, stored = (
        value_and_grads(
            lambda x, y, s=s: best_products(x, y, s), x, y, seed=seed, device=device, check_bounds=True
        )
        for s in (False, True)
    )
    best = np.concatenate([(q @ d.T).max(1) if len(d) else [-5] * len(q) for q, d in zip(x, y, strict=True)])
    assert_array_equal(fused[0].ravel(), best)
    for got, wanted in zip(fused, stored, strict=True):
        assert_array_equal(got, wanted)


def test_products_that_are_pooled_can_still_be_fetched_and_keep_a_nan():
    with mf.Program() as program:
        x, y = (mf.data(name, [-1, 1], lod_level=1) for name in "xy")
        products = L.sequence_matmul(x, y)
        best = L.sequence_pool(products, "max")
        fetches = [products, best, *mf.gradients(best, [products, y])]
    feed = {"x": [[[1], [-1]], [[1]]], "y": [[[7], [7], [1]], [[1], [NAN], [2]]]}
    results = mf.Executor().run(program, feed, fetches)
    assert [level.tolist() for level in results[0].lod] == [[0, 2, 3], [0, 3, 6, 9]]
    wanted = [7, 7, 1, -7, -7, -1, 1, NAN, 2], [7, -1, NAN], [1, 0, 0, 0, 0, 1, 0, 1, 0], [1, 0, -1, 0, 1, 0]
    for result, values in zip(results, wanted, strict=True):
        assert_array_equal(np.ravel(result), values)


def test_maxsim_takes_memory_linear_in_the_rows():
    with mf.Program() as program:
        x, y = (mf.data(name, [-1, 3], lod_level=1) for name in "xy")
        score = L.sequence_pool(best_products(x, y), "sum")
        fetches = [score, *mf.gradients(score, [x, y])]
    executor, rows = mf.Executor(), 4000
    short, long = (mf.LoDTensor(np.ones((n, 3), "f"), [[0, n]]) for n in (1, rows))
    executor.run(program, {"x": short, "y": short}, fetches)
    tracemalloc.start()
    total, _, d_y = executor.run(program, {"x": long, "y": long}, fetches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert float(total) == 3 * rows and d_y.data[0].tolist() == [rows] * 3
    assert 2 * d_y.data.nbytes <= peak < 200 * rows
