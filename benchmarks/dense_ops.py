"""The dense ops and losses, each written for miniflow, PyTorch and JAX."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import Case, Form
from benchmarks.data import normals, zipf
from benchmarks.op_case import Function, Inputs, op_case

WIDTH = 128


@dataclass(frozen=True)
class Table:
    """Makes the cases of one size."""

    size: str
    rows: int
    device: str

    def inputs(self, out: tuple[int, ...] | None = None, **shapes: tuple[int, ...]) -> Callable[[], Inputs]:
        """Normal values. X and the output are [rows, WIDTH] unless they are given."""
        matrix = self.rows, WIDTH
        return partial(normals, **{"x": matrix, "cotangent": matrix if out is None else out, **shapes})

    def case(
        self,
        name: str,
        miniflow: Function,
        torch: Function | None = None,
        jax: Function | Mapping[str, Function] | None = None,
        inputs: Callable[[], Inputs] | None = None,
        wrt: Sequence[str] = ("x",),
        compiled: bool = False,
    ) -> Case:
        """A peer without a function of its own runs miniflow's."""
        eager = {"built in": torch or miniflow}
        return op_case(
            f"{name}, {self.size}",
            inputs or self.inputs(),
            self.device,
            wrt=wrt,
            miniflow=miniflow,
            torch=eager,
            jax=jax if isinstance(jax, Mapping) else {"jit": jax or miniflow},
            compiled=eager if compiled and self.size == "large" else {},
        )


def cases(size: str, rows: int, device: str) -> Iterator[Case]:
    for family in activations, arithmetic, reductions, normalization, losses, movement:
        yield from family(Table(size, rows, device))


def changed(inputs: Callable[[], Inputs], **changes: Callable[[Any], Any]) -> Callable[[], Inputs]:
    return lambda: {name: changes.get(name, np.asarray)(value) for name, value in inputs().items()}


def above_one(x: np.ndarray) -> np.ndarray:
    return abs(x) + 1


def activations(t: Table) -> Iterator[Case]:
    def named(name: str, jax_module: str, inputs: Callable[[], Inputs] | None = None) -> Case:
        return t.case(
            name,
            lambda library, x: getattr(library, name)(x),
            jax=lambda jax, x: getattr(getattr(jax, jax_module), name)(x),
            inputs=inputs,
        )

    def gelu(approximate: bool) -> Case:
        return t.case(
            "gelu, tanh form" if approximate else "gelu",
            lambda L, x: L.gelu(x, approximate),
            lambda torch, x: torch.nn.functional.gelu(x, approximate="tanh" if approximate else "none"),
            lambda jax, x: jax.nn.gelu(x, approximate),
        )

    yield from (named(name, "nn") for name in ("relu", "sigmoid"))
    yield from (named(name, "numpy") for name in ("tanh", "exp", "cos"))
    yield from (named(name, "numpy", changed(t.inputs(), x=above_one)) for name in ("log", "sqrt"))
    yield from map(gelu, (False, True))
    yield t.case("clip", lambda library, x: library.clip(x, -1, 1), jax=lambda _, x: x.clip(-1, 1))

    dropout = t.case(
        "dropout",
        lambda L, x: L.dropout(x, 0.25),
        lambda torch, x: torch.nn.functional.dropout(x, 0.25),
        lambda jax, x, seed: x * jax.random.bernoulli(jax.random.key(seed), 0.75, x.shape) / 0.75,
        lambda: {**t.inputs()(), "seed": np.array(1, np.int32)},
        compiled=True,
    )
    forms = {side: {k: partial(uncompared, v) for k, v in own.items()} for side, own in dropout.forms.items()}
    yield replace(dropout, forms=forms)


def uncompared(form: Form, inputs: Inputs, device: str) -> Any:
    step: Any = form(inputs, device)
    return lambda: step()[:0]


def arithmetic(t: Table) -> Iterator[Case]:
    matrix, both = (t.rows, WIDTH), ("x", "y")
    yield t.case("scale", lambda _, x: 3 * x)
    yield t.case("elementwise_add, a row", lambda _, x, y: x + y, inputs=t.inputs(y=(WIDTH,)), wrt=both)
    yield t.case("elementwise_sub", lambda _, x, y: x - y, inputs=t.inputs(y=matrix), wrt=both)
    yield t.case("elementwise_mul, a column", lambda _, x, y: x * y, inputs=t.inputs(y=(t.rows, 1)), wrt=both)
    yield t.case(
        "elementwise_div", lambda _, x, y: x / y, inputs=changed(t.inputs(y=matrix), y=above_one), wrt=both
    )
    yield t.case(
        "add_n",
        lambda L, x, y, z: L.add_n([x, y, z]),
        lambda _, x, y, z: (x + y).add_(z),
        lambda _, x, y, z: x + y + z,
        t.inputs(y=matrix, z=matrix),
    )
    yield t.case("matmul", lambda _, x, y: x @ y, inputs=t.inputs(y=(WIDTH, WIDTH)), wrt=both)


