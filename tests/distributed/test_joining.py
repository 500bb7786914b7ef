"""Losses that mix examples, and still have one process's value and gradient on any number of ranks."""

import sys
from itertools import pairwise
from pathlib import Path

import emulator
import numpy as np
import pytest
from mpi_jobs import succeeds

import miniflow as mf
from miniflow import distributed
from miniflow import layers as L

LENGTHS = [3, 0, 1, 5, 2, 2]
CUTS = {1: [[]], 2: [[2], [3], [0], [6]], 3: [[1, 3], [2, 2], [0, 6]]}  # unequal, equal and empty shards


def batch():
    rng = np.random.default_rng(0)
    return {
        "x": mf.LoDTensor(rng.normal(size=(6, 3))),
        "words": mf.LoDTensor.from_lengths(rng.normal(size=(13, 3)), [LENGTHS]),
        "label": mf.LoDTensor(np.array([[1.0], [-100], [0], [1], [-100], [-100]])),
    }


def shards(cuts):
    """Each rank's feed, in which "position" counts its rows from 0."""
    bounds = pairwise([0, *cuts, 6])
    return [
        {name: column.take(np.arange(start, stop)) for name, column in batch().items()}
        | {"position": np.arange(stop - start)}
        for start, stop in bounds
    ]


class Model:
    def __init__(self, loss_of, rows=-1):
        with mf.Program(seed=0) as self.program:
            self.w = mf.parameter("w", [3, 3], "float64")
            self.x = mf.data("x", [rows, 3], "float64")
            self.h = L.tanh(self.x @ self.w)
            self.score = L.fc(self.h, 1, name="score")
            self.words = L.tanh(mf.data("words", [-1, 3], "float64", lod_level=1) @ self.w)
            self.label = mf.data("label", [rows, 1], "float64")
            self.position = mf.data("position", [rows], "int64")
            self.loss = loss_of(self)

    def minimized(self):
        optimizer = distributed.data_parallel(mf.optimizer.SGD(0.0))
        pairs = optimizer.minimize(self.loss)
        return [optimizer.loss, *(gradient for _, gradient in pairs)]


def alone(loss_of, feed, rows=-1):
    """The loss and its gradients in one process, where a pruned program has no other ranks."""
    model = Model(loss_of, rows)
    fetches = [model.loss, *(gradient for _, gradient in mf.append_backward(model.loss))]
    executor = mf.Executor(fuse=False)
    executor.run(model.program, {}, model.program.parameters)
    program = model.program.prune(fetches)
    loss, *gradients = executor.run(program, {x.name: feed[x.name] for x in program.feeds}, fetches)
    return [loss.data.sum(), *(gradient.data for gradient in gradients)]


def assert_close(got, wanted, name):
    for mine, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(np.asarray(mine), theirs, 1e-9, 1e-12, equal_nan=False, err_msg=name)


def normalized(m):
    return L.sigmoid_cross_entropy_with_logits(m.score, m.label, normalize=True)


def in_batch_negatives(m):
    documents = L.sequence_pool(m.words, "sum")
    logits = L.matmul(m.h, distributed.all_gather(documents), trans_y=True)
    return L.mean(L.softmax_with_cross_entropy(logits, m.position + distributed.row_offset(documents)))


def standardized(m):
    centred = m.h - L.reduce_mean(m.h, 0)
    return L.mean(L.tanh(centred / L.sqrt(L.reduce_mean(centred * centred, 0)) + 1))


def padded(m):
    rows, lengths = L.sequence_pad(m.words, L.reduce_sum(m.w, 0))
    mask = L.sequence_mask(lengths, dtype="float64")
    return L.mean(L.softmax(rows, 1) * rows) + L.mean(mask * L.reduce_sum(rows, 2))


def adversarial(loss_of):
    def with_gradient_step(m):
        d_x, d_w = map(L.stop_gradient, mf.gradients([loss_of(m)], [m.x, m.w]))
        return L.mean(L.tanh((m.x + d_x) @ (m.w + d_w)))

    return with_gradient_step


