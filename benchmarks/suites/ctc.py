"""`ctc_loss` in float32, from logits: forward plus backward, fetching the losses and the gradient.

A case gives its sequences, the most frames and labels in one, and its classes. Lengths are uniform from half
of the most. The peers get their batch padded already, and return a padded gradient. JAX's form is a
`lax.scan` of `logaddexp`, which its autodiff derives.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import JAX, TORCH, Case, Options
from benchmarks.data import Ragged, normal
from benchmarks.op_case import Inputs, in_jax, in_torch, op_case

IMPOSSIBLE = -1e30  # JAX's gradient of `logaddexp` at -inf would be NaN
SIZES = {
    "lines of text": (8, 32, 8, 37),
    "letters of speech": (32, 400, 80, 29),
    "word pieces": (16, 150, 30, 1024),
    "long transcripts": (4, 800, 200, 29),  # on longer ones, the peers lose too many digits to be compared
}


def cases(options: Options) -> Iterator[Case]:
    peers = {
        TORCH: {"ctc_loss": partial(padded, in_torch, torch_loss)},
        JAX: {"scan": partial(padded, in_jax, jax_loss)},
    }
    for name, sizes in SIZES.items():
        title = "{}: {} of {} frames, {} labels, {} classes".format(name, *sizes)
        case = op_case(
            title, partial(batch, *sizes), options.device, wrt=["logits"], miniflow=loss, torch={}, jax={}
        )
        yield replace(case, forms={**case.forms, **peers})


def loss(L: Any, logits: Any, labels: Any) -> Any:
    return L.ctc_loss(logits, labels)


def batch(count: int, frames: int, labels: int, classes: int) -> Inputs:
    rng = np.random.default_rng(0)
    fractions = rng.uniform(0.5, 1, count)
    frame_counts, label_counts = ((fractions * most).astype(np.int64) for most in (frames, labels))
    return {
        "logits": Ragged(normal(rng, frame_counts.sum(), classes), frame_counts),
        "labels": Ragged(rng.integers(1, classes, label_counts.sum()), label_counts),
        "cotangent": normal(rng, count, 1),
    }


def padded(build: Any, function: Any, inputs: Inputs, device: str) -> Any:
    """A peer's step on [T, B, C] logits and [B, L] labels. Its gradient is packed only to be compared."""

    def pad(x: Ragged) -> np.ndarray:
        out = np.zeros((len(x.lengths), x.lengths.max(), *x.data.shape[1:]), x.data.dtype)
        out[x.segments, x.positions] = x.data
        return out

    logits, labels = inputs["logits"], inputs["labels"]
    arrays = {"logits": pad(logits).swapaxes(0, 1).copy(), "labels": pad(labels)}
    step = build(
        function, ["logits"], {**inputs, **arrays, "frames": logits.lengths, "counts": labels.lengths}, device
    )
    return (lambda: step()[:1]), (lambda: [step()[1][logits.positions, logits.segments]])


def torch_loss(torch: Any, logits: Any, labels: Any, frames: Any, counts: Any) -> Any:
    return torch.nn.functional.ctc_loss(logits.log_softmax(2), labels, frames, counts, reduction="none")[
        :, None
    ]


def jax_loss(jax: Any, logits: Any, labels: Any, frames: Any, counts: Any) -> Any:
    jnp = jax.numpy
    log_probs = jax.nn.log_softmax(logits)
    emissions = jnp.take_along_axis(log_probs, labels[None], 2)
    repeats = jnp.diff(labels, prepend=0) == 0

    def after_label(at_label: Any) -> Any:
        return jnp.pad(at_label, ((0, 0), (1, 0)), constant_values=IMPOSSIBLE)

    def step(before: Any, frame: Any) -> Any:
        (at_blank, at_label), (emit_blank, emit_label, alive) = before, frame
        both = jnp.logaddexp(at_blank, after_label(at_label))
        entering = jnp.where(repeats, at_blank[:, :-1], both[:, :-1])
        after = both + emit_blank, jnp.logaddexp(at_label, entering) + emit_label
        return jax.tree.map(partial(jnp.where, alive), after, before), None

    nowhere = jnp.full(labels.shape, IMPOSSIBLE, logits.dtype)
    alive = jnp.arange(len(logits))[:, None, None] < frames[:, None]
    start = after_label(nowhere).at[:, 0].set(0), nowhere
    (at_blank, at_label), _ = jax.lax.scan(step, start, (log_probs[..., :1], emissions, alive))
    return -jnp.take_along_axis(jnp.logaddexp(at_blank, after_label(at_label)), counts[:, None], 1)
