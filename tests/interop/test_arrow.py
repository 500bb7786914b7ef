import numpy as np
import pytest
from support import ragged

import miniflow as mf
from miniflow import LoDTensor

pa, hypothesis, st = map(pytest.importorskip, ["pyarrow", "hypothesis", "hypothesis.strategies"])

ROWS = [[1, 2], [], [3], [4, 5, 6]]
nested_pairs = st.lists(
    st.lists(st.lists(st.lists(st.integers(0, 9), min_size=2, max_size=2), max_size=3), max_size=3)
)


@hypothesis.settings(deadline=None)
@hypothesis.given(nested_pairs, st.integers(0, 3), st.integers(0, 5), st.integers(0, 5))
def test_slices_and_chunks_of_nested_lists(nested, start, count, cut):
    array = pa.array(nested, pa.list_(pa.large_list(pa.list_(pa.int32(), 2))))[start : start + count]
    for source in array, pa.chunked_array([array[:cut], array[cut:]]):
        tensor = LoDTensor.from_arrow(source)
        assert (len(tensor.lod), tensor.shape[1:], tensor.dtype) == (2, (2,), np.int32)
        assert tensor.tolist() == tensor.to_arrow().to_pylist() == nested[start : start + count]


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view, pa.large_list_view])
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32", "float64"])
def test_each_kind_of_list(kind, dtype):
    tensor = LoDTensor.from_arrow(pa.array(ROWS, kind(pa.from_numpy_dtype(dtype)))[1:])
    assert (tensor.tolist(), tensor.dtype) == (ROWS[1:], dtype)


def test_ten_million_values_are_not_copied():
    values = np.zeros(10**7, "float32")
    array = pa.ListArray.from_arrays(np.arange(0, 10**7 + 1, 1000, "int32"), values)
    for source in array, array[5:], pa.chunked_array([array[:0], array]):
        tensor = LoDTensor.from_arrow(source)
        assert np.shares_memory(tensor.data, values)
        assert np.shares_memory(tensor.to_arrow().flatten().to_numpy(), values)


@pytest.mark.parametrize(
    "tensor",
    [
        LoDTensor(np.arange(24.0).reshape(4, 3, 2), [[0, 1, 1, 4]]),
        LoDTensor(np.arange(6).reshape(2, 3).T),
        LoDTensor(np.array([True, False]), [[0, 2]]),
        LoDTensor(np.ones(3, "float16")),
        LoDTensor(np.empty((0, 4), "float32"), [[0]]),
        LoDTensor(np.empty((2, 0), "float32"), [[0, 2]]),
    ],
)
def test_round_trip(tensor):
    array = tensor.to_arrow()
    array.validate(full=True)
    back = LoDTensor.from_arrow(array)
    assert (back.shape, back.dtype, back.tolist()) == (tensor.shape, tensor.dtype, tensor.tolist())


def test_types_that_wrap_numbers():
    assert LoDTensor(pa.array([[], []])).tolist() == [[], []]
    assert LoDTensor(pa.chunked_array([], pa.list_(pa.int32()))).dtype == np.int32
    coded = pa.ListArray.from_arrays([0, 1, 3], pa.array([7, 8, 7]).dictionary_encode())
    assert LoDTensor(coded).tolist() == [[7], [8, 7]]
    blocks = np.arange(12.0).reshape(2, 3, 2)
    assert LoDTensor(pa.FixedShapeTensorArray.from_numpy_ndarray(blocks)).tolist() == blocks.tolist()


@pytest.mark.parametrize("bad", [None, [None], [[1], [2, None]]])
def test_a_null_is_an_error_that_names_its_row(bad):
    array = pa.array([[[1]], [], [[2], []], bad, [[3]]])
    with pytest.raises(mf.MiniflowError, match=r"row 4 .* null"):
        LoDTensor.from_arrow(pa.chunked_array([array[:1], array]))
    assert LoDTensor.from_arrow(array[4:]).tolist() == [[[3]]]


def test_lod_level_settles_which_lists_are_levels():
    array = pa.array([[[1, 2]], [], [[3, 4], [5, 6]]])
    assert LoDTensor.from_arrow(array).shape == (6,)
    assert LoDTensor.from_arrow(array, 1).shape == (3, 2)
    assert LoDTensor.from_arrow(pa.array([[1, 2]], pa.list_(pa.int8(), 2)), 1).lod[0].tolist() == [0, 2]
    for level, message in (0, "one in row 1 has 0"), (3, "nested 3 deep"), (-1, "whole number"):
        with pytest.raises(mf.MiniflowError, match=message):
            LoDTensor.from_arrow(array, level)


@pytest.mark.parametrize("value", [pa.array([["a"]]), pa.array([[{"x": 1}]]), [[1]]])
def test_only_arrays_of_numbers(value):
    with pytest.raises(mf.MiniflowError, match="expected an Arrow array"):
        LoDTensor.from_arrow(value)


def test_a_feed_takes_arrow(device):
    with mf.Program() as program:
        out = mf.layers.sequence_pool(mf.data("x", [-1, 2], lod_level=1), "sum") + mf.data("y", [-1, 2])
    feed = {"x": pa.array([[[9, 9]], [[1, 2], [3, 4]], []])[1:], "y": pa.chunked_array([[[1, 1]], [[2, 2]]])}
    assert mf.Executor(device).run(program, feed, [out])[0].tolist() == [[5, 7], [2, 2]]
    with pytest.raises(mf.MiniflowError, match=r"feed 'x'.*row 1"):
        mf.Executor(device).run(program, feed | {"x": pa.array([[], None])}, [out])


def test_batches_from_parquet(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    table = pa.table({"words": ragged(ROWS, "int64").to_arrow(), "label": [0, 1, 0, 1]})
    parquet.write_table(table, tmp_path / "data", row_group_size=3)
    first, second = mf.batches(parquet.read_table(tmp_path / "data"), 2, shuffle=False)
    assert first["words"].tolist() + second["words"].tolist() == ROWS


def test_a_constant_is_read_as_a_feed_is():
    with mf.Program():
        assert mf.constant(pa.array([[1, 2], [3, 4]])).shape == (2, 2)
        with pytest.raises(mf.MiniflowError, match="row 1 holds a null"):
            mf.constant(pa.array([1, None]))
