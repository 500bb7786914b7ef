"""Normalisation layers that are composed from other ops."""

from numbers import Real

from miniflow.core.errors import InvalidError
from miniflow.core.program import current_program
from miniflow.core.variable import Variable
from miniflow.layers.arrays import maximum
from miniflow.layers.dense import layer_name, per_column, weight, width_of
from miniflow.ops import axiswise
from miniflow.ops.axes import stop_gradient
from miniflow.ops.basic import fill_like
from miniflow.ops.checks import same_dtype
from miniflow.ops.state import if_training, moving_average


def rms_norm(
    x: Variable, scale: Variable | bool | None = True, epsilon: float = 1e-6, *, name: str | None = None
) -> Variable:
    """`x / sqrt(mean(x * x) + epsilon) * scale` along the last axis.

    `scale` may be a variable, False, or True for a parameter `<name>.scale`.
    """
    name = layer_name(name, "rms_norm")
    with current_program(x, scale):
        out = axiswise.rms_norm(x, epsilon)
        factor = per_column(x, scale, "scale", f"{name}.scale", 1)
        return out * factor if factor else out


def batch_norm(
    x: Variable,
    scale: Variable | bool | None = True,
    bias: Variable | bool | None = True,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    *,
    name: str | None = None,
) -> Variable:
    """Normalise each column of the last axis over all rows of the batch, then scale and shift.

    `scale` and `bias` are as for `layer_norm`. Each run keeps the share `momentum` of the running statistics
    `<name>.mean` and `<name>.variance` (unbiased), and takes the rest from its batch, if that has two rows or
    more. A test clone normalises by those, and not by its batch.
    """
    name, width = layer_name(name, "batch_norm"), width_of(x)
    same_dtype(x)
    if not (isinstance(momentum, Real) and 0 <= momentum <= 1 and isinstance(epsilon, Real) and epsilon > 0):
        raise InvalidError(
            f"expected a momentum from 0 to 1 and an epsilon above 0, not {momentum} and {epsilon}"
        )
    if x.dtype == "float32" and epsilon < 1e-25:  # a constant column's gradient holds epsilon ** -1.5
        raise InvalidError(f"expected an epsilon of at least 1e-25 for float32, not {epsilon}")
    with current_program(x, scale, bias) as program:
        factor = per_column(x, scale, "scale", f"{name}.scale", 1)
        shift = per_column(x, bias, "bias", f"{name}.bias", 0)
        kept_mean = weight(f"{name}.mean", [width], x.dtype, 0, trainable=False)
        kept_variance = weight(f"{name}.variance", [width], x.dtype, 1, trainable=False)
        rows = range(x.ndim - 1)
        count = fill_like(x[..., :1], 1).sum()
        total, divisor = x.sum(rows), maximum(count, 1)
        # The derivative of `squares` with respect to the mean is 0, so no gradient need flow there.
        # Building `mean` after `squares` keeps backward to two passes over x.
        squares = ((x - stop_gradient(total) / divisor) ** 2).sum(rows)
        mean = total / divisor
        if not program.for_test:
            rate = (count > 1).astype(x.dtype) * (1 - momentum)
            moving_average(kept_mean, mean, rate)
            moving_average(kept_variance, squares / maximum(count - 1, 1), rate)
        gain = (if_training(squares / divisor, kept_variance) + epsilon) ** -0.5
        out = (x - if_training(mean, kept_mean)) * (gain * factor if factor else gain)
        return out + shift if shift else out
