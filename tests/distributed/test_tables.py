"""Sharded tables in real MPI jobs: training, evaluating, saving and failing."""

import os
import pickle
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import emulator
import numpy as np
import pytest
from mpi_jobs import launch, shard, succeeds
from safetensors.numpy import load_file
from support import FULL, ranker, ranker_batch

import miniflow as mf
from miniflow import distributed, optimizer
from miniflow import layers as L
from miniflow.core.errors import InvalidError, NotFoundError, OutOfRangeError


def sharding(make, tables=("table",)):
    return lambda rate: distributed.data_parallel(make(rate), sharded=tables)


def own_rows(array):
    return np.asarray(array)[distributed.rank() :: distributed.world_size()]


def assert_same_state(shared, mine, alone, one, tolerance):
    for parameter, other in zip(shared.parameters, alone.parameters, strict=True):
        wanted = own_rows(one[other]) if parameter in shared.sharded else one[other].data
        np.testing.assert_allclose(
            np.asarray(mine[parameter]), wanted, 0, tolerance, equal_nan=False, err_msg=parameter.name
        )


def assert_matches_one_process(build, make, batches, tables=("table",), tolerance=1e-5, **options):
    (alone, _), (shared, loss) = build(optimizer=make), build(optimizer=sharding(make, tables))
    one, mine = mf.Executor(), mf.Executor(**options)
    for step, batch in enumerate(batches):
        one.run(alone, batch)
        mine.run(shared, shard(batch, step), [loss] * ((step + distributed.rank()) % 2))
    assert_same_state(shared, mine.scope, alone, one.scope, tolerance)


def many_lookups(optimizer):
    """Padding, each kind of lookup, ids from rows, and tables that are frozen, flat, or short of rows."""
    with mf.Program(seed=0) as program:
        ids = mf.data("ids", [-1], "int32", lod_level=1)
        pair = mf.data("pair", [-1, 2], "int64")
        words = L.sequence_pool(L.embedding(ids, [23, 4], 3, name="table", dtype="float64"), "sum")
        table, bias = program.var("table"), mf.parameter("bias", [23], "float64")
        tiny = mf.parameter("tiny", [2, 2, 2], "float64")
        neighbours = mf.parameter("neighbours", [23], "int64", np.arange(23)[::-1])
        unseen = L.stop_gradient(table[(pair[:, 0] + 5) % 23])
        hidden = words + L.gather(table, neighbours[pair[:, :1]]) * table[pair].sum(axis=1) + unseen
        error = L.fc(hidden + tiny[pair[:, 1] % 2].reshape(-1, 4), 2, name="out") + bias[pair] - 1
        loss = L.mean(error * error)
        optimizer(0.01).minimize(loss)
    return program, loss


def many_lookups_batch(rng):
    lengths = rng.integers(0, 4, 5)
    ids = mf.LoDTensor.from_lengths(rng.integers(0, 12, lengths.sum()), [lengths])
    return {"ids": ids, "pair": rng.integers(0, 23, (5, 2))}


class RowwiseAdagrad(optimizer.Optimizer):
    def update(self, param, grad, rate):
        squares = self.state(param, "squares", 0.1, [param.shape[0]] + [1] * (param.ndim - 1))
        own = (
            (grad * grad).sum(axis=[*range(1, param.ndim)], keepdims=True) if param.ndim > 1 else grad * grad
        )
        L.assign(squares, squares + own)
        L.assign(param, param - rate * grad / L.sqrt(squares + own) / (1 + (param * param).sum()))


OPTIMIZERS = [
    partial(optimizer.Adam, lazy=True, weight_decay=0.1, clip_norm=0.5),
    partial(optimizer.Momentum, accumulate=2, weight_decay=0.1, clip_norm=0.5),
    optimizer.AdamW,
    optimizer.Adagrad,
    partial(optimizer.SGD, weight_decay=0.1),
    partial(optimizer.Momentum, use_nesterov=True),
    partial(optimizer.Adam, accumulate=3),
    RowwiseAdagrad,
    optimizer.SGD,
]


def one_word_is_frequent(optimizer):
    """Its gradient has more terms than a plain sum may take. The table has more rows than a batch has ids."""
    with mf.Program(seed=0) as program:
        words = L.embedding(mf.data("ids", [-1], "int64"), [2**17, 2], name="table")
        loss = L.mean((words - 1) * (words - 1))
        optimizer(0.5).minimize(loss)
    return program, loss


