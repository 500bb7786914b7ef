"""Layers that draw random numbers: anew in each run, from the program's seed and a counter in the scope."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from miniflow.core.leaves import parameter
from miniflow.core.program import current_program
from miniflow.core.unnamed import generated_name
from miniflow.core.variable import Variable
from miniflow.ops import random
from miniflow.ops.optimizers import increment


@contextmanager
def seed_counter(stem: str, *inputs: Variable) -> Iterator[Variable]:
    """Enters the inputs' program, and gives the Seed for one random op. Each run but a test's advances it."""
    with current_program(*inputs) as program:
        start = np.random.default_rng([program.seed, program.version]).integers(2**62)
        seed = parameter(generated_name(f"{stem}_seed"), [], "int64", start)
        yield seed
        if not program.for_test:
            increment(seed)


def dropout(x: Variable, dropout_prob: float = 0.5) -> Variable:
    """Zero each element with this probability, and scale the rest up to keep the mean. In a test clone: `x`.

    Each step draws a new mask. The masks follow from the program's seed and a counter in the scope.
    """
    with seed_counter("dropout", x) as seed:
        return random.dropout(x, seed, dropout_prob)


def uniform_like(x: Variable, low: float = 0.0, high: float = 1.0) -> Variable:
    """Numbers from `low` up to but not including `high`, with the shape and LoD of `x`.

    They have its dtype if that is a float type, and else float32. They are repeatable as dropout's masks are.
    """
    with seed_counter("uniform", x) as seed:
        return random.uniform_like(x, seed, low, high)


def normal_like(x: Variable, mean: float = 0.0, std: float = 1.0) -> Variable:
    """The same, from a normal distribution."""
    with seed_counter("normal", x) as seed:
        return random.normal_like(x, seed, mean, std)


def randint_like(x: Variable, low: int, high: int | None = None) -> Variable:
    """int64 numbers from `low` up to but not including `high`; without `high`, from 0 up to `low`."""
    with seed_counter("randint", x) as seed:
        return random.randint_like(x, seed, *((0, low) if high is None else (low, high)))
