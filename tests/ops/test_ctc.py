"""CTC, against the sum over every path, the forward-backward algorithm and PyTorch."""

import functools
from itertools import groupby, product

import numpy as np
import pytest
from fuzzing import pick, seeds, tally
from mpi_jobs import succeeds
from support import ragged

import miniflow as mf
from miniflow import distributed
from miniflow import layers as L

CLASSES = 4


@functools.cache
def graph(blank, dtype, classes):
    with mf.Program() as program:
        logits = mf.data("logits", [-1, classes], dtype, lod_level=1)
        loss = L.ctc_loss(logits, mf.data("labels", [-1], "int64", lod_level=1), blank)
        return program, [loss, *mf.gradients([loss], [logits], [mf.data("weights", [-1, 1], dtype)])]


def packed(sequences):
    return mf.LoDTensor.from_lengths(np.concatenate(sequences), [[*map(len, sequences)]])


def ctc(logits, labels, blank=0, dtype="float32", device="cpu", weights=None):
    """The loss and the gradient of each sequence."""
    program, fetches = graph(blank, dtype, logits[0].shape[1])
    weights = np.ones(len(logits)) if weights is None else np.array(weights)
    feed = {"logits": packed(logits), "labels": ragged(labels, "int64"), "weights": weights[:, None]}
    loss, gradient = mf.Executor(device, check_bounds=True).run(program, feed, fetches)
    return np.asarray(loss)[:, 0], np.split(np.asarray(gradient), gradient.lod[0][1:-1])


def frames(rng, count, scale=2.0, masked=0.0, classes=CLASSES):
    """Logits that float32 holds exactly. A share of them is -inf."""
    logits = scale * rng.normal(size=(count, classes))
    return np.where(rng.random(logits.shape) < masked, -np.inf, logits).astype("float32").astype(float)


def collapse(path, blank):
    return [id for id, _ in groupby(path) if id != blank]


def by_every_path(logits, labels, blank):
    weights = np.exp(logits)
    total, occupancy = 0.0, np.zeros_like(weights)
    for path in product(range(CLASSES), repeat=len(logits)):
        if collapse(path, blank) == labels:
            cells = range(len(path)), list(path)
            total += weights[cells].prod()
            occupancy[cells] += weights[cells].prod()
    if not total:
        return np.inf, occupancy
    sums = weights.sum(1, keepdims=True)
    return np.log(sums).sum() - np.log(total), weights / sums - occupancy / total


def by_forward_and_backward(logits, labels, blank):
    def reaching(logs, states):
        """The log-probability of getting to each state at each frame, before that frame's own."""
        may_skip, table = np.r_[False, False, states[2:] != states[:-2]][: len(states)], []
        now = np.where(np.arange(len(states)) < 2, 0.0, -np.inf)
        for row in logs:
            table.append(now)
            past = np.r_[-np.inf, -np.inf, now + row[states]]
            now = np.logaddexp.reduce([past[2:], past[1:-1], np.where(may_skip, past[:-2], -np.inf)])
        return np.array(table)

    states, gradient = np.insert(np.array(labels, int), range(len(labels) + 1), blank), np.zeros_like(logits)
    if np.isneginf(logits).all(1).any():
        return np.inf, gradient
    logs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    through = reaching(logs, states) + logs[:, states] + reaching(logs[::-1], states[::-1])[::-1, ::-1]
    if (total := np.logaddexp.reduce(through[0])) == -np.inf:
        return np.inf, gradient
    np.add.at(gradient.T, states, np.exp(through - total).T)
    return -total, np.exp(logs) - gradient


def by_pytorch(logits, labels, blank):
    """In float64. PyTorch's gradient is NaN at -inf, so it gets a logit that is as good as impossible."""
    import torch

    x = torch.tensor(np.maximum(logits, -1e6), requires_grad=True)
    ids = torch.tensor([labels], dtype=torch.int64)
    loss = torch.ctc_loss(x.log_softmax(1)[:, None], ids, [len(x)], [len(labels)], blank, reduction=0)
    if loss > 5e5 or np.isneginf(logits).all(1).any():
        return np.inf, np.zeros_like(logits)
    return loss.item(), torch.autograd.grad(loss, x)[0].numpy()


def assert_agrees(reference, logits, labels, blank, dtype, device, tolerance):
    losses, gradients = ctc(logits, labels, blank, dtype, device)
    for x, ids, loss, gradient in zip(logits, labels, losses, gradients, strict=True):
        wanted_loss, wanted_gradient = (reference if len(x) else by_every_path)(x, ids, blank)
        np.testing.assert_allclose(loss, wanted_loss, rtol=tolerance / 10, atol=tolerance)
        np.testing.assert_allclose(gradient, wanted_gradient, rtol=0, atol=tolerance, equal_nan=False)
        assert not gradient[np.isneginf(x)].any()
    tally("sequences", len(logits))


