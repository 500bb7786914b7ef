"""The dense ops and losses at their edges: ties, NaN, masks, overflow, empty input and bad arguments."""

from functools import partial
from itertools import combinations, permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ragged, value_and_grads

import miniflow as mf
from miniflow import layers as L

INF, NAN = np.inf, np.nan
f32 = partial(np.array, dtype=np.float32)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def with_any_sizes(function, x, device):
    """A function's value and the gradient of half its squares' sum, with every size left to the run."""
    with mf.Program() as program:
        variable = mf.data("x", [-1] * x.ndim)
        out = function(variable)
        fetches = [out, *mf.gradients([out], [variable], [out])]
    return [*map(np.asarray, mf.Executor(device, check_bounds=True).run(program, {"x": x}, fetches))]


@pytest.mark.parametrize(
    ("function", "values", "slopes"),
    [
        (L.relu, [0, 0, 0, 1e30, INF], [0, 0, 0, 1, 1]),
        (L.tanh, [-1, -1, 0, 1, 1], [0, 0, 1, 0, 0]),
        (L.sigmoid, [0, 0, 0.5, 1, 1], [0, 0, 0.25, 0, 0]),
        (L.exp, [0, 0, 1, INF, INF], [0, 0, 1, INF, INF]),
        (L.gelu, [0, 0, 0, 1e30, INF], [0, 0, 0.5, 1, 1]),
        (partial(L.gelu, approximate=True), [0, 0, 0, 1e30, INF], [0, 0, 0.5, 1, 1]),
        (partial(L.clip, min=0, max=2), [0, 0, 0, 2, 2], [0, 0, 1, 0, 0]),
    ],
)
def test_activations_saturate_and_keep_nan(function, values, slopes, device):
    out, grad = value_and_grads(function, f32([-INF, -1e30, 0, 1e30, INF, NAN]), device=device)
    assert_allclose(out, [*values, NAN], rtol=1e-6)
    assert_allclose(grad[:-1], slopes, rtol=1e-6)


def test_log_and_sqrt_at_the_edge_of_their_domain(device):
    assert_array_equal(mf.evaluate(L.log, f32([0, -1, INF]), device=device), [-INF, NAN, INF])
    assert_array_equal(mf.evaluate(L.sqrt, f32([0, -1, INF]), device=device), [0, NAN, INF])


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_huge_masked_and_nan_rows(axis, device):
    x = f32([[1000, 1001], [-1000, -999], [-INF, -INF], [0, -INF], [NAN, 0]])
    turn = (lambda a: a) if axis else np.transpose
    seed = turn(normal(5, 2))
    out, grad = map(turn, value_and_grads(partial(L.softmax, axis=axis), turn(x), seed=seed, device=device))
    assert_allclose(out, [[0.268941, 0.731059]] * 2 + [[0, 0], [1, 0], [NAN, NAN]], rtol=1e-5)
    assert_array_equal(grad[2:4], 0)


def test_softmax_has_no_floor(device):
    assert_allclose(mf.evaluate(L.softmax, f32([[0, -80]]), device=device), [[1, np.exp(-80)]], rtol=1e-5)


def test_cross_entropy_has_no_ceiling(device):
    logits, labels = f32([[0, -200], [1e30, -1e30], [10_000, 10_001]]), [1, 1, 1]
    loss, grad = value_and_grads(L.softmax_with_cross_entropy, logits, labels, device=device)
    assert_allclose(loss, [200, 2e30, 0.313262], rtol=1e-5)
    assert_allclose(grad, [[1, -1], [1, -1], [0.268941, -0.268941]], rtol=1e-5)


