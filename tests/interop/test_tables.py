"""Other libraries' columns and tables, as feeds and in batches."""

from importlib import import_module

import numpy as np
import pytest

import miniflow as mf

pa = pytest.importorskip("pyarrow")

COLUMNS = {
    "ids": [[1, 2, 3], [], [4], [5, 6]],
    "rows": [[[1.0, 2.0]], [], [], [[3.0, 4.0], [5.0, 6.0]]],
    "chars": [[[1, 2]], [], [], [[3, 4], [5, 6]]],
    "pairs": [[1, 2], [3, 4], [5, 6], [7, 8]],
    "label": [[0], [1], [1], [0]],
    "weight": [0.5, 1.0, 1.5, 2.0],
}
SHAPES_AND_LEVELS = {
    "ids": ([-1], 1),
    "rows": ([-1, 2], 1),
    "chars": ([-1], 2),
    "pairs": ([-1], 1),
    "label": ([-1, 1], 0),
    "weight": ([-1], 0),
}


class Exporter:
    """A library that has nothing but the Arrow C interface."""

    def __init__(self, held):
        self.held = held

    def __arrow_c_stream__(self, requested_schema=None):
        return self.held.__arrow_c_stream__(requested_schema)

    def __getitem__(self, name):
        return Exporter(self.held[name])


def polars_frame(columns):
    return import_module("polars").DataFrame(columns)


def indexed_pandas_frame(columns):
    frame = import_module("pandas").DataFrame(columns)
    return frame.set_axis([f"example {number}" for number in range(len(frame))])


def shuffled_dataset(columns):
    """Stored in reverse, as a shuffle leaves the stored rows in another order."""
    stored = import_module("datasets").Dataset.from_dict({name: rows[::-1] for name, rows in columns.items()})
    return stored.select(range(len(stored))[::-1])


TABLES = [
    pytest.param(pa.table, id="table"),
    pytest.param(pa.record_batch, id="record batch"),
    pytest.param(lambda columns: Exporter(pa.table(columns)), id="interface"),
    pytest.param(polars_frame, id="polars", marks=pytest.mark.needs("polars")),
    pytest.param(indexed_pandas_frame, id="pandas", marks=pytest.mark.needs("pandas")),
    pytest.param(shuffled_dataset, id="datasets", marks=pytest.mark.needs("datasets")),
]


def fed(feed, declared=SHAPES_AND_LEVELS):
    """What a program sees of a feed."""
    with mf.Program() as program:
        for name, (shape, lod_level) in declared.items():
            mf.data(name, shape, lod_level=lod_level)
    results = mf.Executor().run(program, feed, list(declared))
    return {name: result.tolist() for name, result in zip(declared, results, strict=True)}


@pytest.mark.parametrize("table_of", TABLES)
def test_a_table_or_its_columns_are_a_feed(table_of):
    table = table_of(COLUMNS)
    assert fed(table) == fed({name: table[name] for name in COLUMNS}) == COLUMNS


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("table_of", [dict, *TABLES])
def test_batches_suit_the_variables_that_they_are_fed_to(table_of, size):
    table = table_of(COLUMNS)
    wanted = [{name: rows[at : at + size] for name, rows in COLUMNS.items()} for at in range(0, 4, size)]
    for columns in table, {name: table[name] for name in COLUMNS}:
        assert [*map(fed, mf.batches(columns, size, shuffle=False))] == wanted


@pytest.mark.parametrize("table_of", [dict, *TABLES])
def test_a_budget_counts_rows_and_not_their_numbers(table_of):
    feeds = mf.batches(table_of({"rows": [[[1, 2]], [[3, 4], [5, 6]], [[7, 8]]]}), rows=3, shuffle=False)
    assert [feed["rows"].shape for feed in feeds] == [(3, 2), (1, 2)]


@pytest.mark.parametrize("column", [[1, None], [1.5, None], [[1], None], [[1.0], [2.0, None]]])
@pytest.mark.parametrize("table_of", TABLES)
def test_a_null_is_an_error(table_of, column):
    table = table_of({"x": column})
    with pytest.raises(mf.MiniflowError, match="row 1 holds a null"):
        mf.LoDTensor(table["x"])
    for read in mf.LoDTensor, lambda table: mf.batches(table, 1):
        with pytest.raises(mf.MiniflowError, match="column 'x': row 1 holds a null"):
            read(table)


@pytest.mark.parametrize("table_of", TABLES)
def test_a_table_of_single_numbers_is_a_matrix(table_of):
    table = table_of({"a": [1, 2], "b": [0.5, 3]})
    assert fed({"x": table}, {"x": ([-1, 2], 0)}) == {"x": [[1, 0.5], [2, 3]]}
    with pytest.raises(mf.MiniflowError, match=r"column 'ids'.*one column at a time"):
        mf.LoDTensor(table_of(COLUMNS))


def test_what_is_not_a_table_of_feeds():
    for feed, message in [
        (pa.array([1]), "must map names to values or be a table"),
        (pa.table([[1], [2]], names=["weight", "weight"]), "one column of each name"),
        (pa.table(COLUMNS | {"title": list("abcd")}), "no feed named 'title'"),
        (pa.table(COLUMNS | {"label": COLUMNS["ids"]}), "feed 'label'.*row 1 has 0"),
    ]:
        with pytest.raises(mf.MiniflowError, match=message):
            fed(feed)


def test_an_array_that_exports_no_stream():
    class Array:
        def __arrow_c_array__(self, requested_schema=None):
            return pa.array([[1], [2, 3]]).__arrow_c_array__(requested_schema)

    assert mf.LoDTensor(Array()).tolist() == [[1], [2, 3]]


@pytest.mark.needs("pandas")
def test_pandas_extension_arrays_and_mixed_columns():
    import pandas as pd

    assert mf.LoDTensor(pd.array([1, 2])).tolist() == [1, 2]
    with pytest.raises(mf.MiniflowError, match="row 1 holds a null"):
        mf.LoDTensor(pd.array([1, None]))
    with pytest.raises(mf.MiniflowError, match="cannot read a Series"):
        mf.LoDTensor(pd.Series([[1], 2]))


@pytest.mark.needs("polars")
def test_polars_keeps_its_nans_and_its_memory():
    import polars as pl

    values = np.array([1, np.nan])
    assert np.shares_memory(mf.LoDTensor(pl.Series(values)).data, values)


@pytest.mark.needs("datasets")
def test_a_data_sets_transform_and_choice_of_columns_hold():
    dataset = shuffled_dataset({"x": [1, 2], "title": ["a", "b"], "about": [{"year": 7}, {"year": 8}]})
    doubled = dataset.with_transform(lambda batch: {"x": [2 * x for x in batch["x"]]})
    one = {"x": ([-1], 0)}
    assert fed(doubled, one) == fed({"x": doubled["x"]}, one) == {"x": [2, 4]}
    assert fed(dataset.with_format("numpy", columns=["x"]), one) == {"x": [1, 2]}
    assert mf.LoDTensor(dataset["about"]["year"]).tolist() == [7, 8]
