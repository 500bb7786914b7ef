"""A case for a whole training step, over a cycle of ragged batches, in miniflow, PyTorch and JAX."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import COMPILED, JAX, MINIFLOW, TORCH, Case
from benchmarks.data import Ragged, feeds, normal, rows, to_jax, to_torch
from benchmarks.model_case import Batch, Shapes, joined

RATES = {"SGD": 0.05, "Adam": 1e-4}  # low, so that the few batches are not learnt until gradients underflow
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-5
CYCLE = 4


@dataclass(frozen=True)
class Model:
    shapes: Shapes  # of the parameters
    batch: Callable[[np.random.Generator, int], Batch]
    miniflow: Callable[..., Any]  # (layers, parameters, **variables) to the loss
    peer: Callable[..., Any]  # (functions, parameters, segments, **tensors) to the loss
    optimizer: str
    multiplied: Callable[[Batch], Mapping[tuple[str, ...], int]]  # layers, and the rows that they multiply
    tables: Mapping[str, str] = field(default_factory=dict)  # for each input of ids, the table that it reads
    on_feed: str = ""  # the layer whose input needs no gradient


class Inputs(NamedTuple):
    parameters: dict[str, np.ndarray]
    batches: list[Batch]


class Segments(NamedTuple):
    """What the peers get in place of one LoD level, made before the clock starts."""

    ids: Any  # the sequence of each row
    lengths: Any
    starts: Any
    inside: Any  # [5, N, 1]: 1 where the row from two before to two after is in the same sequence


def step_case(name: str, model: Model, size: int, one_hot: bool) -> Case:
    """`one_hot` adds a JAX form whose cost is rows times sequences, which only a small batch can afford."""
    in_torch = {"scatter_add": "Scatters", "embedding_bag": "Bags"}
    in_jax = {"segment_sum": "Scatters"} | ({"one-hot products": "Products"} if one_hot else {})
    forms = {
        MINIFLOW: {"layers": partial(run_miniflow, model)},
        TORCH: {label: partial(run_torch, model, style, False) for label, style in in_torch.items()},
        COMPILED: {label: partial(run_torch, model, style, True) for label, style in in_torch.items()},
        JAX: {label: partial(run_jax, model, style) for label, style in in_jax.items()},
    }
    return Case(name, partial(inputs, model, [size] * CYCLE), forms, CYCLE, flops=partial(flops, model))


def inputs(model: Model, sizes: Sequence[int]) -> Inputs:
    rng = np.random.default_rng(0)
    # Tables start small. Otherwise one step's change is near float32's last digit, and cannot be compared.
    scales = dict.fromkeys(model.tables.values(), 0.01)
    parameters = {
        name: normal(rng, *shape) * (shape[0] ** -0.5 if name.endswith(".w") else scales.get(name, 0.1))
        for name, shape in model.shapes.items()
    }
    return Inputs(parameters, [model.batch(rng, size) for size in sizes])


def flops(model: Model, given: Inputs) -> float:
    """Of a mean step's matrix products: forward, and for the gradients of the weight and the input."""
    return statistics.fmean(
        sum(
            2 * count * math.prod(model.shapes[f"{layer}.w"]) * (2 if layer == model.on_feed else 3)
            for layers, count in model.multiplied(batch).items()
            for layer in layers
        )
        for batch in given.batches
    )


def changes(given: Inputs, now: Callable[[str], Any]) -> list[np.ndarray]:
    return joined([np.asarray(now(name)) - value for name, value in given.parameters.items()])


def run_miniflow(model: Model, given: Inputs, device: str) -> Any:
    import miniflow as mf

    def declare(name: str, value: Any) -> mf.Variable:
        levels = len(value.levels) if isinstance(value, Ragged) else 0
        return mf.data(name, [-1, *rows(value).shape[1:]], rows(value).dtype, levels)

    with mf.Program() as program:
        p = {name: mf.parameter(name, value.shape, init=value) for name, value in given.parameters.items()}
        loss = model.miniflow(mf.layers, p, **{k: declare(k, v) for k, v in given.batches[0].items()})
        options = {"epsilon": EPSILON} if model.optimizer == "Adam" else {}
        getattr(mf.optimizer, model.optimizer)(RATES[model.optimizer], **options).minimize(loss)
    executor, upcoming = mf.Executor(device), feeds(given.batches, device)
    return (
        lambda: executor.run(program, next(upcoming), [loss]),
        partial(changes, given, lambda name: executor.scope[name]),
    )


def packed(batch: Batch, convert: Callable[[np.ndarray], Any]) -> tuple[dict[str, Any], dict[str, Segments]]:
    def segments(lengths: np.ndarray) -> Segments:
        level = Ragged(np.empty(lengths.sum()), lengths)
        places = level.positions + np.arange(-2, 3)[:, None]
        inside = ((places >= 0) & (places < lengths[level.segments]))[..., None].astype(np.float32)
        return Segments(*map(convert, (level.segments, lengths, level.offsets[:-1], inside)))

    ragged = {name: value for name, value in batch.items() if isinstance(value, Ragged)}
    levels = {name: value.lengths for name, value in ragged.items()}
    levels |= {f"{name}.outer": value.outer for name, value in ragged.items() if value.outer is not None}
    return (
        {name: convert(rows(value)) for name, value in batch.items()},
        {name: segments(lengths) for name, lengths in levels.items()},
    )


