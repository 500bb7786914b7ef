"""Loops as parts of programs: how they are compiled, run, shown, saved and shared among ranks."""

import hashlib
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from mpi_jobs import succeeds
from numpy.testing import assert_allclose, assert_array_equal
from support import run_python

import miniflow as mf
from miniflow import distributed
from miniflow import layers as L

H = 16


def model(attends=False, optimizer=None, dropout=0.0):
    """A recurrent model. Returns its program, its loss, and its states."""
    with mf.Program(seed=0) as program:
        x, source = (mf.data(name, [-1, H], lod_level=1) for name in ("x", "source"))

        def step(h, x):
            total = L.fc(x, H, name="in") + L.fc(L.dropout(h, dropout) if dropout else h, H, name="recurrent")
            if attends:
                weights = L.sequence_softmax(L.fc(source * L.sequence_expand_as(h, source), 1, name="score"))
                total += L.sequence_pool(source * weights, "sum")
            return (h := L.tanh(L.clip(total, -np.inf, 9.0))), h

        _, states = L.scan(step, mf.parameter("start", [1, H]), x)
        loss = L.mean(states.named("states") * x).named("loss")
        (optimizer or mf.optimizer.SGD(0.1)).minimize(loss)
    return program, loss, states


def batch(lengths, source_length=3):
    rng = np.random.default_rng(0)
    return {
        name: mf.LoDTensor.from_lengths(rng.normal(size=(sum(each), H)).astype("float32"), [each])
        for name, each in (("x", list(lengths)), ("source", [source_length] * len(lengths)))
    }


def test_only_what_the_next_state_needs_stays_in_the_loop():
    program, loss, _ = model()
    forward, backward = (op.attrs["step"] for op in program.operations if op.type == "scan")
    assert [statement.type for statement in forward.statements].count("matmul") == 1
    grouped = mf.Executor().explain(program, loss, "mark_private")
    assert grouped.count("for each block of:") == 2 and "repeat" not in grouped
    loops = [part.split("\ngroup")[1] for part in grouped.split("for each block of:")[1:]]
    assert [loop.count("launch multiply_rows") for loop in loops] == [1, 1]
    assert not any("sum_outer_products" in loop or "pack_panel" in loop for loop in loops)
    assert "matmul_grad" in {statement.type for statement in backward.statements}


def test_an_input_that_the_step_ignores_gets_no_gradient():
    with mf.Program():
        start, unused = mf.parameter("start", [1, H]), mf.parameter("unused", [H])
        last, _ = L.scan(lambda h, _: (L.tanh(h), None), start, mf.data("x", [-1, H], lod_level=1) * unused)
        assert [parameter.name for parameter, _ in mf.append_backward(L.mean(last))] == ["start"]


def test_a_step_saves_the_result_of_tanh_and_not_its_argument():
    with mf.Program() as program:
        x = mf.data("x", [-1, H], lod_level=1)
        last, _ = L.scan(lambda h, row: (L.tanh(h + row) * 2, row), L.fill_constant([1, H], 0), x)
        (gradient,) = mf.gradients(last.sum(), x)
    listing = mf.Executor().explain(program, [gradient], "mark_private")
    assert "Saved.tanh" in listing and "Saved.elementwise_add" not in listing


def test_inference_keeps_no_rows_for_backward():
    program, _, states = model()
    assert mf.Executor().explain(program.prune(states), states, "mark_private").count("launch put_row") == 1


@pytest.mark.parametrize("attends", [False, True])
def test_no_step_returns_to_python(attends):
    program, loss, _ = model(attends)
    executor, counts = mf.Executor(), []
    for feed in batch([5, 2, 1]), batch([500, 2, 1]):
        calls = []
        for _ in range(3):
            executor.run(program, feed, [loss])
        sys.setprofile(lambda *event, calls=calls: calls.append(event))
        executor.run(program, feed, [loss])
        sys.setprofile(None)
        counts.append(len(calls))
    assert counts[0] == counts[1]


def digest():
    feed, digest = batch(np.random.default_rng(0).integers(0, 30, 300), 20), hashlib.sha256()
    for attends in False, True:
        program, loss, states = model(attends)
        executor = mf.Executor()
        for _ in range(2):
            digest.update(executor.run(program, feed, [loss, states])[1].data.tobytes())
    return digest.hexdigest()


def in_new_process(code, **environment):
    return run_python(f"import runpy; globals().update(runpy.run_path({__file__!r}))\n{code}", **environment)


