"""Scratch whose size a run decides, and the sort that is built on it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import throwaway_op

import miniflow as mf
from miniflow import jit
from miniflow.backends.cuda.device import Gpu
from miniflow.core.errors import CompileError
from miniflow.jit import In, Out, Shared, Siblings, lanes, local

LENGTHS = [3, 0, 1, 70, 0, 257, 2]


def run(declare, values, device="cpu", lengths=LENGTHS, **options):
    with throwaway_op(declare) as op, mf.Program() as program:
        out = op(mf.data("x", [-1, *values.shape[1:]], values.dtype, lod_level=1))
        feed = {"x": mf.LoDTensor.from_lengths(values, [lengths])}
        return np.asarray(mf.Executor(device, **options).run(program, feed, [out])[0])


def by_sequence(function, values, lengths=LENGTHS):
    return np.concatenate([function(part) for part in np.split(values, np.cumsum(lengths)[:-1])])


@jit.per_sequence
def later_totals(x: In, out: Out, padding: int):
    totals, order = local(len(x) + 1, x.width), local(2 * jit.length() + padding, dtype=int)
    for j in lanes(x.width):
        totals[0, j] = 0.0
    for t in range(len(x)):
        order[2 * t + padding + 1] = len(x) - t
        for j in lanes(x.width):
            totals[t + 1, j] = totals[t, j] + x[t, j]
    for t in range(len(x)):
        for j in lanes(x.width):
            out[t, j] = totals[order[2 * t + padding + 1], j]


@pytest.mark.parametrize("width", [1, 20])
def test_scratch_as_long_as_a_sequence(width, device):
    x = np.arange(sum(LENGTHS) * width, dtype="float32").reshape(-1, width) % 7
    got = run(lambda x, out: later_totals(x, out, 5), x, device, check_bounds=True)
    assert_array_equal(got, by_sequence(lambda part: part.cumsum(0)[::-1], x))


@jit.per_sequence
def pair_sums(x: In, out: Out):
    pairs = local(len(x), len(x))
    for s in range(len(x)):
        for t in lanes(len(x)):
            pairs[s, t] = x[s] * x[t]
    for t in lanes(len(x)):
        total = 0.0
        for s in range(len(x)):
            total += pairs[s, t]
        out[t] = total


@jit.per_row
def row_sums(x: Siblings, out: Out):
    products, total = local(jit.length()), 0.0
    for t in lanes(len(products)):
        products[t] = x[t] * x[jit.position()]
    for t in lanes(len(products)):
        total += products[len(products) - 1 - t]
    out[0] = total


@pytest.mark.parametrize("body", [pair_sums, row_sums])
def test_scratch_for_all_pairs_of_a_sequence(body, device):
    x = np.arange(sum(LENGTHS), dtype="float32") % 7
    assert_array_equal(run(body, x, device), by_sequence(lambda part: part * part.sum(), x))


@jit.per_block
def gram_sums(x: In, whole: Shared, out: Out):
    gram = local(len(x), len(whole))
    jit.dot(x, whole.T, gram)
    jit.dot(gram, whole, out)


def test_scratch_as_long_as_a_block_and_a_shared_tensor(device):
    x = np.arange(3 * sum(LENGTHS), dtype="float32").reshape(-1, 3) % 4
    assert_array_equal(run(lambda x, out: gram_sums(x, x, out), x, device), x @ x.T @ x)


@jit.per_sequence
def ranks(x: In, out: Out, descending: bool):
    order = jit.argsort(x, descending)
    for t in lanes(len(order)):
        out[t] = order[t]


@pytest.mark.parametrize(("dtype", "descending"), [("float32", False), ("float64", True), ("int64", False)])
def test_argsort_is_stable_and_puts_nans_last(dtype, descending, device):
    lengths, rng = [*LENGTHS, 128, 129, 256, 257, 1100], np.random.default_rng(0)
    values = [-3, 0, 1, 2**62, 2**62 + 1] if dtype == "int64" else [-np.inf, -0.0, 0.0, 1, 2, np.inf, np.nan]
    x = rng.choice(np.array(values, dtype), sum(lengths))
    got = run(lambda x, out: ranks(x, out, descending), x, device, lengths, check_bounds=True)
    expected = by_sequence(lambda part: np.argsort(-part if descending else part, kind="stable"), x, lengths)
    assert_array_equal(got, expected)


@jit.per_sequence
def sorted_columns(x: In, out: Out):
    for first in range(0, x.width, 2):
        source, target = x[:, first : first + 2], out[:, first : first + 2]
        order = jit.argsort(source)
        for i in lanes(source.size):
            target[i] = source[order[i]]


def test_a_view_of_some_columns_is_counted_through_and_sorted(device):
    x = np.random.default_rng(0).normal(size=(sum(LENGTHS), 3))
    expected = [by_sequence(lambda a: np.sort(a, None).reshape(a.shape), part) for part in np.hsplit(x, [2])]
    assert_array_equal(run(sorted_columns, x, device, check_bounds=True), np.hstack(expected))


@jit.per_sequence
def sorted_transpose(x: In, out: Out):
    out[0] = jit.argsort(x.T)[0]


def test_a_fault_inside_a_helper_also_names_the_call():
    with pytest.raises(CompileError, match=r"transposed view .*test_scratch.py:\d+, in sorted_transpose"):
        run(sorted_transpose, np.zeros((sum(LENGTHS), 2)))


@jit.per_sequence
def sized_by_data(x: In, out: Out):
    out[0] = len(local(int(x[0])))


@jit.per_sequence
def square_of_a_difference(x: In, out: Out):
    out[0] = len(local((len(x) - 9) * (len(x) - 9)))


@pytest.mark.parametrize("body", [sized_by_data, square_of_a_difference])
def test_a_size_without_a_bound_is_refused(body):
    with pytest.raises(CompileError, match=r"test_scratch.py:\d+.*bound any other size with `min`"):
        run(body, np.ones(sum(LENGTHS)))


@jit.per_sequence
def in_order(x: In, out: Out):
    order = jit.argsort(x)
    for t in lanes(x.size):
        out[t] = x[order[t]] * (t + 1)


def test_a_gradient_flows_through_what_a_sort_picks():
    x = mf.LoDTensor.from_sequences([[0.3, -1.2, 0.7], [0.1]])
    with throwaway_op(in_order) as op:
        report = mf.testing.check_op(
            op, [x], lambda x: x.map(lambda s: np.sort(s) * np.arange(1, len(s) + 1)), dtype="float64"
        )
    assert ("throwaway_grad", "cpu", "float64", "plain", False) in report.ran


@pytest.mark.cuda_emulated
def test_a_gpu_has_scratch_in_proportion_to_the_rows(emulated, monkeypatch):
    sizes, allocate, lengths = [], Gpu.allocate, [2000] + [1] * 300
    monkeypatch.setattr(Gpu, "allocate", lambda gpu, size: sizes.append(size) or allocate(gpu, size))
    x = np.ones(sum(lengths), "float32")
    got = run(lambda x, out: later_totals(x, out, 5), x, "cuda", lengths)
    assert_array_equal(got, [*range(2000, 0, -1), *[1] * 300])
    assert 20 * len(x) < max(sizes) < 40 * len(x)
