"""Kinds of fault that users have reported against other frameworks."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from support import ragged, value_and_grads

import miniflow as mf
from miniflow import layers as L


def f32(values):
    return np.array(values, np.float32)


def test_cosine_of_a_zero_vector(device):
    out, d_x, d_y = value_and_grads(L.cos_sim, f32([[0, 0]]), f32([[3, 4]]), device=device)
    assert (out.tolist(), d_x.tolist(), d_y.tolist()) == ([[0]], [[0, 0]], [[0, 0]])


@pytest.mark.parametrize("size", [1e-5, 1e-30, 1e20, 5e37])
def test_cosine_of_tiny_or_huge_vectors(size, device):
    out, d_x, d_y = value_and_grads(L.cos_sim, f32([[3, 4]]) * size, f32([[4, 3]]) * size, device=device)
    assert_allclose(out, 0.96, rtol=1e-6)
    assert np.isfinite(d_x).all() and np.isfinite(d_y).all()
    if size < 1e30:
        assert_allclose(d_x * size, [[0.0448, -0.0336]], rtol=1e-4)


def test_cosine_stays_in_range(device):
    x = np.vstack([[1, 1], np.random.default_rng(0).normal(size=(500, 2))]).astype("float32")
    assert np.asarray(mf.evaluate(L.cos_sim, x, x, device=device)).max() <= 1


@pytest.mark.parametrize(("label", "loss", "slope"), [(0, 100, 1), (1, 0, 0)])
def test_rank_loss_does_not_overflow(label, loss, slope, device):
    out, _, d_left, _ = value_and_grads(L.rank_loss, f32([[label]]), f32([[100]]), f32([[0]]), device=device)
    assert_allclose([out.item(), d_left.item()], [loss, slope], atol=1e-30)


def test_softmax_of_large_scores(device):
    out = mf.evaluate(L.sequence_softmax, ragged([[1000, 1001], [-1000, -999]]), device=device)
    assert_allclose(out.tolist(), [[0.26894142, 0.73105858]] * 2, rtol=1e-6)


def test_softmax_of_masked_sequences(device):
    out, d_x = value_and_grads(L.sequence_softmax, ragged([[-inf, -inf], [], [0, -inf]]), device=device)
    assert out.tolist() == [0, 0, 1, 0]
    assert np.isfinite(d_x).all()


@pytest.mark.parametrize(
    ("pool_type", "sequences", "expected"),
    [
        ("max", [[], [-5, -2], []], [0, -2, 0]),
        ("sum", [[1, 2], [], [4]], [3, 0, 4]),
        ("max", [[nan, 1], [1, nan]], [nan, nan]),
        *[(kind, [[], []], [0, 0]) for kind in ("sum", "average", "sqrt", "max", "first", "last")],
        *[(kind, [], []) for kind in ("sum", "max", "last")],
    ],
)
def test_pooling_edges(pool_type, sequences, expected, device):
    out, d_x = value_and_grads(lambda x: L.sequence_pool(x, pool_type), ragged(sequences), device=device)
    assert_array_equal(out, expected)
    assert np.isfinite(d_x).all()


def test_first_maximum_gets_the_gradient(device):
    _, d_x = value_and_grads(lambda x: L.sequence_pool(x, "max"), ragged([[7, 7, 1]]), device=device)
    assert d_x.tolist() == [1, 0, 0]


def test_lod_survives_fc(device):
    x = ragged([[[1, 2]], [[3, 4], [5, 6]]])
    out = mf.evaluate(lambda x: L.sequence_softmax(L.fc(x, 1, init=0)), x, device=device)
    assert out.tolist() == [[[1]], [[0.5], [0.5]]]


def test_missing_lod_is_found_while_building():
    with (
        mf.Program(),
        pytest.raises(mf.MiniflowError, match=r"sequence_softmax.*test_edge_cases.py:\d+.*LoD"),
    ):
        L.sequence_softmax(mf.data("x", [-1]))


def test_lods_must_agree(device):
    with pytest.raises(mf.MiniflowError, match=r"elementwise_add.*\[0, 1, 3\].*\[0, 2, 3\]"):
        mf.evaluate(L.elementwise_add, ragged([[1], [2, 3]]), ragged([[1, 2], [3]]), device=device)
    out = mf.evaluate(L.elementwise_add, ragged([[1], [2, 3]]), ragged([[1], [2, 3]]), device=device)
    assert out.tolist() == [[2], [4, 6]]


@pytest.mark.parametrize("offsets", [[0, 9, 3], [1, 3], [0, 2], []])
def test_bad_offsets(offsets):
    with pytest.raises(mf.MiniflowError, match="offsets must rise from 0 to 3"):
        mf.LoDTensor(np.zeros(3), [offsets])


def test_lengths_given_as_offsets():
    with pytest.raises(ValueError, match="from_lengths"):
        mf.LoDTensor(np.zeros(3), [[1, 2]])


def test_read_only_transpose(device):
    x = f32([[1, 2], [3, 4]]).T
    x.flags.writeable = False
    assert mf.evaluate(L.mv, x, f32([1, 0]), device=device).tolist() == [1, 2]


def test_feeds_are_converted(device):
    with mf.Program() as program:
        picked = L.lookup_table(mf.data("x", [-1, 1]), mf.data("ids", [-1], "int64"))
    executor = mf.Executor(device)
    for x in ([[1], [2]], np.array([[1.0], [2.0]]), np.array([[1], [2]], ">i2")):
        (out,) = executor.run(program, {"x": x, "ids": np.array([1], np.int32)}, [picked])
        assert (out.tolist(), out.dtype) == ([[2]], np.float32)
    with pytest.raises(mf.MiniflowError, match=r"feed 'ids'.*test_edge_cases.py.*int64.*float64"):
        executor.run(program, {"x": x, "ids": [1.0]}, [picked])


def test_position_encoding(device):
    out = mf.evaluate(L.add_position_encoding, np.zeros((1, 2, 2), "float32"), device=device)
    assert_allclose(np.asarray(out)[0, 1], [0.0001, 1], rtol=1e-6)
    far = mf.evaluate(L.add_position_encoding, np.zeros((1, 20_001, 6), "float32"), device=device)
    assert_allclose(np.asarray(far)[0, -1, :3], np.sin([20_000, 200, 2]), rtol=1e-6)
    with pytest.raises(mf.MiniflowError, match="even"):
        mf.evaluate(L.add_position_encoding, np.zeros((1, 2, 3), "float32"), device=device)


def test_variable_used_twice(device):
    assert value_and_grads(lambda x: x * x + x, f32([3]), device=device)[1].tolist() == [7]


def test_only_the_wanted_gradient_is_made(device):
    with mf.Program() as program:
        x, vec = mf.data("x", [-1, 2]), mf.data("vec", [2])
        (d_vec,) = mf.gradients([L.mv(x, vec)], [vec])
    assert list(d_vec.producer.outputs) == ["Vec@GRAD"]
    assert mf.Executor(device).run(program, {"x": [[1, 2], [3, 4]], "vec": [0, 0]}, [d_vec])[0].tolist() == [
        4,
        6,
    ]


@pytest.mark.parametrize("optimizer", [mf.optimizer.SGD, mf.optimizer.Adagrad])
@pytest.mark.parametrize("bad", [3, -1, 2**40])
def test_id_out_of_range_changes_nothing(bad, optimizer, device):
    with mf.Program(seed=0) as program:
        rows = L.embedding(mf.data("ids", [-1], "int64"), [3, 2], name="table")
        optimizer(0.1).minimize(L.mean(rows + mf.parameter("bias", [2])))
    executor = mf.Executor(device)
    executor.run(program, {"ids": [0]})
    before = {name: value.tolist() for name, value in executor.scope.items()}
    with pytest.raises(IndexError, match=rf"lookup_table.*test_edge_cases.py.*id {bad} .* 3 rows"):
        executor.run(program, {"ids": [1, bad]})
    assert {name: value.tolist() for name, value in executor.scope.items()} == before
    executor.run(program, {"ids": [1]})
    assert executor.scope["table"].tolist() != before["table"]


@pytest.mark.parametrize("size", [1, 50_000])
def test_results_are_never_overwritten(size, device):
    with mf.Program() as program:
        doubled = 2 * mf.data("x", [-1])
    executor = mf.Executor(device)
    views = [executor.run(program, {"x": np.full(size, x)}, [doubled])[0].data[-1:] for x in range(5)]
    assert [float(view[0]) for view in views] == [0, 2, 4, 6, 8]


def test_fetched_parameter_is_a_copy(device):
    with mf.Program() as program:
        weight = mf.parameter("weight", [1], init=[1])
        mf.optimizer.SGD(0.25).minimize(L.mean(weight))
    executor = mf.Executor(device)
    assert [float(executor.run(program, {}, [weight])[0]) for _ in range(3)] == [1, 0.75, 0.5]


def test_long_embedding_sum_is_repeatable_and_accurate(device):
    table, ids = np.zeros((3, 16), "float32"), np.ones(30_000, "int64")
    seed = np.random.default_rng(0).random((30_000, 16), "float32")
    runs = [value_and_grads(L.lookup_table, table, ids, seed=seed, device=device)[1] for _ in range(2)]
    assert_array_equal(*runs)
    assert_allclose(runs[0][1], seed.sum(0, "float64"), rtol=1e-6)


def test_evaluation_does_not_train(device):
    with mf.Program(seed=0) as program:
        loss = L.mean(L.fc(mf.data("x", [-1, 2]), 1, name="fc"))
        mf.optimizer.SGD(0.1).minimize(loss)
    executor, test, feed = mf.Executor(device), program.clone(for_test=True), {"x": [[1, 2]]}
    with pytest.raises(mf.MiniflowError, match=r"fc\.[wb]"):
        executor.run(test, feed, [loss])
    executor.run(program, feed)
    weights = executor.scope["fc.w"].tolist()
    assert float(executor.run(test, feed, [loss])[0]) == float(executor.run(test, feed, [loss])[0])
    assert executor.scope["fc.w"].tolist() == weights


def test_maker_that_returns_too_little():
    @mf.op
    def lopsided(x: mf.Variable, y: mf.Variable) -> mf.Variable:
        return x.like()

    lopsided.grad_maker(lambda g: {"X": g.grad()})
    try:
        with mf.Program() as program, pytest.raises(mf.MiniflowError, match=r"lopsided.*slot Y"):
            x, y = mf.data("x", [1]), mf.data("y", [1])
            mf.gradients([lopsided(x, y)], [x, y])
        assert len(program.operations) == 1
    finally:
        mf.registry.remove_op("lopsided")
