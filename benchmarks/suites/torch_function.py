"""Ragged attention pooling inside PyTorch, forward plus backward, with gradients for the words and the query.

Both sides get packed rows and offsets, and PyTorch its index arrays too. "nested" is miniflow on a nested
tensor that is made in each step. Rows are 128 wide, and lengths are log-normal around 60.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import MINIFLOW, TORCH, Case, Form, Options, Side
from benchmarks.data import Ragged, long_tailed, normal, to_torch
from benchmarks.measures import Step
from benchmarks.segments import scatter_softmax
from benchmarks.suites.ranker import pool_by_bag, pool_by_scatter_add

WIDTH, CYCLE = 128, 4

Inputs = tuple[list[Ragged], np.ndarray, np.ndarray]  # batches of words, the query, the output's gradient


def cases(options: Options) -> Iterator[Case]:
    pools = {"index_add": pool_by_index_add, "scatter_add": pool_by_scatter_add, "embedding_bag": pool_by_bag}
    forms: dict[Side, dict[str, Form]] = {
        MINIFLOW: {"pair": partial(wrapped, False)},
        Side("nested", "miniflow"): {"nested": partial(wrapped, True)},
        TORCH: {name: partial(packed, pool) for name, pool in pools.items()},
    }
    for size in 32, 256, 1024:
        yield Case(f"batch {size}", partial(inputs, size), forms, CYCLE)


def inputs(size: int) -> Inputs:
    rng = np.random.default_rng(0)
    all_lengths = [long_tailed(rng, size, 60) for _ in range(CYCLE)]
    batches = [Ragged(normal(rng, lengths.sum(), WIDTH), lengths) for lengths in all_lengths]
    return batches, 0.1 * normal(rng, WIDTH), normal(rng, size, WIDTH)


def stepping(pool: Callable[[Any, Any, Any], Any], given: Inputs, device: str) -> Step:
    import torch

    query, d_pooled = to_torch(given[1], device).requires_grad_(), to_torch(given[2], device)
    names = "segments", "lengths", "offsets"
    batches = itertools.cycle(
        [
            (
                to_torch(words, device).requires_grad_(),
                {k: to_torch(getattr(words, k), device) for k in names},
            )
            for words in given[0]
        ]
    )

    def step() -> list[Any]:
        words, indices = next(batches)
        pooled = pool(words, query, indices)
        return [pooled, *torch.autograd.grad(pooled, [words, query], d_pooled)]

    return step


def wrapped(nests: bool, given: Inputs, device: str) -> Step:
    from torch.nested import nested_tensor_from_jagged

    import miniflow as mf
    from miniflow import layers as L

    with mf.Program() as program:
        words, query = mf.data("words", [-1, WIDTH], lod_level=1), mf.data("query", [WIDTH])
        weights = L.sequence_softmax(L.mv(words, query))
        pooled = L.sequence_pool(words * L.reshape(weights, [-1, 1]), "sum")
    function = mf.interop.torch_function(program, [words, query], pooled)

    def pool(words: Any, query: Any, indices: Any) -> Any:
        pair = words, indices["offsets"]
        return function(nested_tensor_from_jagged(*pair) if nests else pair, query)

    return stepping(pool, given, device)


def pool_by_index_add(torch: Any, words: Any, weights: Any, batch: Any) -> Any:
    pooled = words.new_zeros(len(batch["lengths"]), words.shape[1])
    return pooled.index_add(0, batch["segments"], words * weights[:, None])


def packed(summed: Callable[..., Any], given: Inputs, device: str) -> Step:
    import torch

    def pool(words: Any, query: Any, indices: Any) -> Any:
        weights = scatter_softmax(torch, words @ query, indices["segments"], indices["lengths"])
        return summed(torch, words, weights, indices)

    return stepping(pool, given, device)