def test_bits_do_not_depend_on_the_threads():
    assert in_new_process("print(digest())", MINIFLOW_NUM_THREADS="3") == digest()


def test_a_hundred_thousand_steps_take_memory_linear_in_the_rows():
    """Keeping each step's attention would take 640 MB for every ragged value."""
    program, loss, _ = model(attends=True)
    executor, feed = mf.Executor(), batch([100_000], 100)
    executor.run(program, batch([2]), [loss])
    tracemalloc.start()
    losses = [float(executor.run(program, feed, [loss])[0]) for _ in range(2)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert losses[1] < losses[0]
    assert feed["x"].data.nbytes < peak < 12 * feed["x"].data.nbytes


def test_a_saved_or_pickled_program_goes_on_alike(tmp_path):
    program, _, _ = model(attends=True, dropout=0.25)
    executor, feed = mf.Executor(), batch([3, 0, 4])
    executor.run(program, feed)
    mf.save(tmp_path / "model", program, executor.scope)
    loaded, scope = mf.load(tmp_path / "model")
    others = [(loaded, scope), (pickle.loads(pickle.dumps(program)), mf.load(tmp_path / "model")[1])]
    for _ in range(2):
        (expected,) = executor.run(program, feed, ["states"])
        for other, scope in others:
            assert_array_equal(mf.Executor(scope=scope).run(other, feed, ["states"])[0].data, expected.data)
    assert repr(loaded).count("step(") == 2


def test_a_loaded_loop_can_be_differentiated(tmp_path):
    program, loss, _ = model(attends=True)
    executor, feed = mf.Executor(), batch([3, 0, 4])
    executor.run(program, feed)
    mf.save(tmp_path / "model", program.prune(loss), executor.scope)
    loaded, scope = mf.load(tmp_path / "model")
    (gradient,) = mf.Executor(scope=scope).run(
        loaded, feed, mf.gradients(loaded.var("loss"), loaded.var("start"))
    )
    assert_allclose(gradient.data, executor.run(program, feed, ["start@GRAD"])[0].data, 1e-5, 1e-8)


def test_it_is_listed_drawn_and_profiled():
    program, loss, _ = model()
    assert "    step(state, x, " in repr(program) and "      tanh = tanh(X=clip)" in repr(program)
    assert "Saved.tanh" in repr(program) and "Saved" not in repr(program.clone(for_test=True))
    assert "| tanh |" in program.to_dot()
    with mf.profile() as report:
        mf.Executor().run(program, batch([3, 0, 4]), [loss])
    assert any("scan" in row.name and "tanh_grad" in row.name for row in report.rows)


def test_a_failure_in_a_step_names_its_line_and_changes_nothing(device):
    with mf.Program() as program:
        table, moves = mf.parameter("table", [5, 2]), mf.data("moves", [-1], "int64", lod_level=1)

        def step(state, move):
            return (state[0] + move, state[1] + L.lookup_table(table, state[0] + move) * state[1]), None

        (_, product), _ = L.scan(step, (L.fill_constant([1], 0, "int64"), L.fill_constant([1, 2], 1)), moves)
        mf.optimizer.SGD(0.1).minimize(L.mean(product))
    executor = mf.Executor(device)
    executor.run(program, {"moves": [[1, 1], [2]]})
    before = np.array(executor.scope["table"])
    with pytest.raises(mf.MiniflowError, match=r"lookup_table.*test_loops_in_programs.py.*id 6 is outside"):
        executor.run(program, {"moves": [[1], [2, 2, 2, -2]]})
    assert_array_equal(np.asarray(executor.scope["table"]), before)
    executor.run(program, {"moves": [[1, 1], [2]]})
    assert not np.array_equal(np.asarray(executor.scope["table"]), before)


def job_training():
    feed, trained = batch([3, 0, 4, 1, 2]), []
    share = {name: t.take(np.arange(5)[distributed.rank() :: 2]) for name, t in feed.items()}
    for optimizer, fed in (None, feed), (distributed.data_parallel(mf.optimizer.SGD(0.1)), share):
        program, _, _ = model(True, optimizer)
        (executor := mf.Executor()).run(program, fed)
        trained.append(np.concatenate([np.ravel(executor.scope[p.name]) for p in model(True)[0].parameters]))
    assert_allclose(*trained, 1e-5, 1e-7)


@pytest.mark.mpi
def test_ranks_train_as_one_process_does():
    succeeds(2, job_training)
