"""What a GPU's run costs the host, and the uploads and loops that its tape does without Python."""

from functools import partial

import numpy as np
import pytest
import training_steps
from emulator.counting import counted
from support import ragged

import miniflow as mf
from miniflow import jit
from miniflow import layers as L

MODELS = {
    "ranker": partial(training_steps.ranker, 4),
    "transformer": partial(training_steps.transformer, lengths=(2, 3, 1)),
    "lstm": partial(training_steps.lstm, 3),
}


@pytest.mark.cuda_emulated
@pytest.mark.parametrize("model", MODELS)
def test_a_training_step_waits_once_and_calls_little_python(model, emulated):
    (program, loss, feed), executor = MODELS[model](), mf.Executor("cuda")
    batches = [
        {name: mf.LoDTensor(value)[picked] for name, value in feed.items()} for picked in ([0], [2], [1])
    ]
    for batch in feed, *batches[:2]:
        executor.run(program, batch, [loss])
    cost = counted(partial(executor.run, program, batches[2], [loss]))
    assert (cost.waits, cost.copies, cost.library_calls) == (1, 2, 0)
    assert cost.python_calls < 30


@pytest.mark.cuda_emulated
def test_python_does_not_drive_the_steps_of_a_loop(emulated):
    with mf.Program() as program:
        x = mf.data("x", [-1, 1], lod_level=1)
        totals = L.scan(lambda total, row: (total + row,) * 2, L.fill_constant([1, 1], 0), x)[1]
    run = partial(mf.Executor("cuda", fuse=False).run, program, fetch_list=[totals])
    short, long = ({"x": ragged([[[1]] * length, [[2]]])} for length in (2, 9))
    for feed in long, short:
        assert run(feed)[0].data.get().ravel().tolist() == [*range(1, len(feed["x"].data)), 2]
    many, few = (counted(partial(run, feed)) for feed in (long, short))
    assert few.launches < many.launches
    assert (few.python_calls, few.waits) == (many.python_calls, many.waits)


@pytest.mark.cuda_emulated
def test_offsets_are_sent_again_only_if_they_have_changed(emulated):
    with mf.Program() as program:
        sums = L.sequence_pool(mf.data("x", [-1], lod_level=1), "sum")
    executor, ones, results = mf.Executor("cuda"), emulated.ones(3, "float32"), []
    for lengths, copies in ([1, 2], 2), ([1, 2], 0), ([2, 1], 1), ([2, 1, 0], 1), ([2, 1], 0):
        feed = {"x": mf.LoDTensor.from_lengths(ones, [lengths])}
        cost = counted(lambda feed=feed: results.extend(executor.run(program, feed, [sums])))
        assert (cost.copies, results[-1].tolist()) == (copies, lengths)  # the first also clears the status
        assert copies or not cost.waits


@pytest.mark.cuda_emulated
def test_a_size_from_a_host_feed_reads_nothing_back(emulated):
    with mf.Program() as program:
        rows = L.sequence_unpad(mf.data("x", [-1, 2]), mf.data("lengths", [-1], "int64"))
    feed = {"x": np.array([[1, 2], [3, 4]], "float32"), "lengths": np.array([1, 2])}
    run = partial(mf.Executor("cuda").run, program, feed, [rows])
    assert run()[0].tolist() == [[[1]], [[3], [4]]]
    assert counted(run).copies == 1


def test_feeds_may_come_from_either_side_in_any_size(cuda):
    """A plain kernel and a body both read the second feed, wherever the first has pushed it."""
    import cupy

    @mf.op
    def negated(x: mf.Variable) -> mf.Variable:
        return x.like()

    @mf.kernel(negated, "cuda", "float32")
    def negate(ctx):
        ctx.output("Out").data[...] = -ctx.input("X").data

    try:
        with mf.Program() as program:
            x, y = mf.data("x", [-1]), mf.data("y", [-1])
            fetches = [2 * x, negated(y), 2 * y]
        executor, runs = mf.Executor(cuda), []
        for size, xp, yp in (
            (3, np, np),
            (0, np, np),
            (70, cupy, np),
            (999, np, cupy),
            (5, cupy, cupy),
            (9, np, np),
        ):
            feed = {"x": xp.arange(size, dtype="float32"), "y": yp.arange(size // 2, dtype="float32")}
            runs.append((size, executor.run(program, feed, fetches)))
    finally:
        mf.registry.remove_op("negated")
    for size, results in runs:
        expected = 2 * np.arange(size), -np.arange(size // 2), 2 * np.arange(size // 2)
        assert [result.tolist() for result in results] == [each.tolist() for each in expected]


def test_a_failure_that_was_never_read_does_not_spoil_the_next_run(cuda):
    interrupts = [KeyboardInterrupt]

    def interrupt(_):
        if interrupts:
            raise interrupts.pop()

    @mf.op
    def interrupted(x: mf.Variable) -> mf.Variable:
        return x.like()

    @jit.kernel(interrupted)
    def declare(ctx):
        ctx.call(interrupt, ctx.input("X"), writes=[], harmless=True)
        ctx.alias("Out", ctx.input("X"))

    try:
        with mf.Program() as program:
            out = interrupted(L.lookup_table(mf.data("table", [-1, 1]), mf.data("ids", [-1], "int64")))
        run = partial(mf.Executor(cuda).run, program, fetch_list=[out])
        with pytest.raises(KeyboardInterrupt):
            run({"table": [[1], [2]], "ids": [5]})
        assert run({"table": [[3], [4]], "ids": [1]})[0].tolist() == [[4]]
    finally:
        mf.registry.remove_op("interrupted")
