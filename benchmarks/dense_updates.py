"""One update of a parameter from a ready gradient: a dense one, or rows with their ids."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import JAX, MINIFLOW, TORCH, Case
from benchmarks.data import normals, to_jax, to_miniflow, to_torch, zipf
from benchmarks.op_case import Inputs

WIDTH, CYCLE, RATE, DECAY = 128, 16, 0.01, 0.01


@dataclass(frozen=True)
class Update:
    optimizer: str
    sparse: bool = False
    lazy: bool = False
    clip_norm: float | None = None

    def __str__(self) -> str:
        traits = {"sparse": self.sparse, "lazy": self.lazy, "clipped": self.clip_norm}
        return ", ".join([self.optimizer, *(trait for trait, has in traits.items() if has)])


UPDATES = [
    *map(Update, ("SGD", "Momentum", "Adagrad", "Adam")),
    Update("AdamW", clip_norm=1.0),
    *(Update(optimizer, sparse=True) for optimizer in ("SGD", "Adagrad", "Adam")),
    Update("Adam", sparse=True, lazy=True),
]


def cases(size: str, rows: int, device: str) -> Iterator[Case]:
    for update in UPDATES:
        forms = {MINIFLOW: {"op": partial(_miniflow, update)}, TORCH: {"optim": partial(_torch, update)}}
        forms[JAX] = {"donated": partial(_jax, update)}
        yield Case(f"{update}, {size}", partial(_inputs, update, rows), forms, CYCLE if update.sparse else 1)


def _inputs(update: Update, rows: int) -> Inputs:
    """Half of a step's ids follow Zipf's law, and half take their turn, so that no row stays at rest."""
    rng = np.random.default_rng(1)
    turns = rng.permutation(rows).reshape(CYCLE, -1)
    ids = np.hstack([turns, zipf(rng, rows, rows).reshape(CYCLE, -1)])
    return normals(param=(rows, WIDTH), grad=(ids.shape[1] if update.sparse else rows, WIDTH)) | {"ids": ids}


def _miniflow(update: Update, inputs: Inputs, device: str) -> Any:
    import miniflow as mf

    with mf.Program() as program:
        param = mf.parameter("param", inputs["param"].shape, init=inputs["param"])
        grad, ids = mf.data("grad", [-1, WIDTH]), mf.data("ids", [-1], "int64")
        if update.sparse:
            (grad,) = mf.gradients([mf.layers.lookup_table(param, ids)], [param], [grad])
        optimizer = getattr(mf.optimizer, update.optimizer)(
            RATE, lazy=update.lazy, clip_norm=update.clip_norm
        )
        optimizer.apply_gradients([(param, grad)])
    executor, values = mf.Executor(device), to_miniflow(inputs["grad"], device)
    feeds = itertools.cycle([{"grad": values, "ids": to_miniflow(ids, device)} for ids in inputs["ids"]])
    return (
        lambda: executor.run(program, next(feeds), []),
        lambda: [np.asarray(executor.scope["param"]) - inputs["param"]],
    )


def _torch(update: Update, inputs: Inputs, device: str) -> Any:
    import torch

    torch.sparse.check_sparse_tensor_invariants.disable()
    param, values = to_torch(inputs["param"], device), to_torch(inputs["grad"], device)
    batches, dense = itertools.cycle(to_torch(inputs["ids"], device).unbind()), torch.zeros_like(param)
    sweeps = update.optimizer == "Adam" and not update.lazy
    lazy_adam = partial(torch.optim.SparseAdam, eps=1e-8 * 0.001**0.5)  # it adds this before the correction
    optimizer = {
        "SGD": torch.optim.SGD,
        "Momentum": partial(torch.optim.SGD, momentum=0.9, fused=True),
        "Adagrad": partial(torch.optim.Adagrad, eps=1e-6, fused=device == "cpu" and not update.sparse),
        "Adam": lazy_adam if update.lazy else partial(torch.optim.Adam, fused=True),
        "AdamW": partial(torch.optim.AdamW, weight_decay=DECAY, fused=True),
    }[update.optimizer]([param], lr=RATE)

    def plain_step() -> tuple[()]:
        if update.sparse:
            param.index_add_(0, next(batches), values * -RATE)
        else:
            param.add_(values, alpha=-RATE)
        return ()

    def step() -> tuple[()]:
        if not update.sparse:
            param.grad = values
        elif sweeps:
            param.grad = dense.zero_().index_add_(0, next(batches), values)
        else:
            param.grad = torch.sparse_coo_tensor(next(batches)[None], values, param.shape)
        if update.clip_norm:
            torch.nn.utils.clip_grad_norm_(param, update.clip_norm)
        optimizer.step()
        return ()

    return plain_step if update.optimizer == "SGD" else step, lambda: [param.cpu().numpy() - inputs["param"]]


def _jax(update: Update, inputs: Inputs, device: str) -> Any:
    import jax
    import jax.numpy as jnp

    def advance(state: tuple[Any, ...], g: Any, ids: Any) -> tuple[Any, ...]:
        p, m, v, t = state
        if update.sparse and update.optimizer == "SGD":
            return p.at[ids].add(-RATE * g, mode="promise_in_bounds"), m, v, t
        if update.sparse:
            g = jnp.zeros_like(p).at[ids].add(g, mode="promise_in_bounds")
        if update.lazy:  # a repeated id computes the same row again, and writes the same values
            g, t = g[ids], t + 1
            mean, squares = 0.9 * m[ids] + 0.1 * g, 0.999 * v[ids] + 0.001 * g * g
            rows = p[ids] - RATE * mean / (1 - 0.9**t) / (jnp.sqrt(squares / (1 - 0.999**t)) + 1e-8)
            return p.at[ids].set(rows), m.at[ids].set(mean), v.at[ids].set(squares), t
        if update.clip_norm:
            g = g * jnp.minimum(1, update.clip_norm / jnp.sqrt(jnp.vdot(g, g)))
        if update.optimizer == "Momentum":
            g = m = 0.9 * m + g
        elif update.optimizer == "Adagrad":
            m = m + g * g
            g = g / (jnp.sqrt(m) + 1e-6)
        elif update.optimizer != "SGD":
            m, v, t = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, t + 1
            g = m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8)
        return p - RATE * (g + DECAY * p if update.optimizer == "AdamW" else g), m, v, t

    compiled, shape = jax.jit(advance, donate_argnums=0), inputs["param"].shape
    state = to_jax(inputs["param"]), jnp.zeros(shape), jnp.zeros(shape), jnp.zeros(())
    values, batches = to_jax(inputs["grad"]), itertools.cycle([*map(to_jax, inputs["ids"])])

    def step() -> tuple[()]:
        nonlocal state
        state = compiled(state, values, next(batches))
        state[0].block_until_ready()
        return ()

    return step, lambda: [np.asarray(state[0]) - inputs["param"]]