def job_training(threads):
    os.environ["MINIFLOW_NUM_THREADS"] = threads  # one thread sums gradients in another way
    rng = np.random.default_rng(0)
    batches = [
        {"ids": np.where(rng.random(n) < 0.9, 5, rng.integers(0, 2**17, n))} for n in (30_000, 9, 10**6)
    ]
    assert_matches_one_process(one_word_is_frequent, optimizer.SGD, batches)
    assert_matches_one_process(ranker, optimizer.SGD, [ranker_batch(rng, 12) for _ in range(20)])
    batches, tables = [many_lookups_batch(rng) for _ in range(8)], ["table", "bias", "tiny", "neighbours"]
    for make in OPTIMIZERS if FULL else [OPTIMIZERS[distributed.world_size() % 2]]:
        assert_matches_one_process(many_lookups, make, batches, tables, 1e-10)
    if FULL:
        assert_matches_one_process(many_lookups, OPTIMIZERS[1], batches, [], 1e-10)
    for options in [
        {"fuse": False},
        {"check_nan": True},
        {"check_bounds": True},
        {"device": "interpreter"},
    ] * FULL:
        assert_matches_one_process(many_lookups, OPTIMIZERS[0], batches, tables, 1e-10, **options)


@pytest.mark.mpi
@pytest.mark.parametrize(("ranks", "threads"), [(2, 2), (3, 1)] + [(2, 1)] * FULL)
def test_sharded_training_matches_one_process(ranks, threads):
    succeeds(ranks, job_training, threads)


def job_on_cuda(emulate):
    if emulate == "True":
        emulator.install()
    rng = np.random.default_rng(0)
    assert_matches_one_process(ranker, optimizer.SGD, [ranker_batch(rng, 6) for _ in range(4)], device="cuda")


@pytest.mark.mpi
@pytest.mark.slow
def test_tables_are_sharded_on_cuda_too(cuda):
    succeeds(2, job_on_cuda, sys.modules["cupy"].__name__ != "cupy")


def sampled(optimizer):
    with mf.Program(seed=0) as program:
        table, bias = mf.parameter("table", [12, 8]), mf.parameter("bias", [12])
        label = mf.data("label", [-1], "int64")
        hidden = L.fc(mf.data("x", [-1, 12]), 8, name="hidden")
        loss = L.mean(L.sampled_softmax_loss(hidden, table, label, 4, bias))
        L.argmax(hidden @ table.T + bias, 1).named("best")
        optimizer(0.5).minimize(loss)
    return program, loss


def job_sampled_softmax(directory):
    """Each rank draws its own classes, so this compares ranks that shard with ranks that do not."""
    make, path = partial(optimizer.Adagrad, accumulate=2), Path(directory, "model")
    (whole, _), (shared, _) = sampled(sharding(make, [])), sampled(sharding(make, ["table", "bias"]))
    theirs, mine, batch = mf.Executor(), mf.Executor(), {"x": np.eye(12), "label": np.arange(12)}
    for step in range(60):
        theirs.run(whole, shard(batch, step))
        mine.run(shared, shard(batch, step))
    assert_same_state(shared, mine.scope, whole, theirs.scope, 1e-4)
    with pytest.raises(InvalidError, match=r"'table' is sharded.*mf.save"):
        mine.run(shared.prune("best"), {"x": batch["x"]}, "best")
    mf.save(path, shared.prune("best"), mine.scope)
    if distributed.rank() == 1:
        loaded, scope = mf.load(path)
        assert mf.Executor(scope=scope).run(loaded, {"x": batch["x"]}, "best")[0].data.tolist() == [
            *range(12)
        ]


@pytest.mark.mpi
def test_sampled_softmax_learns_with_and_without_sharding(tmp_path):
    succeeds(2, job_sampled_softmax, tmp_path)


def bag(optimizer, rows=11, width=4):
    with mf.Program(seed=0) as program:
        words = L.embedding(mf.data("ids", [-1], "int64", lod_level=1), [rows, width])
        logits = L.fc(L.sequence_pool(words, "sum"), 3).named("logits")
        loss = L.mean(L.softmax_with_cross_entropy(logits, mf.data("label", [-1], "int64")))
        test = program.clone(for_test=True)
        optimizer(program.parameters[0]).minimize(loss)
    return program, test


