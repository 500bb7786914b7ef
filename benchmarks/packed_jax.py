"""The functions that step_models.py asks of a peer, in JAX. `s` is a `Segments`; rows are packed."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.ragged_batch import SORTED, SURE
from benchmarks.step_case import BETA1, BETA2

Array = jax.Array


class Scatters:
    relu, tanh, sigmoid = map(staticmethod, (jax.nn.relu, jnp.tanh, jax.nn.sigmoid))
    leaky_relu = staticmethod(jax.nn.leaky_relu)

    def cross_entropy(self, logits: Array, label: Array) -> Array:
        chosen = jnp.where(label[:, None] == jnp.arange(logits.shape[1]), logits, 0).sum(1)
        return (jax.nn.logsumexp(logits, 1) - chosen).mean()

    def binary_cross_entropy(self, logits: Array, label: Array) -> Array:
        return (jax.nn.softplus(logits) - logits * label).mean()

    def fc(self, p: Any, name: str, x: Array) -> Array:
        return x @ p[f"{name}.w"] + p[f"{name}.b"]

    def concat(self, parts: list[Array]) -> Array:
        return jnp.concatenate(parts, 1)

    def shift(self, x: Array, by: int) -> Array:
        return jax.lax.pad(x, 0.0, [(by, -by, 0), (0, 0, 0)])

    def take(self, x: Array, index: Array) -> Array:
        return x.at[index].get(**SURE)

    def expand(self, x: Array, s: Any) -> Array:
        return x.at[s.ids].get(**SORTED)

    def sum(self, x: Array, s: Any) -> Array:
        return jax.ops.segment_sum(x, s.ids, len(s.lengths), **SORTED)

    def max(self, x: Array, s: Any) -> Array:
        return jax.ops.segment_max(x, s.ids, len(s.lengths), **SORTED)

    def shifted(self, x: Array, s: Any) -> Array:
        return x - self.expand(self.max(jax.lax.stop_gradient(x), s), s)

    def softmax(self, x: Array, s: Any) -> Array:
        powers = jnp.exp(self.shifted(x, s))
        return powers / self.expand(self.sum(powers, s), s)

    def log_softmax(self, x: Array, s: Any) -> Array:
        shifted = self.shifted(x, s)
        return shifted - self.expand(jnp.log(self.sum(jnp.exp(shifted), s)), s)

    def weighted_sum(self, x: Array, weights: Array, s: Any) -> Array:
        return self.sum(x * weights, s)

    def aggregate(self, x: Array, index: Array, weights: Array, s: Any) -> Array:
        """The weighted sum of `x[index]`, which is [E, H, D], with a weight for each edge and head."""
        return self.sum(self.take(x, index) * weights[:, :, None], s)


class Products(Scatters):
    """Sums and expands by a product with a [B, N] matrix of zeros and ones."""

    def members(self, s: Any) -> Array:
        return jax.nn.one_hot(s.ids, len(s.lengths), axis=0)

    def expand(self, x: Array, s: Any) -> Array:
        return jnp.tensordot(self.members(s), x, (0, 0))

    def sum(self, x: Array, s: Any) -> Array:
        return jnp.tensordot(self.members(s), x, 1)


def adam_start(p: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, p), jax.tree.map(jnp.zeros_like, p), jnp.zeros(())


def adam(p: Any, moments: Any, gradients: Any, rate: float, epsilon: float) -> tuple[Any, Any]:
    """The new parameters and moments."""
    means = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, moments[0], gradients)
    squares = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, moments[1], gradients)
    count = moments[2] + 1
    root = jnp.sqrt(1 - BETA2**count)
    scale = rate * root / (1 - BETA1**count)
    moved = jax.tree.map(lambda w, m, v: w - scale * m / (jnp.sqrt(v) + epsilon * root), p, means, squares)
    return moved, (means, squares, count)
