"""Recurrent cells, a CRF and attention over packed rows, in JAX.

A step is compiled for each batch, so the lengths are NumPy arrays and the indices are constants of the code.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.data import Ragged
from benchmarks.ragged_batch import SORTED, SURE, UNIQUE

Array = jax.Array


class Lanes:
    """Sequences end to end in lanes as long as the longest, so that a `lax.scan` has little padding."""

    def __init__(self, x: Ragged, reverse: bool = False) -> None:
        steps, filled = x.lengths.max(), []
        lane, start = np.zeros((2, len(x.lengths)), np.int64)
        for i in np.argsort(-x.lengths):  # first fit, longest first
            lane[i] = next((j for j, used in enumerate(filled) if used + x.lengths[i] <= steps), len(filled))
            filled += [0] * int(lane[i] == len(filled))
            start[i] = filled[lane[i]]
            filled[lane[i]] += x.lengths[i]
        positions = x.lengths[x.segments] - 1 - x.positions if reverse else x.positions
        self.places = start[x.segments] + positions, lane[x.segments]
        self.ends = start + x.lengths - 1, lane
        self.sources = np.zeros((steps, len(filled)), np.int64)
        self.sources[self.places] = np.arange(len(positions))
        self.begins = np.ones((steps, len(filled), 1), bool)
        self.begins[self.places] = positions[:, None] == 0

    def scan(self, step: Callable[..., Any], state: Any, x: Array) -> Any:
        """`step(state, row, begins)` gives the next state and an output. Each lane starts from `state`."""
        start = jax.tree.map(lambda row: jnp.tile(row, (self.sources.shape[1], 1)), state)
        laid_out = x.at[self.sources].get(**SURE), self.begins
        return jax.lax.scan(lambda state, inputs: step(state, *inputs), start, laid_out)[1]

    def rows(self, outputs: Array, only_ends: bool = False) -> Array:
        return outputs.at[self.ends if only_ends else self.places].get(**UNIQUE)


def lstm(p: Any, name: str, x: Array, layout: Ragged, only_ends: bool = False) -> Array:
    weight, lanes = p[f"{name}.h"], Lanes(layout, reverse=name.endswith("back"))

    def step(state: Any, row: Array, begins: Array) -> Any:
        h, c = (jnp.where(begins, 0, part) for part in state)
        candidate, gates = jnp.split(row + h @ weight, [len(weight)], 1)
        admit, forget, emit = jnp.split(jax.nn.sigmoid(gates), 3, 1)
        c = forget * c + admit * jnp.tanh(candidate)
        h = emit * jnp.tanh(c)
        return (h, c), h

    states = lanes.scan(step, (jnp.zeros(len(weight)),) * 2, x @ p[f"{name}.x"] + p[f"{name}.b"])
    return lanes.rows(states, only_ends)


def gru(x: Array, weight: Array, layout: Ragged) -> Array:
    d, lanes = len(weight), Lanes(layout)
    w_gates, w_candidate = (part.reshape(d, -1) for part in jnp.split(weight.ravel(), [2 * d * d]))

    def step(h: Array, row: Array, begins: Array) -> Any:
        h, (gates, candidate) = jnp.where(begins, 0, h), jnp.split(row, [2 * d], 1)
        update, reset = jnp.split(jax.nn.sigmoid(gates + h @ w_gates), 2, 1)
        h = h + update * (jnp.tanh(candidate + (reset * h) @ w_candidate) - h)
        return h, h

    return lanes.rows(lanes.scan(step, jnp.zeros(d), x))


def sequence_sum(x: Array, layout: Ragged) -> Array:
    return jax.ops.segment_sum(x, layout.segments, len(layout.lengths), **SORTED)


def crf_cost(
    partition: Callable[..., Array], emission: Array, transition: Array, tags: Array, layout: Ragged
) -> Array:
    sources = jnp.where(layout.positions > 0, jnp.roll(tags, 1) + 2, 0)
    scores = emission.at[np.arange(len(tags)), tags].get(**UNIQUE) + transition.at[sources, tags].get(**SURE)
    path = sequence_sum(scores, layout) + transition[1, tags[layout.offsets[1:] - 1]]
    return (partition(emission, transition, layout) - path)[:, None]


def log_partition(emission: Array, transition: Array, layout: Ragged) -> Array:
    lanes, first, pairs = Lanes(layout), transition[0], transition[2:]

    def step(alpha: Array, row: Array, begins: Array) -> Any:
        alpha = row + jnp.where(begins, first, jax.nn.logsumexp(alpha[:, :, None] + pairs, 1))
        return alpha, alpha

    alphas = lanes.scan(step, jnp.zeros(len(first)), emission)
    return jax.nn.logsumexp(lanes.rows(alphas, only_ends=True) + transition[1], 1)


def scaled_partition(emission: Array, transition: Array, layout: Ragged) -> Array:
    """Products of probabilities, rescaled at each step. Faster, but it overflows on large scores."""
    lanes, weights = Lanes(layout), jnp.exp(transition)
    first, pairs = weights[0], weights[2:]

    def step(alpha: Array, row: Array, begins: Array) -> Any:
        alpha = row * jnp.where(begins, first, alpha @ pairs)
        scale = jax.lax.stop_gradient(alpha).sum(1)
        alpha = alpha / scale[:, None]
        return alpha, (alpha, scale)

    alphas, scales = lanes.scan(step, jnp.zeros(len(first)), jnp.exp(emission))
    last = jnp.log(lanes.rows(alphas, only_ends=True) @ weights[1])
    return last + sequence_sum(jnp.log(lanes.rows(scales)), layout)


def viterbi(emission: Array, transition: Array, layout: Ragged) -> Array:
    lanes, first, pairs = Lanes(layout), transition[0], transition[2:]

    def forward(score: Array, row: Array, begins: Array) -> Any:
        score = row + jnp.where(begins, first, (score[:, :, None] + pairs).max(1))
        return score, score

    def backward(tag: Array, inputs: Any) -> Any:
        score, ends = inputs
        tag = (score + jnp.where(ends, transition[1], pairs.T.at[tag].get(**SURE))).argmax(1)
        return tag, tag

    scores, ends = lanes.scan(forward, jnp.zeros(len(first)), emission), np.roll(lanes.begins, -1, 0)
    _, tags = jax.lax.scan(backward, jnp.zeros(ends.shape[1], int), (scores, ends), reverse=True)
    return lanes.rows(tags)[:, None]


def attention(ratio: float, qkv: list[Array], heads: int, layout: Ragged, causal: bool = False) -> Array:
    """In padded batches, one for each power of `ratio` in length."""
    classes, parts, origins = np.ceil(np.log(layout.lengths) / np.log(ratio)), [], []
    for members in (classes == value for value in np.unique(classes)):
        steps = np.arange(layout.lengths[members].max())
        real = steps < layout.lengths[members, None]
        rows = np.where(real, layout.offsets[:-1][members, None] + steps, 0)
        q, k, v = (x.at[rows].get(**SURE).reshape(*rows.shape, heads, -1) for x in qkv)
        attended = jax.nn.dot_product_attention(q, k, v, mask=real[:, None, None], is_causal=causal)
        parts.append(attended.reshape(rows.size, -1))
        origins.append(np.where(real, rows, len(layout.data)).ravel())
    places = np.argsort(np.concatenate(origins))[: len(layout.data)]
    return jnp.concatenate(parts).at[places].get(**UNIQUE)