def reductions(t: Table) -> Iterator[Case]:
    def maximum(name: str, axis: int, out: int) -> Case:
        def by_index(jax: Any, x: Any) -> Any:
            return jax.numpy.take_along_axis(x, x.argmax(axis, keepdims=True), axis).ravel()

        return t.case(
            f"reduce_max, {name}",
            lambda L, x: L.reduce_max(x, axis),
            lambda _, x: x.max(axis).values,
            {"max": lambda _, x: x.max(axis), "argmax": by_index},
            t.inputs((out,)),
        )

    def shared(name: str, miniflow: Function, peers: Function, inputs: Any, **options: Any) -> Case:
        return t.case(name, miniflow, peers, peers, inputs, **options)

    yield shared("mean", lambda L, x: L.mean(x), lambda _, x: x.mean(), t.inputs(()))
    yield shared(
        "reduce_sum, columns", lambda L, x: L.reduce_sum(x, 0), lambda _, x: x.sum(0), t.inputs((WIDTH,))
    )
    yield shared(
        "reduce_mean, middle axis",
        lambda L, x: L.reduce_mean(x, 1),
        lambda _, x: x.mean(1),
        t.inputs((t.rows // 16, WIDTH), x=(t.rows // 16, 16, WIDTH)),
    )
    yield maximum("rows", 1, t.rows)
    yield maximum("columns", 0, WIDTH)
    yield shared("argmax", lambda L, x: L.argmax(x, 1), lambda _, x: x.argmax(1), t.inputs(()), wrt=())
    yield shared(
        "squared_l2_norm",
        lambda L, x: L.cast(L.squared_l2_norm(x), "float32"),
        lambda _, x: x.ravel() @ x.ravel(),
        t.inputs(()),
    )


def jax_layer_norm(jax: Any, x: Any, scale: Any, bias: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * scale + bias


def normalization(t: Table) -> Iterator[Case]:
    def softmax(name: str, axis: int) -> Case:
        return t.case(
            name, lambda library, x: library.softmax(x, axis), jax=lambda jax, x: jax.nn.softmax(x, axis)
        )

    yield softmax("softmax", 1)
    yield softmax("softmax, columns", 0)
    yield t.case(
        "layer_norm",
        lambda L, x, scale, bias: L.layer_norm(x, scale, bias),
        lambda torch, x, scale, bias: torch.layer_norm(x, [WIDTH], scale, bias),
        jax_layer_norm,
        t.inputs(scale=(WIDTH,), bias=(WIDTH,)),
        wrt=("x", "scale", "bias"),
        compiled=True,
    )


def jax_cross_entropy(jax: Any, x: Any, label: Any) -> Any:
    return jax.nn.logsumexp(x, 1) - jax.numpy.take_along_axis(x, label[:, None], 1)[:, 0]


def losses(t: Table) -> Iterator[Case]:
    yield t.case(
        "softmax_with_cross_entropy",
        lambda L, x, label: L.softmax_with_cross_entropy(x, label),
        lambda torch, x, label: torch.nn.functional.cross_entropy(x, label, reduction="none"),
        jax_cross_entropy,
        lambda: {**t.inputs((t.rows,))(), "label": np.random.default_rng(1).integers(WIDTH, size=t.rows)},
        compiled=True,
    )
    column = (500_000 if t.size == "large" else t.rows, 1)
    yield t.case(
        "sigmoid_cross_entropy_with_logits",
        lambda L, x, label: L.sigmoid_cross_entropy_with_logits(x, label),
        lambda torch, x, label: torch.nn.functional.binary_cross_entropy_with_logits(
            x, label, reduction="none"
        ),
        lambda jax, x, label: jax.nn.softplus(x) - x * label,
        changed(t.inputs(column, x=column, label=column), label=lambda label: np.sign(label).clip(0)),
        compiled=True,
    )
    yield t.case(
        "margin_rank_loss",
        lambda L, label, x, y: L.margin_rank_loss(label, x, y, 0.5),
        lambda torch, label, x, y: torch.relu(0.5 - label * (x - y)),
        lambda jax, label, x, y: jax.nn.relu(0.5 - label * (x - y)),
        changed(t.inputs(column, x=column, y=column, label=column), label=np.sign),
        wrt=("x", "y"),
    )


def movement(t: Table) -> Iterator[Case]:
    """PyTorch's outputs are made contiguous, as miniflow's and JAX's are. Its gradients may be views."""
    yield t.case(
        "cast",
        lambda L, x: L.cast(x, "int32"),
        lambda _, x: x.int(),
        lambda _, x: x.astype("int32"),
        wrt=(),
    )
    yield t.case(
        "transpose",
        lambda L, x: L.transpose(x, [1, 0]),
        lambda _, x: x.T.contiguous(),
        lambda _, x: x.T,
        t.inputs((WIDTH, t.rows)),
    )
    yield t.case(
        "slice",
        lambda L, x: L.slice(x, [1], [32], [96]),
        lambda _, x: x[:, 32:96].contiguous(),
        lambda _, x: x[:, 32:96],
        t.inputs((t.rows, 64)),
    )
    yield t.case(
        "concat",
        lambda library, x, y: library.concat([x, y], 1),
        jax=lambda jax, x, y: jax.numpy.concatenate([x, y], 1),
        inputs=t.inputs(x=(t.rows, 64), y=(t.rows, 64)),
        wrt=("x", "y"),
    )
    for name in "lookup_table", "gather":
        yield t.case(
            f"{name}, dense gradient",
            partial(lambda name, L, x, ids: getattr(L, name)(x, ids), name),
            lambda _, x, ids: x.index_select(0, ids),
            lambda _, x, ids: x.at[ids].get(mode="promise_in_bounds"),
            lambda: {**t.inputs()(), "ids": zipf(np.random.default_rng(1), t.rows, t.rows)},
        )
