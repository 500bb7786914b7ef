"""Learning rates that change with the step. Any function from the step's variable to a rate's is one too."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from numbers import Integral, Real

from miniflow.core.errors import InvalidError
from miniflow.core.variable import Variable
from miniflow.ops.activations import clip, cos, exp

# Gets the number of steps taken so far, as a 0-D float64 variable.
Schedule = Callable[[Variable], Variable]


def check_rates(*rates: object) -> None:
    for rate in rates:
        if not (isinstance(rate, Real) and 0 <= float(rate) < math.inf):
            raise InvalidError(f"a learning rate must be a finite number from 0 up, but is {rate!r}")


def _check_steps(*counts: object) -> None:
    for count in counts:
        if not (isinstance(count, Integral) and int(count) > 0):
            raise InvalidError(f"a number of steps must be a whole number from 1 up, but is {count!r}")


def linear_decay(learning_rate: float, steps: int, final: float = 0.0) -> Schedule:
    """A straight line from `learning_rate` to `final`, where it stays after `steps`."""
    check_rates(learning_rate, final)
    _check_steps(steps)
    return lambda step: final + (learning_rate - final) * clip(1 - step / steps, min=0)


def cosine_decay(learning_rate: float, steps: int, final: float = 0.0) -> Schedule:
    """Half a cosine wave from `learning_rate` to `final`, where it stays after `steps`."""
    check_rates(learning_rate, final)
    _check_steps(steps)
    return lambda step: final + (learning_rate - final) / 2 * (1 + cos(math.pi * clip(step / steps, max=1)))


def exponential_decay(learning_rate: float, steps: int, decay_rate: float) -> Schedule:
    """`learning_rate * decay_rate ** (step / steps)`."""
    check_rates(learning_rate)
    _check_steps(steps)
    if not (isinstance(decay_rate, Real) and 0 < decay_rate <= 1):
        raise InvalidError(f"decay_rate must be above 0 and at most 1, but is {decay_rate!r}")
    return lambda step: learning_rate * exp(step * (math.log(decay_rate) / steps))


def piecewise_decay(boundaries: Sequence[int], values: Sequence[float]) -> Schedule:
    """`values[0]` at first, and `values[i + 1]` from step `boundaries[i]` on."""
    check_rates(*values)
    _check_steps(*boundaries)
    if len(values) != len(boundaries) + 1 or any(a >= b for a, b in pairwise(boundaries)):
        raise InvalidError(
            f"expected rising boundaries and one value more, but got {boundaries} and {values}"
        )

    def schedule(step: Variable) -> Variable:
        rate = 0 * step + values[0]
        for boundary, value in zip(boundaries, values[1:], strict=True):
            passed = clip(step - (boundary - 1), 0, 1)
            rate = (1 - passed) * rate + passed * value
        return rate

    return schedule


def warmup(learning_rate: float | Schedule, steps: int) -> Schedule:
    """Rise in a straight line over the first `steps`, and then follow a rate or a schedule from its start."""
    if not callable(learning_rate):
        check_rates(learning_rate)
    _check_steps(steps)

    def schedule(step: Variable) -> Variable:
        full = learning_rate(clip(step - steps, min=0)) if callable(learning_rate) else learning_rate
        return clip((step + 1) / steps, max=1) * full

    return schedule
