"""Attention where its tiles and passes matter: values that the mask hides, and one very long sequence."""

from itertools import pairwise

import numpy as np
import pytest
from fuzzing import pick, seeds, tally
from numpy.testing import assert_allclose

import miniflow as mf
from miniflow import layers as L
from miniflow.kernels.attention_grad import LONG

HEADS, WIDTH = 2, 8


def attention(q, k, v, d_out, q_lengths, k_lengths, causal, window=None, dropout_prob=0.0, device="cpu"):
    """The result, and the gradients for q, k and v. The keys may have fewer heads."""
    given = {"q": (q, q_lengths), "k": (k, k_lengths), "v": (v, k_lengths)}
    with mf.Program(seed=0) as program:
        inputs = [mf.data(name, [-1, x.shape[1]], "float64", 1) for name, (x, _) in given.items()]
        options = {
            "num_kv_heads": k.shape[1] * HEADS // WIDTH,
            "window": window,
            "dropout_prob": dropout_prob,
        }
        out = L.sequence_attention(*inputs, HEADS, causal, **options)
        grads = mf.gradients([out], inputs, [mf.data("d_out", out.shape, "float64")])
    feed = {name: mf.LoDTensor.from_lengths(x, [lengths]) for name, (x, lengths) in given.items()}
    return [*map(np.asarray, mf.Executor(device).run(program, feed | {"d_out": d_out}, [out, *grads]))]


def reference(q, k, v, d_out, q_lengths, k_lengths, causal, window=None, factors=None, heads=HEADS):
    """`factors` has dropout's for each row of `q`, head and key."""
    out, d_q, d_k, d_v = map(np.zeros_like, (d_out, q, k, v))
    size, value_size = q.shape[1] // heads, d_out.shape[1] // heads
    spans = [pairwise(np.cumsum([0, *lengths])) for lengths in (q_lengths, k_lengths)]
    for queries, keys in zip(*spans, strict=True):
        for head in range(heads):
            shared = head * k.shape[1] // q.shape[1]
            i, j, o, u = (
                (slice(*rows), slice(h * width, (h + 1) * width))
                for width in (size, value_size)
                for rows, h in ((queries, head), (keys, shared))
            )
            weights = np.exp(q[i] @ k[j].T / size**0.5)
            weights = np.tril(weights) if causal else weights
            weights = np.triu(np.tril(weights, window - 1), 1 - window) if window else weights
            weights /= weights.sum(1, keepdims=True).clip(min=1e-300)
            kept = 1 if factors is None else factors[i[0], head, : len(k[j])]
            d_weights = d_out[o] @ v[u].T * kept
            d_scores = weights * (d_weights - (weights * d_weights).sum(1, keepdims=True)) / size**0.5
            out[o], d_q[i] = weights * kept @ v[u], d_scores @ k[j]
            d_k[j] += d_scores.T @ q[i]
            d_v[u] += (weights * kept).T @ d_out[o]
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


@pytest.mark.parametrize(("causal", "window"), [(False, 70), (True, 1)])
@pytest.mark.parametrize(
    ("q_lengths", "k_lengths"), [([300, 0, 9, 130], [120, 5, 0, 300]), ([LONG + 9], [LONG + 99])]
)
def test_a_window_over_shared_keys(q_lengths, k_lengths, causal, window):
    q, k, v, d_out = random_inputs(q_lengths, k_lengths)
    arguments = q, k[:, :4], v[:, :4], d_out, q_lengths, k_lengths, causal, window
    for result, expected in zip(attention(*arguments), reference(*arguments), strict=True):
        assert_allclose(result, expected, atol=1e-12)


def test_a_window_hides_a_nan_on_both_sides():
    q, k, v, d_out = random_inputs([400], [400])
    k, v = k[:, :4], v[:, :4]
    expected = reference(q, k, v, d_out, [400], [400], False, 70)
    k[200] = v[200] = np.nan
    results = attention(q, k, v, d_out, [400], [400], False, 70)
    for result, wanted, reach in zip(results, expected, [69, 69, 138, 138], strict=True):
        near = abs(np.arange(400) - 200) <= reach
        assert_allclose(result[~near], wanted[~near], atol=1e-12)
        assert np.isnan(result[near]).all()


