"""The interpreter gives the CPU's results, prints, and names the line of each bad access."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ranker, ranker_batch, throwaway_op

import miniflow as mf
from miniflow import jit
from miniflow.jit import In, InOut, Out, SharedOut, lanes, local

X = mf.LoDTensor.from_lengths(np.arange(12, dtype="float32").reshape(4, 3), [[1, 0, 3]])


def run(declare, x=X, device="interpreter"):
    with throwaway_op(declare) as op:
        return np.asarray(mf.evaluate(op, x, device=device))


def test_it_trains_as_the_cpu_does():
    (program, loss), rng = ranker(optimizer=mf.optimizer.Adam), np.random.default_rng(0)
    executors = mf.Executor(), mf.Executor("interpreter")
    for size in 3, 9, 2:
        feed = ranker_batch(rng, size)
        assert_allclose(*(executor.run(program, feed, [loss])[0] for executor in executors), rtol=1e-4)
    assert "watch.begin_item(" in executors[1].explain(program, [loss], "code")


@jit.per_element
def integers(n):
    return (n * n + (n << 62) ^ -n) + n // -3 + n % 7 + abs(n) + int(n * 1e30) // 2


@jit.per_element
def reals(x):
    return min(1 / x, 2.0) + max(math.sqrt(abs(x)), x**-1.5) + math.floor(x) + math.erf(x) + (x + 1e8 - 1e8)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (integers, np.array([0, 1, -1, 5, -8, 2**62, -(2**63), 2**63 - 1])),
        (integers, np.array([0, 1, -1, 2**31 - 1], "int32")),
        (reals, np.array([0, -0.0, 1, 3.5, -2, np.inf, np.nan], "float32")),
    ],
)
def test_numbers_wrap_and_round_as_on_the_cpu(body, x):
    got, expected = (run(lambda x, out: body(x, out=out), x, device) for device in ("interpreter", "cpu"))
    assert_allclose(got, expected, 1e-6) if x.dtype.kind == "f" else assert_array_equal(got, expected)


@jit.per_sequence
def talks(x: In, out: Out):
    print("sequence", jit.sequence(), (len(x), "{rows}"), x[:2, 1:], sep=": ")
    for i in lanes(x.size):
        out[i] = x[i] / 10
        if i == 1:
            print(f"{out[i]} is {x[i]:.2f} tenths", x[i] > 2, end="!\n")


def test_a_body_prints(capsys):
    run(talks)
    assert capsys.readouterr().out.splitlines() == [
        "sequence: 0: (1, {rows}): [[1.0, 2.0]]",
        "0.1 is 1.00 tenths False!",
        "sequence: 1: (0, {rows}): []",
        "sequence: 2: (3, {rows}): [[4.0, 5.0], [7.0, 8.0]]",
        "0.4 is 4.00 tenths True!",
    ]


def test_print_does_nothing_elsewhere(device, capfd):
    assert_array_equal(run(talks, device=device), X.data / 10)
    assert not capfd.readouterr().out


@jit.per_row
def reads_too_far(x: In, out: Out):
    out[0] = x[jit.row()]


@jit.per_row
def adds_to_its_output(x: In, out: Out):
    out[1] += x[0]


@jit.per_sequence
def trusts_old_scratch(x: In, out: Out):
    spare = local(len(x) + 1)
    if jit.sequence() == 0:
        spare[0] = 1.0
    spare[len(x)] = spare[0]


@jit.per_block
def multiplies_scratch(x: In, out: Out):
    jit.dot(x, local(3, 3), out)


@jit.per_row
def rows_race(x: In, out: SharedOut):
    out[jit.row() // 2] = x[0]


@jit.per_sequence
def reads_another_sequence(x: In, out: SharedOut):
    out[jit.sequence()] = out[0] if jit.sequence() else 0.0


@jit.per_block
def blocks_race(x: In, out: SharedOut):
    jit.dot(x.T, x, out[:3])


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        (reads_too_far, 2, "index 3 is out of bounds for size 3"),
        (adds_to_its_output, 2, "element 1 of `out` is read, but is unwritten"),
        (trusts_old_scratch, 5, "element 0 of a `local` is read, but is unwritten"),
        (multiplies_scratch, 2, "element 0 of a `local` is read, but is unwritten"),
        (rows_race, 2, r"row 1 writes element 0 of `out`, which row 0 writes at .*py:\d+, in rows_race"),
        (reads_another_sequence, 2, "sequence 1 reads element 0 of `out`, which sequence 0 writes"),
        (blocks_race, 2, "the block from row 2 writes element 0 of `out`, which the block from row 0 writes"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_bad_access_is_named(body, line, message):
    with pytest.raises(
        mf.MiniflowError, match=f"throwaway.*py:{body.first_line + line}, in {body.name}: {message}"
    ):
        run(body)


@jit.per_row
def folds(x: In, out: Out):
    for j in lanes(len(x)):
        out[j] = 0.0
    for j in lanes(len(x)):
        out[j // 2] += x[j]


def test_lanes_collide_only_if_they_are_not_run_in_order(monkeypatch):
    assert run(folds)[1].tolist() == [7, 5, 0]
    monkeypatch.setattr("miniflow.jit.statements.may_collide", lambda *_: False)
    with pytest.raises(
        mf.MiniflowError, match="in folds: lane 1 reads element 0 of `out`, which lane 0 writes"
    ):
        run(folds)


@jit.per_row
def writes_first(x: In, out: Out):
    out[0] = x[0]


def test_what_one_op_left_unwritten_is_found_by_the_next_on_every_run():
    with throwaway_op(writes_first) as op, mf.Program() as program:
        out = mf.layers.exp(op(mf.data("x", [-1, -1])))
        executor = mf.Executor("interpreter")
        assert executor.run(program, {"x": np.zeros((9, 1))}, [out])[0].tolist() == [[1]] * 9
        with pytest.raises(
            mf.MiniflowError, match=r"exp .*py:\d+, in \w+: element 1 of `x` is read, but is un"
        ):
            executor.run(program, {"x": np.zeros((2, 2))}, [out])


@jit.per_row
def updates_then_fails(w: InOut):
    w[0] += 1.0
    w[jit.row()] += 1.0


def test_a_fault_in_an_update_leaves_the_state_alone():
    with mf.Program() as program:
        mf.optimizer.SGD(1.0).minimize(mf.layers.mean(mf.parameter("w", [3, 2], init=0.0)))
    key, executor = ("sgd", "cpu", "float32"), mf.Executor("interpreter", library="faulty")
    jit.kernel("sgd", "float32", "cpu", "faulty")(lambda ctx: updates_then_fails(ctx.output("ParamOut")))
    try:
        with pytest.raises(IndexError, match="index 2 is out of bounds"):
            executor.run(program, {})
    finally:
        del mf.registry._kernels[key]["faulty"]
    assert not np.asarray(executor.scope["w"]).any()
