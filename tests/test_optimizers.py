"""Optimizers over several steps: sparse against dense, clipping, weight decay and schedules."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import miniflow as mf
from miniflow import layers as L
from miniflow import optimizer as O

START = np.random.default_rng(0).standard_normal((6, 19))
BATCHES = [[1, 4, 1], [0, 1], [], [2, 2, 2, 0]]  # rows 3 and 5 are never used
OPTIMIZERS = {
    "sgd": O.SGD,
    "momentum": O.Momentum,
    "nesterov": partial(O.Momentum, use_nesterov=True),
    "adagrad": O.Adagrad,
    "adam": O.Adam,
    "adamw": O.AdamW,
}
# Two differ from another optimizer only in an attribute, which check_op covers on the emulator.
NAMES = [
    pytest.param(name, marks=pytest.mark.slow_to_emulate) if name in ("nesterov", "adamw") else name
    for name in OPTIMIZERS
]


def lookup_program(optimizer, sparse=True, start=START):
    """The table is used twice, so its sparse gradient has two parts."""
    with mf.Program(seed=0) as program:
        table, ids = mf.parameter("table", start.shape, init=start), mf.data("ids", [-1], "int64")
        source = table if sparse else L.clip(table)
        first, second = L.lookup_table(source, ids), L.lookup_table(source, ids)
        optimizer.minimize(L.reduce_sum(first * first + second))
    return program


def tables(program, device, batches=BATCHES):
    """The table after each step."""
    executor, seen = mf.Executor(device, check_bounds=True), []
    for ids in batches:
        executor.run(program, {"ids": ids}, [])
        seen.append(np.asarray(executor.scope["table"]))
    return np.array(seen)


def one_weight(optimizer, init=0.0, dtype="float64"):
    """A program whose one parameter has a fed gradient."""
    with mf.Program() as program:
        weight = mf.parameter("w", np.shape(init), dtype, init)
        optimizer.minimize(L.reduce_sum(weight * mf.data("g", np.shape(init), dtype)))
    return program


def after(program, gradients, device):
    executor = mf.Executor(device)
    for gradient in gradients:
        executor.run(program, {"g": gradient}, [])
    return executor.scope


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "clip_norm": 3}], ids=["plain", "decay-clip"])
@pytest.mark.parametrize("name", NAMES)
def test_a_sparse_gradient_trains_like_a_dense_one(name, options, device):
    sparse, dense = (lookup_program(OPTIMIZERS[name](0.05, **options), sparse) for sparse in (True, False))
    assert_allclose(tables(sparse, device), tables(dense, device), rtol=1e-5, atol=1e-6)


def test_a_narrow_table_trains_like_a_wide_one(device):
    wide, narrow = (lookup_program(O.Adam(0.05), start=START[:, :width]) for width in (19, 3))
    assert_allclose(tables(narrow, device), tables(wide, device)[..., :3], rtol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_lazy_moves_only_the_rows_of_the_batch(name, device):
    lazy, eager = (OPTIMIZERS[name](0.05, weight_decay=0.1, clip_norm=3, lazy=lazy) for lazy in (True, False))
    seen = tables(lookup_program(lazy), device)
    moved = np.diff(seen, axis=0, prepend=[START.astype(np.float32)]).any(axis=2)
    assert [np.flatnonzero(rows).tolist() for rows in moved] == [sorted(set(ids)) for ids in BATCHES]
    assert_allclose(seen[0, [1, 4]], tables(lookup_program(eager), device)[0, [1, 4]], rtol=1e-6)


def test_adam_follows_its_formula_for_many_steps(device):
    gradients = np.random.default_rng(0).standard_normal((50, 3))
    weight, mean, squares = np.ones(3), 0, 0
    for step, gradient in enumerate(gradients, 1):
        mean, squares = 0.9 * mean + 0.1 * gradient, 0.999 * squares + 0.001 * gradient**2
        direction = mean / (1 - 0.9**step) / (np.sqrt(squares / (1 - 0.999**step)) + 1e-8)
        weight = weight * (1 - 0.1 * 0.01) - 0.1 * direction
    assert_allclose(after(one_weight(O.AdamW(0.1), np.ones(3)), gradients, device)["w"], weight, rtol=1e-10)


@pytest.mark.parametrize("optimizer", [O.Adam, O.Adagrad])
def test_a_zero_gradient_moves_nothing_however_small_epsilon_is(optimizer, device):
    assert float(after(one_weight(optimizer(0.1, epsilon=1e-60), 1.0, "float32"), [0], device)["w"]) == 1


def test_an_idle_moment_ends_at_zero(device):
    scope = after(one_weight(O.Momentum(0.1), dtype="float32"), [1e-37] + [0] * 30, device)
    assert float(scope["w@velocity"]) == 0


@pytest.mark.parametrize(("size", "step"), [(0, 0), (0.1, 0.1), (10, 0.4), (1e30, 0.4)])
def test_clipping_takes_all_gradients_together(size, step, device):
    optimizer = O.SGD(1, clip_norm=2)
    with mf.Program() as program:
        table, other = mf.parameter("table", [2, 1], init=0), mf.parameter("other", [], "float64", init=0)
        picked = L.reduce_sum(L.lookup_table(table, mf.data("ids", [-1], "int64")))
        optimizer.minimize(mf.data("size", [], "float64") * (L.cast(picked, "float64") + 4 * other))
    executor = mf.Executor(device)
    (norm,) = executor.run(program, {"ids": [1, 1, 1], "size": size}, [optimizer.grad_norm])
    assert_allclose(float(norm), 5 * size, rtol=1e-6)  # repeated ids add before they are squared
    assert_allclose(executor.scope["table"], [[0], [-3 * step]], rtol=1e-6)
    assert_allclose(executor.scope["other"], -4 * step, rtol=1e-6)


def test_weight_decay_is_not_clipped(device):
    program = one_weight(O.SGD(1, weight_decay=0.5, clip_norm=1), 100.0)
    assert_allclose(after(program, [7], device)["w"], 100 - 1 - 50)


@pytest.mark.parametrize(("shape", "dtype"), [([], "float32"), ([1], "float64")])
def test_a_fed_rate(shape, dtype, device):
    with mf.Program() as program:
        table = mf.parameter("table", [2, 1], init=0)
        loss = L.reduce_sum(L.lookup_table(table, mf.data("ids", [-1], "int64")))
        O.SGD(mf.data("rate", shape, dtype)).minimize(loss)
    executor = mf.Executor(device)
    for rate in 1, 0.5:
        executor.run(program, {"ids": [1], "rate": np.full(shape, rate)}, [])
    assert executor.scope["table"].tolist() == [[0], [-1.5]]
    assert float(executor.run(program.clone(for_test=True), {"ids": [1]}, [loss])[0]) == -1.5


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (O.linear_decay(5, 4, final=1), [5, 4, 3, 2, 1, 1]),
        (O.cosine_decay(5, 3, final=1), [5, 4, 2, 1, 1]),
        (O.exponential_decay(8, 2, 0.25), [8, 4, 2, 1]),
        (O.piecewise_decay([1, 3], [1, 1e-20, 0.5]), [1, 1e-20, 1e-20, 0.5, 0.5]),
        (O.warmup(4, 4), [1, 2, 3, 4, 4]),
        (O.warmup(O.linear_decay(2, 2), 2), [1, 2, 2, 1, 0]),
        (lambda step: 1 / (step + 1), [1, 1 / 2, 1 / 3]),
    ],
)
def test_schedules(schedule, rates, device):
    optimizer = O.SGD(schedule)
    program, executor = one_weight(optimizer), mf.Executor(device)
    assert_allclose(
        [float(executor.run(program, {"g": 1}, [optimizer.rate])[0]) for _ in rates], rates, rtol=1e-12
    )
    assert_allclose(executor.scope["w"], -sum(rates))
    assert executor.scope["w@step"].tolist() == len(rates)


def test_a_failed_step_and_an_evaluation_change_no_state(device):
    with mf.Program(seed=0) as program:
        loss = L.mean(L.dropout(L.embedding(mf.data("ids", [-1], "int64"), [3, 19])))
        O.AdamW(O.cosine_decay(0.1, 9), clip_norm=1).minimize(loss)
    executor = mf.Executor(device)
    executor.run(program, {"ids": [0, 2]}, [loss])
    before = {p.name: np.asarray(executor.scope[p.name]) for p in program.parameters}
    with pytest.raises(IndexError, match="id 3"):
        executor.run(program, {"ids": [0, 3]}, [loss])
    executor.run(program.clone(for_test=True), {"ids": [0, 2]}, [loss])
    for name, value in before.items():
        assert_array_equal(executor.scope[name], value)


def test_training_resumes_exactly_from_a_file(tmp_path, device):
    program = lookup_program(O.AdamW(O.warmup(O.cosine_decay(0.1, 3), 1), clip_norm=3))
    executor = mf.Executor(device)
    executor.run(program, {"ids": BATCHES[0]}, [])
    mf.save(tmp_path / "model", program, executor.scope)
    loaded, scope = mf.load(tmp_path / "model")
    resumed = mf.Executor(device, scope)
    for ids in BATCHES[1:]:
        resumed.run(loaded, {"ids": ids}, [])
    assert_array_equal(resumed.scope["table"], tables(program, device)[-1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: O.SGD(-1), "learning rate"),
        (lambda: O.Adam("0.1"), "learning rate"),
        (lambda: O.Adam(lambda step: None), "learning rate"),
        (lambda: O.Adam(beta1=1), "beta1"),
        (lambda: O.Adam(beta2=1 - 1e-10), "rounds to 1"),
        (lambda: O.Momentum(0.1, -0.5), "mu"),
        (lambda: O.SGD(0.1, weight_decay=-1), "weight_decay"),
        (lambda: O.SGD(0.1, clip_norm=0), "clip_norm"),
        (lambda: O.SGD(O.cosine_decay(0.1, 0)), "steps"),
        (lambda: O.SGD(O.exponential_decay(0.1, 5, 0)), "decay_rate"),
        (lambda: O.SGD(O.piecewise_decay([5, 2], [3, 2, 1])), "rising"),
    ],
)
def test_bad_settings_are_refused_and_leave_the_program_as_it_was(make, message):
    with mf.Program() as program:
        loss = L.mean(mf.parameter("w", [2]))
        with pytest.raises(mf.MiniflowError, match=message):
            make().minimize(loss)
    assert len(program.variables) == 2


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weight_decay_leaves_an_infinity(name, device):
    start = np.zeros((4, 2))
    start[3, 0] = -np.inf  # tag 1 is never followed by tag 0
    with mf.Program() as program:
        scores, tags = mf.data("scores", [-1, 2], lod_level=1), mf.data("tags", [-1], "int64", lod_level=1)
        loss = L.mean(L.linear_chain_crf(scores, mf.parameter("moves", [4, 2], init=start), tags))
        OPTIMIZERS[name](0.1, weight_decay=0.1).minimize(loss)
    executor, feed = mf.Executor(device), {"scores": [[[1, 0], [0, 1]]], "tags": [[0, 1]]}
    losses = [float(executor.run(program, feed, [loss])[0]) for _ in range(3)]
    moves = np.asarray(executor.scope["moves"])
    assert 0 < losses[2] < losses[0] and moves[3, 0] == -np.inf and np.isfinite(moves).sum() == 7


@pytest.mark.parametrize("name", ["sgd", "nesterov", "adagrad", "adamw"])
def test_accumulating_runs_take_the_steps_of_their_joined_batch(name):
    def optimizer(**more):
        return OPTIMIZERS[name](O.linear_decay(0.1, 4), weight_decay=0.1, clip_norm=9.0, **more)

    def program_of(optimizer, share):
        with mf.Program() as program:
            rows = L.lookup_table(
                mf.parameter("table", START.shape, init=START), mf.data("ids", [-1], "int64")
            )
            optimizer.minimize(share * L.reduce_sum(rows * rows))
        return program

    accumulated = tables(program_of(optimizer(accumulate=2), 1.0), "cpu")
    joined = tables(program_of(optimizer(), 0.5), "cpu", [BATCHES[0] + BATCHES[1], BATCHES[2] + BATCHES[3]])
    assert_allclose(accumulated[1::2], joined, atol=1e-6)
    assert_array_equal(accumulated[::2], [START.astype("float32"), accumulated[1]])


def test_accumulation_survives_a_failed_run_and_a_checkpoint(tmp_path, device):
    program = lookup_program(O.Adam(O.cosine_decay(0.1, 5), accumulate=3))
    executor = mf.Executor(device)
    executor.run(program, {"ids": BATCHES[0]})
    with pytest.raises(mf.MiniflowError, match="id 6"):
        executor.run(program, {"ids": [6]})
    mf.save(tmp_path / "model", program, executor.scope)
    loaded, scope = mf.load(tmp_path / "model")
    resumed = mf.Executor(device, scope=scope)
    for ids in BATCHES[1:]:
        resumed.run(loaded, {"ids": ids})
    assert_array_equal(np.asarray(resumed.scope["table"]), tables(program, device)[-1])
    assert [resumed.scope[f"table@{name}"].tolist() for name in ("step", "runs")] == [1, 4]


def test_another_count_of_runs_starts_its_own_mean():
    executor = mf.Executor()
    executor.run(one_weight(O.SGD(1.0, accumulate=3)), {"g": np.inf})
    program = one_weight(optimizer := O.SGD(1.0, accumulate=2))
    assert [executor.run(program, {"g": g}, [optimizer.due])[0].tolist() for g in (1, 3)] == [False, True]
    assert float(executor.scope["w"]) == -2


def test_accumulation_refuses_what_it_would_get_wrong():
    class Unaware(O.Optimizer):
        def update(self, param, grad, rate):
            L.assign(param, param - rate * grad)

    with pytest.raises(mf.MiniflowError, match=r"when=self\.due"):
        one_weight(Unaware(0.1, accumulate=2))
    with pytest.raises(mf.MiniflowError, match="lazy"):
        O.Adam(lazy=True, accumulate=2)
    with pytest.raises(mf.MiniflowError, match="from 1 up"):
        O.Adam(accumulate=0)
