"""The functions that step_models.py asks of a peer, in PyTorch. `s` is a `Segments`; rows are packed."""

from typing import Any

import torch
from torch.nn import functional

Tensor = torch.Tensor


def spread(index: Tensor, x: Tensor) -> Tensor:
    """A row index for each element, as a view: PyTorch has a parallel scatter for that."""
    return index.view(-1, *[1] * (x.ndim - 1)).expand(-1, *x.shape[1:])


class Scatters:
    # Activations follow a product, whose result nothing else needs.
    relu, tanh, sigmoid = map(staticmethod, (torch.relu_, torch.tanh_, torch.sigmoid_))
    leaky_relu = staticmethod(functional.leaky_relu)
    cross_entropy = staticmethod(functional.cross_entropy)
    binary_cross_entropy = staticmethod(functional.binary_cross_entropy_with_logits)

    def __init__(self, compiled: bool) -> None:
        self.compiled = compiled

    def fc(self, p: Any, name: str, x: Tensor) -> Tensor:
        return torch.addmm(p[f"{name}.b"], x, p[f"{name}.w"])

    def concat(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, 1)

    def shift(self, x: Tensor, by: int) -> Tensor:
        return functional.pad(x, (0, 0, by, -by))

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        """Compiled, the gradient of `index_select` would be a loop of atomic adds."""
        return x.gather(0, spread(index, x)) if self.compiled or x.ndim == 1 else x.index_select(0, index)

    def expand(self, x: Tensor, s: Any) -> Tensor:
        return self.take(x, s.ids)

    def scatter_sum(self, x: Tensor, s: Any) -> Tensor:
        return x.new_zeros(s.lengths.shape[0], *x.shape[1:]).scatter_add_(0, spread(s.ids, x), x)

    def scatter_max(self, x: Tensor, s: Any) -> Tensor:
        lowest = x.new_full((s.lengths.shape[0], *x.shape[1:]), -torch.inf)
        return lowest.scatter_reduce_(0, spread(s.ids, x), x, "amax")

    sum = scatter_sum

    def max(self, x: Tensor, s: Any) -> Tensor:
        """Compiled, PyTorch 2.13's own gradient gives NaN in the text CNN, so it is the mean of the ties."""
        if not self.compiled:
            return self.scatter_max(x, s)
        ties = (x == self.expand(self.scatter_max(x.detach(), s), s)).to(x.dtype)
        return self.scatter_sum(x * ties, s) / self.scatter_sum(ties, s)

    def shifted(self, x: Tensor, s: Any) -> Tensor:
        """Less each sequence's maximum. One column becomes 1-D, where scatters are faster."""
        x = x.squeeze(1)
        return x - self.expand(self.scatter_max(x.detach(), s), s)

    def softmax(self, x: Tensor, s: Any) -> Tensor:
        powers = self.shifted(x, s).exp()
        return (powers / self.expand(self.scatter_sum(powers, s), s)).view_as(x)

    def log_softmax(self, x: Tensor, s: Any) -> Tensor:
        shifted = self.shifted(x, s)
        return (shifted - self.expand(self.scatter_sum(shifted.exp(), s).log(), s)).view_as(x)

    def weighted_sum(self, x: Tensor, weights: Tensor, s: Any) -> Tensor:
        return self.sum(x * weights, s)

    def aggregate(self, x: Tensor, index: Tensor, weights: Tensor, s: Any) -> Tensor:
        """The weighted sum of `x[index]`, which is [E, H, D], with a weight for each edge and head."""
        return self.sum(self.take(x, index) * weights[:, :, None], s)


class Bags(Scatters):
    """Pools by `embedding_bag`, which gathers, weighs and reduces in one kernel."""

    def pool(self, x: Tensor, s: Any, mode: str, weights: Tensor | None = None) -> Tensor:
        rows = torch.arange(x.shape[0], device=x.device)
        return functional.embedding_bag(rows, x, s.starts, mode=mode, per_sample_weights=weights)

    def sum(self, x: Tensor, s: Any) -> Tensor:
        return self.pool(x, s, "sum")

    def max(self, x: Tensor, s: Any) -> Tensor:
        return self.pool(x, s, "max")

    def weighted_sum(self, x: Tensor, weights: Tensor, s: Any) -> Tensor:
        return self.pool(x, s, "sum", weights[:, 0])

    def aggregate(self, x: Tensor, index: Tensor, weights: Tensor, s: Any) -> Tensor:
        edges, heads = weights.shape
        head = torch.arange(heads, device=x.device)[:, None]
        rows, starts = (index * heads + head).flatten(), (s.starts + head * edges).flatten()
        sums = functional.embedding_bag(
            rows, x.flatten(0, 1), starts, mode="sum", per_sample_weights=weights.T.flatten()
        )
        return sums.view(heads, -1, x.shape[2]).transpose(0, 1)
