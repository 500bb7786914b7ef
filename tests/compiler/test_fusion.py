"""Fused plans give what op-by-op plans give."""

import numpy as np
import pytest
from fuzzing import seeds
from numpy.testing import assert_allclose
from support import FULL, ranker, ranker_batch, throwaway_op

import miniflow as mf
from miniflow import jit
from miniflow import layers as L
from miniflow.jit import In, InOut, Out, Shared, lanes, row
from miniflow.jit.standard import copy


def random_graph(rng):
    """A graph over words, their scores and their sequences. Returns it with its fetches and a feed."""
    width = int(rng.choice([2, 6, 16, 40]))
    lengths = rng.choice([0, 1, 2, 5, 20, 300], 7, p=[0.2, 0.2, 0.2, 0.2, 0.15, 0.05])

    def pick(variables):
        return variables[max(rng.integers(len(variables), size=2))]  # favours recent ones

    def weights(*shape):
        return mf.parameter(f"p{len(program.parameters)}", shape, "float64", rng.normal(size=shape) / 2)

    with mf.Program() as program:
        x, y = (mf.data(name, [-1, width], "float64", 1) for name in "xy")
        words = [x, y, L.lookup_table(weights(9, width), mf.data("ids", [-1], "int64", 1))]
        scores, pooled = [mf.data("scores", [-1, 1], "float64", 1)], [L.sequence_pool(words[2], "sqrt")]
        moves = [
            (words, lambda: pick(words) + pick(words)),
            (words, lambda: pick(words) * pick(words)),
            (words, lambda: pick(words) * pick(scores)),
            (words, lambda: pick(words) - weights(width)),
            (words, lambda: 0.5 * L.add_position_encoding(pick(words), 0.7, 0.3) + 1),
            (words, lambda: pick(words) @ weights(width, width)),
            (words, lambda: L.tanh(pick(words))),
            (words, lambda: L.sequence_reverse(pick(words))),
            (words, lambda: L.sequence_expand_as(pick(pooled), x)),
            (scores, lambda: L.reshape(L.mv(pick(words), weights(width)), [-1, 1])),
            (scores, lambda: L.sequence_softmax(pick(scores))),
            (scores, lambda: L.cos_sim(pick(words) + 0.1, pick([*words, weights(1, width)]) - 0.1)),
            (scores, lambda: L.rank_loss(scores[0], pick(scores), pick(scores))),
            (scores, lambda: pick(scores) - L.mean(pick(words))),
            (
                pooled,
                lambda: L.sequence_pool(pick(words), rng.choice(["sum", "average", "max", "last"]), 0.5),
            ),
            (pooled, lambda: L.sequence_pool(pick(words), "sum") * pick(pooled)),
        ]
        for move in rng.integers(len(moves), size=10):
            made, make = moves[move]
            made.append(make())
        loss = L.mean(words[-1]) + L.mean(scores[-1] * scores[-1]) + L.mean(pooled[-1] * pooled[-1])
        loss += L.mean(pooled[0])  # so that there is always something to train
        fetches = [loss, pick(words + scores + pooled), *mf.gradients([loss], [pick([x, y, scores[0]])])]
        pick([mf.optimizer.Adagrad(0.1, 0.1), mf.optimizer.SGD(0.1)]).minimize(loss)
    rows = lengths.sum() + 1
    values = {"x": rng.normal(size=(rows, width)), "y": rng.normal(size=(rows, width))}
    values |= {"ids": rng.integers(9, size=rows), "scores": rng.random((rows, 1))}
    return program, fetches, {k: mf.LoDTensor.from_lengths(v, [[*lengths, 1]]) for k, v in values.items()}


def assert_same_training(program, fetches, feeds, device, tolerance):
    fused, plain = mf.Executor(device), mf.Executor(device, fuse=False)
    for feed in feeds:
        for got, want in zip(
            fused.run(program, feed, fetches), plain.run(program, feed, fetches), strict=True
        ):
            assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    for name, value in plain.scope.items():
        assert_allclose(fused.scope[name], value, rtol=tolerance, atol=tolerance, err_msg=name)


@seeds(60 if FULL else 6)
def test_random_graphs(seed, device):
    program, fetches, feed = random_graph(np.random.default_rng(seed))
    assert_same_training(program, fetches, [feed, feed], device, 1e-9)


@pytest.mark.parametrize("optimizer", [mf.optimizer.SGD, mf.optimizer.Adagrad])
def test_ranker(optimizer, device):
    program, loss = ranker(optimizer=optimizer, dtype="float64")
    rng = np.random.default_rng(0)
    feeds = [
        ranker_batch(rng, size, longest) for size, longest in ((3, 9), (40, 9), (0, 9), (2, 700), (1, 0))
    ]
    assert_same_training(program, [loss], feeds, device, 1e-8)