def test_cross_entropy_with_masked_classes(device):
    logits = f32([[0, -INF, 0], [0, -INF, 0], [-INF] * 3, [NAN] * 3])
    loss, grad = value_and_grads(L.softmax_with_cross_entropy, logits, [0, 1, 2, -100], device=device)
    assert_allclose(loss, [np.log(2), INF, INF, 0], rtol=1e-6)
    assert_array_equal(grad, [[-0.5, 0, 0.5], [0.5, -1, 0.5], [0, 0, -1], [0, 0, 0]])
    soft = partial(L.softmax_with_cross_entropy, soft_label=True)
    loss, grad, _ = value_and_grads(soft, logits[:1], f32([[0.5, 0, 0.5]]), device=device)
    assert_allclose(loss, [[np.log(2)]], rtol=1e-6)
    assert_array_equal(grad, 0)


@pytest.mark.parametrize("bad", [3, -1, 2**40])
def test_a_bad_label_is_named_and_trains_nothing(bad, device):
    with mf.Program(seed=0) as program:
        logits = L.fc(mf.data("x", [-1, 2]), 3, name="fc")
        loss = L.mean(L.softmax_with_cross_entropy(logits, mf.data("label", [-1, 1], "int64")))
        mf.optimizer.Adam().minimize(loss)
    executor = mf.Executor(device)
    executor.run(program, {"x": normal(2, 2), "label": [[0], [2]]}, [loss])
    before = {p.name: np.asarray(executor.scope[p.name]) for p in program.parameters}
    with pytest.raises(
        IndexError, match=rf"softmax_with_cross_entropy.*test_dense_ops.*label {bad} .* 3 classes"
    ):
        executor.run(program, {"x": normal(2, 2), "label": [[0], [bad]]}, [loss])
    for name, value in before.items():
        assert_array_equal(executor.scope[name], value)


def test_cross_entropy_compares_lods_and_keeps_the_labels_rank(device):
    logits = ragged([[[0, 0]], [[0, 0], [0, 0]]])
    loss = mf.evaluate(L.softmax_with_cross_entropy, logits, ragged([[0], [1, 0]], "int32"), device=device)
    assert (loss.shape, loss.lod[0].tolist()) == ((3,), [0, 1, 3])
    with pytest.raises(mf.MiniflowError, match="LoD"):
        mf.evaluate(L.softmax_with_cross_entropy, logits, ragged([[0, 1], [0]], "int64"), device=device)


def test_sigmoid_cross_entropy_does_not_overflow(device):
    x, label = f32([100, 100, -100, INF, -INF, NAN]), f32([0, 1, 1, 1, 0, -100])
    loss, grad, _ = value_and_grads(L.sigmoid_cross_entropy_with_logits, x, label, device=device)
    assert_allclose(loss, [100, 0, 100, 0, 0, 0], atol=1e-30)
    assert_allclose(grad, [1, 0, -1, 0, 0, 0], atol=1e-30)


def test_normalizing_by_no_labels_gives_zeros(device):
    function = partial(L.sigmoid_cross_entropy_with_logits, normalize=True)
    assert_array_equal(value_and_grads(function, f32([1, 2]), f32([-100, -100]), device=device), 0)


def test_margin_rank_loss_at_its_kink_and_for_masked_scores(device):
    label, x1, x2 = f32([1, 1, 1, -1]), f32([1, 0, NAN, 0]), f32([0, -INF, 0, 0])
    loss, _, d_x1, d_x2 = value_and_grads(partial(L.margin_rank_loss, margin=1), label, x1, x2, device=device)
    assert_array_equal([loss, d_x1, d_x2], [[0, 0, NAN, 1], [0, 0, 0, 1], [0, 0, 0, -1]])


@pytest.mark.parametrize("axis", [0, 1])
def test_the_first_maximum_or_nan_wins(axis, device):
    x = f32([[7, 7, 1], [NAN, 1, NAN], [1, NAN, INF], [-INF] * 3, [-5, -2, -2]])
    turn = (lambda a: a) if axis else np.transpose
    out, grad = value_and_grads(partial(L.reduce_max, dim=axis), turn(x), device=device)
    assert_array_equal(out, [7, NAN, NAN, -INF, -2])
    assert_array_equal(turn(grad), np.eye(3)[[0, 0, 1, 0, 1]])
    assert_array_equal(mf.evaluate(partial(L.argmax, axis=axis), turn(x), device=device), [0, 0, 1, 0, 1])