def adam(table):
    return optimizer.Adam(0.01)


def sharded_adam(table):
    return distributed.data_parallel(adam(table), sharded=[table])


def bag_batch(step):
    rng = np.random.default_rng(step)
    lengths = rng.integers(0, 4, 6)
    return {
        "ids": mf.LoDTensor.from_lengths(rng.integers(0, 11, lengths.sum()), [lengths]),
        "label": lengths % 3,
    }


def job_resume(directory, first):
    """Takes four steps from the `first`, and saves. The unnamed layers have other names on each rank."""
    first, path = int(first), Path(directory, "model")
    (alone, _), (built, test), one = bag(adam), bag(sharded_adam), mf.Executor()
    for step in range(first + 4):
        one.run(alone, bag_batch(step))
    for rebuilds in [False, True] if first else [True]:
        program, scope = mf.load(path) if first else (built, mf.Scope())
        program, mine = built if rebuilds else program, mf.Executor(scope=scope)
        if first and rebuilds:
            mine.run(test, bag_batch(0), "logits")  # from the file
        for step in range(first, first + 4):
            mine.run(program, shard(bag_batch(step), step))
        assert_same_state(program, scope, alone, one.scope, 1e-5)
    batch = bag_batch(distributed.rank())
    (wanted,) = one.run(alone.clone(for_test=True), batch, "logits")
    for copy in scope, pickle.loads(pickle.dumps(scope)):
        np.testing.assert_allclose(mf.Executor(scope=copy).run(test, batch, "logits")[0], wanted, 0, 1e-5)
    np.testing.assert_allclose(mine.run(test, batch, "logits")[0], wanted, 0, 1e-5)
    mf.save(path, program, scope)
    (table,) = (array for name, array in load_file(path).items() if "embedding" in name and "@" not in name)
    np.testing.assert_allclose(table, one.scope[alone.parameters[0]], 0, 1e-5)
    assert os.listdir(directory) == ["model"]


@pytest.mark.mpi
def test_a_file_saved_on_three_ranks_resumes_on_two_and_on_one(tmp_path):
    for ranks, first in (3, 0), (2, 4):
        succeeds(ranks, job_resume, tmp_path, first)
    job_resume(tmp_path, 8)


def job_failures(directory):
    rank, path = distributed.rank(), Path(directory, "model")
    (alone, _), (program, test), one, mine = bag(adam), bag(sharded_adam), mf.Executor(), mf.Executor()
    table, spoilt = program.parameters[0], mf.LoDTensor.from_sequences
    faults = [
        ({"ids": spoilt([[1, 11]]), "label": [0]}, OutOfRangeError, "id 11 is outside a table of 11 rows"),
        ({"ids": spoilt([[-1]]), "label": [0]}, OutOfRangeError, "id -1"),
        ({"ids": spoilt([[1]]), "label": [3]}, OutOfRangeError, "label"),
        ({"label": [0]}, NotFoundError, "needs the feed 'ids'"),
    ]
    for step, (bad, kind, message) in enumerate(faults * 2):
        batch, is_culprit = shard(bag_batch(step), step), rank == step % 3 or step == 7
        with pytest.raises(kind, match=message):
            mine.run(program, bad if is_culprit else batch)
        one.run(alone, bag_batch(step))
        mine.run(program, batch)
    assert_same_state(program, mine.scope, alone, one.scope, 1e-5)
    with pytest.raises(OutOfRangeError, match="id 11"):
        mine.run(test, batch if rank else faults[0][0], "logits")
    with pytest.raises(mf.MiniflowError, match="look up, as all ranks must, the sharded table"):
        mine.run(test, batch, "logits") if rank else mine.run(program, batch)
    with pytest.raises(InvalidError, match=r"is sharded.*a fetch"):
        mine.run(program, batch, table)
    with pytest.raises(FileNotFoundError, match="cannot save"):
        mf.save(Path(directory, "absent", "model"), program, mine.scope)

    whole = np.arange(44.0).reshape(11, 4)
    mine.scope[table] = whole if rank == 0 else mine.scope[table]
    for attempt in partial(mine.run, program, batch), partial(mf.save, path, program, mine.scope):
        with pytest.raises(mf.MiniflowError, match="come from different tables"):
            attempt()
    assert rank or not os.listdir(directory)
    mine.scope[table] = whole
    mine.run(program, batch)
    np.testing.assert_allclose(mine.scope[table], own_rows(whole), 0, 0.1)
    if rank == 0:
        with pytest.raises(mf.MiniflowError, match=r"rank 1 has ended.*save, as all ranks must"):
            mf.save(path, program, mine.scope)


