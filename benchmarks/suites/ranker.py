"""The ranker's training step in float32, with new lengths and a new feed in every step.

Ids follow Zipf's law over 50,000 words. Lengths are log-normal, averaging 8 for queries and 60 for documents.
"factored" is another algorithm, in PyTorch: the model multiplied out by hand so that no word's vector is ever
formed. The other columns all run the model as written, and Ratio compares those.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import COMPILED, JAX, MINIFLOW, TORCH, UNFUSED, Case, Form, Options, Side
from benchmarks.data import (
    Ragged,
    feeds,
    long_tailed,
    normal,
    position_encoding,
    to_jax,
    to_torch,
    zipf,
)
from benchmarks.measures import Step
from benchmarks.segments import jax_softmax, scatter_softmax

VOCABULARY, RATE, BETA = 50_000, 0.1, 0.1
MEAN_LENGTHS = {"query": 8, "good": 60, "bad": 60}
FACTORED = Side("factored", "torch")

Training = tuple[Step, Callable[[], Sequence[Any]]]


@dataclass(frozen=True)
class Inputs:
    table: np.ndarray
    attention: np.ndarray
    encoding: np.ndarray  # for the peers; already times BETA
    batches: list[dict[str, Any]]


def cases(options: Options) -> Iterator[Case]:
    for batch, width in dict.fromkeys([(24, 128), (256, 128), (1024, 128), (256, options.width)]):
        cycle = 8 if batch == 24 else 4
        yield Case(f"batch {batch}, width {width}", partial(inputs, [batch] * cycle, width), FORMS, cycle)


def inputs(sizes: list[int], width: int) -> Inputs:
    rng = np.random.default_rng(0)

    def texts(size: int, mean: int) -> Ragged:
        lengths = long_tailed(rng, size, mean)
        return Ragged(zipf(rng, lengths.sum(), VOCABULARY), lengths)

    def batch(size: int) -> dict[str, Any]:
        label = rng.integers(2, size=(size, 1)).astype(np.float32)
        return {name: texts(size, mean) for name, mean in MEAN_LENGTHS.items()} | {"label": label}

    encoding = BETA * position_encoding(16 * max(MEAN_LENGTHS.values()), width)
    return Inputs(0.1 * normal(rng, VOCABULARY, width), normal(rng, width), encoding, list(map(batch, sizes)))


def miniflow(
    given: Inputs,
    device: str,
    fuse: bool = True,
    wrap: Callable[[Any], Any] = lambda optimizer: optimizer,
    rows: slice = slice(None),
) -> Training:
    """For the suite `ranks`, `wrap` gets the optimizer, and `rows` are those that this rank holds."""
    import miniflow as mf
    from miniflow import layers as L

    with mf.Program(seed=0) as program:
        table = mf.parameter("table", given.table.shape, init=given.table)
        attention = mf.parameter("attention", given.attention.shape, init=given.attention)

        def encode(name: str) -> mf.Variable:
            ids = mf.data(name, [-1], "int64", lod_level=1)
            words = L.add_position_encoding(L.lookup_table(table, ids), alpha=1.0, beta=BETA)
            weights = L.sequence_softmax(L.mv(words, attention))
            return L.sequence_pool(words * L.reshape(weights, [-1, 1]), "sum")

        query, good, bad = encode("query"), encode("good"), encode("bad")
        label = mf.data("label", [-1, 1])
        loss = L.mean(L.rank_loss(label, 10 * L.cos_sim(query, good), 10 * L.cos_sim(query, bad)))
        wrap(mf.optimizer.SGD(RATE)).minimize(loss)

    executor = mf.Executor(device, fuse=fuse)
    upcoming = feeds(given.batches, device)
    return (
        lambda: executor.run(program, next(upcoming), [loss]),
        lambda: changes(
            replace(given, table=given.table[rows]), executor.scope["table"], executor.scope["attention"]
        ),
    )


def changes(given: Inputs, table: Any, attention: Any) -> list[np.ndarray]:
    return [np.asarray(table) - given.table, np.asarray(attention) - given.attention]


def packed(batch: dict[str, Any]) -> dict[str, np.ndarray]:
    """For the peers: all three texts in one tensor, so that the encoder runs once."""
    texts = [batch[name] for name in MEAN_LENGTHS]
    ids = Ragged(np.concatenate([t.data for t in texts]), np.concatenate([t.lengths for t in texts]))
    indices = {name: getattr(ids, name) for name in ("positions", "segments", "lengths", "offsets")}
    return {"ids": ids.data, "label": batch["label"][:, 0], **indices}


def pairwise_loss(softplus: Callable[[Any], Any], pooled: Any, label: Any) -> Any:
    vectors = pooled.reshape(3, -1, pooled.shape[1])
    norms = (vectors * vectors).sum(2) ** 0.5
    good, bad = (vectors[:1] * vectors[1:]).sum(2) / (norms[:1] * norms[1:])
    margin = 10 * (good - bad)
    return (softplus(margin) - label * margin).mean()


def pool_by_scatter_add(torch: Any, words: Any, weights: Any, batch: Any) -> Any:
    pooled = words.new_zeros(len(batch["lengths"]), words.shape[1])
    return pooled.scatter_add(0, batch["segments"][:, None].expand_as(words), words * weights[:, None])


def pool_by_bag(torch: Any, words: Any, weights: Any, batch: Any, rows: Any = None) -> Any:
    rows = torch.arange(len(words), device=words.device) if rows is None else rows
    starts = batch["offsets"][:-1]
    return torch.nn.functional.embedding_bag(rows, words, starts, mode="sum", per_sample_weights=weights)


def torch_loss(torch: Any, pool: Callable[..., Any], words: Any, attention: Any, batch: Any) -> Any:
    weights = scatter_softmax(torch, words @ attention, batch["segments"], batch["lengths"])
    return pairwise_loss(torch.nn.functional.softplus, pool(torch, words, weights, batch), batch["label"])


def torch_tensors(given: Inputs, device: str) -> tuple[Any, ...]:
    arrays = given.table, given.attention, given.encoding
    batches = [{k: to_torch(v, device) for k, v in packed(batch).items()} for batch in given.batches]
    return *(to_torch(array, device) for array in arrays), batches


def torch_rows(pool: Callable[..., Any], given: Inputs, device: str, compiled: bool = False) -> Training:
    """Differentiate with respect to the rows that were looked up, and add those into the table.

    The update stays eager: compiled, it becomes a loop of atomic adds, which is much slower on a CPU.
    """
    import torch

    table, attention, encoding, batches = torch_tensors(given, device)
    loss_of = partial(torch_loss, torch, pool)

    def gradients(batch: Any) -> Any:
        words = table.index_select(0, batch["ids"]).add_(encoding.index_select(0, batch["positions"]))
        if compiled:
            return torch.func.grad_and_value(loss_of, (0, 1))(words, attention, batch)
        leaves = words.requires_grad_(), attention.detach().requires_grad_()
        loss = loss_of(*leaves, batch)
        return torch.autograd.grad(loss, leaves), loss

    if compiled:
        torch.compiler.reset()
        for batch, name in itertools.product(batches, ["ids", "positions", "segments"]):
            torch._dynamo.mark_dynamic(batch[name], 0)
    differentiate = torch.compile(gradients, fullgraph=True) if compiled else gradients
    upcoming = itertools.cycle(batches)

    def step() -> Sequence[Any]:
        batch = next(upcoming)
        (d_words, d_attention), loss = differentiate(batch)
        table.index_add_(0, batch["ids"], d_words, alpha=-RATE)
        attention.sub_(d_attention, alpha=RATE)
        return [loss]

    return step, lambda: changes(given, table.cpu(), attention.cpu())


def torch_sparse(given: Inputs, device: str) -> Training:
    """A sparse embedding gradient and an optimizer."""
    import torch

    table, attention, encoding, batches = torch_tensors(given, device)
    optimizer = torch.optim.SGD([table.requires_grad_(), attention.requires_grad_()], RATE)
    upcoming = itertools.cycle(batches)

    def step() -> Sequence[Any]:
        batch = next(upcoming)
        words = torch.nn.functional.embedding(batch["ids"], table, sparse=True)
        words = words.add_(encoding.index_select(0, batch["positions"]))
        loss = torch_loss(torch, pool_by_scatter_add, words, attention, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss]

    return step, lambda: changes(given, table.detach().cpu(), attention.detach().cpu())


def torch_factored(given: Inputs, device: str) -> Training:
    """The model is linear in a word's two parts, so each distinct word and position is scored just once."""
    import torch

    table, attention, encoding, batches = torch_tensors(given, device)
    upcoming = itertools.cycle(batches)

    def step() -> Sequence[Any]:
        batch = next(upcoming)
        distinct, ids = batch["ids"].unique(return_inverse=True)
        rows, vector = table.index_select(0, distinct).requires_grad_(), attention.detach().requires_grad_()
        scores = (rows @ vector).gather(0, ids) + (encoding @ vector).gather(0, batch["positions"])
        weights = scatter_softmax(torch, scores, batch["segments"], batch["lengths"])
        pooled = pool_by_bag(torch, rows, weights, batch, ids)
        pooled = pooled + pool_by_bag(torch, encoding, weights, batch, batch["positions"])
        loss = pairwise_loss(torch.nn.functional.softplus, pooled, batch["label"])
        d_rows, d_attention = torch.autograd.grad(loss, [rows, vector])
        table.index_add_(0, distinct, d_rows, alpha=-RATE)
        attention.sub_(d_attention, alpha=RATE)
        return [loss]

    return step, lambda: changes(given, table.cpu(), attention.cpu())


