"""The array functions at their edges, and what becomes of a LoD."""

import pickle

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from support import ragged, value_and_grads

import miniflow as mf
from miniflow import layers as L


def floats(*values):
    return np.array(values, "float32")


def assert_as_numpy(function, *values, device="cpu", rtol=1e-6):
    """The function takes `layers` or NumPy, and returns a list."""
    with np.errstate(all="ignore"):
        wanted = function(np, *values)
    for got, want in zip(
        mf.evaluate(lambda *v: function(L, *v), *values, device=device), wanted, strict=True
    ):
        assert_allclose(np.asarray(got), want, rtol, strict=True)


def test_special_values_are_numpys(device):
    def everything(xp, x, y):
        pairs = [x // y, x % y, x**y, xp.maximum(x, y), xp.minimum(x, y), xp.where(x < y, x, 2)]
        return [*pairs, x**2, x**-1, x**0, x**0.5, abs(x), xp.sign(x), xp.floor(x), xp.isnan(x)]

    x = floats(nan, inf, -inf, 0, 1, -1, 0.1, -2.5, 7, 1e30)
    assert_as_numpy(everything, x, x[:, None], device=device)


def test_integers_are_exact(device):
    def everything(xp, x, y):
        table = x[:, None] + 0 * y
        return [x[:, None] // y, x[:, None] % y, 3 ** abs(y), table.min(0), table.max(), xp.minimum(x, 2**62)]

    x, y = np.array([-(2**63), 2**62 + 1, 2**63 - 1, -7]), np.array([-1, 2, -39])
    with np.errstate(all="ignore"):
        wanted = everything(np, x, y)
    for got, want in zip(mf.evaluate(lambda *v: everything(L, *v), x, y, device=device), wanted, strict=True):
        assert_array_equal(np.asarray(got), want, strict=True)


def test_a_constant_keeps_its_digits_and_gives_way_to_a_float_variable():
    def products(x, y):
        tenth = mf.constant([0.1])
        return (
            tenth,
            x * tenth,
            tenth * y,
            np.array([0.1]) * x,
            L.where(y > 0, 0.1, y),
            x / (x > 0)[None].sum(0),
        )

    results = mf.evaluate(products, floats(1), np.ones(1))
    assert [(r.dtype.itemsize, r.data.item() == 0.1) for r in results] == [
        *[(4, False), (4, False), (8, True), (4, False), (8, True), (4, False)]
    ]


def test_a_constant_has_a_gradient_in_any_dtype():
    def slope(x):
        return mf.gradients(x * (tenth := mf.constant([0.1])), tenth)[0]

    assert mf.evaluate(slope, np.array([3.0])).tolist() == [3]


@pytest.mark.parametrize(
    ("function", "x", "value", "gradient"),
    [
        (lambda x: L.maximum(x[0], x[1]) + L.minimum(x[0], x[1]), [7, 7], 14, [2, 0]),
        (lambda x: x.min(), [1, 1, 7], 1, [1, 0, 0]),
        (lambda x: L.topk(x, 1)[0], [7, 7, 1], [7], [1, 0, 0]),
        (lambda x: abs(x) + x**0 + x**2, [0, -2], [1, 7], [0, -5]),
        (lambda x: x[0] ** x[1], [0, 2], 0, [0, 0]),
        (lambda x: x[0] ** x[1], [0, 0], 1, [0, 0]),
        (lambda x: x[0] ** x[1], [1e-30, 2], 0, [2e-30, 0]),
        (lambda x: L.where(x > 0, x, inf), [-1, 2], [inf, 2], [0, 1]),
        (L.softplus, [-1000, 0, 1000], [0, np.log(2), 1000], [0, 0.5, 1]),
        (L.silu, [-inf, -1000, 0, 1000, inf], [0, 0, 0, 1000, inf], [0, 0, 0.5, 1, 1]),
        (L.elu, [-1000, 0, 1000], [-1, 0, 1000], [0, 1, 1]),
        (L.leaky_relu, [-100, 0, 2], [-1, 0, 2], [0.01, 0.01, 1]),
        (lambda x: L.prelu(x[None])[0], [-4, 0, 2], [-1, 0, 2], [0.25, 0.25, 1]),
        (lambda x: L.log_softmax(x)[0], [1000, 1001], -1.3132617, [0.7310586, -0.7310586]),
        (L.log_softmax, [-inf, -inf], [-inf, -inf], [1, 1]),
        (L.logsumexp, [-1000, -999], -998.68674, [0.2689414, 0.7310586]),
        (L.logsumexp, [-inf, -inf], -inf, [0, 0]),
        (L.logsumexp, [0, -inf], 0, [1, 0]),
        (L.l2_normalize, [0, 0], [0, 0], [0, 0]),
        *((L.l2_normalize, [3 * k, 4 * k], [0.6, 0.8], [0.032 / k, -0.024 / k]) for k in (1e-30, 1e-5, 1e20)),
        (lambda x: L.rms_norm(x, False), [1e30, -1e30], [1, -1], [1e-30, 1e-30]),
    ],
)
def test_values_and_gradients_at_the_edges(function, x, value, gradient):
    got = value_and_grads(function, floats(*x))
    assert_allclose(got[0], value, 1e-6)
    assert_allclose(got[1], gradient, 1e-5)


def test_nan_is_the_greatest_and_the_least():
    x = floats([nan, 1], [1, nan])
    least, position, top = mf.evaluate(lambda x: (x.min(1), L.argmin(x), L.topk(x, 1)[1]), x)
    assert np.isnan(least.data).all() and position.tolist() == [0, 1] and top.tolist() == [[0], [1]]


def test_a_long_running_sum_does_not_drift():
    assert_allclose(mf.evaluate(L.cumsum, np.full(10**6, 0.1, "float32")).data[-1], 1e5, 1e-7)


def test_splitting_and_stacking_are_numpys():
    def everything(xp, x):
        parts = xp.split(x, 2, -1)
        return [*xp.split(x, [1, -1, 9]), *(xp.stack(parts, axis) for axis in (0, 1, -1)), x[:, [3, -4]]]

    assert_as_numpy(everything, np.arange(12, dtype="float32").reshape(3, 4))


ROWS = ragged([[[1, 2]], [], [[3, 4], [6, 5]]])


def test_a_lod_stays_with_the_rows():
    def everything(x):
        picked = L.take_along_axis(x, L.argmin(x)[:, None]), mf.constant([7, 8])[L.argmin(x)]
        return x[:, 1:], x[..., -1], x[:, None], x.reshape(-1, 2, 1), x.max(1), L.stack([x, x], 1), *picked

    assert all(result.lod[0].tolist() == [0, 1, 1, 3] for result in mf.evaluate(everything, ROWS))
    assert not any(result.lod for result in mf.evaluate(lambda x: (x.T, L.drop_lod(x)[1:]), ROWS))


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x, key=key: x[key] for key in (0, np.s_[1:], np.s_[::-1], None, np.s_[:2, 0])),
        lambda x: x.reshape(-1),
        lambda x: L.softmax(x[:, 0]),
        lambda x: L.log_softmax(x[:, 0]),
        lambda x: L.topk(x[:, 0], 1),
        lambda x: L.cumsum(x, 0),
        lambda x: L.l2_normalize(x, 0),
        lambda x: L.split(x, [1]),
        lambda x: L.stack([x, x]),
        lambda x: L.take_along_axis(x, np.zeros((1, 2), int), 0),
        lambda x: x[:, L.argmax(x)],
    ],
)
def test_losing_a_lod_is_refused_unless_it_is_meant(function):
    with mf.Program():
        x = mf.data("x", [-1, 2], lod_level=1)
        with pytest.raises(mf.MiniflowError, match=r"L\.drop_lod"):
            function(x)
        function(L.drop_lod(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x > 0], "L.where or L.sequence_filter"),
        (lambda x: x[0.5], "expected an integer"),
        (lambda x: x[: x[0, 0]], "expected an integer"),
        (lambda x: x[[0], [0]], "take_along_axis"),
        (lambda x: x[:, None][0, :, [0]], "two steps"),
        (lambda x: x + [1, 2], "mf.constant"),  # noqa: RUF005
        (lambda x: L.where(x, 1, 0), "expected bool"),
        (lambda x: L.split(x, 3, 1), "3 parts"),
        (lambda x: L.stack([x, x[0]]), "must agree"),
        (lambda x: L.topk(x, 3), "top 3"),
        (lambda x: L.scatter_add(x, [0], np.ones((2, 2))), "does not broadcast"),
        (lambda x: L.assign(x, 1), "only a parameter"),
        (lambda x: L.assign(mf.parameter("p", [2], "int64"), x[0]), "all the same"),
        (lambda x: L.fc(x, 2, act=lambda y: None), "returns a variable"),
        (lambda x: L.rotary_encoding(x[None, :, :1]), "even width"),
    ],
)
def test_a_mistake_is_named(function, message):
    with mf.Program(), pytest.raises(mf.MiniflowError, match=message):
        function(mf.data("x", [-1, 2]))


