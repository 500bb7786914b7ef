"""How many launches a step takes, and the kernels that independent tasks share."""

from functools import partial

import numpy as np
import pytest
from emulator.counting import counted
from numpy.testing import assert_allclose, assert_array_equal
from support import throwaway_op
from training_steps import lstm, ranker, transformer

import miniflow as mf
from miniflow import jit
from miniflow import layers as L
from miniflow.compiler import sorting
from miniflow.jit import In, Out, lanes, local
from miniflow.jit.standard import copy


def cost_of_a_step(program, loss, feed):
    step = partial(mf.Executor("cuda").run, program, feed, [loss])
    for _ in range(2):
        step()
    return counted(step)


@pytest.mark.cuda_emulated
@pytest.mark.parametrize(("model", "most"), [(ranker, 25), (transformer, 90), (lstm, 30)])
def test_launches_of_a_training_step(model, most, emulated):
    cost = cost_of_a_step(*model())
    assert cost.launches <= most
    assert (cost.library_calls, cost.waits) == (0, 1)


def many_parameters(count):
    with mf.Program(seed=0) as program:
        parameters = [mf.parameter(f"p{i}", [1 + i % 2], init=mf.initializer.Normal()) for i in range(count)]
        optimizer = mf.optimizer.Adam(mf.optimizer.warmup(0.1, 4), clip_norm=1.0)
        optimizer.apply_gradients([(p, mf.data(f"g{i}", p.shape)) for i, p in enumerate(parameters)])
    rng = np.random.default_rng(0)
    feed = {f"g{i}": rng.normal(size=p.shape).astype("float32") for i, p in enumerate(parameters)}
    return program, optimizer.grad_norm, feed


def test_more_updates_than_one_kernel_has_parameters_for(cuda):
    program, norm, feed = many_parameters(90)
    executors = mf.Executor(cuda), mf.Executor()
    for _ in range(2):
        assert_allclose(*(float(executor.run(program, feed, [norm])[0]) for executor in executors), 1e-6)
    for parameter in program.parameters:
        assert_allclose(*(np.asarray(executor.scope[parameter.name]) for executor in executors), 1e-5, 1e-7)


@pytest.mark.cuda_emulated
def test_launches_hardly_grow_with_the_parameters(emulated):
    assert cost_of_a_step(*many_parameters(90)).launches <= 16


@jit.per_row
def mirror(x: In, out: Out) -> None:
    row = local(len(x))
    for j in lanes(len(x)):
        row[j] = x[j]
    for j in lanes(len(x)):
        out[j] = row[len(x) - 1 - j]


def test_teams_of_every_size_share_a_kernel(cuda):
    """Some exchange values in shared memory, and one has no rows."""
    rng, shapes = (
        np.random.default_rng(0),
        [(70, 3), (37, 32), (0, 32), (9, 256), (3, 512), (2, 1024), (2, 2000)],
    )
    feed = {f"x{i}": rng.normal(size=shape).astype("float32") for i, shape in enumerate(shapes)}
    with throwaway_op(mirror) as op:
        with mf.Program() as program:
            mirrored = [op(mf.data(name, [-1, x.shape[1]])) for name, x in feed.items()]
            sums = [L.reduce_sum(mf.data(f"y{name}", [-1, x.shape[1]]), 1) for name, x in feed.items()]
        executor, fetches = mf.Executor(cuda), [*mirrored, *sums]
        assert executor.explain(program, fetches, "code").count("__global__") == 1
        assert executor.explain(program, fetches, "loops").count("def ") >= len(fetches)
        results = executor.run(program, feed | {f"y{name}": x for name, x in feed.items()}, fetches)
    for x, backwards, total in zip(feed.values(), results, results[len(feed) :], strict=False):
        assert_array_equal(backwards, x[:, ::-1])
        assert_allclose(np.ravel(total), x.sum(1), atol=1e-4)


@pytest.mark.parametrize("bad", ["a", "b"])
def test_a_shared_kernel_blames_the_op_that_failed(bad, cuda):
    with mf.Program() as program:
        table = mf.parameter("table", [5, 16])
        rows = (
            L.lookup_table(table, mf.data("a", [-1], "int64")),
            L.gather(table, mf.data("b", [-1], "int64")),
        )
    with pytest.raises(mf.MiniflowError, match=f"^{'lookup_table' if bad == 'a' else 'gather'} .*id 7 "):
        mf.Executor(cuda).run(program, {"a": [1, 2], "b": [3]} | {bad: [0, 7]}, rows)


def test_the_merge_sort_takes_every_number_of_passes():
    """On the CPU, which can afford enough keys for the passes to merge more runs than they usually do."""
    most = sorting.FIRST_RUN * sorting.LEAST_FAN**sorting.MERGES
    with throwaway_op(lambda x, out: copy(sorting.sort_by_merging(x), out=out)) as op:
        with mf.Program() as program:
            ordered = op(mf.data("keys", [-1], "int64"))
        executor = mf.Executor()
        for count in (0, 1, 256, 257, 2048, 2049, 20_000, 140_000, most + 1):
            keys = np.random.default_rng(count).integers(1000, size=count) << 32 | np.arange(count)
            assert_array_equal(executor.run(program, {"keys": keys}, [ordered])[0], np.sort(keys))
