"""Matrix products: `dot` in a user's kernel, and the kernels that are built on it."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import run_python, value_and_grads

import miniflow as mf
from miniflow import jit
from miniflow import layers as L
from miniflow.jit import In, Out, Shared, Sum, dot


def whole_numbers(*shapes, dtype="float32"):
    """Their products are exact, in whatever order they are summed."""
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype(dtype) for shape in shapes]


def launched(body, x, y, shape):
    """What `body(x, y, out)` gives, where `shape` maps the variables for x and y to the sizes of out."""

    @mf.op
    def user_product(x: mf.Variable, y: mf.Variable) -> mf.Variable:
        return x.like(shape(x, y))

    try:
        jit.kernel(user_product)(lambda ctx: body(ctx.input("X"), ctx.input("Y"), ctx.output("Out")))
        with mf.Program() as program:
            out = user_product(*(mf.data(n, [-1, a.shape[1]], a.dtype) for n, a in {"x": x, "y": y}.items()))
        return np.asarray(mf.Executor().run(program, {"x": x, "y": y}, [out])[0])
    finally:
        mf.registry.remove_op("user_product")


@jit.per_block
def in_pieces(x: In, y: Shared, out: Out):
    dot(x[:, :5], y[:5, :20], out[:, :20])
    dot(x[:, 5:], y[5:17, :20], out[:, :20], add=True)
    dot(x, y[3:16, 2:19].T, out[:, 20:])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rows", [0, 1, 37, 700])
def test_dot_takes_slices_and_transposes_and_adds(rows, dtype):
    x, y = whole_numbers((rows, 17), (18, 33), dtype=dtype)
    expected = np.hstack([x @ y[:17, :20], x @ y[3:16, 2:19].T])
    assert_array_equal(launched(in_pieces, x, y, lambda x, y: [x.rows, 33]), expected, strict=True)


@jit.per_block
def outer_products(x: In, y: In, total: Sum):
    dot(x.T, y, total)


@pytest.mark.parametrize("rows", [0, 1, 3001])
def test_dot_onto_a_sum_adds_every_block(rows):
    x, y = whole_numbers((rows, 17), (rows, 33))
    assert_array_equal(launched(outer_products, x, y, lambda x, y: [17, 33]), x.T @ y)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(0, 17, 33), (1, 1, 1), (37, 17, 33), (0, 600, 700), (5, 600, 700), (401, 600, 700)],
)
def test_fc_and_its_gradients(rows, depth, columns):
    x, w, b, d_out = whole_numbers((rows, depth), (depth, columns), columns, (rows, columns))
    with mf.Program() as program:
        given = mf.data("x", [-1, depth])
        out = L.fc(given, columns, name="fc", init=w, bias=mf.parameter("b", [columns], init=b))
        inputs = [given, program.var("fc.w"), program.var("b")]
        grads = mf.gradients([out], inputs, [mf.data("d_out", [-1, columns])])
    results = mf.Executor().run(program, {"x": x, "d_out": d_out}, [out, *grads])
    for result, expected in zip(results, [x @ w + b, d_out @ w.T, x.T @ d_out, d_out.sum(0)], strict=True):
        assert_array_equal(np.asarray(result), expected, strict=True)


def test_a_large_product_of_two_feeds_and_its_gradients():
    x, y, d_out = whole_numbers((401, 600), (600, 700), (401, 700))
    results = value_and_grads(lambda x, y: x @ y, x, y, seed=d_out)
    for result, expected in zip(results, [x @ y, d_out @ y.T, x.T @ d_out], strict=True):
        assert_array_equal(result, expected)


def test_the_number_of_threads_changes_no_bit():
    code = """
        import hashlib
        import numpy as np
        import miniflow as mf
        from miniflow.backends.cpu import pool

        digest = hashlib.sha256()
        for rows, depth, columns in (3001, 17, 33), (401, 600, 700):
            with mf.Program(seed=0) as program:
                x = mf.data("x", [-1, depth])
                out = mf.layers.fc(x, columns, name="fc")
                grads = mf.gradients([out], [x, program.var("fc.w"), program.var("fc.b")], [out])
            feed = {"x": np.random.default_rng(0).standard_normal((rows, depth), "float32")}
            for result in mf.Executor().run(program, feed, [out, *grads]):
                digest.update(np.asarray(result).tobytes())
        print(pool.threads(), digest.hexdigest())
    """
    one, two = (run_python(code, MINIFLOW_NUM_THREADS=threads).split() for threads in "12")
    assert (one[0], two[0]) == ("1", "2") and one[1] == two[1]


def dense(w):
    with mf.Program() as program:
        out = L.fc(mf.data("x", [-1, len(w)]), w.shape[1], name="fc", init=w, bias=False)
    return program, out


@pytest.mark.parametrize("shape", [(17, 33), (600, 700)])
def test_weights_are_packed_only_when_they_have_changed(shape):
    x, w = whole_numbers((8, shape[0]), shape)
    (program, out), executor = dense(w), mf.Executor()
    executor.run(program, {"x": x}, [out])
    (live,) = executor.scope.bind(program, [program.var("fc.w")], executor.device)
    live[...] = 0  # the scope cannot know of this, so only packing again would show it
    assert_array_equal(executor.run(program, {"x": x}, [out])[0], x @ w)


@pytest.mark.parametrize("shape", [(17, 33), (600, 700)])
def test_the_next_run_sees_changed_weights(shape):
    x, w = whole_numbers((8, shape[0]), shape)
    (program, out), (training, trained), executor = dense(w), dense(w), mf.Executor()
    with training:
        mf.optimizer.SGD(1.0).minimize(L.mean(trained) * (len(x) * shape[1]))

    def assert_uses(weights):
        for rows in 1, 8, 8:  # a single row reads the weights unpacked
            assert_allclose(executor.run(program, {"x": x[:rows]}, [out])[0], x[:rows] @ weights, atol=0.01)

    assert_uses(w)
    executor.scope["fc.w"] = w = w + 1
    assert_uses(w)
    for trainer in executor, executor, mf.Executor(scope=executor.scope):
        trainer.run(training, {"x": x})
        assert_uses(w := w - x.sum(0)[:, None])
    executor.scope = mf.Scope()
    executor.scope["fc.w"] = -w
    assert_uses(-w)


@pytest.mark.parametrize("shape", [(384, 400), (601, 250), (2100, 70)])
def test_packed_weights_of_any_depth_meet_any_number_of_rows(shape):
    x, w = whole_numbers((400, shape[0]), shape)
    (program, out), executor = dense(w), mf.Executor()
    for rows in 3, 4, 7, 10, 12, 15, 50, 400:
        assert_allclose(executor.run(program, {"x": x[:rows]}, [out])[0], x[:rows] @ w, atol=0.01)


def sparse(array, density):
    return array * (np.random.default_rng(1).random(array.shape) < density)


@jit.per_row
def whole_product(x: Shared, y: Shared, out: jit.SharedOut, transposed: bool):
    if jit.row() == 0:
        dot(x.T if transposed else x, y, out)
        dot(x.T if transposed else x, y, out, add=True)


@pytest.fixture(scope="module")
def twice_the_product():
    """Of any shapes, with one compilation."""

    @mf.op
    def twice(x: mf.Variable, y: mf.Variable, *, transposed: bool) -> mf.Variable:
        return x.like([x.dims[transposed], y.dims[1]])

    @jit.kernel(twice)
    def _(ctx):
        x, y = ctx.input("X"), ctx.input("Y")
        whole_product(x, y, ctx.output("Out"), ctx.attr("transposed"), over=y.rows)

    @functools.cache
    def built(dtype, transposed):
        with mf.Program() as program:
            out = twice(*(mf.data(name, [-1, -1], dtype) for name in "xy"), transposed=transposed)
        return program, out

    def run(x, y, transposed):
        program, out = built(x.dtype, transposed)
        return np.asarray(executor.run(program, {"x": x.T if transposed else x, "y": y}, out)[0])

    executor = mf.Executor()
    yield run
    mf.registry.remove_op("twice")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dot_at_any_shape_and_share_of_zeros(twice_the_product, dtype, transposed):
    rng = np.random.default_rng(0)
    for columns in [*range(1, 140), 257, 400]:
        rows, depth = rng.choice([1, 5, 8, 50, 97, 600]), rng.choice([1, 15, 16, 17, 64, 65, 129, 300])
        x, y = whole_numbers((rows, depth), (depth, columns), dtype=dtype)
        for density in 0, 0.05, 0.4, 1:
            given = sparse(x, density)
            assert_array_equal(twice_the_product(given, y, transposed), 2 * given @ y)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("flaw", [np.nan, np.inf])
def test_zero_times_a_flaw_is_nan_although_zeros_are_skipped(twice_the_product, flaw, transposed):
    x, y = whole_numbers((100, 128), (128, 150))
    x = sparse(x, 0.05)
    x[7, 3] = y[63, 149] = y[100, 2] = flaw
    with np.errstate(invalid="ignore"):
        expected = 2 * (x[:, :, None] * y).sum(1)
    assert_array_equal(twice_the_product(x, y, transposed), expected)


@pytest.mark.parametrize("rows", [0, 3, 500])
def test_gradients_through_relu(rows):
    x, w, d_out = whole_numbers((rows, 37), (37, 70), (rows, 70))
    with mf.Program() as program:
        given = mf.data("x", [-1, 37])
        out = L.fc(given, 70, "relu", name="fc", init=w, bias=False)
        grads = mf.gradients([out], [given, program.var("fc.w")], [mf.data("d_out", [-1, 70])])
    d_x, d_w = mf.Executor().run(program, {"x": x, "d_out": d_out}, grads)
    assert_array_equal(d_x, d_out * (x @ w > 0) @ w.T)
    assert_array_equal(d_w, x.T @ (d_out * (x @ w > 0)))


def test_the_tiles_of_avx512_on_any_processor():
    code = """
        import dataclasses
        import numpy as np
        import miniflow as mf
        from miniflow.backends.cpu import target

        wide = dataclasses.replace(target.target(), tile_bytes=256)
        target._find = lambda: wide
        target.target.cache_clear()
        with mf.Program() as program:
            out = mf.data("x", [-1, -1]) @ mf.data("y", [-1, -1])
        executor, rng, wrong = mf.Executor(), np.random.default_rng(0), 0
        for columns in range(2, 300):
            rows, depth = rng.choice([1, 5, 50, 97]), rng.choice([3, 16, 65, 300])
            x, y = rng.integers(-4, 5, (rows, depth)), rng.integers(-4, 5, (depth, columns))
            for given in x, x * (rng.random(x.shape) < 0.05):
                wrong += np.any(executor.run(program, {"x": given, "y": y}, out)[0].data != given @ y)
        print(target.target().tile_bytes, wrong)
    """
    assert run_python(code).split() == ["256", "0"]