@pytest.mark.parametrize(
    "function",
    [
        lambda table, ids: table[ids],
        lambda table, ids: table[None][:, ids],
        lambda table, ids: L.take_along_axis(table, ids),
        lambda table, ids: L.scatter_add(table, ids, 1),
        lambda table, ids: L.one_hot(ids, 3) * table,
    ],
)
def test_an_id_out_of_range_changes_nothing(function):
    with mf.Program() as program:
        out = function(table := mf.parameter("table", [3], init=1), mf.data("ids", [-1], "int64"))
        L.assign(table, table + out.sum())
    executor = mf.Executor()
    for id in 3, -1:
        with pytest.raises(IndexError, match=f" {id} is outside"):
            executor.run(program, {"ids": [0, id]})
    assert executor.scope["table"].tolist() == [1, 1, 1]


def test_slices_of_a_row_are_not_stored():
    with mf.Program() as program:
        x = L.tanh(mf.data("x", [-1, 4, 32], lod_level=1))
        gate, value = L.split(x[:, ::2], 2, -1)
        out = L.stack([L.sigmoid(gate) * value, value], 1)[:, -1, :, 1:].sum((1, 2))
    (wave,) = [
        line for line in mf.Executor().explain(program, out, "gather_waves").splitlines() if "routine" in line
    ]
    assert "getitem" not in wave and "concat" not in wave and wave.count(",") == 1, wave


