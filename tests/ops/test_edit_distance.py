"""The edit distance, across the borders of the kernel's 64-bit words."""

from itertools import product

import numpy as np
import pytest
from fuzzing import seeds
from support import ragged

import miniflow as mf
from miniflow import layers as L
from miniflow.testing.references import expected


def distances(first, second, device="cpu"):
    with mf.Program() as program:
        out = L.edit_distance(*(mf.data(name, [-1], "int64", lod_level=1) for name in "ab"))
    feed = {"a": ragged(first, "int64"), "b": ragged(second, "int64")}
    return np.asarray(mf.Executor(device, check_bounds=True).run(program, feed, [out])[0])[:, 0].tolist()


def test_known_distances(device):
    first = [[*b"kitten"], [*b"ab"], [], [1, 2], [], [-1, 2**40], [2**53]]
    second = [[*b"sitting"], [*b"ba"], [1, 2, 3], [], [], [-1, 2**41], [2**53 + 1]]
    assert distances(first, second, device) == [3, 2, 3, 2, 0, 1, 1]


@seeds(1)
def test_lengths_around_a_word_match_the_whole_table(seed):
    rng, first, second = np.random.default_rng(seed), [], []
    for length, other, ids in product([1, 63, 64, 65, 128, 129], [1, 64, 131], [2, 30]):
        first += [a := rng.integers(0, ids, length)] * 2
        second += [rng.integers(0, ids, other), np.roll(a, 2)[rng.random(length) < 0.95]]
    wanted = expected("edit_distance", ragged(first, "int64"), ragged(second, "int64"))["Out"]
    assert distances(first, second) == distances(second, first) == wanted.data[:, 0].tolist()


def test_long_sequences_need_no_table():
    """The table would have 1.6e9 entries. Each id that B lacks takes an edit, and deleting them suffices."""
    a = np.random.default_rng(0).integers(0, 100, 40_000)
    assert distances([a], [a[a != 7]]) == [(a == 7).sum()]


def test_unequal_numbers_of_sequences_are_an_error():
    with pytest.raises(mf.MiniflowError, match=r"edit_distance.*must agree"):
        distances([[1], [2]], [[1, 2]])
