"""Operators, indexing and the array functions in float32, forward plus backward.

Small is 48 rows and large is 32,000 (16 MB), of 128 columns. A slice feeds one more op, since alone it is a
view in PyTorch. The libraries' random numbers differ, so they are not compared. Only miniflow's `batch_norm`
and PyTorch's keep running statistics.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.case import Case, Options
from benchmarks.dense_ops import WIDTH, Table, above_one, changed, uncompared

BOTH = "x", "y"
HEADS, LENGTH, PICKS = 4, 16, 8


def cases(options: Options) -> Iterator[Case]:
    tables = Table("small", 48, options.device), Table("large", 32_000, options.device)
    for family in elementwise, activations, along_rows, indexing, normalization:
        for pair in zip(*map(family, tables), strict=True):
            yield from pair


def elementwise(t: Table) -> Iterator[Case]:
    pair = t.inputs(y=(t.rows, WIDTH))
    yield t.case("x ** 3", lambda _, x: x**3)
    yield t.case("x ** y", lambda _, x, y: x**y, inputs=changed(pair, x=above_one), wrt=BOTH)
    yield t.case("x % 0.7", lambda _, x: x % 0.7)
    yield t.case("abs", lambda _, x: abs(x))
    yield t.case("sin", lambda library, x: library.sin(x), jax=lambda jax, x: jax.numpy.sin(x))
    yield t.case(
        "where",
        lambda library, x, y: library.where(x > 0, x, y),
        jax=lambda jax, x, y: jax.numpy.where(x > 0, x, y),
        inputs=pair,
        wrt=BOTH,
    )
    yield t.case(
        "maximum",
        lambda library, x, y: library.maximum(x, y),
        jax=lambda jax, x, y: jax.numpy.maximum(x, y),
        inputs=pair,
        wrt=BOTH,
    )
    noise = t.case(
        "normal_like",
        lambda L, x: x * L.normal_like(x),
        lambda torch, x: x * torch.randn_like(x),
        lambda jax, x, seed: x * jax.random.normal(jax.random.key(seed), x.shape),
        lambda: {**t.inputs()(), "seed": np.array(1, np.int32)},
    )
    forms = {side: {k: partial(uncompared, v) for k, v in own.items()} for side, own in noise.forms.items()}
    yield replace(noise, forms=forms)


def activations(t: Table) -> Iterator[Case]:
    def named(name: str) -> Case:
        return t.case(
            name,
            lambda L, x: getattr(L, name)(x),
            lambda torch, x: getattr(torch.nn.functional, name)(x),
            lambda jax, x: getattr(jax.nn, name)(x),
        )

    yield from map(named, ("softplus", "silu", "elu", "leaky_relu"))


def along_rows(t: Table) -> Iterator[Case]:
    column = t.inputs((t.rows,))
    yield t.case(
        "log_softmax", lambda library, x: library.log_softmax(x, 1), jax=lambda jax, x: jax.nn.log_softmax(x)
    )
    yield t.case(
        "logsumexp",
        lambda library, x: library.logsumexp(x, 1),
        jax=lambda jax, x: jax.nn.logsumexp(x, 1),
        inputs=column,
    )
    yield t.case("cumsum", lambda library, x: library.cumsum(x, 1), jax=lambda _, x: x.cumsum(1))
    yield t.case("min", lambda _, x: x.min(1), lambda _, x: x.min(1).values, inputs=column)
    yield t.case(
        "topk",
        lambda library, x: library.topk(x, PICKS)[0],
        jax=lambda jax, x: jax.lax.top_k(x, PICKS)[0],
        inputs=t.inputs((t.rows, PICKS)),
    )


def indexing(t: Table) -> Iterator[Case]:
    half = t.inputs((t.rows, WIDTH // 2))

    def with_ids(inputs: Any, high: int, *shape: int) -> Any:
        return lambda: {**inputs(), "ids": np.random.default_rng(1).integers(high, size=shape)}

    def product(first: Any, second: Any) -> Any:
        return first * second

    yield t.case("x[:, ::2] * x[:, 1::2]", lambda _, x: x[:, ::2] * x[:, 1::2], inputs=half)
    yield t.case(
        "split",
        lambda L, x: product(*L.split(x, 2, 1)),
        lambda _, x: product(*x.chunk(2, 1)),
        lambda jax, x: product(*jax.numpy.split(x, 2, 1)),
        half,
    )
    yield t.case(
        "stack",
        lambda library, x, y: library.stack([x, y], 1),
        jax=lambda jax, x, y: jax.numpy.stack([x, y], 1),
        inputs=t.inputs((t.rows, 2, WIDTH), y=(t.rows, WIDTH)),
        wrt=BOTH,
    )
    yield t.case(
        "take_along_axis",
        lambda L, x, ids: L.take_along_axis(x, ids, 1),
        lambda _, x, ids: x.gather(1, ids),
        lambda jax, x, ids: jax.numpy.take_along_axis(x, ids, 1),
        with_ids(t.inputs((t.rows, PICKS)), WIDTH, t.rows, PICKS),
    )
    yield t.case(
        "scatter_add",
        lambda L, x, ids, y: L.scatter_add(x, ids, y),
        lambda _, x, ids, y: x.index_add(0, ids, y),
        lambda _, x, ids, y: x.at[ids].add(y),
        with_ids(
            t.inputs((t.rows // 8, WIDTH), x=(t.rows // 8, WIDTH), y=(t.rows, WIDTH)), t.rows // 8, t.rows
        ),
        wrt=["y"],
    )
    yield t.case(
        "one_hot",
        lambda L, ids: L.one_hot(ids, WIDTH),
        lambda torch, ids: torch.zeros(len(ids), WIDTH, device=ids.device).scatter_(1, ids[:, None], 1.0),
        lambda jax, ids: jax.nn.one_hot(ids, WIDTH),
        with_ids(dict, WIDTH, t.rows),
        wrt=[],
    )


def turns() -> tuple[np.ndarray, np.ndarray]:
    """The cosines and sines of a rotary encoding, as [position, 1, pair]."""
    width = WIDTH // HEADS
    angles = np.arange(LENGTH)[:, None, None] / 10000.0 ** (np.arange(0, width, 2) / width)
    return np.cos(angles).astype("float32"), np.sin(angles).astype("float32")


def rotated(concatenate: Any, x: Any, cos: Any, sin: Any) -> Any:
    first, second = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return concatenate([first * cos - second * sin, first * sin + second * cos], -1)


@cache
def kept_by_torch(torch: Any, device: Any) -> list[Any]:
    """The rotary tables, and then a running mean and variance."""
    return [torch.tensor(a, device=device) for a in (*turns(), *np.ones((2, WIDTH), "float32"))]


def normalization(t: Table) -> Iterator[Case]:
    heads = t.rows // LENGTH, LENGTH, HEADS, WIDTH // HEADS
    yield t.case(
        "l2_normalize",
        lambda L, x: L.l2_normalize(x),
        lambda torch, x: torch.nn.functional.normalize(x),
        lambda jax, x: x * jax.lax.rsqrt((x * x).sum(1, keepdims=True)),
    )
    yield t.case(
        "rms_norm",
        lambda L, x, scale: L.rms_norm(x, scale),
        lambda torch, x, scale: torch.rms_norm(x, [WIDTH], scale, 1e-6),
        lambda jax, x, scale: x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6) * scale,
        t.inputs(scale=(WIDTH,)),
        wrt=("x", "scale"),
    )
    yield t.case(
        "batch_norm",
        lambda L, x, scale, bias: L.batch_norm(x, scale, bias),
        lambda torch, x, scale, bias: torch.nn.functional.batch_norm(
            x, *kept_by_torch(torch, x.device)[2:], scale, bias, training=True
        ),
        lambda jax, x, scale, bias: (x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-5) * scale + bias,
        t.inputs(scale=(WIDTH,), bias=(WIDTH,)),
        wrt=("x", "scale", "bias"),
    )
    yield t.case(
        "rotary_encoding",
        lambda L, x: L.rotary_encoding(x),
        lambda torch, x: rotated(torch.cat, x, *kept_by_torch(torch, x.device)[:2]),
        lambda jax, x: rotated(jax.numpy.concatenate, x, *turns()),
        t.inputs(heads, x=heads),
    )