def test_programs_list_clone_pickle_save_and_load(tmp_path):
    with mf.Program(seed=0) as program:
        x = mf.data("x", [-1, 2], lod_level=1)
        table = mf.constant([[0.1, -inf]] * 40)[:3, 0] * np.array([2**60, 1, 0]) ** 0
        hidden = L.batch_norm(L.stack(L.split(x[:, None, ::-1], 2, 2), 1).reshape(-1, 2)) + L.normal_like(x)
        loss = (L.where(hidden > 0, hidden**2, table[1]) % 3).mean().named("loss")
        mf.optimizer.SGD(0.1).minimize(loss)
    assert max(map(len, repr(program).splitlines())) < 300
    executor = mf.Executor(fuse=False)
    executor.run(program, {"x": ROWS})
    mf.save(tmp_path / "model", program, executor.scope)
    copies = [mf.load(tmp_path / "model")[0], pickle.loads(pickle.dumps(program)), program.clone()]
    wanted = float(executor.run(program, {"x": ROWS}, [loss])[0])
    for copy in copies:
        scope = mf.load(tmp_path / "model")[1]
        assert float(mf.Executor(scope=scope, fuse=False).run(copy, {"x": ROWS}, ["loss"])[0]) == wanted


def test_act_may_be_a_function_and_a_table_frozen():
    with mf.Program() as program:
        rows = L.embedding(mf.data("ids", [-1], "int64"), [3, 2], name="table", init=1, trainable=False)
        out = L.fc(rows, 1, act=lambda y: -y, name="fc", init=1)
        trained = [parameter.name for parameter, _ in mf.append_backward(out.sum())]
    assert trained == ["fc.w", "fc.b"] and mf.Executor().run(program, {"ids": [0]}, [out])[0].tolist() == [
        [-2]
    ]


@pytest.mark.parametrize("rows", [-1, 3])
def test_a_reshape_to_the_first_size_keeps_the_rows(rows):
    with mf.Program() as program:
        x = mf.data("x", [rows, 2, 1], lod_level=1)
        flat = x.reshape(x.shape[0], -1)
    (got,) = mf.Executor().run(program, {"x": [[[[1], [2]]], [], [[[3], [4]], [[5], [6]]]]}, [flat])
    assert flat.shape == (rows, 2) and got.tolist() == [[[1, 2]], [], [[3, 4], [5, 6]]]


def test_numpy_functions_refuse_a_variable():
    with mf.Program():
        x = mf.data("x", [2, 2])
        assert np.shape(x) == (2, 2) and np.ndim(x) == 2
        for call in np.sum, np.transpose, lambda x: np.dot(x, x), lambda x: np.stack([x, x]):
            with pytest.raises(mf.MiniflowError, match="needs values"):
                call(x)


def test_the_side_not_taken_has_no_gradient_at_a_pole(device):
    def guarded(x):
        return L.where(x > 0, L.log(x) + L.sqrt(x) + 1 / x + x**-0.5 + x**0.25 + L.exp(200 - 200 * x), 0)

    _, d_x = value_and_grads(guarded, floats(0, -1, 1), device=device)
    assert_allclose(d_x, [0, 0, -199.75], rtol=1e-6)


def test_half_powers_of_special_values_are_numpys(device):
    assert_as_numpy(lambda _, x: [x**0.5, x**-0.5], floats(-inf, -4, -0.0, 0, 4, inf, nan), device=device)