LOSSES = {
    "normalize": lambda m: L.reduce_sum(normalized(m)),
    "a mean over the labels that count": lambda m: L.cross_entropy(
        m.h, m.label.astype("int64"), weight=[1, 2, 3], label_smoothing=0.1
    ),
    "contrastive": lambda m: L.mean(L.contrastive_loss(*map(distributed.all_gather, (m.h, m.x @ m.w)))),
    "a loss for each row": lambda m: m.score * m.score,
    "a normalized loss for each row": normalized,
    "rows with a penalty": lambda m: m.score + L.reduce_sum(m.w * m.w),
    "parameters alone": lambda m: L.reduce_sum(m.w * m.w),
    "mv along the batch": lambda m: L.mean(L.tanh(L.mv(L.transpose(m.h, [1, 0]), L.reshape(m.score, [-1])))),
    "covariance": lambda m: L.squared_l2_norm(L.matmul(m.h, m.h, trans_x=True)) + L.squared_l2_norm(m.h),
    "standardized": standardized,
    "similarity to the mean": lambda m: L.mean(L.cos_sim(m.h, L.reduce_mean(m.h, 0, keep_dim=True))),
    "stacked": lambda m: L.mean(L.concat([m.h, m.x]) * L.concat([m.x, m.h])),
    "padded": padded,
    "padded and unpadded": lambda m: L.mean(L.sequence_unpad(*L.sequence_pad(m.words))),
    "gradient of a mean": adversarial(lambda m: L.sqrt(L.mean(m.h * m.h))),
    "gradient with normalize": adversarial(normalized),
    "in-batch negatives": in_batch_negatives,
    "gathered softmax": lambda m: L.reduce_max(L.softmax(distributed.all_gather(m.h - L.mean(m.h)), 0)),
    "gathered padding": lambda m: L.mean(distributed.all_gather(L.sequence_pad(m.words, 1)[0])),
    "gathered sequences": lambda m: L.mean(L.sequence_pool(distributed.all_gather(m.words), "max")),
}


def job_losses(*names, device="cpu"):
    rank = distributed.rank()
    for name in names or LOSSES:
        wanted, model = alone(LOSSES[name], *shards([])), Model(LOSSES[name])
        fetches, executor = model.minimized(), mf.Executor(device, fuse=bool(names))
        for cuts in CUTS[distributed.world_size()]:
            # Ranks may fetch different things.
            own = [model.loss] * (rank == 0 and name in ("in-batch negatives", "standardized"))
            got = executor.run(model.program, shards(cuts)[rank], fetches + own)
            assert_close(got[: len(fetches)], wanted, name)


@pytest.mark.mpi
def test_mixing_is_joined_exactly():
    succeeds(2, job_losses)


@pytest.mark.mpi
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_in_batch_negatives_are_exact(ranks):
    succeeds(ranks, job_losses, "in-batch negatives", "gathered sequences")


def job_on_cuda(emulate):
    if emulate == "True":
        emulator.install()
    job_losses("in-batch negatives", "gathered sequences", "padded and unpadded", device="cuda")


@pytest.mark.mpi
def test_cuda_tensors_are_gathered(cuda):
    succeeds(2, job_on_cuda, sys.modules["cupy"].__name__ != "cupy")


def job_batch_norm(directory):
    def with_statistics(m):
        rows, words = (L.batch_norm(x, name="norm") for x in (m.h, m.words))
        L.assign(count := mf.parameter("count", [], "float64", 0, False), count + (m.label > 0).sum())
        return L.mean(L.tanh(rows + 1)) + L.mean(L.silu(words))

    names, rank = ["norm.mean", "norm.variance", "count"], distributed.rank()
    single, reference = Model(with_statistics), mf.Executor(fuse=False)
    gradients = [gradient for _, gradient in mf.append_backward(single.loss)]
    model, executor = Model(with_statistics), mf.Executor(fuse=False)
    program, fetches = model.program, [variable.name for variable in model.minimized()]
    for cuts in CUTS[2]:
        wanted = reference.run(single.program, *shards([]), [single.loss, *gradients])
        assert_close(executor.run(program, shards(cuts)[rank], fetches), map(np.asarray, wanted), "gradients")
        assert_close([executor.scope[n] for n in names], [reference.scope[n] for n in names], "statistics")
        mf.save(f"{directory}/{rank}", program, executor.scope)
        program, scope = mf.load(f"{directory}/{rank}")
        executor = mf.Executor(scope=scope, fuse=False)
    if rank == 1:
        got = executor.run(program.clone(for_test=True), *shards([]), [model.loss.name])
        wanted = reference.run(single.program.clone(for_test=True), *shards([]), [single.loss])
        assert_close(got, map(np.asarray, wanted), "the test clone")


@pytest.mark.mpi
def test_batch_norm_and_other_state_follow_the_joined_batch(tmp_path):
    succeeds(2, job_batch_norm, tmp_path)


