import numpy as np
import pytest
from support import ragged

import miniflow as mf

LENGTHS = [3, 0, 9, 1, 4, 0, 2]


def data_set():
    return {"words": ragged([[i] * n for i, n in enumerate(LENGTHS)], "int64"), "index": np.arange(7)}


def indices(feeds):
    return [feed["index"].tolist() for feed in feeds]


def test_batches_hold_each_example_once_with_its_columns():
    feeds = list(mf.batches(data_set(), 3, seed=0))
    assert [*map(len, indices(feeds))] == [3, 3, 1]
    assert sorted(np.concatenate(indices(feeds))) == [*range(7)]
    for feed in feeds:
        assert feed["words"].tolist() == [[i] * LENGTHS[i] for i in feed["index"].tolist()]


def test_a_seed_repeats_the_order_and_a_generator_moves_on():
    assert indices(mf.batches(data_set(), 7, seed=1)) == indices(mf.batches(data_set(), 7, seed=1))
    rng = np.random.default_rng(1)
    assert indices(mf.batches(data_set(), 7, seed=rng)) != indices(mf.batches(data_set(), 7, seed=rng))


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [(5, [[0, 1], [2], [3, 4, 5], [6]]), (12, [[0, 1, 2], [3, 4, 5, 6]]), (2**70, [[*range(7)]])],
)
def test_a_budget_of_rows_is_filled_and_not_exceeded(rows, wanted):
    assert indices(mf.batches(data_set(), rows=rows, shuffle=False)) == wanted


def test_a_budget_counts_the_rows_of_all_ragged_columns():
    columns = {
        "a": ragged([[[1], [2]], [], [[3]]], lod_level=2),
        "b": ragged([[1], [2], [3]]),
        "index": [0, 1, 2],
    }
    assert indices(mf.batches(columns, rows=3, shuffle=False)) == [[0], [1, 2]]
    assert indices(mf.batches({"index": [0, 1, 2]}, rows=2, shuffle=False)) == [[0, 1], [2]]


def test_batches_of_nothing():
    assert list(mf.batches({"x": ragged([])}, 4)) == []
    assert [feed["x"].tolist() for feed in mf.batches({"x": ragged([[], []])}, rows=4)] == [[[], []]]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": [1, 2], "b": [1]}, {"size": 1}, "same number"),
        ({}, {"size": 1}, "same number"),
        ({"a": 1}, {"size": 1}, "same number"),
        ({"a": [[1], 2]}, {"size": 1}, "column 'a'.*nested 1 deep"),
        ({"a": [[1], [2, None]]}, {"size": 1}, "column 'a'.*real numbers"),
        ([1, 2], {"size": 1}, "must map"),
        ({"a": [1]}, {}, "either size or rows"),
        ({"a": [1]}, {"size": 1, "rows": 1}, "either size or rows"),
        ({"a": [1]}, {"size": 0}, "positive"),
    ],
)
def test_batches_refuse_bad_arguments_at_once(columns, options, message):
    with pytest.raises(mf.MiniflowError, match=message):
        mf.batches(columns, **options)


@pytest.mark.parametrize(
    ("column", "lod_level", "shape"),
    [
        ([[1, 2], [3, 4]], 0, (2, 2)),
        ([[], (1,), [2, 3]], 1, (3,)),
        ([[], [[1, 2]], [[3, 4], [5, 6]]], 1, (3, 2)),
        ([[[]], [[1], [2, 3]]], 2, (3,)),
        ([np.ones((1, 4)), np.ones((2, 4))], 1, (3, 4)),
        ([[], np.ones((2, 4))], 1, (2, 4)),
        ([[np.ones(1)], [np.ones(2), np.ones(3)]], 2, (6,)),
    ],
)
def test_a_column_of_lists(column, lod_level, shape):
    (feed,) = mf.batches({"x": column}, 9, shuffle=False)
    assert (len(feed["x"].lod), feed["x"].shape, feed["x"].count) == (lod_level, shape, len(column))


@pytest.mark.parametrize(
    ("limit", "count"), [({"size": 3}, 3), ({"size": 7}, 1), ({"size": 2**70}, 1), ({"rows": 5}, 4)]
)
def test_batches_are_an_iterator_that_knows_its_length(limit, count):
    feeds = mf.batches(data_set(), shuffle=False, **limit)
    assert iter(feeds) is feeds and len(feeds) == count
    assert next(feeds)["index"][0] == 0
    assert len(list(feeds)) == count - 1 and list(feeds) == []
    assert len(feeds) == count
    assert len(mf.batches({"words": ragged([])}, **limit)) == 0