def test_ranker_keeps_no_word_vectors_in_memory():
    program, loss = ranker()
    executor = mf.Executor()
    executor.run(program, ranker_batch(np.random.default_rng(0), 4), [loss])
    (plan,) = program.plans.values()
    assert not [
        storage
        for storage in plan.frame.arrays
        if storage.dims[1:] and storage.dims[0].ragged and storage.dims[1].size == 16
    ]


def test_every_variable_can_be_fetched(device):
    program, _ = ranker(width=4)
    fetches = [variable for variable in program.variables if not variable.updates]
    assert_same_training(program, fetches, [ranker_batch(np.random.default_rng(1), 3)], device, 1e-4)


@jit.per_element
def successor_and_double(x):
    return x + 1, 2 * x


@jit.per_row
def add_mirrored(near: In, far: Shared, out: Out):
    for j in lanes(len(out)):
        out[j] = near[j] + far[len(far) - 1 - row(), j]


def test_recomputing_one_output_leaves_the_other_whole(device):
    def declare(x, out):
        near, far = (jit.Tensor.new(x.dims, x.dtype) for _ in range(2))
        successor_and_double(x, out=(near, far))
        add_mirrored(near, far, out)

    x = np.arange(48.0).reshape(3, 16)
    with throwaway_op(declare) as op:
        assert_allclose(mf.evaluate(op, x, device=device), x + 1 + 2 * x[::-1])


@pytest.mark.parametrize(("inputs", "products"), [(6, 2), (60, 1)])
def test_only_a_shallow_product_is_made_again_for_its_gradient(inputs, products):
    with mf.Program(seed=0) as program:
        x = mf.data("x", [-1, inputs], "float64", 1)
        pooled = L.sequence_pool(L.fc(L.fc(x, 32, "relu", name="first"), 20, "relu"), "sum")
        loss = L.mean(L.tanh(L.fc(pooled, 3)))
        gradients = mf.gradients(loss, program.parameters)
    fused, unfused = mf.Executor(), mf.Executor(fuse=False)
    assert fused.explain(program, gradients, "mark_private").count("multiply_rows(In x[") == products
    feed = {
        "x": mf.LoDTensor.from_lengths(np.random.default_rng(0).normal(size=(500, inputs)), [[9, 0, 491]])
    }
    for ours, theirs in zip(*(e.run(program, feed, gradients) for e in (fused, unfused)), strict=True):
        assert_allclose(ours.data, theirs.data, atol=1e-12)


@jit.per_sequence
def repeat_through(x: In, scratch: Out, out: Out):
    for t in range(len(scratch)):
        for j in lanes(x.width):
            scratch[t, j] = x[t // 2, j]
            out[t, j] = scratch[t, j]


def test_temporary_with_another_lod_gets_its_own_lengths(device):
    def doubled(x):
        return x.like(rows=mf.Dim.computed(lambda offsets: 2 * offsets, x.rows.offsets, parent=x.rows.parent))

    x = mf.LoDTensor(np.arange(48.0).reshape(3, 16), [[0, 1, 3]])
    with throwaway_op(
        lambda x, out: repeat_through(x, jit.Tensor.new(out.dims, x.dtype), out), doubled
    ) as op:
        assert_allclose(mf.evaluate(op, x, device=device), x.data.repeat(2, 0))


@jit.per_row
def add_to(x: In, total: InOut):
    for j in lanes(len(x)):
        total[j] += x[j]


@pytest.mark.parametrize("reads_first", [True, False])
def test_update_that_moves_one_parameter_into_another(reads_first, device):
    @mf.op(outputs=["AOut", "BOut"], no_grad=True)
    def pour(a: mf.Variable, b: mf.Variable):
        return a.updated(), b.updated()

    @jit.kernel(pour)
    def _(ctx):
        a, b = ctx.output("AOut"), ctx.output("BOut")
        held = ctx.temporary(a.dims, a.dtype)
        for source, target in [(a, held), (0.0, a)][:: 1 if reads_first else -1]:
            copy(source, out=target)
        add_to(held, b)

    try:
        with mf.Program() as program:
            pour(mf.parameter("a", [2, 16], init=1), mf.parameter("b", [2, 16], init=10))
        executor = mf.Executor(device)
        executor.run(program)
        assert_allclose(executor.scope["b"], 11 if reads_first else 10)
        assert_allclose(executor.scope["a"], 0)
    finally:
        mf.registry.remove_op("pour")
