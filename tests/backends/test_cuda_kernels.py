"""CUDA kernels against the CPU's, at the sizes where teams, vectors, spills and pieces come into play."""

import re

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from support import ranker, ranker_batch, throwaway_op, value_and_grads

import miniflow as mf
from miniflow import jit
from miniflow import layers as L
from miniflow.jit import In, Out, lanes, local
from miniflow.kernels.long_sequences import MAX_PIECE, SOFTMAX_PIECE


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def sequences(lengths, *width, dtype="float32"):
    return mf.LoDTensor.from_lengths(normal(sum(lengths), *width, dtype=dtype), [lengths])


def assert_like_cpu(cuda, function, *values, **options):
    """The result and its gradients under a random seed, to within rounding of the largest of each."""
    out = value_and_grads(function, *values)[0]
    seed = normal(*out.shape, dtype=out.dtype)
    results = value_and_grads(function, *values, seed=seed, device=cuda, **options)
    for got, want in zip(results, value_and_grads(function, *values, seed=seed), strict=True):
        tolerance = 200 * np.finfo(want.dtype).eps
        assert_allclose(got, want, tolerance, tolerance * np.abs(np.nan_to_num(want)).max(initial=0) / 10)
    return results


@pytest.mark.parametrize("dtype", mf.FLOATS)
@pytest.mark.parametrize(
    "lengths",
    [[1, 0, 2, 3] * 40, [29, 0, 31, 7] * 50, [130, 1, 127], [1001, 2, 0, 999]],
    ids=["pairs", "part of a warp", "a warp", "a block"],
)
def test_softmax_with_every_size_of_team(lengths, dtype, cuda):
    assert_like_cpu(cuda, L.sequence_softmax, sequences(lengths, dtype=dtype))


def test_softmax_of_very_long_sequences(cuda):
    size = SOFTMAX_PIECE
    x = sequences([3, size + 1, size + 1, 0, size, 2 * size + 5, 2])
    x.data[3 : size + 4] = -inf  # a whole sequence
    x.data[size + 4 : 2 * size + 4] = -inf  # a whole piece
    x.data[-100] = 9
    out, _ = assert_like_cpu(cuda, L.sequence_softmax, x)
    assert not out[3 : size + 4].any() and out[2 * size + 4] == 1


def test_one_plan_takes_long_and_short_sequences(cuda):
    with mf.Program() as program:
        out = L.sequence_softmax(mf.data("x", [-1], lod_level=1))
    executor = mf.Executor(cuda)
    for length in (4, SOFTMAX_PIECE * 2, 2):
        (result,) = executor.run(program, {"x": [[0.0] * length]}, [out])
        assert_array_equal(result, np.full(length, 1 / length))


@pytest.mark.parametrize("width", [1, 32])
def test_max_of_very_long_sequences(width, cuda):
    x = sequences([2, MAX_PIECE + 1, 0, 3 * MAX_PIECE, MAX_PIECE, MAX_PIECE + 9], width)
    x.data[[MAX_PIECE + 10, 3 * MAX_PIECE]] = 7  # a tie between pieces
    x.data[-2, 0] = nan
    assert_like_cpu(cuda, lambda x: L.sequence_pool(x, "max"), x)


@pytest.mark.parametrize(
    ("lengths", "width"),
    [([0, 0, 3, 700, 0, 1, 513, 4, 0], width) for width in (1, 5, 50, 128)]
    + [([9, 0, 2], 4100), ([5, 66_000, 0, 3000], 1)],
)
def test_sums_that_chunks_cut_through(lengths, width, cuda):
    assert_like_cpu(cuda, lambda x: L.sequence_pool(x, "sqrt"), sequences(lengths, width))


@pytest.mark.parametrize("width", [1, 32])
def test_frequent_ids(width, cuda):
    ids = np.minimum(np.random.default_rng(0).zipf(1.5, 3000), 40) - 1
    assert_like_cpu(cuda, L.lookup_table, normal(41, width), ids)


@pytest.mark.parametrize("shape", [(0, 32), (1, 32), (700, 3), (700, 32), (5, 2500), (3, 5000), (66_000, 1)])
def test_sums_over_all_rows(shape, cuda):
    assert_like_cpu(cuda, L.mv, normal(*shape), normal(shape[1]))


@pytest.mark.parametrize("shape", [(1,), (2049,), (700, 3)])
def test_elements_across_chunks(shape, cuda):
    assert_like_cpu(cuda, lambda x, y: x * y + L.mean(x), normal(*shape), normal(*shape) + 1)