def test_gradients_and_a_hidden_nan_across_a_gpus_tiles_and_blocks(cuda):
    lengths = [75, 0, 3]
    q, k, v, d_out = random_inputs(lengths, lengths)
    arguments = q, k, v, d_out, lengths, lengths, True, 70
    expected = reference(*arguments)
    for result, wanted in zip(attention(*arguments, device=cuda), expected, strict=True):
        assert_allclose(result, wanted, atol=1e-12)
    v[66] = np.nan
    out, d_q, *_ = attention(*arguments, device=cuda)
    assert np.isnan(out[66:75]).all()
    assert_allclose([out[:66], d_q[:66]], [expected[0][:66], expected[1][:66]], atol=1e-12)


def test_dropout_on_the_weights_is_fair_and_the_same_backward(device):
    q_lengths, k_lengths = [3, 100], [5, 20]
    q, k, *_ = random_inputs(q_lengths, k_lengths)
    k, v = k[:, :4], np.vstack([np.eye(n, 20) for n in k_lengths])  # so that the result is the weights
    arguments = q, k, v, np.random.default_rng(1).normal(size=(103, 40)), q_lengths, k_lengths, False
    results = attention(*arguments, dropout_prob=0.25, device=device)
    kept = results[0].reshape(103, HEADS, 20) != 0
    for result, expected in zip(results, reference(*arguments, factors=kept / 0.75), strict=True):
        assert_allclose(result, expected, atol=1e-12)
    assert kept[3:].mean() == pytest.approx(0.75, abs=0.03)
    for axis in range(3):  # neighbouring queries, heads and keys are independent
        assert np.diff(kept[3:], axis=axis).mean() == pytest.approx(2 * 0.75 * 0.25, abs=0.04)


@seeds(1)
def test_any_options_widths_and_lengths(device, seed):
    rng = np.random.default_rng(seed)
    kv_heads, group, *widths = map(int, rng.integers(1, [4, 4, 10, 10, 70, 70]))
    heads, size, value_size = kv_heads * group, *(pick(rng, [*widths[i::2], 16, 32, 64]) for i in range(2))
    causal, window = bool(rng.integers(2)), pick(rng, [None, None, *map(int, rng.integers(1, [5, 100]))])
    scale, dropped = pick(rng, [None, 0.3]), pick(rng, [0, 0, 0.3])
    dtype, tolerance = pick(rng, [("float32", 1e-4), ("float64", 1e-11)])
    columns = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * value_size}
    with mf.Program(seed=0) as program:
        inputs = [mf.data(name, [-1, width], dtype, 1) for name, width in columns.items()]
        options = {"num_kv_heads": kv_heads, "window": window, "dropout_prob": dropped}
        out = L.sequence_attention(*inputs, heads, causal, scale, **options)
        fetches = [out, *mf.gradients([out], inputs, [mf.data("d_out", out.shape, dtype)])]
    executor, stretch = mf.Executor(device), scale * size**0.5 if scale else 1

    def run(*arrays):
        executor.scope = mf.Scope()  # so that dropout draws the same again
        given = zip("qkv", arrays, (q_lengths, k_lengths, k_lengths), strict=True)
        feed = {name: mf.LoDTensor.from_lengths(x, [lengths]) for name, x, lengths in given}
        return [*map(np.asarray, executor.run(program, feed | {"d_out": d_out}, fetches))]

    def dropout_factors():
        """With rows of the identity as values, the result is a few keys' weights."""
        positions, parts = np.concatenate([*map(np.arange, k_lengths)]), []
        for first in range(0, max(k_lengths) + 1, value_size):
            ones = np.tile(positions[:, None] == first + np.arange(value_size), kv_heads).astype(dtype)
            parts.append(run(q, k, ones)[0].reshape(len(q), heads, value_size))
        return (np.concatenate(parts, axis=2) != 0) / (1 - dropped)

    longer = [70, 200, pick(rng, [20, 20, 20, LONG + 99])] if device == "cpu" and not dropped else []
    for longest in 8, 40, *longer:
        q_lengths, k_lengths = rng.integers(0, [longest, min(longest, 70), 5], (2, 3))
        k_lengths = pick(rng, [q_lengths, k_lengths])
        q_lengths[0] = max(q_lengths[0], longest * (longest > LONG))
        q, d_out = (rng.normal(size=(q_lengths.sum(), heads * width)) for width in (size, value_size))
        k, v = (rng.normal(size=(k_lengths.sum(), columns[name])) for name in "kv")
        rest = q_lengths, k_lengths, causal, window, dropout_factors() if dropped else None, heads
        out, d_q, d_k, d_v = reference(q * stretch, k, v, d_out, *rest)
        for got, wanted in zip(run(q, k, v), (out, d_q * stretch, d_k, d_v), strict=True):
            assert_allclose(got, wanted, tolerance, tolerance, err_msg=f"{q_lengths}, {k_lengths}\n{program}")
        tally()
