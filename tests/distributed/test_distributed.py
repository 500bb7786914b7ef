"""Training in real MPI jobs: state, dropout, devices and failures."""

import os
import sys
from functools import partial

import emulator
import numpy as np
import pytest
from mpi_jobs import launch, shard, succeeds
from support import ranker, ranker_batch, run_python

import miniflow as mf
from miniflow import distributed
from miniflow import layers as L


def parallel(optimizer):
    return lambda rate: distributed.data_parallel(optimizer(rate))


def state(program, executor):
    return [np.asarray(executor.scope[p]) for p in program.parameters]


def assert_same_bits_on_all_ranks(arrays):
    from mpi4py import MPI

    assert len(set(MPI.COMM_WORLD.allgather(b"".join(array.tobytes() for array in arrays)))) == 1


def assert_matches_one_process(build, optimizer, batches, device="cpu", tolerance=1e-5, **options):
    (alone, _), (shared, loss) = build(optimizer=optimizer), build(optimizer=parallel(optimizer))
    one, mine = mf.Executor(), mf.Executor(device, **options)
    for step, batch in enumerate(batches):
        one.run(alone, batch)
        mine.run(shared, shard(batch, step), [loss] * ((step + distributed.rank()) % 2))
    for got, wanted in zip(state(shared, mine), state(alone, one), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, equal_nan=False)
    assert_same_bits_on_all_ranks(state(shared, mine))


def job_ranker():
    rng = np.random.default_rng(0)
    batches = [ranker_batch(rng, 12) for _ in range(20)]
    assert_matches_one_process(ranker, mf.optimizer.SGD, batches)
    clipped = partial(mf.optimizer.Adam, clip_norm=0.05, epsilon=1e-3)
    assert_matches_one_process(partial(ranker, dtype="float64"), clipped, batches, tolerance=1e-9)


@pytest.mark.mpi
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks_match_one_process_on_unequal_and_empty_shards(ranks):
    succeeds(ranks, job_ranker)


LOSSES = {
    "words and sentences": lambda e, w, fed: L.mean(e) + 3 * L.mean(L.sequence_pool(e, "sum")),
    "with a penalty": lambda e, w, fed: L.reduce_mean(e) + 0.1 * L.reduce_sum(w * w),
    "root of a mean": lambda e, w, fed: L.sqrt(L.mean(e)),
    "ratio of sums": lambda e, w, fed: L.reduce_sum(e * e) / L.reduce_sum(e),
    "mean, then sum": lambda e, w, fed: L.reduce_sum(L.reduce_mean(e, 0)),
    "fed weights": lambda e, w, fed: L.mean(e * fed) / L.reduce_sum(fed),
    "sum, then mean": lambda e, w, fed: L.mean(L.reduce_sum(e, 1)),
}


def regression(optimizer, loss_of=LOSSES["with a penalty"], seed=0):
    with mf.Program(seed=seed) as program:
        error = L.fc(mf.data("x", [-1, 3], "float64", lod_level=1), 2) - 1
        weights = mf.data("weights", [2], "float64")
        loss = loss_of(error * error, program.parameters[0], weights)
        optimizer(0.01).minimize(loss)
    return program, loss


def regression_batch(rng):
    lengths = rng.integers(0, 5, 6)
    return {"x": mf.LoDTensor.from_lengths(rng.normal(size=(lengths.sum(), 3)), [lengths]), "weights": [1, 2]}


def job_losses():
    rng = np.random.default_rng(0)
    batches = [regression_batch(rng) for _ in range(8)]
    for loss_of in LOSSES.values():
        assert_matches_one_process(
            partial(regression, loss_of=loss_of), mf.optimizer.SGD, batches, "cpu", 1e-12
        )
    # In some of these steps a rank has no rows, so its own mean is NaN.
    plain = partial(regression, loss_of=lambda e, w, fed: L.mean(e))
    assert_matches_one_process(plain, mf.optimizer.SGD, batches, check_nan=True)


@pytest.mark.mpi
def test_any_function_of_sums_and_means_matches_one_process():
    succeeds(2, job_losses)


def job_dropout():
    from mpi4py import MPI

    with mf.Program(seed=0) as program:
        kept = L.dropout(mf.data("x", [-1, 64]))
        loss = L.mean(L.fc(kept, 1))
    for trained in (program.clone(), program):
        with trained:
            parallel(mf.optimizer.SGD)(0.1).minimize(loss)
        (mask,) = mf.Executor().run(trained, {"x": np.ones((1, 64))}, [kept])
        assert len(set(MPI.COMM_WORLD.allgather(mask.data.tobytes()))) == 2


@pytest.mark.mpi
def test_ranks_draw_their_own_dropout_masks():
    succeeds(2, job_dropout)