@pytest.mark.parametrize("dim", [axes for count in (1, 2, 3) for axes in combinations(range(3), count)])
def test_reductions_over_any_axes(dim, device):
    x = normal(3, 70, 5).round()  # many ties
    total, spread = with_any_sizes(partial(L.reduce_sum, dim=dim, keep_dim=True), x, device)
    assert_array_equal(total, x.sum(dim, keepdims=True))
    assert_array_equal(spread, np.broadcast_to(total, x.shape))
    top, routed = with_any_sizes(partial(L.reduce_max, dim=dim), x, device)
    assert_array_equal(top, x.max(dim))
    assert_array_equal(routed.sum(dim), top)
    assert_array_equal(routed[routed != 0], x[routed != 0])


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_reductions_over_an_empty_axis(dim, device):
    x = np.ones([0 if axis == dim else 2 for axis in range(3)], np.float32)
    assert_array_equal(with_any_sizes(partial(L.reduce_sum, dim=dim), x, device)[0], np.zeros((2, 2)))
    assert_array_equal(with_any_sizes(partial(L.reduce_mean, dim=dim), x, device)[0], np.full((2, 2), NAN))
    with pytest.raises(mf.MiniflowError, match=r"reduce_max.*empty"):
        with_any_sizes(partial(L.reduce_max, dim=dim), x, device)


@pytest.mark.parametrize("shape", [(300_000,), (300_000, 2), (2, 300_000), (2, 300_000, 2)])
def test_long_sums_do_not_drift(shape):
    mean = mf.evaluate(partial(L.reduce_mean, dim=shape.index(300_000)), np.full(shape, 0.1, np.float32))
    assert_allclose(mean, 0.1, rtol=2e-6)


def test_extremes_of_long_columns(device):
    x = normal(1700, 3)
    x[[600, 1100], 0], x[[1650, 1699], 1] = 9, NAN  # in different pieces, and in the last
    out, d_x = value_and_grads(lambda x: x.max(0), x, device=device)
    assert_array_equal(out, x.max(0))
    assert_array_equal(d_x, np.arange(1700)[:, None] == x.argmax(0))


@pytest.mark.parametrize(("step", "width"), [(2, 64), (3, 111)])
def test_strided_columns_of_wide_rows(step, width, device):
    x, expected = normal(5, width), np.zeros((5, width), "float32")
    first, last = np.s_[:, ::step], np.s_[:, step - 1 :: step]
    expected[first], expected[last] = x[last], x[first]
    out, d_x = value_and_grads(lambda x: x[first] * x[last], x, device=device)
    assert_array_equal(out, x[first] * x[last])
    assert_array_equal(d_x, expected)


def test_every_transpose(device):
    x = normal(2, 3, 4, 19)
    for perm in permutations(range(4)):
        out, back = with_any_sizes(partial(L.transpose, perm=perm), x, device)
        assert_array_equal(out, x.transpose(perm))
        assert_array_equal(back, x)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slices_follow_python(axis, device):
    x = normal(4, 5, 3)
    for start, end in (1, 3), (-2, 2**63 - 1), (-99, -1), (3, 1), (99, 100):
        part = (slice(None),) * axis + (slice(start, end),)
        out, back = with_any_sizes(partial(L.slice, axes=[axis], starts=[start], ends=[end]), x, device)
        assert_array_equal(out, x[part], strict=True)
        assert_array_equal(back[part], x[part])
        assert np.count_nonzero(back) == out.size