def test_width_that_only_a_run_knows(cuda):
    with mf.Program() as program:
        x, vec = mf.data("x", [-1, -1]), mf.data("vec", [-1])
        out = L.mv(x, vec)
        fetches = [out, *mf.gradients([out], [vec])]
    executor = mf.Executor(cuda)
    for width in (1, 7, 130, 1001):
        feed = {"x": normal(9, width), "vec": normal(width)}
        product, d_vec = executor.run(program, feed, fetches)
        assert_allclose(product, feed["x"] @ feed["vec"], atol=1e-4)
        assert_allclose(d_vec, feed["x"].sum(0), atol=1e-5)


@jit.per_row
def reverse_through_locals(x: In, out: Out) -> None:
    first, second, third = local(4096), local(4096), local(4096)  # too many for shared memory
    for j in lanes(len(x)):
        first[j] = x[j]
    for j in lanes(len(x)):
        second[j] = first[len(x) - 1 - j]
    second[0] += 1.0
    for j in lanes(len(x)):
        third[j] = second[len(x) - 1 - j]
    for j in lanes(len(x)):
        out[j] = third[len(x) - 1 - j]


@pytest.mark.parametrize("width", [5, 128, 1024])
def test_lanes_exchange_values_through_locals(width, cuda):
    x = normal(11, width)
    with throwaway_op(reverse_through_locals) as op:
        assert_array_equal(mf.evaluate(op, x, device=cuda), x[:, ::-1] + np.eye(1, width, dtype="float32"))


def test_locals_in_global_memory_are_not_declared_read_only(cuda):
    """A compiler may move the accesses to a `__restrict__` buffer across barriers."""
    with throwaway_op(reverse_through_locals) as op:
        with mf.Program() as program:
            out = op(mf.data("x", [-1, 1024]))
        code = mf.Executor(cuda).explain(program, [out], "code")
    homes = re.findall(r"(\w+) \+ chunk \* 4096;", code)
    assert homes
    assert set(homes).isdisjoint(re.findall(r"__restrict__ (\w+)", code))


@jit.per_row
def shifted(x: In, out: Out) -> None:
    for j in lanes(len(x)):
        out[j] = x[j + 1]


def test_bounds_can_be_checked(cuda):
    with throwaway_op(shifted) as op:
        with mf.Program() as program:
            out = op(mf.data("x", [-1, 512]))
        with pytest.raises(IndexError, match="index 512 is out of bounds for size 512"):
            mf.Executor(cuda, check_bounds=True).run(program, {"x": normal(3, 512)}, [out])


@pytest.mark.parametrize(("width", "dtype"), [(128, "float32"), (6, "float64")])
def test_ranker_trains_as_on_the_cpu(width, dtype, cuda):
    program, loss = ranker(width, dtype=dtype)
    executors, rng = [mf.Executor("cpu"), mf.Executor(cuda), mf.Executor(cuda)], np.random.default_rng(0)
    for size in (5, 1, 12):
        feed = ranker_batch(rng, size, longest=20)
        want, got, again = (float(executor.run(program, feed, [loss])[0]) for executor in executors)
        assert got == again == pytest.approx(want, rel=1e-4)
    want, got, again = (np.asarray(executor.scope["table"]) for executor in executors)
    assert_allclose(got, want, atol=1e-4)
    assert_array_equal(got, again)


@pytest.mark.parametrize("dtype", mf.FLOATS)
def test_cudnn_variant(dtype, cuda):
    try:
        mf.kernels.cudnn.library()
    except mf.MiniflowError as error:
        pytest.skip(str(error))
    x = sequences([3, 0, 2, 40, 1], dtype=dtype)
    x.data[3:5] = -inf
    assert_like_cpu(cuda, L.sequence_softmax, x, library="cudnn")


@pytest.mark.parametrize(
    ("count", "height"), [(0, 9), (1, 9), (256, 900), (257, 40), (2100, 5000), (2100, 700)]
)
def test_sparse_gradients_are_sorted_and_merged(count, height, cuda):
    """With one pass of the sort and with several, and with fewer ids than rows and with more."""
    rng = np.random.default_rng(count)
    ids = np.minimum(rng.zipf(1.3, count) * 3, height - 1)
    feed = {"ids": ids, "weights": rng.integers(-9, 9, (count, 1)).astype("float32")}
    with mf.Program() as program:
        rows = L.lookup_table(mf.parameter("table", [height, 1], init=1), mf.data("ids", [-1], "int64"))
        optimizer = mf.optimizer.SGD(1.0, weight_decay=0.5, lazy=True, clip_norm=1e9)
        ((_, grad),) = optimizer.minimize(L.reduce_sum(rows * mf.data("weights", [-1, 1])))
    executor, expected = mf.Executor(cuda), np.bincount(ids, feed["weights"][:, 0], height)
    dense, norm = executor.run(program, feed, [grad, optimizer.grad_norm])
    assert_array_equal(np.ravel(dense), expected)
    assert_allclose(float(norm), np.linalg.norm(expected))
    assert_array_equal(np.ravel(executor.scope["table"]), 1 - expected - 0.5 * np.isin(range(height), ids))
