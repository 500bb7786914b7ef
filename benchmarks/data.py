"""Seeded inputs, and their conversion for each library."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """Packed rows, and the index arrays with which peers do without a LoD."""

    data: np.ndarray
    lengths: np.ndarray
    outer: np.ndarray | None = None  # the lengths of a level above, which counts sequences

    @property
    def levels(self) -> list[np.ndarray]:
        return [self.lengths] if self.outer is None else [self.outer, self.lengths]

    @property
    def offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @property
    def segments(self) -> np.ndarray:
        """The sequence of each row."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def positions(self) -> np.ndarray:
        """The place of each row in its sequence."""
        return np.arange(len(self.data)) - np.repeat(self.offsets[:-1], self.lengths)


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def normals(**shapes: tuple[int, ...]) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {name: normal(rng, *shape) for name, shape in shapes.items()}


def long_tailed(rng: np.random.Generator, count: int, mean: float) -> np.ndarray:
    """Log-normal lengths, from 1 to 16 times the mean."""
    return rng.lognormal(np.log(mean) - 0.5, 1.0, count).round().clip(1, 16 * mean).astype(np.int64)


def cut(rng: np.random.Generator, data: np.ndarray, mean: float) -> Ragged:
    """`data`, cut into sequences of long-tailed lengths."""
    ends = np.cumsum(long_tailed(rng, int(2 * len(data) / mean) + 16, mean))
    return Ragged(data, np.diff(ends[ends < len(data)], prepend=0, append=len(data)))


def zipf(rng: np.random.Generator, count: int, vocabulary: int) -> np.ndarray:
    """Ids whose frequency is inversely proportional to their rank, scattered over the table."""
    weights = 1 / np.arange(1, vocabulary + 1)
    return rng.choice(np.random.default_rng(0).permutation(vocabulary), count, p=weights / weights.sum())


def position_encoding(length: int, width: int) -> np.ndarray:
    angles = np.arange(length)[:, None] / 10000 ** np.linspace(0, 1, width // 2)
    return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)


def to_miniflow(value: np.ndarray | Ragged, device: str) -> Any:
    import miniflow as mf

    if isinstance(value, Ragged):
        return mf.LoDTensor.from_lengths(to_miniflow(value.data, device), value.levels)
    if device == "cpu":
        return value
    import cupy

    return cupy.asarray(value)


def feeds(batches: Sequence[Mapping[str, Any]], device: str) -> Iterator[dict[str, Any]]:
    """The batches over and over, each time as new `LoDTensor`s made from arrays and lengths."""
    import miniflow as mf

    placed = [
        [(k, to_miniflow(rows(v), device), isinstance(v, Ragged) and v.levels) for k, v in batch.items()]
        for batch in batches
    ]
    return (
        {name: mf.LoDTensor.from_lengths(data, levels) if levels else data for name, data, levels in batch}
        for batch in itertools.cycle(placed)
    )


def to_torch(value: np.ndarray | Ragged, device: str) -> Any:
    import torch

    return torch.tensor(rows(value), device=device)


def to_jax(value: np.ndarray | Ragged) -> Any:
    import jax

    return jax.numpy.array(rows(value))


def rows(value: np.ndarray | Ragged) -> np.ndarray:
    return value.data if isinstance(value, Ragged) else value
