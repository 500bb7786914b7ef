"""Softmax over packed sequences, as the peers write it. Each takes its library first."""

from typing import Any


def scatter_softmax(torch: Any, x: Any, segments: Any, lengths: Any) -> Any:
    top = x.new_full(lengths.shape, -torch.inf).scatter_reduce_(0, segments, x.detach(), "amax")
    powers = (x - top.index_select(0, segments)).exp()
    return powers / x.new_zeros(lengths.shape).scatter_add(0, segments, powers).gather(0, segments)


def reduce_softmax(torch: Any, x: Any, segments: Any, lengths: Any) -> Any:
    top = torch.segment_reduce(x.detach(), "max", lengths=lengths, unsafe=True)
    powers = (x - top.index_select(0, segments)).exp()
    return powers / torch.segment_reduce(powers, "sum", lengths=lengths, unsafe=True).gather(0, segments)


def jax_softmax(jax: Any, x: Any, segments: Any, lengths: Any) -> Any:
    hints = {"indices_are_sorted": True, "mode": "promise_in_bounds"}
    top = jax.ops.segment_max(jax.lax.stop_gradient(x), segments, len(lengths), **hints)
    powers = jax.numpy.exp(x - top.at[segments].get(**hints))
    return powers / jax.ops.segment_sum(powers, segments, len(lengths), **hints).at[segments].get(**hints)
