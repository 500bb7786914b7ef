"""The forward-only ops of examples/forward_only.py: forward plus backward, in float32.

"By hand" is miniflow with a backward kernel written for the op. There are 16,000 rows of 128, in sequences of
long-tailed lengths with mean 50. MaxSim has 4,000 such rows, and queries of mean length 8. The peers get
ready made every index array that follows from the LoD alone.
"""

import importlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import JAX, MINIFLOW, TORCH, Case, Options, Side
from benchmarks.data import Ragged, cut, long_tailed, normal
from benchmarks.op_case import Function, Inputs, in_jax, in_miniflow, in_torch
from benchmarks.ragged_batch import SORTED, SURE, UNIQUE

BY_HAND = Side("by hand", "miniflow")
ROWS, WIDTH, BUCKETS = 16_000, 128, 4


def cases(options: Options) -> Iterator[Case]:
    def case(op: str, inputs: Callable[[], Inputs], wrt: list[str], torch: list, jax: list) -> Case:
        forms = {
            MINIFLOW: {"op": partial(in_miniflow, _op("examples.forward_only", op, wrt), wrt, {})},
            BY_HAND: {"op": partial(in_miniflow, _op("benchmarks.by_hand", f"{op}_by_hand", wrt), wrt, {})},
            TORCH: {form.__name__: partial(in_torch, form, wrt) for form in torch},
            JAX: {form.__name__: partial(in_jax, form, wrt) for form in jax},
        }
        return Case(op, inputs, forms)

    yield case("rms_scale", rows, ["x", "weight"], [rms_built_in, rms_torch], [rms_jax])
    yield case("max_sim", pairs, ["query", "document"], [max_sim_torch], [max_sim_jax])
    yield case("gated_scan", rows, ["x", "gate"], [scan_by_steps], [scan_serial, scan_associative])
    yield case("log_sum_exp_pool", partial(rows, pooled=True), ["x"], [pool_torch], [pool_jax])
    yield case("rotary", rows, ["x"], [rotary_torch], [rotary_jax])


