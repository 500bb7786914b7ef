"""A case for a model with parameters, over a cycle of ragged batches, in miniflow, PyTorch and JAX."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import COMPILED, JAX, MINIFLOW, TORCH, Case
from benchmarks.data import Ragged, normal, rows, to_jax, to_torch
from benchmarks.data import to_miniflow as placed

RATE, EPSILON = 1e-3, 1e-5

Shapes = dict[str, tuple[int, ...]]
Batch = dict[str, Any]


@dataclass(frozen=True)
class Model:
    """One computation, as each side writes it. To differentiate it, its batches hold a "cotangent"."""

    shapes: Shapes  # of the parameters
    batch: Callable[[np.random.Generator, int], Batch]
    miniflow: Callable[..., Any]  # (layers, parameters, **variables)
    torch: Mapping[str, Callable[..., Any]]  # (torch_sequences, parameters, layouts, **tensors)
    jax: Mapping[str, Callable[..., Any]]  # (jax_sequences, parameters, the batch on the host, **arrays)
    compiled: Mapping[str, Callable[..., Any]] | None = None
    mode: str = "differentiate"  # or "train", or "infer"


def model_case(name: str, model: Model, size: int) -> Case:
    forms = {MINIFLOW: {"ops": partial(run_miniflow, model)}}
    for side, functions in (TORCH, model.torch), (COMPILED, model.compiled):
        if functions:
            forms[side] = {label: partial(run_torch, model, form) for label, form in functions.items()}
    forms[JAX] = {label: partial(run_jax, model, form) for label, form in model.jax.items()}
    cycle = 4 if size < 32 else 2
    return Case(f"{name}, batch {size}", partial(inputs, model, size, cycle), forms, cycle)


def inputs(model: Model, size: int, cycle: int) -> tuple[dict[str, np.ndarray], list[Batch]]:
    rng = np.random.default_rng(0)
    parameters = {
        name: 0.1 * normal(rng, *shape) + name.endswith("scale") for name, shape in model.shapes.items()
    }
    return parameters, [model.batch(rng, size) for _ in range(cycle)]


def differentiated(batch: Batch) -> list[str]:
    return [name for name, value in batch.items() if rows(value).dtype.kind == "f" and name != "cotangent"]


def run_miniflow(model: Model, given: Any, device: str) -> Any:
    import miniflow as mf

    def fed(batch: Batch) -> Batch:
        feed = {name: placed(value, device) for name, value in batch.items()}
        if "chars" in feed:
            feed["chars"] = mf.LoDTensor(feed["chars"].data, [*feed["words"].lod, *feed["chars"].lod])
        return {name: mf.LoDTensor(value) for name, value in feed.items()}

    values, feeds = given[0], [*map(fed, given[1])]
    with mf.Program() as program:
        p = {name: mf.parameter(name, value.shape, init=value) for name, value in values.items()}
        data = {name: mf.data(name, [-1, *t.shape[1:]], t.dtype, len(t.lod)) for name, t in feeds[0].items()}
        cotangent = data.pop("cotangent", None)
        fetches = [model.miniflow(mf.layers, p, **data)]
        if model.mode == "train":
            mf.optimizer.Adam(RATE, epsilon=EPSILON).minimize(fetches[0])
        elif model.mode == "differentiate":
            fetches += mf.gradients(
                fetches, [*map(data.get, differentiated(given[1][0])), *p.values()], [cotangent]
            )
    executor, cycle = mf.Executor(device), itertools.cycle(feeds)
    shown = len(fetches) - len(p) * (model.mode == "differentiate")
    held: list[Any] = []

    def step() -> Sequence[Any]:
        results = executor.run(program, next(cycle), fetches)
        held[:] = results[shown:]
        return results[:shown]

    def changes() -> list[np.ndarray]:
        trained = [np.asarray(executor.scope[name]) - values[name] for name in p if model.mode == "train"]
        return joined(trained or held)

    return step, changes


def joined(arrays: Sequence[Any]) -> list[np.ndarray]:
    """As one vector, since some parts, such as the gradient of a key's bias, are nothing but rounding."""
    return [np.concatenate([np.asarray(array).ravel() for array in arrays])] if arrays else []


