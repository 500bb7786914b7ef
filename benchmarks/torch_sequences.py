"""Recurrent cells, a CRF and attention over packed rows, in the ways that PyTorch allows.

A layout holds the indices that rearrange one batch. They are made before the clock starts.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

Tensor = torch.Tensor


class Layout:
    def __init__(self, lengths: np.ndarray, device: str) -> None:
        self.lengths, self.device, self.sizes = lengths, device, lengths.tolist()
        self.starts = np.cumsum(lengths) - lengths
        self.sequences = np.repeat(np.arange(len(lengths)), lengths)
        self.positions = np.arange(lengths.sum()) - self.starts[self.sequences]
        self.buckets = cache(lambda *options: Buckets(self, *options))

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)

    @cached_property
    def steps(self) -> "Steps":
        return Steps(self)

    @cached_property
    def offsets(self) -> Tensor:
        return self.tensor(np.append(self.starts, self.lengths.sum()))


class Steps:
    """PackedSequence's order: by position, and within that the longest sequence first."""

    def __init__(self, layout: Layout) -> None:
        rank = np.argsort(np.argsort(-layout.lengths, kind="stable"))
        order = np.lexsort([rank[layout.sequences], layout.positions])
        inverse, lasts = np.argsort(order), layout.starts + layout.lengths - 1
        self.alive = np.bincount(layout.positions).tolist()
        self.batch_sizes = torch.tensor(self.alive)
        self.rank, self.order, self.inverse = map(layout.tensor, (rank, order, inverse))
        self.ends, self.lasts = map(layout.tensor, (inverse[lasts], lasts))
        self.sequences, self.later = layout.tensor(layout.sequences), layout.tensor(layout.positions > 0)


class Buckets:
    """Padded batches, one for each power of `ratio` in length. An infinite ratio is plain padding."""

    def __init__(self, layout: Layout, ratio: float, time_major: bool, reverse: bool = False) -> None:
        classes = np.ceil(np.log(layout.lengths) / np.log(ratio))
        self.shapes, self.masks, sources, real = [], [], [], []
        for members in (classes == value for value in np.unique(classes)):
            lengths, starts = layout.lengths[members, None], layout.starts[members, None]
            steps = np.arange(lengths.max())
            mask, at = steps < lengths, np.minimum(steps, lengths - 1)
            rows = starts + (lengths - 1 - at if reverse else at)
            mask, rows = (mask.T, rows.T) if time_major else (mask, rows)
            self.shapes.append(rows.shape)
            self.masks.append(layout.tensor(np.where(mask, 0, -np.inf).astype(np.float32))[:, None, None])
            sources.append(rows.ravel())
            real.append(mask.ravel())
        source, kept = np.concatenate(sources), np.flatnonzero(np.concatenate(real))
        inverse = kept[np.argsort(source[kept])]
        self.counts, self.source, self.inverse = (
            list(map(len, sources)),
            *map(layout.tensor, (source, inverse)),
        )
        self.ends = layout.tensor(inverse[layout.starts + (0 if reverse else layout.lengths - 1)])

    def pad(self, x: Tensor) -> list[Tensor]:
        parts = x.index_select(0, self.source).split(self.counts)
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def unpad(self, parts: Sequence[Tensor], only_ends: bool = False) -> Tensor:
        flat = [part.flatten(0, 1) for part in parts]
        return (torch.cat(flat) if flat[1:] else flat[0]).index_select(
            0, self.ends if only_ends else self.inverse
        )


def leading(x: Tensor, count: int) -> Tensor:
    """The first rows. A slice costs a copy in backward, so it is taken only when a sequence has ended."""
    return x[:count] if count < len(x) else x


# An LSTM takes two matrices and a bias for each direction. It gives every state, or each sequence's last.


@cache
def flat_weights(*weights: Tensor) -> list[Tensor]:
    """Moves them into the one buffer that cuDNN reads without copying, beside a second bias of zeros."""
    inputs, width = (matrix.shape[1] for matrix in weights[:2])
    module = torch.nn.LSTM(inputs, width, bidirectional=len(weights) > 3, device=weights[0].device)
    module.flatten_parameters()
    given, flat = iter(weights), []
    for *places, second_bias in module.all_weights:
        for place, weight in zip(places, given, strict=False):
            weight.data = place.data.copy_(weight.data)
            flat.append(weight)
        flat.append(second_bias.data.zero_())
    return flat


def packed_lstm(x: Tensor, layout: Layout, directions: Sequence[Sequence[Tensor]], only_ends: bool) -> Tensor:
    steps, weights = layout.steps, flat_weights(*(weight for direction in directions for weight in direction))
    zeros = x.new_zeros(len(directions), steps.alive[0], weights[1].shape[1])
    data = x.index_select(0, steps.order)
    states, ends, _ = torch.lstm(
        data, steps.batch_sizes, (zeros, zeros), weights, True, 1, 0, True, len(zeros) > 1
    )
    return (
        ends.transpose(0, 1).flatten(1).index_select(0, steps.rank)
        if only_ends
        else states.index_select(0, steps.inverse)
    )


def padded_lstm(
    ratio: float, x: Tensor, layout: Layout, directions: Sequence[Sequence[Tensor]], only_ends: bool
) -> Tensor:
    """oneDNN's or cuDNN's fused kernel. Each direction is padded at its own end, so the results are exact."""
    results = []
    for reverse, direction in enumerate(directions):
        buckets, weights, states = layout.buckets(ratio, True, bool(reverse)), flat_weights(*direction), []
        for part in buckets.pad(x):
            zeros = x.new_zeros(1, part.shape[1], weights[1].shape[1])
            states.append(torch.lstm(part, (zeros, zeros), weights, True, 1, 0, True, False, False)[0])
        results.append(buckets.unpad(states, only_ends))
    return torch.cat(results, 1) if results[1:] else results[0]


