"""The losses that are composed of ops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import value_and_grads

import miniflow as mf
from miniflow import distributed
from miniflow import layers as L

RNG = np.random.default_rng(0)
LOGITS, WEIGHT = RNG.normal(size=(5, 3)), np.array([0.5, 2.0, 1.0])


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=1, keepdims=True)


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    "options", [{}, {"weight": WEIGHT, "label_smoothing": 0.1}], ids=["plain", "weighted"]
)
@pytest.mark.parametrize(
    "label", [np.array([0, 2, -100, 1, 1]), RNG.dirichlet([1] * 3, 5)], ids=["hard", "soft"]
)
def test_cross_entropy_is_pytorchs(label, options):
    import torch

    logits = torch.tensor(LOGITS, requires_grad=True)
    given = {name: torch.tensor(value) if name == "weight" else value for name, value in options.items()}
    wanted = torch.nn.functional.cross_entropy(logits, torch.tensor(label), **given)
    loss, gradient = value_and_grads(lambda x: L.cross_entropy(x, mf.constant(label), **options), LOGITS)
    assert_allclose(loss, wanted.item())
    assert_allclose(gradient, torch.autograd.grad(wanted, logits)[0], atol=1e-12)


def test_cross_entropy_is_a_mean_over_the_labels_that_count():
    def of(label):
        return value_and_grads(
            lambda x, y: L.cross_entropy(x, y, weight=[0.5, 2, 1]), LOGITS, np.array(label)
        )

    logs = log_softmax(LOGITS)
    assert_allclose(of([[1], [-100], [0], [-100], [-100]])[0], -(2 * logs[0, 1] + 0.5 * logs[2, 0]) / 2.5)
    assert not any(map(np.any, of([[-100]] * 5)))
    with pytest.raises(mf.MiniflowError, match=r"3 is (not one of|outside a table of) 3"):
        of([[3]] * 5)


def test_the_contrastive_loss_takes_the_other_rows_as_negatives():
    query, document = RNG.normal(size=(2, 5, 3))
    loss, d_query, d_document = value_and_grads(lambda q, d: L.contrastive_loss(q, d, 0.01), query, document)
    logs = log_softmax(query @ document.T / 0.01)
    assert_allclose(loss.ravel(), -logs.diagonal(), atol=1e-10)
    assert_allclose(d_query, (np.exp(logs) - np.eye(5)) @ document / 0.01, atol=1e-10)
    assert_allclose(d_document, (np.exp(logs) - np.eye(5)).T @ query / 0.01, atol=1e-10)


def sampled(num_samples, classes):
    with mf.Program(seed=0) as program:
        table = mf.parameter("table", [classes, 3], "float64", mf.initializer.Normal())
        bias = mf.parameter("bias", [classes], "float64", mf.initializer.Normal())
        x, label = mf.data("x", [-1, 3], "float64", lod_level=1), mf.data("label", [-1], "int32", lod_level=1)
        loss = L.sampled_softmax_loss(x, table, label, num_samples, bias)
        fetches = [loss, table, bias, *mf.gradients(loss, table)]
    feed = {"x": [LOGITS[:2], LOGITS[2:]], "label": [[0, 3], [1, 1, 2]]}
    return mf.Executor().run(program, feed, fetches)


def test_a_sampled_softmax_nears_the_full_one_and_trains_only_the_rows_that_it_reads():
    loss, table, bias, _ = sampled(50_000, classes=4)
    logs = log_softmax(LOGITS @ table.data.T + bias.data)
    assert_allclose(loss.data.ravel(), -logs[range(5), [0, 3, 1, 1, 2]], atol=0.02)
    assert loss.lod[0].tolist() == [0, 2, 5]
    assert 4 < sampled(6, classes=1000)[3].data.any(axis=1).sum() <= 4 + 6


def test_under_data_parallel_in_batch_negatives_must_say_which_rows_they_mean():
    def minimize(loss_of):
        with mf.Program():
            x, label = L.fc(mf.data("x", [-1, 4]), 4), mf.data("label", [-1], "int64")
            distributed.DataParallel(mf.optimizer.SGD(0.1, accumulate=2)).minimize(L.mean(loss_of(x, label)))

    with pytest.raises(mf.MiniflowError, match="all_gather"):
        minimize(lambda x, _: L.contrastive_loss(x, x))
    minimize(lambda x, _: L.contrastive_loss(*[distributed.all_gather(x)] * 2))
    minimize(lambda x, label: L.sampled_softmax_loss(x, mf.parameter("table", [9, 4]), label, 3))
    minimize(lambda x, label: L.cross_entropy(x, label, weight=[1, 2, 3, 4]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, ids: L.cross_entropy(x, [0]), "label must be a variable"),
        (lambda x, ids: L.cross_entropy(x, ids, weight=[1, 2]), "one is 4 and another is 2"),
        (lambda x, ids: L.cross_entropy(x, ids, label_smoothing=2), "label_smoothing"),
        (lambda x, ids: L.contrastive_loss(x, x, 0), "temperature"),
        (lambda x, ids: L.contrastive_loss(x, x[:, :1]), "must agree"),
        (lambda x, ids: L.sampled_softmax_loss(x, x, ids, 5), "fixed height"),
        (lambda x, ids: L.sampled_softmax_loss(x, mf.parameter("t", [9, 4]), x[:, 0], 5), "int32 or int64"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with mf.Program(), pytest.raises(mf.MiniflowError, match=message):
        call(mf.data("x", [-1, 4]), mf.data("ids", [-1], "int64"))


def test_a_temperature_of_another_dtype_leaves_the_loss_in_that_of_the_rows():
    loss = mf.evaluate(lambda x, t: L.contrastive_loss(x, x, t), np.eye(2, dtype="float32"), np.array(0.5))
    assert loss.dtype == "float32" and np.allclose(loss, np.log1p(np.exp(-2)))