def in_torch_order(name: str, value: np.ndarray, undo: bool = False) -> np.ndarray:
    """PyTorch transposes an LSTM's matrices, and puts the candidate third."""
    if "lstm" not in name:
        return value
    gates = np.split(value if undo else value.T, 4)
    return (
        np.concatenate([gates[i] for i in (2, 0, 1, 3)]).T
        if undo
        else np.concatenate([gates[i] for i in (1, 2, 0, 3)])
    )


def run_torch(model: Model, function: Callable[..., Any], given: Any, device: str) -> Any:
    import torch

    from benchmarks import torch_sequences

    values, learns = given[0], model.mode != "infer"
    p = {
        name: to_torch(in_torch_order(name, value), device).contiguous().requires_grad_(learns)
        for name, value in values.items()
    }
    optimizer = torch.optim.Adam(p.values(), RATE, eps=EPSILON, fused=True) if model.mode == "train" else None
    names, batches, held = differentiated(given[1][0]) * learns, [], []
    for batch in given[1]:
        tensors = {
            name: to_torch(value, device).requires_grad_(name in names) for name, value in batch.items()
        }
        layouts = {
            k: torch_sequences.Layout(v.lengths, device) for k, v in batch.items() if isinstance(v, Ragged)
        }
        batches.append((tensors.pop("cotangent", None), layouts, tensors))
    cycle = itertools.cycle(batches)

    def step() -> Sequence[Any]:
        cotangent, layouts, tensors = next(cycle)
        out = function(torch_sequences, p, layouts, **tensors)
        if optimizer:
            optimizer.zero_grad()
            out.backward()
            optimizer.step()
        if cotangent is None:
            return [out]
        gradients = torch.autograd.grad(out, [*map(tensors.get, names), *p.values()], cotangent)
        held[:] = gradients[len(names) :]
        return out, *gradients[: len(names)]

    def changes() -> list[np.ndarray]:
        found = zip(p, p.values() if optimizer else held, strict=False)
        arrays = {name: in_torch_order(name, t.detach().cpu().numpy(), undo=True) for name, t in found}
        return joined([array - values[name] if optimizer else array for name, array in arrays.items()])

    return step, changes


def run_jax(model: Model, function: Callable[..., Any], given: Any, device: str) -> Any:
    import jax

    from benchmarks import jax_sequences, packed_jax

    values, names = given[0], differentiated(given[1][0])

    def compute(batch: Batch, p: Any, moments: Any, arrays: Any) -> Any:
        """The results, the parameters' gradients if they are results too, and the state if it changes."""
        cotangent = arrays.pop("cotangent", None)

        def forward(p: Any, *leaves: Any) -> Any:
            return function(jax_sequences, p, batch, **arrays | dict(zip(names, leaves, strict=False)))

        if model.mode == "infer":
            return [forward(p)], {}, None
        if model.mode == "train":
            loss, d_p = jax.value_and_grad(forward)(p)
            return [loss], {}, packed_jax.adam(p, moments, d_p, RATE, EPSILON)
        out, pull_back = jax.vjp(forward, p, *map(arrays.get, names))
        d_p, *d_inputs = pull_back(cotangent)
        return [out, *d_inputs], d_p, None

    p, trains, held = {name: to_jax(value) for name, value in values.items()}, model.mode == "train", {}
    state, donated = (p, packed_jax.adam_start(p) if trains else ()), (0, 1) if trains else ()
    cycle = itertools.cycle(
        [
            (
                jax.jit(partial(compute, batch), donate_argnums=donated),
                {k: to_jax(v) for k, v in batch.items()},
            )
            for batch in given[1]
        ]
    )

    def step() -> Sequence[Any]:
        nonlocal state, held
        compiled, arrays = next(cycle)
        results, held, updated = compiled(*state, arrays)
        state = updated or state
        results[0].block_until_ready()
        return results

    def changes() -> list[np.ndarray]:
        if trains:
            return joined([np.asarray(state[0][name]) - value for name, value in values.items()])
        return joined([held[name] for name in values if name in held])

    return step, changes