def _op(module: str, name: str, inputs: list[str]) -> Function:
    """An op as a function of these inputs. Only the process that calls it imports miniflow."""

    def function(_: Any, **given: Any) -> Any:
        return getattr(importlib.import_module(module), name)(**given)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ["_", *inputs]]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def rows(pooled: bool = False) -> Inputs:
    rng = np.random.default_rng(0)
    x = cut(rng, normal(rng, ROWS, WIDTH), 50)
    angles = np.arange(x.lengths.max())[:, None] / 10000.0 ** (np.arange(WIDTH // 2) / (WIDTH // 2))
    by_step = np.lexsort([-x.lengths[x.segments], x.positions])
    return {
        "x": x,
        "weight": normal(rng, WIDTH),
        "gate": Ragged(rng.random((ROWS, WIDTH), np.float32), x.lengths),
        "cotangent": normal(rng, len(x.lengths) if pooled else ROWS, WIDTH),
        "segments": x.segments,
        "lengths": x.lengths,
        "continues": (x.positions > 0)[:, None],
        "cos": np.cos(angles).astype(np.float32),
        "sin": np.sin(angles).astype(np.float32),
        "positions": x.positions,
        "by_step": by_step,
        "from_steps": np.argsort(by_step),
        "alive": np.bincount(x.positions),
    }


def pairs() -> Inputs:
    """The peers score each query row with each row of its document, in padded batches of similar lengths."""
    rng = np.random.default_rng(0)
    document = cut(rng, normal(rng, ROWS // 4, WIDTH), 50)
    lengths = long_tailed(rng, len(document.lengths), 8)
    query = Ragged(normal(rng, lengths.sum(), WIDTH), lengths)
    order = np.argsort(document.lengths)
    inputs = {"query": query, "document": document, "cotangent": normal(rng, len(lengths))}
    for number, members in enumerate(np.array_split(order, BUCKETS)):
        for name, side in ("q", query), ("d", document):
            steps, sizes = np.arange(side.lengths[members].max()), side.lengths[members, None]
            rows = side.offsets[members, None] + np.minimum(steps, sizes - 1)
            inputs[f"{name}{number}"] = np.stack([rows, steps < sizes])
    return inputs | {"back": np.argsort(order)}


def rms_built_in(torch: Any, x: Any, weight: Any) -> Any:
    return torch.nn.functional.rms_norm(x, [WIDTH], weight, 1e-6)


def rms_torch(torch: Any, x: Any, weight: Any) -> Any:
    return x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-6) * weight


def rms_jax(jax: Any, x: Any, weight: Any) -> Any:
    return x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6) * weight


# A padded document repeats its last row, which changes no maximum.
def max_sim_torch(torch, query, document, q0, d0, q1, d1, q2, d2, q3, d3, back):  # type: ignore[no-untyped-def]
    def padded(x: Any, rows: Any) -> Any:
        return x.index_select(0, rows.ravel()).view(*rows.shape, WIDTH)

    buckets = (q0, d0), (q1, d1), (q2, d2), (q3, d3)
    scores = [((padded(query, q[0]) @ padded(document, d[0]).mT).max(2)[0] * q[1]).sum(1) for q, d in buckets]
    return torch.cat(scores)[back]


def max_sim_jax(jax, query, document, q0, d0, q1, d1, q2, d2, q3, d3, back):  # type: ignore[no-untyped-def]
    buckets = (q0, d0), (q1, d1), (q2, d2), (q3, d3)
    products = [query.at[q[0]].get(**SURE) @ document.at[d[0]].get(**SURE).mT for q, d in buckets]
    scores = [(product.max(2) * q[1]).sum(1) for product, (q, _) in zip(products, buckets, strict=True)]
    return jax.numpy.concatenate(scores).at[back].get(**UNIQUE)


def scan_by_steps(torch: Any, x: Any, gate: Any, by_step: Any, from_steps: Any, alive: Any) -> Any:
    states: list[Any] = []
    steps = (values.index_select(0, by_step).split(alive.tolist()) for values in (x, gate))
    for term, factor in zip(*steps, strict=True):
        states.append(torch.addcmul(term, factor, states[-1][: len(term)]) if states else term)
    return torch.cat(states).index_select(0, from_steps)


def scan_serial(jax: Any, x: Any, gate: Any, continues: Any) -> Any:
    return jax.lax.scan(lambda h, row: (row[1] * h + row[0],) * 2, x[0], (x, gate * continues))[1]


def scan_associative(jax: Any, x: Any, gate: Any, continues: Any) -> Any:
    return jax.lax.associative_scan(lambda a, b: (b[1] * a[0] + b[0], a[1] * b[1]), (x, gate * continues))[0]


def pool_torch(torch: Any, x: Any, segments: Any, lengths: Any) -> Any:
    top = torch.segment_reduce(x.detach(), "max", lengths=lengths, unsafe=True)
    return top + torch.zeros_like(top).index_add(0, segments, (x - top.index_select(0, segments)).exp()).log()


def pool_jax(jax: Any, x: Any, segments: Any, lengths: Any) -> Any:
    top = jax.ops.segment_max(jax.lax.stop_gradient(x), segments, len(lengths), **SORTED)
    powers = jax.numpy.exp(x - top.at[segments].get(**SORTED))
    return top + jax.numpy.log(jax.ops.segment_sum(powers, segments, len(lengths), **SORTED))


def rotary_torch(torch: Any, x: Any, cos: Any, sin: Any, positions: Any) -> Any:
    (a, b), cos, sin = x.chunk(2, 1), cos.index_select(0, positions), sin.index_select(0, positions)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], 1)


def rotary_jax(jax: Any, x: Any, cos: Any, sin: Any, positions: Any) -> Any:
    (a, b), cos, sin = jax.numpy.split(x, 2, 1), cos.at[positions].get(**SURE), sin.at[positions].get(**SURE)
    return jax.numpy.concatenate([a * cos - b * sin, a * sin + b * cos], 1)
