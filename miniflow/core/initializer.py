"""First values for parameters. Any function of (shape, generator) is an initializer too."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Constant:
    """A number, or an array of the parameter's shape."""

    value: ArrayLike = 0

    def __call__(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return np.broadcast_to(self.value, shape)


@dataclass(frozen=True)
class Normal:
    mean: float = 0.0
    std: float = 1.0

    def __call__(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return rng.normal(self.mean, self.std, shape)


@dataclass(frozen=True)
class Uniform:
    low: float = -1.0
    high: float = 1.0

    def __call__(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(self.low, self.high, shape)


@dataclass(frozen=True)
class Xavier:
    """Uniform, with a variance of 2 / (fan in + fan out). The last axis is the fan out."""

    def __call__(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return self.for_shape(shape)(shape, rng)

    def for_shape(self, shape: tuple[int, ...]) -> Uniform:
        fans = math.prod(shape[:-1]) + shape[-1] if len(shape) > 1 else 2 * math.prod(shape)
        limit = math.sqrt(6 / max(fans, 1))
        return Uniform(-limit, limit)