def jax_form(scores: Callable[[Any, Any], Any], given: Inputs, device: str) -> Training:
    import jax

    mode = "promise_in_bounds"

    def loss_of(words: Any, attention: Any, batch: Any) -> Any:
        segments, lengths = batch["segments"], batch["lengths"]
        weighted = words * jax_softmax(jax, scores(words, attention), segments, lengths)[:, None]
        pooled = jax.ops.segment_sum(weighted, segments, len(lengths), indices_are_sorted=True, mode=mode)
        return pairwise_loss(jax.nn.softplus, pooled, batch["label"])

    @partial(jax.jit, donate_argnums=(0, 1))
    def train(table: Any, attention: Any, encoding: Any, batch: Any) -> Any:
        words = table.at[batch["ids"]].get(mode=mode) + encoding.at[batch["positions"]].get(mode=mode)
        loss, (d_words, d_attention) = jax.value_and_grad(loss_of, (0, 1))(words, attention, batch)
        return table.at[batch["ids"]].add(-RATE * d_words, mode=mode), attention - RATE * d_attention, loss

    table, attention, encoding = map(to_jax, (given.table, given.attention, given.encoding))
    batches = itertools.cycle([jax.tree.map(to_jax, packed(batch)) for batch in given.batches])

    def step() -> Sequence[Any]:
        nonlocal table, attention
        table, attention, loss = train(table, attention, encoding, next(batches))
        return [loss.block_until_ready()]

    return step, lambda: changes(given, table, attention)


FORMS: dict[Side, dict[str, Form]] = {
    MINIFLOW: {"ops": miniflow},
    UNFUSED: {"ops": partial(miniflow, fuse=False)},
    TORCH: {
        "scatter_add": partial(torch_rows, pool_by_scatter_add),
        "embedding_bag": partial(torch_rows, pool_by_bag),
        "sparse": torch_sparse,
    },
    COMPILED: {
        "scatter_add": partial(torch_rows, pool_by_scatter_add, compiled=True),
        "embedding_bag": partial(torch_rows, pool_by_bag, compiled=True),
    },
    JAX: {
        "product": partial(jax_form, lambda words, attention: words @ attention),
        "sums": partial(jax_form, lambda words, attention: (words * attention).sum(1)),
    },
    FACTORED: {"embedding_bag": torch_factored},
}