@pytest.mark.mpi
def test_a_failure_on_one_rank_is_one_on_all_and_changes_nothing(tmp_path):
    succeeds(3, job_failures, tmp_path)


def job_evaluating_alone():
    from mpi4py import MPI

    (program, test), executor = bag(sharded_adam), mf.Executor()
    executor.run(program, bag_batch(0))
    distributed.world.JOIN_SECONDS = 0.5
    if distributed.rank() == 0:
        with pytest.raises(mf.MiniflowError):
            executor.run(test, bag_batch(0), "logits")
    MPI.COMM_WORLD.Barrier()
    executor.run(program, bag_batch(0))


@pytest.mark.mpi
def test_a_rank_does_not_wait_for_ever_to_evaluate_and_the_job_then_ends():
    status, output = launch(2, job_evaluating_alone)
    waiting = "for the others to look up, as all ranks must, the sharded table"
    assert status and f"is waiting {waiting}" in output and f"has waited 0.5 s {waiting}" in output


def job_memory(directory):
    path, rows, width = Path(directory, "model"), 2**18 + 1, 32
    program, _ = bag(
        lambda table: distributed.data_parallel(optimizer.SGD(0.1), sharded=[table]), rows, width
    )
    mf.Executor().run(program, bag_batch(0))  # compiles
    tracemalloc.start()
    for resumes in False, True:
        executor = mf.Executor(scope=mf.load(path)[1] if resumes else None)
        executor.run(program, bag_batch(0))
        mf.save(path, program, executor.scope)
        del executor
    assert tracemalloc.get_traced_memory()[1] < 0.8 * rows * width * 4
    (alone, _), one = bag(lambda table: optimizer.SGD(0.1), rows, width), mf.Executor()
    one.run(alone, bag_batch(0))
    loaded, scope = mf.load(path)
    assert np.array_equal(scope[loaded.parameters[0]].data[11:], one.scope[alone.parameters[0]].data[11:])


@pytest.mark.mpi
def test_no_rank_holds_a_whole_table_yet_it_starts_as_in_one_process(tmp_path):
    succeeds(2, job_memory, tmp_path)


def decode(table, state, x):
    return table[L.argmax(state, 1)] + state + x, state


def steps():
    return mf.data("steps", [-1, 3], lod_level=1)


class ColumnwiseSGD(optimizer.Optimizer):
    def update(self, param, grad, rate):
        L.assign(param, param - rate * L.softmax(grad, axis=0))


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("use", "make"),
    [
        (lambda table, rows: rows @ table.T, optimizer.SGD),
        (lambda table, rows: rows + (table * table).sum(), optimizer.SGD),
        (lambda table, rows: rows + table[0], optimizer.SGD),
        (lambda table, rows: rows + L.stop_gradient(mf.gradients(rows, table)[0].sum()), optimizer.SGD),
        (lambda table, rows: L.scan(partial(decode, table), rows, steps())[0], optimizer.SGD),
        (lambda table, rows: rows, ColumnwiseSGD),
    ],
)
def test_a_dense_use_is_refused_by_name(use, make):
    with mf.Program() as program:
        table = mf.parameter("table", [5, 3])
        loss = L.mean(use(table, table[mf.data("ids", [-1], "int64")]))
        operations = list(program.operations)
        with pytest.raises(InvalidError, match="'table' is sharded"):
            sharding(make)(0.1).minimize(loss)
    assert program.operations == operations and not program.sharded


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("tables", "message"),
    [("table", "a list of tables"), (["tabel"], "did you mean 'table'"), (["query"], "parameter")],
)
def test_sharded_must_list_tables(tables, message):
    with pytest.raises(mf.MiniflowError, match=message):
        ranker(optimizer=sharding(optimizer.SGD, tables))