def gru_cell(x_gates: Tensor, x_candidate: Tensor, h: Tensor, w_gates: Tensor, w_candidate: Tensor) -> Tensor:
    update, reset = torch.addmm(x_gates, h, w_gates).sigmoid().chunk(2, 1)
    return h.lerp(torch.addmm(x_candidate, reset * h, w_candidate).tanh(), update)


def stepped_gru(cell: Callable[..., Tensor], x: Tensor, layout: Layout, weight: Tensor) -> Tensor:
    """A loop over time, because `nn.GRU` applies its reset gate after the product: another function."""
    steps, d = layout.steps, len(weight)
    matrices = [part.view(d, -1) for part in weight.flatten().split([2 * d * d, d * d])]
    columns = x.index_select(0, steps.order).split([2 * d, d], 1)
    h, states = x.new_zeros(steps.alive[0], d), []
    for gates, candidate in zip(*(part.split(steps.alive) for part in columns), strict=True):
        states.append(h := cell(gates, candidate, leading(h, len(gates)), *matrices))
    return torch.cat(states).index_select(0, steps.inverse)


def crf_cost(
    partition: Callable[..., Tensor], emission: Tensor, transition: Tensor, tags: Tensor, layout: Layout
) -> Tensor:
    steps = layout.steps
    sources = torch.where(steps.later, tags.roll(1) + 2, 0)
    scores = emission.gather(1, tags[:, None])[:, 0] + transition.flatten().gather(
        0, sources * transition.shape[1] + tags
    )
    path = transition[1].gather(0, tags[steps.lasts]).index_add(0, steps.sequences, scores)
    return (partition(emission.index_select(0, steps.order), transition, steps) - path)[:, None]


def log_partition(emission: Tensor, transition: Tensor, steps: Steps) -> Tensor:
    rows, pairs = emission.split(steps.alive), transition[2:]
    alphas = [rows[0] + transition[0]]
    for row in rows[1:]:
        alphas.append((leading(alphas[-1], len(row))[:, :, None] + pairs).logsumexp(1) + row)
    return (torch.cat(alphas).index_select(0, steps.ends) + transition[1]).logsumexp(1)


def scaled_partition(emission: Tensor, transition: Tensor, steps: Steps) -> Tensor:
    """Products of probabilities, rescaled at each step. Faster, but it overflows on large scores."""
    rows, weights = emission.exp().split(steps.alive), transition.exp()
    alphas, scales, pairs = [], [], weights[2:]
    for row in rows:
        alpha = row * (leading(alphas[-1], len(row)) @ pairs if alphas else weights[0])
        scales.append(alpha.detach().sum(1, keepdim=True))
        alphas.append(alpha / scales[-1])
    last = (torch.cat(alphas).index_select(0, steps.ends) @ weights[1]).log()
    return last.index_add(0, steps.sequences, torch.cat(scales)[:, 0].log().index_select(0, steps.inverse))


def viterbi(emission: Tensor, transition: Tensor, layout: Layout) -> Tensor:
    steps, pairs = layout.steps, transition[2:].T.contiguous()
    rows = emission.index_select(0, steps.order).split(steps.alive)
    scores, pointers = [rows[0] + transition[0]], []
    for row in rows[1:]:
        best, pointer = (scores[-1][: len(row), None] + pairs).max(2)
        scores.append(best.add_(row))
        pointers.append(pointer)
    path = (torch.cat(scores) + transition[1]).argmax(1, keepdim=True)
    tags = path.split(steps.alive)
    for t in reversed(range(len(pointers))):
        torch.gather(pointers[t], 1, tags[t + 1], out=tags[t][: len(pointers[t])])
    return path.index_select(0, steps.inverse)


# Attention takes the rows of Q, K and V, each as [N, heads, width].


def padded_attention(ratio: float, qkv: Sequence[Tensor], layout: Layout, causal: bool) -> Tensor:
    buckets, parts = layout.buckets(ratio, False), []
    for *padded, mask in zip(*map(buckets.pad, qkv), buckets.masks, strict=True):
        heads = (x.transpose(1, 2) for x in padded)
        parts.append(
            scaled_dot_product_attention(*heads, None if causal else mask, is_causal=causal).transpose(1, 2)
        )
    return buckets.unpad(parts)


def looped_attention(qkv: Sequence[Tensor], layout: Layout, causal: bool) -> Tensor:
    sequences = zip(*(x[None].transpose(1, 2).split(layout.sizes, 2) for x in qkv), strict=True)
    parts = [scaled_dot_product_attention(*heads, is_causal=causal).transpose(1, 2) for heads in sequences]
    return torch.cat(parts, 1)[0]


def nested_attention(qkv: Sequence[Tensor], layout: Layout, causal: bool) -> Tensor:
    extremes: dict[str, Any] = {"min_seqlen": min(layout.sizes), "max_seqlen": max(layout.sizes)}
    heads = (
        torch.nested.nested_tensor_from_jagged(x, layout.offsets, **extremes).transpose(1, 2) for x in qkv
    )
    return scaled_dot_product_attention(*heads, is_causal=causal).transpose(1, 2).values()


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of weights and then of rows, compiled for fixed widths and any number of rows."""
    inner = torch.compile(function, fullgraph=True, dynamic=False)

    def call(weights: Any, *rows: Tensor) -> Any:
        for x in rows:
            torch._dynamo.mark_dynamic(x, 0)
        return inner(weights, *rows)

    return call
