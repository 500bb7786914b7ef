"""Attention where its tiles and passes matter: values that the mask hides, and one very long sequence."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose

import miniflow as mf
from miniflow import layers as L
from miniflow.kernels.attention import LONG

HEADS, WIDTH = 2, 8


def attention(q, k, v, d_out, q_lengths, k_lengths, causal):
    """The result, and the gradients for q, k and v."""
    with mf.Program() as program:
        inputs = [mf.data(name, [-1, WIDTH], "float64", 1) for name in "qkv"]
        out = L.sequence_attention(*inputs, HEADS, causal)
        grads = mf.gradients([out], inputs, [mf.data("d_out", [-1, WIDTH], "float64")])
    given = {"q": (q, q_lengths), "k": (k, k_lengths), "v": (v, k_lengths)}
    feed = {name: mf.LoDTensor.from_lengths(x, [lengths]) for name, (x, lengths) in given.items()}
    return [*map(np.asarray, mf.Executor().run(program, feed | {"d_out": d_out}, [out, *grads]))]


def reference(q, k, v, d_out, q_lengths, k_lengths, causal):
    out, d_q, d_k, d_v = map(np.zeros_like, (q, q, k, v))
    size = WIDTH // HEADS
    spans = [pairwise(np.cumsum([0, *lengths])) for lengths in (q_lengths, k_lengths)]
    for queries, keys in zip(*spans, strict=True):
        for left in range(0, WIDTH, size):
            i, j = ((slice(*rows), slice(left, left + size)) for rows in (queries, keys))
            weights = np.exp(q[i] @ k[j].T / size**0.5)
            weights = np.tril(weights) if causal else weights
            weights /= weights.sum(1, keepdims=True)
            d_weights = d_out[i] @ v[j].T
            d_scores = weights * (d_weights - (weights * d_weights).sum(1, keepdims=True)) / size**0.5
            out[i], d_q[i] = weights @ v[j], d_scores @ k[j]
            d_k[j], d_v[j] = d_scores.T @ q[i], weights.T @ d_out[i]
    return out, d_q, d_k, d_v


def random_inputs(q_lengths, k_lengths):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(sum(n), WIDTH)) for n in (q_lengths, k_lengths, k_lengths, q_lengths)]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["k", "v"])
@pytest.mark.parametrize(("length", "at"), [(5, 1), (150, 63), (150, 64), (150, 97), (LONG + 30, 200)])
def test_the_causal_mask_hides_what_is_not_finite(length, at, name, value):
    lengths = [length, 7]
    q, k, v, d_out = random_inputs(lengths, lengths)
    expected = reference(q, k, v, d_out, lengths, lengths, True)
    {"k": k, "v": v}[name][at] = value
    out, d_q, *_ = attention(q, k, v, d_out, lengths, lengths, True)
    unaffected = np.r_[:at, length : sum(lengths)]
    assert_allclose(out[unaffected], expected[0][unaffected], atol=1e-12)
    assert_allclose(d_q[unaffected], expected[1][unaffected], atol=1e-12)
    if np.isnan(value):
        assert np.isnan(out[at:length]).all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q_lengths", "k_lengths"),
    [
        ([3, LONG, 0, 70], [3, LONG, 0, 70]),  # the longest that takes one backward pass
        ([3, LONG + 1, 0, 70], [3, LONG + 1, 0, 70]),
        ([9, 130, 0, 4], [2, LONG + 99, 5, 0]),
        ([LONG + 200], [LONG + 1]),
    ],
)
def test_one_dominant_sequence_and_its_gradients(q_lengths, k_lengths, causal):
    arguments = *random_inputs(q_lengths, k_lengths), q_lengths, k_lengths, causal
    for result, expected in zip(attention(*arguments), reference(*arguments), strict=True):
        assert_allclose(result, expected, atol=1e-12)