def job_fixed_shapes():
    for name in ("standardized", "normalize", "mv along the batch"):
        model = Model(LOSSES[name], rows=3)  # as long as it is wide
        fetches = model.minimized()
        got = mf.Executor(fuse=False).run(model.program, shards([3])[distributed.rank()], fetches)
        assert_close(got, alone(LOSSES[name], *shards([]), rows=6), name)


@pytest.mark.mpi
def test_a_batch_of_fixed_size_is_followed_too():
    succeeds(2, job_fixed_shapes)


def job_per_rank():
    def local_negatives(m):
        logits = L.matmul(m.h, distributed.per_rank(L.sequence_pool(m.words, "sum")), trans_y=True)
        return L.mean(L.softmax_with_cross_entropy(logits, m.position))

    def local_softmax(m):
        return L.reduce_sum(L.softmax(distributed.per_rank(m.h), 0) * m.h)

    for loss_of, cut, weights in [
        (local_negatives, 2, [2 / 6, 4 / 6]),
        (local_negatives, 0, [0, 1]),
        (lambda m: L.mean(L.exp(m.h - L.mean(distributed.per_rank(m.h)))), 2, [2 / 6, 4 / 6]),
        (local_softmax, 2, [1, 1]),
        (lambda m: L.reduce_max(distributed.per_rank(m.h)), 2, [1 / 2, 1 / 2]),
    ]:
        model, feeds = Model(loss_of), shards([cut])
        fetches = model.minimized()
        parts = [[k * value for value in alone(loss_of, f)] for k, f in zip(weights, feeds, strict=True) if k]
        got = mf.Executor(fuse=False).run(model.program, feeds[distributed.rank()], fetches)
        assert_close(got, map(sum, zip(*parts, strict=True)), loss_of.__name__)


@pytest.mark.mpi
def test_per_rank_rows_are_used_alone_and_the_final_mean_is_joined():
    succeeds(2, job_per_rank)


def job_gathered_values():
    nested = [[[[1, 2], []], []], [], [[[3], [4, 5, 6]]]]  # each rank's groups of sequences
    rank = distributed.rank()
    for dtype in ("int32", "bool"):
        with mf.Program() as program:
            x = L.cast(mf.data("x", [-1], "int64", lod_level=2), dtype)
            fetches = [distributed.all_gather(x), distributed.row_offset(x), distributed.per_rank(x), x]
        executor, feed = mf.Executor(), {"x": nested[rank]}
        gathered, offset, marked, own = executor.run(program, feed, fetches)
        assert gathered.data.tolist() == np.arange(1, 7).astype(dtype).tolist()
        assert [level.tolist() for level in gathered.lod] == [[0, 2, 2, 4], [0, 2, 2, 3, 6]]
        assert offset.data == [0, 2, 2][rank] and marked.tolist() == own.tolist()
        if rank == 2:
            gathered, offset, marked, _ = executor.run(program.clone(for_test=True), feed, fetches)
            assert gathered.tolist() == marked.tolist() == own.tolist() and offset.data == 0


@pytest.mark.mpi
def test_all_gather_joins_lods_and_is_the_identity_in_a_test_clone():
    succeeds(3, job_gathered_values)


def job_saved(directory):
    rank = distributed.rank()
    for name in ("in-batch negatives", "gathered sequences", "padded", "gradient of a mean"):
        model, executor = Model(LOSSES[name]), mf.Executor(fuse=False)
        fetches = [variable.name for variable in model.minimized()]
        executor.run(model.program, shards([3])[rank])
        mf.save(f"{directory}/{rank}", model.program, executor.scope)
        program, scope = mf.load(f"{directory}/{rank}")
        got = mf.Executor(scope=scope, fuse=False).run(program, shards([2])[rank], fetches)
        assert_close(got, alone(LOSSES[name], *shards([])), name)

    # mean(x @ w) + sum(x @ w) under SGD(0.5), from w = 0.
    program, scope = mf.load(Path(__file__).parent.parent / "saved" / "version1_ranks.safetensors")
    mf.Executor(scope=scope).run(program, {"x": [[[1], [2]], [[6]]][rank]})
    assert scope["w"].tolist() == [[-0.5 * (3 + 9)]]


@pytest.mark.mpi
def test_saved_programs_keep_their_collectives(tmp_path):
    succeeds(2, job_saved, tmp_path)