def peer_loss(model: Model, functions: Any, weights: Any, looked_up: Any, tensors: Any, segments: Any) -> Any:
    """Peers differentiate with respect to the rows that were looked up, and never the whole table."""
    return model.peer(functions, weights, segments, **{**tensors, **looked_up})


def torch_update(model: Model, p: dict[str, Any]) -> Callable[[Any, Any, Any], None]:
    """The kernels of `torch.optim`, without its Python. Compiled, an update of rows would be atomic adds."""
    import torch

    rate, tables = RATES[model.optimizer], model.tables

    def sgd(d_weights: Any, d_rows: Any, tensors: Any) -> None:
        torch._foreach_add_([p[name] for name in d_weights], list(d_weights.values()), alpha=-rate)
        for ids, table in tables.items():
            p[table].index_add_(0, tensors[ids], d_rows[ids].mul_(-rate))

    if model.optimizer == "SGD":
        return sgd
    values = list(p.values())
    means, squares = ([torch.zeros_like(value) for value in values] for _ in range(2))
    d_tables, count = (
        {table: torch.zeros_like(p[table]) for table in tables.values()},
        values[0].new_zeros(()),
    )
    options = {"lr": rate, "beta1": BETA1, "beta2": BETA2, "eps": EPSILON, "weight_decay": 0.0}

    def adam(d_weights: Any, d_rows: Any, tensors: Any) -> None:
        for ids, table in tables.items():
            d_tables[table].index_add_(0, tensors[ids], d_rows[ids])
        gradients = [d_tables[name] if name in d_tables else d_weights[name].contiguous() for name in p]
        counts = [count.add_(1)] * len(values)
        torch._fused_adam_(
            values, gradients, means, squares, [], counts, **options, amsgrad=False, maximize=False
        )
        for d_table in d_tables.values():
            d_table.zero_()

    return adam


def run_torch(model: Model, style: str, compiles: bool, given: Inputs, device: str) -> Any:
    import torch

    from benchmarks import packed_torch

    p = {name: to_torch(value, device) for name, value in given.parameters.items()}
    weights = {
        k: v.detach().requires_grad_(not compiles) for k, v in p.items() if k not in model.tables.values()
    }
    batches = [packed(batch, partial(to_torch, device=device)) for batch in given.batches]
    loss_of, update = (
        partial(peer_loss, model, getattr(packed_torch, style)(compiles)),
        torch_update(model, p),
    )

    def gradients(tensors: Any, segments: Any) -> Any:
        looked_up = {ids: p[table].index_select(0, tensors[ids]) for ids, table in model.tables.items()}
        if compiles:
            return torch.func.grad_and_value(loss_of, (0, 1))(weights, looked_up, tensors, segments)
        leaves = [*weights.values(), *(value.requires_grad_() for value in looked_up.values())]
        loss = loss_of(weights, looked_up, tensors, segments)
        found = iter(torch.autograd.grad(loss, leaves))
        return ({name: next(found) for name in weights}, {ids: next(found) for ids in looked_up}), loss

    if compiles:  # once, with only the sizes that differ between batches left open
        torch.compiler.reset()
        for versions in zip(*map(torch.utils._pytree.tree_leaves, batches), strict=True):
            axes = [axis for axis in range(versions[0].ndim) if len({t.shape[axis] for t in versions}) > 1]
            for tensor in versions:
                torch._dynamo.mark_dynamic(tensor, axes)
    differentiate = torch.compile(gradients, fullgraph=True) if compiles else gradients
    upcoming = itertools.cycle(batches)

    def step() -> Sequence[Any]:
        tensors, segments = next(upcoming)
        (d_weights, d_rows), loss = differentiate(tensors, segments)
        update(d_weights, d_rows, tensors)
        return [loss]

    return step, partial(changes, given, lambda name: p[name].cpu())


def run_jax(model: Model, style: str, given: Inputs, device: str) -> Any:
    import jax

    from benchmarks import packed_jax

    rate, loss_of = RATES[model.optimizer], partial(peer_loss, model, getattr(packed_jax, style)())

    @partial(jax.jit, donate_argnums=(0, 1))
    def train(p: Any, moments: Any, tensors: Any, segments: Any) -> Any:
        weights = {name: value for name, value in p.items() if name not in model.tables.values()}
        looked_up = {k: p[table].at[tensors[k]].get(**packed_jax.SURE) for k, table in model.tables.items()}
        loss, (d, d_rows) = jax.value_and_grad(loss_of, (0, 1))(weights, looked_up, tensors, segments)

        def with_rows(tables: Any, scale: float) -> Any:
            for ids, name in model.tables.items():
                tables[name] = tables[name].at[tensors[ids]].add(scale * d_rows[ids], **packed_jax.SURE)
            return tables

        if model.optimizer == "SGD":
            return with_rows(p | {name: p[name] - rate * d[name] for name in d}, -rate), moments, loss
        d |= with_rows({name: jax.numpy.zeros_like(p[name]) for name in model.tables.values()}, 1)
        return *packed_jax.adam(p, moments, d, rate, EPSILON), loss

    p = {name: to_jax(value) for name, value in given.parameters.items()}
    moments = packed_jax.adam_start(p) if model.optimizer == "Adam" else ()
    upcoming = itertools.cycle([packed(batch, to_jax) for batch in given.batches])

    def step() -> Sequence[Any]:
        nonlocal p, moments
        p, moments, loss = train(p, moments, *next(upcoming))
        return [loss.block_until_ready()]

    return step, partial(changes, given, lambda name: p[name])