@pytest.mark.parametrize(("blank", "dtype", "tolerance"), [(0, "float32", 1e-5), (2, "float64", 1e-11)])
@seeds(1)
def test_the_loss_sums_every_path(device, blank, dtype, tolerance, seed):
    rng, others = np.random.default_rng(seed), np.delete(range(CLASSES), blank)
    shapes = list(product(range(6), range(5), [2.0, 15.0], [0.0, 0.3]))
    logits = [frames(rng, length, scale, masked) for length, _, scale, masked in shapes]
    labels = [rng.choice(others, count, p=[0.6, 0.2, 0.2]).tolist() for _, count, _, _ in shapes]
    assert_agrees(by_every_path, logits, labels, blank, dtype, device, tolerance)


@seeds(1)
def test_any_number_of_classes_frames_and_labels(device, seed):
    rng = np.random.default_rng(seed)
    classes, (dtype, tolerance) = int(rng.integers(2, 70)), pick(rng, [("float32", 3e-5), ("float64", 1e-10)])
    blank, logits, labels = int(rng.integers(classes)), [], []
    for length in rng.integers(0, [3, 9, 40, 40, 90, 150]):
        logits.append(frames(rng, length, pick(rng, [0.1, 2, 10]), pick(rng, [0, 0, 0.05]), classes))
        others = rng.permutation(np.delete(range(classes), blank))[: pick(rng, [2, classes])]
        labels.append(rng.choice(others, rng.integers(length * 3 // 4 + 2)).tolist())
    assert_agrees(by_forward_and_backward, logits, labels, blank, dtype, device, tolerance)
    decoded = mf.evaluate(L.ctc_greedy_decoder, packed(logits), blank=blank)
    assert decoded.tolist() == [collapse(x.argmax(1).tolist(), blank) for x in logits]


@pytest.mark.needs("torch")
@pytest.mark.parametrize(("blank", "dtype", "tolerance"), [(3, "float32", 3e-5), (1, "float64", 1e-10)])
@seeds(1)
def test_values_and_gradients_match_pytorch(device, blank, dtype, tolerance, seed):
    rng, others = np.random.default_rng(seed), np.delete(range(CLASSES), blank)
    shapes = list(product([0, 1, 24, 70], [0, 1, 15, 16, 17, 33], [1.0, 10.0], [0.0, 0.05]))
    logits = [frames(rng, length, scale, masked) for length, _, scale, masked in shapes]
    labels = [rng.choice(others, count).tolist() for _, count, _, _ in shapes]
    assert_agrees(by_pytorch, logits, labels, blank, dtype, device, tolerance)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("favour_blank", [0, 12])
def test_long_inputs_keep_their_digits_in_float32(favour_blank):
    """Where the blank is favoured, the states that matter are thousands of nats below the likeliest."""
    rng = np.random.default_rng(0)
    logits, labels = (
        [frames(rng, 30_000), frames(rng, 3000)],
        [rng.integers(1, 4, n).tolist() for n in (40, 800)],
    )
    for x in logits:
        x[:, 0] += favour_blank
    assert_agrees(by_pytorch, logits, labels, 0, "float32", "cpu", 1e-4)


def test_an_impossible_alignment_spoils_no_other_sequence(device):
    rng = np.random.default_rng(0)
    good, without_label, dead_frame = (frames(rng, 5) for _ in range(3))
    without_label[:, 2], dead_frame[3] = -np.inf, -np.inf
    logits = [good[:2], good[:0], good, without_label, dead_frame]
    labels = [[1, 1], [3], [1, 2], [1, 2], []]
    losses, gradients = ctc(logits, labels, device=device, weights=[np.inf, 1, 1, np.nan, -1])
    (alone,), (gradient_alone,) = ctc([good], [[1, 2]], device=device)
    assert losses.tolist() == [np.inf, np.inf, alone, np.inf, np.inf]
    assert np.array_equal(gradients.pop(2), gradient_alone) and not np.concatenate(gradients).any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_stays_in_its_sequence(device, value):
    good = frames(np.random.default_rng(0), 5)
    bad = good.copy()
    bad[2, 3] = value
    losses, gradients = ctc([good, bad, good], [[1, 2]] * 3, device=device)
    assert np.isnan(losses).tolist() == [False, True, False] and np.isnan(gradients[1]).any()
    assert np.array_equal(gradients[0], gradients[2])


@pytest.mark.parametrize("mask", [-1e4, -1e9, -1e30, np.finfo("float32").min])
def test_a_finite_mask_acts_as_minus_infinity(mask):
    logits = frames(np.random.default_rng(0), 6)
    logits[[0, 1, 3, 4], [1, 1, 0, 2]] = -np.inf
    assert_agrees(
        lambda _, *rest: by_every_path(logits, *rest),
        [np.maximum(logits, mask)],
        [[1, 2]],
        0,
        "float32",
        "cpu",
        1e-5,
    )


def test_extreme_logits_neither_overflow_nor_cost_less_than_nothing():
    certain = np.eye(CLASSES)[[1, 0, 1]]
    losses, gradients = ctc([1000 * certain - 2000, 1e30 * certain, 1e30 * certain], [[1, 1], [1, 1], [1, 2]])
    np.testing.assert_allclose(losses, [0, 0, 1e30], rtol=1e-6)
    assert not np.signbit(losses).any() and not np.any(gradients[:2])
    assert gradients[2].sum(1).tolist() == [0, 0, 0] and np.abs(gradients[2]).max() <= 1


def test_the_bits_do_not_depend_on_the_rest_of_the_batch():
    rng = np.random.default_rng(0)
    losses, gradients = ctc([frames(rng, 300)] * 64, [rng.integers(1, 4, 50).tolist()] * 64)
    assert len(set(losses)) == 1 and all(np.array_equal(gradient, gradients[0]) for gradient in gradients)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (0, "the labels of sequence 1 hold the blank, which is 0"),
        (4, "label 4 is not one of 4 classes"),
        (-1, "label -1 is not one of 4 classes"),
        (2**40, "label 1099511627776 is not one of 4 classes"),
    ],
)
def test_a_bad_label_is_an_error_even_without_frames(device, label, message):
    with pytest.raises(mf.MiniflowError, match=f"ctc_loss.*test_ctc.py.*{message}"):
        ctc([np.zeros((2, CLASSES)), np.zeros((0, CLASSES))], [[1], [2, label]], device=device)


LOGITS, LABELS = ragged([[[0.0, 1.0]], [[1.0, 0.0]]]), ragged([[1], []], "int64")


@pytest.mark.parametrize(
    ("op", "arguments", "blank", "message"),
    [
        (L.ctc_loss, (LOGITS, LABELS), 2, "blank 2 is not one of 2 classes"),
        (L.ctc_loss, (LOGITS, LABELS), -1, "blank"),
        (L.ctc_loss, (LOGITS.data, LABELS), 0, "expected an input with a LoD"),
        (L.ctc_loss, (LOGITS, np.ones(2, "int64")), 0, "expected an input with a LoD"),
        (L.ctc_loss, (LOGITS, ragged([[1], []])), 0, "expected int32 or int64"),
        (L.ctc_loss, (LOGITS, ragged([[1]], "int64")), 0, "must agree"),
        (L.ctc_greedy_decoder, (LOGITS,), 2, "blank 2 is not one of 2 classes"),
        (L.ctc_greedy_decoder, (LOGITS.data,), 0, "expected an input with a LoD"),
    ],
)
def test_bad_arguments_are_errors(op, arguments, blank, message):
    with pytest.raises(mf.MiniflowError, match=message):
        mf.evaluate(op, *arguments, blank=blank)


def test_greedy_decoding_merges_repeats_within_a_sequence_only(device):
    logits = [np.eye(3)[path] for path in ([1, 1, 0, 1, 2, 2], [2, 0], [], [0, 0])]
    logits.append(np.array([[1, 7, 7], [-np.inf] * 3, [9, 1, np.nan]]))
    with mf.Program() as program:
        x = mf.data("x", [-1, 3], lod_level=1)
        fetches = [L.ctc_greedy_decoder(x), L.ctc_greedy_decoder(x, blank=2)]
    first, last = mf.Executor(device).run(program, {"x": packed(logits)}, fetches)
    assert first.tolist() == [[1, 1, 2], [2], [], [], [1, 2]]
    assert last.tolist() == [[1, 0, 1], [0], [], [0], [1, 0]]


def job_training():
    """Errors enter the loss, so that all three ops are on the shards' path."""

    def build(optimizer):
        with mf.Program(seed=0) as program:
            logits = L.fc(mf.data("x", [-1, CLASSES], "float64", lod_level=1), CLASSES)
            labels = mf.data("labels", [-1], "int64", lod_level=1)
            errors = L.cast(L.edit_distance(L.ctc_greedy_decoder(logits), labels), "float64")
            optimizer.minimize(L.mean(L.ctc_loss(logits, labels) * (1 + errors)))
        return program

    alone, shared = build(mf.optimizer.SGD(0.01)), build(distributed.data_parallel(mf.optimizer.SGD(0.01)))
    one, mine, rng = mf.Executor(), mf.Executor(), np.random.default_rng(0)
    for cut in 2, 0, 5, 3:
        counts = rng.integers(0, 4, 5)
        feed = {
            "x": packed([frames(rng, 3 * count) for count in counts]),
            "labels": packed([rng.integers(1, CLASSES, count) for count in counts]),
        }
        share = np.split(np.arange(5), [cut])[distributed.rank()]
        one.run(alone, feed)
        mine.run(shared, {name: tensor.take(share) for name, tensor in feed.items()})
    for got, wanted in zip(shared.parameters, alone.parameters, strict=True):
        np.testing.assert_allclose(mine.scope[got], one.scope[wanted], rtol=1e-10, equal_nan=False)


@pytest.mark.mpi
def test_ranks_train_as_one_process_does():
    succeeds(2, job_training)