def job_state(directory):
    from threadpoolctl import threadpool_info

    from miniflow.backends.cpu import pool

    rank, rng = distributed.rank(), np.random.default_rng(0)
    optimizer = distributed.data_parallel(mf.optimizer.Adam(0.01))
    program, _ = regression(lambda _: optimizer, lambda e, w, fed: L.mean(L.dropout(e, 0.0)), seed=rank)
    alone, loss = regression(mf.optimizer.Adam, lambda e, w, fed: L.mean(L.dropout(e, 0.0)))
    one, mine = mf.Executor(), mf.Executor()
    for step in range(6):
        if step == 2:
            one.scope[alone.parameters[0]] = np.ones((3, 2))
            mine.scope[program.parameters[0]] = np.ones((3, 2)) + rank
        if step == 3 and rank == 1:
            mine.scope[program.parameters[1]] = [5, 5]
        batch = regression_batch(rng)
        (wanted,) = one.run(alone, batch, [loss])
        fetched = mine.run(program, shard(batch, step), [optimizer.loss] if rank == 0 else [])
        assert rank or float(fetched[0]) == pytest.approx(float(wanted), rel=1e-12)
        assert_same_bits_on_all_ranks(state(program, mine))

    mf.save(f"{directory}/{rank}", program, mine.scope)
    loaded, scope = mf.load(f"{directory}/{rank}")
    resumed = mf.Executor(scope=scope)
    resumed.run(loaded, shard(batch, 0))
    mine.run(program, shard(batch, 0))
    np.testing.assert_equal(state(loaded, resumed), state(program, mine))
    if rank == 0:  # evaluation needs no other rank
        mine.run(program.clone(for_test=True), batch, ["mean"])

    share = max(1, len(os.sched_getaffinity(0)) // 2)
    assert pool.threads() <= share and all(library["num_threads"] <= share for library in threadpool_info())
    assert distributed.local_rank() == rank


@pytest.mark.mpi
def test_rank_0_sets_the_state_and_ranks_share_the_cores(tmp_path):
    succeeds(2, job_state, tmp_path)


def job_on_cuda(emulate):
    if emulate == "True":
        emulator.install()
    rng = np.random.default_rng(0)
    assert_matches_one_process(ranker, mf.optimizer.SGD, [ranker_batch(rng, 6) for _ in range(4)], "cuda")


@pytest.mark.mpi
def test_cuda_tensors_take_the_same_path(cuda):
    succeeds(2, job_on_cuda, sys.modules["cupy"].__name__ != "cupy")


def job_failing(fault):
    if os.environ.get("PMI_RANK") == "1" and fault == "before MPI":
        raise OSError("no data here")
    from mpi4py import MPI

    if fault == "absent":
        distributed.world.JOIN_SECONDS = 1
        if MPI.COMM_WORLD.rank == 1:
            return
    culprit = MPI.COMM_WORLD.rank == 1
    if culprit and fault == "early":
        raise OSError("no data here")
    vocabulary = 51 if culprit and fault == "model" else 50
    program, _ = ranker(16, vocabulary, optimizer=parallel(mf.optimizer.SGD))
    executor, rng = mf.Executor(), np.random.default_rng(0)
    for step in range(4):
        batch = ranker_batch(rng, 4)
        if culprit and step == 2:
            if fault == "finalized":
                MPI.Finalize()
            if fault in ("short", "finalized"):
                return
            batch["query"].data[0] = 777
        try:
            executor.run(program, batch)
        except IndexError:
            if fault != "caught":
                raise


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("id", "id 777 is outside"),
        ("early", "no data here"),
        ("before MPI", "no data here"),
        ("absent", "_wait_for_all_ranks_to_join"),
        ("short", "rank 1 has ended"),
        ("finalized", "rank 1 has ended"),
        ("caught", "one gave up a step"),
        ("model", "table float32 [51, 16]"),
    ],
)
def test_a_fault_on_one_rank_ends_the_job_with_its_message(fault, message):
    status, output = launch(2, job_failing, fault)
    assert status != 0 and message in output, output


def test_a_missing_package_is_named():
    code = """
        import sys
        import miniflow as mf
        assert not {"mpi4py", "pyarrow", "torch", "threadpoolctl"} & set(sys.modules)
        sys.modules["mpi4py"] = None
        try:
            mf.distributed.data_parallel(mf.optimizer.SGD(0.1))
        except mf.MiniflowError as error:
            print(isinstance(error, ImportError), error)
    """
    assert run_python(code).startswith("True training across processes needs the package mpi4py")


def test_only_an_optimizer_can_be_wrapped():
    with pytest.raises(mf.MiniflowError, match="expected an optimizer"):
        distributed.data_parallel(mf.optimizer.SGD)
