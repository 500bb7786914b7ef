"""Programs, scopes, backward and the executor."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import ragged, ranker, ranker_batch, run_python, throwaway_op, value_and_grads

import miniflow as mf
from miniflow import layers as L


def test_import_loads_no_compiler_or_optional_package():
    heavy = ("llvmlite", "cupy", "torch", "pyarrow", "mpi4py")
    assert run_python(f"import sys, miniflow; print([m for m in {heavy} if m in sys.modules])") == "[]"


def test_ranker_learns(device):
    program, loss = ranker()
    executor, feed = mf.Executor(device), ranker_batch(np.random.default_rng(0), 8)
    losses = [float(executor.run(program, feed, [loss])[0]) for _ in range(15)]
    assert losses[-1] < losses[0] / 2


def test_ranker_step_follows_finite_differences():
    program, loss = ranker(width=4, vocabulary=7, dtype="float64")
    rng = np.random.default_rng(0)
    executor, feed = mf.Executor(), ranker_batch(rng, 5, vocabulary=7)
    start = {p.name: rng.normal(size=p.shape) for p in program.parameters}
    direction = {name: rng.normal(size=value.shape) for name, value in start.items()}

    def loss_at(distance):
        executor.scope.update({name: start[name] + distance * direction[name] for name in start})
        return float(executor.run(program, feed, [loss])[0])

    slope = (loss_at(1e-6) - loss_at(-1e-6)) / 2e-6
    loss_at(0)
    moved = sum(((start[name] - executor.scope[name].data) * direction[name]).sum() for name in start)
    assert moved / 0.1 == pytest.approx(slope, rel=1e-6)


def test_operators_take_numbers_on_either_side(device):
    x = np.array([1, 2, 4], "float32")
    for f in (lambda v: (1 - v) * 2 + 3 / v, lambda v: -(np.float32(2) * v - 1) / 4 + (1 + v) - v * v):
        assert_allclose(mf.evaluate(f, x, device=device), f(x), rtol=1e-6)
    assert mf.evaluate(lambda ids: 2**40 - 3 * ids, [1, 2], device=device).tolist() == [2**40 - 3, 2**40 - 6]


def test_only_needed_feeds_are_asked_for():
    with mf.Program() as program:
        x, y = mf.data("x", [-1]), mf.data("y", [-1])
        double, total = (2 * x).named("double"), x + y
    executor = mf.Executor()
    assert executor.run(program, {"x": [1], "y": "ignored"}, ["double"])[0].tolist() == [2]
    assert program.var("double") is double
    with pytest.raises(mf.MiniflowError, match="needs the feed 'y'"):
        executor.run(program, {"x": [1]}, [total])
    with pytest.raises(mf.MiniflowError, match="no feed named 'X'; did you mean 'x'"):
        executor.run(program, {"X": [1]}, [double])
    with pytest.raises(mf.MiniflowError, match="axis 0 of 'x' is 1 and axis 0 of 'y' is 2"):
        executor.run(program, {"x": [1], "y": [1, 2]}, [total])
    assert executor.run(program, {"x": [1], "y": [2]}, [total, x, total])[2].tolist() == [3]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros((2, 2)), "expected lod_level 1, but got 0"),
        (ragged([[[1, 2, 3]]]), r"expected shape \[-1, 2\], but got \[1, 3\]"),
        ([[1, 2], [3, 4]], "feed a LoDTensor"),
        ([[["a", "b"]]], "real numbers"),
    ],
)
def test_bad_feeds(value, message):
    with mf.Program() as program:
        out = L.sequence_pool(mf.data("x", [-1, 2], lod_level=1))
    with pytest.raises(mf.MiniflowError, match=f"feed 'x'.*{message}"):
        mf.Executor().run(program, {"x": value}, [out])


def test_cos_sim_settles_a_one_row_y_at_run_time(device):
    with mf.Program() as program:
        x, y = mf.data("x", [-1, 3], "float64"), mf.data("y", [-1, 3], "float64")
        out = L.cos_sim(x, y)
        fetches = [out, *mf.gradients([out], [x, y])]
    executor, rng = mf.Executor(device), np.random.default_rng(0)
    for rows, y_rows in ((4, 4), (4, 1), (1, 1), (0, 1), (0, 0)):
        feed = {"x": rng.normal(size=(rows, 3)), "y": rng.normal(size=(y_rows, 3))}
        expected = value_and_grads(L.cos_sim, *feed.values())
        for got, want in zip(executor.run(program, feed, fetches), expected, strict=True):
            assert_allclose(got, want, atol=1e-12)
    with pytest.raises(mf.MiniflowError, match="one row or X's 4, but has 2"):
        executor.run(program, {"x": np.ones((4, 3)), "y": np.ones((2, 3))}, fetches)


def test_sizes_that_depend_on_data_flow_on(device):
    with mf.Program() as program:
        table = mf.parameter("table", [4, 1], init=[[1], [10], [100], [1000]])
        kept = L.sequence_erase(mf.data("ids", [-1], "int64", 1), [0, 2])
        pooled = L.sequence_pool(L.lookup_table(table, kept), "sum")
        (d_table,) = mf.gradients([pooled], [table])
    executor = mf.Executor(device)
    for ids, sums, counts in (
        ([[0, 1, 3], [2]], [1010, 0], [0, 1, 0, 1]),
        ([[3] * 50], [50_000], [0, 0, 0, 50]),
    ):
        results = executor.run(program, {"ids": ids}, [pooled, d_table])
        assert [np.ravel(result).tolist() for result in results] == [sums, counts]


def test_scope_shares_named_parameters_only():
    scope, outputs = mf.Scope(), []
    for _ in range(2):
        with mf.Program() as program:
            x = mf.data("x", [-1, 2])
            fetches = [L.fc(x, 1, name="shared"), L.fc(x, 1)]
        outputs.append(
            [float(out) for out in mf.Executor(scope=scope).run(program, {"x": [[1, 2]]}, fetches)]
        )
    assert outputs[0][0] == outputs[1][0] and outputs[0][1] != outputs[1][1]


def test_scope_copies_in_and_out():
    with mf.Program() as program:
        weight = mf.parameter("weight", [2])
    executor, value = mf.Executor(), np.array([1.0, 2.0])
    executor.scope["weight"] = value
    value[:] = executor.scope["weight"].data[:] = 0
    assert executor.run(program, {}, [weight])[0].tolist() == [1, 2]
    with pytest.raises(mf.MiniflowError, match=r"'weight'.*\[2\].*\[3\]"):
        executor.scope["weight"] = [1, 2, 3]
    executor.scope["weight"] = [3, 4]
    assert executor.run(program, {}, [weight])[0].tolist() == [3, 4]


def test_a_clone_follows_a_later_name():
    with mf.Program() as program:
        doubled = 2 * mf.data("x", [-1])
    clone = program.clone(for_test=True)
    assert doubled.named("doubled") is clone.var("doubled").original


def test_seed_settles_initial_values():
    def first_values(seed):
        with mf.Program(seed) as program:
            fetches = [mf.parameter(None, [3]), mf.parameter(None, [3])]
        return [value.tolist() for value in mf.Executor().run(program, {}, fetches)]

    assert first_values(1) == first_values(1) != first_values(2)
    assert first_values(1)[0] != first_values(1)[1]


def test_backward_names_and_chooses_parameters():
    with mf.Program() as program:
        a, b, frozen = mf.parameter("a", [1]), mf.parameter("b", [1]), mf.parameter("c", [1], trainable=False)
        mf.parameter("unused", [1])
        pairs = mf.append_backward(L.mean(L.add_n([a, b, frozen])))
    assert [(p.name, g.name) for p, g in pairs] == [("a", "a@GRAD"), ("b", "b@GRAD")]
    assert float(mf.Executor().run(program, {}, [mf.grad_var_name("b")])[0]) == 1


def test_sparse_and_dense_gradients_add(device):
    def function(table, ids):
        return L.mean(L.lookup_table(table, ids)) + L.mean(L.gather(table, ids)) + L.mean(table * table)

    _, d_table = value_and_grads(function, np.array([[1.0], [2.0]]), np.array([1, 1]), device=device)
    assert d_table.tolist() == [[1], [4]]


def test_replaced_kernel_is_used_by_the_next_run():
    with mf.Program() as program:
        out = L.mean(mf.data("x", [-1]))
    executor, key = mf.Executor(), ("mean", "cpu", "float32")
    original = mf.registry.find(key)
    assert float(executor.run(program, {"x": [1, 2, 6]}, [out])[0]) == 3

    def median(ctx):
        ctx.output("Out").data[...] = ctx.xp.median(ctx.input("X").data)

    with pytest.raises(mf.MiniflowError, match="replace=True"):
        mf.kernel(*key)(median)
    mf.kernel(*key, replace=True)(median)
    try:
        assert float(executor.run(program, {"x": [1, 2, 6]}, [out])[0]) == 2
    finally:
        mf.kernel(*key, replace=True)(original)


def test_plain_optimizer_kernel_that_fails_changes_nothing():
    key, calls = ("sgd", "cpu", "float32"), []
    original = mf.registry.find(key)

    @mf.kernel(*key, replace=True)
    def flaky(ctx):
        ctx.output("ParamOut").data[...] = ctx.input("Param").data - ctx.input("Grad").data
        calls.append(1 / (len(calls) - 3))

    try:
        with mf.Program() as program:
            mf.optimizer.SGD(1).minimize(
                L.mean(mf.parameter("a", [1], init=0) + mf.parameter("b", [1], init=0))
            )
        executor = mf.Executor()
        executor.run(program)
        with pytest.raises(mf.MiniflowError, match=r"sgd.*ZeroDivisionError"):
            executor.run(program)
        assert [float(value) for value in executor.scope.values()] == [-1, -1]
    finally:
        mf.kernel(*key, replace=True)(original)


@pytest.mark.parametrize("aside", ["neither", "first", "second", "check_nan"])
def test_two_updates_of_one_parameter_both_count(aside, device):
    with mf.Program() as program:
        weight = mf.parameter("weight", [1], init=0)
        for rate, name in ((1, "first"), (10, "second")):
            mf.optimizer.SGD(rate).minimize(L.mean(weight))
            program.operations[-1].outputs["ParamOut"].named(name)
    executor = mf.Executor(device, check_nan=aside == "check_nan")
    executor.run(program, {}, [aside] if program.find(aside) else [])
    assert float(executor.scope["weight"]) == -11


def test_two_optimizers_keep_their_own_state():
    with mf.Program() as program:
        weight = mf.parameter("weight", [1], init=0)
        for scale in (1, 10):
            mf.optimizer.Momentum(lambda step: step + 1, 0.5).minimize(L.mean(scale * weight))
    executor = mf.Executor()
    for _ in range(2):
        executor.run(program)
    assert float(executor.scope["weight"]) == -11 * (1 + 2 * 1.5)


def test_gradient_of_a_list_slots_gradient_is_refused():
    with mf.Program():
        x = mf.data("x", [2, 1])
        joined = L.concat([x, x], 1)
        first = mf.gradients([joined * joined], [x])
        with pytest.raises(mf.MiniflowError, match="gradients of gradients"):
            mf.gradients(first, [x])


def test_sparse_gradient_that_is_a_view_of_its_parameter(device):
    with mf.Program() as program:
        table = mf.parameter("table", [2, 1], init=[[1], [10]])
        picked = L.lookup_table(table, mf.data("ids", [2], "int64"))
        mf.optimizer.SGD(1).apply_gradients([(table, *mf.gradients([picked], [table], [table]))])
    executor = mf.Executor(device)
    executor.run(program, {"ids": [1, 0]})
    assert executor.scope["table"].tolist() == [[-9], [9]]


def test_only_training_runs_commit():
    with mf.Program() as program:
        loss = L.mean(mf.parameter("weight", [1]))
        mf.optimizer.SGD(1).minimize(loss)
    executor, test = mf.Executor(), program.clone(for_test=True)
    executor.run(program, {}, [loss])
    changes = executor.scope.changes
    for each in (program, test):
        executor.run(each, {}, [loss])
    with test:
        mf.optimizer.SGD(1).minimize(loss)
    with pytest.raises(mf.MiniflowError, match="for inference changes no state, but has sgd"):
        executor.run(test)
    assert executor.scope.changes == changes + 1


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda ctx: np.negative(ctx.input("X").data, out=ctx.optional("Out").data), None),
        (lambda ctx: -ctx.input("X").data, "returned its result"),
        (lambda ctx: ctx.input("X").data, "returned its result"),
        (lambda ctx: ctx.input("X").data.fill(0), "read-only"),
    ],
)
def test_plain_kernel_must_write_its_outputs_and_only_those(kernel, message):
    x = np.ones(2, "float32")
    with throwaway_op(None) as op:
        mf.kernel(op, "cpu", "float32", replace=True)(kernel)
        with pytest.raises(mf.MiniflowError, match=message) if message else contextlib.nullcontext():
            assert mf.evaluate(op, x).tolist() == [-1, -1]
    assert x.tolist() == [1, 1] and x.flags.writeable