def test_cast_to_integers_truncates_and_saturates(device):
    x = f32([-1.9, 1.9, 3e9, -INF, NAN])
    assert mf.evaluate(partial(L.cast, dtype=np.int32), x, device=device).tolist() == [
        -1,
        1,
        2**31 - 1,
        -(2**31),
        0,
    ]
    assert mf.evaluate(partial(L.cast, dtype="int64"), x, device=device).tolist() == [-1, 1, 3e9, -(2**63), 0]
    assert mf.evaluate(partial(L.cast, dtype="bool"), f32([0, 0.1, NAN]), device=device).tolist() == [0, 1, 1]


def test_stop_gradient(device):
    assert_array_equal(value_and_grads(lambda x: x * L.stop_gradient(x), f32([3]), device=device), [[9], [3]])


def test_layer_norm_of_constant_offset_and_huge_rows(device):
    x = f32([[1e4 + 0.1] * 3, [1e6, 1e6 + 1, 1e6 + 2], [1e20, 2e20, 3e20], [-3e38, 0, 3e38]])
    out, grad = value_and_grads(L.layer_norm, x, seed=normal(4, 3), device=device)
    assert_allclose(out, [[0, 0, 0]] + [[-(1.5**0.5), 0, 1.5**0.5]] * 3, atol=2e-5)
    assert np.isfinite(grad).all()


def test_layer_norm_owns_or_takes_its_scale_and_bias(device):
    with mf.Program() as program:
        x = mf.data("x", [-1, -1, 2])
        owned = L.layer_norm(x, begin_norm_axis=-1, name="norm")
        given = L.layer_norm(x, mf.data("scale", [2]), False, 2)
    assert {p.name: p.shape for p in program.parameters} == {"norm.scale": (2,), "norm.bias": (2,)}
    results = mf.Executor(device).run(program, {"x": [[[0, 8]]], "scale": [2, 3]}, [owned, given])
    assert_allclose([*map(np.ravel, results)], [[-1, 1], [-2, 3]], rtol=1e-5)


def test_the_lod_survives_dense_ops(device):
    def model(x):
        hidden = L.dropout(L.layer_norm(L.fc(x, 4, "gelu")), 0.5)
        columns = L.transpose(L.reshape(L.softmax(hidden), [-1, 2, 2]), [0, 2, 1])
        scores = L.reduce_max(L.slice(L.cast(columns, "float64"), [1], [0], [1]), [1, 2])
        return L.sequence_softmax(0 * L.stop_gradient(scores))

    assert mf.evaluate(model, ragged([[[1, 2]], [], [[3, 4], [5, 6]]]), device=device).tolist() == [
        [1],
        [],
        [0.5, 0.5],
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, ids: L.relu(ids), "float32"),
        (lambda x, ids: L.clip(x, 2, 1), "min <= max"),
        (lambda x, ids: L.clip(x, NAN), "min <= max"),
        (lambda x, ids: L.softmax(x, 2), "no axis 2"),
        (lambda x, ids: L.reduce_sum(x, [1, -1]), "twice"),
        (lambda x, ids: L.reduce_sum(x, []), "pass None"),
        (lambda x, ids: L.transpose(x, [0]), "every axis"),
        (lambda x, ids: L.slice(x, [0, 1], [0], [1]), "for each axis"),
        (lambda x, ids: L.cast(x, "float16"), "dtype"),
        (lambda x, ids: L.dropout(x, 1.5), "dropout_prob"),
        (lambda x, ids: L.layer_norm(x, begin_norm_axis=0), "must be fixed"),
        (lambda x, ids: L.layer_norm(x, mf.data("scale", [4])), "agree"),
        (lambda x, ids: L.softmax_with_cross_entropy(x, x), "soft_label=True"),
        (lambda x, ids: L.softmax_with_cross_entropy(x, L.cast(x, "int64")), "one label for each"),
        (lambda x, ids: L.sigmoid_cross_entropy_with_logits(x, L.cast(ids, "float32")), "must agree"),
    ],
)
def test_bad_arguments_are_refused_when_the_graph_is_built(build, message):
    with mf.Program(), pytest.raises(mf.MiniflowError, match=message):
        build(mf.data("x", [-1, 3]), mf.data("ids", [-1], "int64"))
