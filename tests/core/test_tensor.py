"""LoDTensor's constructors."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ragged

import miniflow as mf
from miniflow import LoDTensor

numbers = st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.booleans()


@given(st.lists(st.lists(numbers, max_size=4), max_size=5))
def test_from_sequences_converts_as_numpy_does(sequences):
    tensor, wanted = LoDTensor.from_sequences(sequences), np.array([x for s in sequences for x in s])
    assert tensor.dtype == wanted.dtype and tensor.data.tolist() == wanted.tolist()
    assert np.diff(tensor.lod[0]).tolist() == [*map(len, sequences)]


@pytest.mark.parametrize("last", [7, 7.5, np.int8(7)])
def test_from_sequences_across_blocks(last):
    sequences = [[], *(list(range(n)) for n in (0, 5000, 3, 0, 9000, 4096, 1)), [last], []]
    assert LoDTensor.from_sequences(sequences).tolist() == sequences


@pytest.mark.parametrize(
    "sequences",
    [
        [(1, 2), range(3, 4), []],
        [np.array([1, 2]), [3], np.array([])],
        [[1, 2], np.array([3]), ()],
        [range(1, 3), LoDTensor([3]).data, []],
        (sequence for sequence in [[1, 2], [3], []]),
    ],
)
def test_from_sequences_takes_any_kind_of_sequence(sequences):
    tensor = LoDTensor.from_sequences(sequences)
    assert tensor.tolist() == [[1, 2], [3], []] and tensor.dtype == np.int64


def test_from_sequences_keeps_rows_and_levels():
    nested = [[[[1, 2]], []], [], [[[3, 4], [5, 6]]]]
    tensor = LoDTensor.from_sequences(nested, 2, "float32")
    assert (tensor.shape, tensor.dtype, tensor.tolist()) == ((3, 2), np.float32, nested)
    assert LoDTensor.from_sequences([np.empty((0, 3), "float32")]).shape == (0, 3)


@pytest.mark.parametrize(
    "sequences",
    [
        [1, 2],
        ["ab"],
        [[1], "2"],
        [[1.5], ["2"]],
        [[1, None]],
        [[1, [2]]],
        [[[1], [2, 3]]],
        [[2**70]],
        [{1: 2}],
        [[1], {1: 2}],
        [[1.0, 1j]],
        [np.ones((1, 2)), np.ones((1, 3))],
    ],
)
def test_from_sequences_refuses_what_is_not_numbers(sequences):
    with pytest.raises(mf.MiniflowError):
        LoDTensor.from_sequences(sequences)


def test_from_sequences_does_not_truncate():
    with pytest.raises(mf.MiniflowError, match="expected int64"):
        LoDTensor.from_sequences([[1], [2.5]], dtype="int64")


def test_take_picks_outermost_sequences():
    nested = [[[1], [2, 3]], [], [[], [4]]]
    tensor = ragged(nested, "int64", 2)
    assert tensor.take([2, 2, 1, 0]).tolist() == [nested[2], nested[2], [], nested[0]]
    assert tensor.take([]).tolist() == []
    assert LoDTensor(np.arange(6).reshape(2, 3).T).take([2]).tolist() == [[2, 5]]
    for indices, message in ([3], "index 3"), ([-1], "index -1"), ([True, False, True], "mask"):
        with pytest.raises(mf.MiniflowError, match=message):
            tensor.take(indices)


DOCUMENTS = [[[4, 8, 15]], [], [[16, 23], [], [42, 7]], [[1]]]


@pytest.mark.parametrize(
    ("lists", "levels"), [(DOCUMENTS, 2), (DOCUMENTS[2], 1), ([[1, 2], [3, 4], [5, 6]], 0)], ids=str
)
def test_length_indices_slices_and_iteration_are_those_of_lists(lists, levels):
    tensor = mf.LoDTensor.from_sequences(lists, levels) if levels else mf.LoDTensor(lists)
    assert len(tensor) == len(lists)
    assert [item.tolist() for item in tensor] == lists
    assert [item.tolist() for item in reversed(tensor)] == lists[::-1]
    for index in np.arange(-len(lists), len(lists)):
        assert tensor[index].tolist() == lists[index]
    for part in itertools.product([None, -9, -1, 1, 9], [None, -2, 0, 2, 9], [None, 2, -1]):
        picked = tensor[slice(*part)]
        assert mf.LoDTensor(picked.data, picked.lod).tolist() == lists[slice(*part)]
    assert tensor[[-1, 0, 0]].tolist() == [lists[-1], lists[0], lists[0]]
    assert tensor[np.arange(len(lists)) > 0].tolist() == lists[1:]
    assert isinstance(tensor[0], mf.LoDTensor if levels > 1 else np.ndarray)
    assert np.shares_memory(tensor[0], tensor.data) and np.shares_memory(tensor[:2], tensor.data)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (4, "index 4 is outside"),
        ([0, -5], "index -5 is outside"),
        (1.0, "expected int64"),
        ((0, 1), r"index its `\.data`"),
        ([True, False], r"mask of shape \[4\]"),
        ([[0]], "a list of indices"),
    ],
)
def test_a_bad_index_is_refused(index, message):
    with pytest.raises(mf.MiniflowError, match=message):
        mf.LoDTensor.from_sequences(DOCUMENTS, 2)[index]


def test_tensors_without_sequences_stay_true_and_numbers_stay_numbers():
    number = mf.LoDTensor(2.0)
    assert number and mf.LoDTensor.from_sequences([])
    assert np.mean([number, mf.LoDTensor(4.0)]) == 3
    with pytest.raises(TypeError, match="0-D"):
        list(number)


def test_one_element_converts_and_formats_as_a_number():
    assert int(LoDTensor([2**53 + 1])) == 2**53 + 1
    assert f"{LoDTensor(0.25):.3f} {LoDTensor([1, 2])}" == "0.250 LoDTensor([1, 2])"
    with pytest.raises(TypeError, match="one element"):
        format(LoDTensor([1, 2]), "d")


def test_an_array_of_objects_is_explained():
    with pytest.raises(TypeError, match="tolist"):
        LoDTensor(np.array([[1, 2], [3]], object))
    with pytest.raises(TypeError, match="such as None"):
        LoDTensor([1, None])
