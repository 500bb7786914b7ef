"""Compares outputs with expected values, and gradients with finite differences."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import grad_var_name
from miniflow.testing.guarded import Fault, first
from miniflow.testing.sampling import Case
from miniflow.testing.trial import labelled

# Relative tolerances and step sizes, by the bytes in a float.
VALUE_TOLERANCE = {4: 1e-4, 8: 1e-9}
SLOPE_TOLERANCE = {4: 5e-4, 8: 1e-5}
STEP = {4: 4e-3, 8: 1e-6}
COARSE_SLOPE_TOLERANCE = 2e-2  # where the finite differences are themselves taken in float32
MAX_SLOPES = 1024  # the most elements of one input whose slope is measured
FEW_SLOPES = 24  # the same for a stretched input, which is large
SLACK = 1000  # a safety factor, since one random nudge may have little effect by chance


def slack_of(result: LoDTensor, nudged: LoDTensor) -> float:
    """The error that rounding may cause, judged by how far a result moves when its inputs are nudged."""
    if result.shape != nudged.shape:
        return np.inf
    moved = (result.data != nudged.data) & (result.data == result.data)
    moves = np.abs(result.data[moved] - nudged.data[moved].astype(float))
    return np.inf if np.isnan(moves).any() else SLACK * moves.max(initial=0)


def _worst(
    got: np.ndarray, low: np.ndarray, high: np.ndarray, tolerance: float, slack: float
) -> tuple[list[int], int]:
    """The index of the element furthest outside `low` to `high`, and the number that are outside.

    Where `low` is NaN, any value passes.
    """
    size = np.nan_to_num(np.abs(low), posinf=0)
    allowed = tolerance * (size + 0.1 * size.max(initial=0.01)) + slack
    with np.errstate(invalid="ignore"):
        excess = np.nan_to_num(np.maximum(low - got, got - high) / allowed, nan=np.inf)
    excess = np.where(np.isnan(low) | (got == low), 0, excess)
    at = np.unravel_index(excess.argmax(), excess.shape) if excess.size else ()
    return [*map(int, at)], int((excess > 1).sum())


def check_value(
    slot: str, output: LoDTensor, wanted: Any, source: str, guessed: bool = False, slack: float = 0
) -> None:
    """Raise a Fault unless an output has the wanted shape and values, and the LoD if `wanted` is a LoDTensor.

    In a `guessed` case, which the op's author did not write, a wanted NaN allows any value.
    """
    got, want = np.asarray(output), np.asarray(wanted)
    if got.shape != want.shape and not (want.shape == (0,) and got.size == 0):
        raise Fault(f"{slot} has the inferred shape {list(got.shape)}, but {source} gives {list(want.shape)}")
    if isinstance(wanted, LoDTensor):
        inferred, lod = ([level.tolist() for level in tensor.lod] for tensor in (output, wanted))
        if inferred != lod:
            raise Fault(f"{slot} has the inferred LoD {inferred}, but {source} gives {lod}")
    want = want.reshape(got.shape)
    if got.dtype.kind == "f":
        wrong = np.isnan(want) & ~np.isnan(got) & (not guessed)
    else:
        wrong = (got != want) & (not slack)  # with slack, rounding decides the result, as in a near tie
    at, count = first(wrong) if wrong.any() else [], int(wrong.sum())
    if got.dtype.kind == "f" and not count:
        tolerance = VALUE_TOLERANCE[min(got.itemsize, want.itemsize if want.dtype.kind == "f" else 8)]
        rounded = want.astype(got.dtype)
        at, count = _worst(got, rounded, rounded, tolerance, slack)
    if count:
        raise Fault(
            f"wrong value: {slot}{at} is {got[*at]}, but {source} gives {want[*at]}"
            f" ({count} of {got.size} elements differ)"
        )


class Gradient(NamedTuple):
    label: str  # of the input
    value: LoDTensor
    together: bool  # whether it was computed along with the gradients of the other inputs
    slack: float


def check_slopes(
    function: Callable[[Case], Mapping[str, Any]],
    case: Case,
    weights: Mapping[str, np.ndarray],
    gradients: list[Gradient],
    most: int,
) -> None:
    """Compare each gradient with finite differences of the weighted sum of `function`'s outputs.

    A gradient may lie anywhere between the slopes on its two sides, so kinks and ties pass.
    """
    inputs, centre = labelled(case.inputs), function(case)

    def rise() -> float:
        """How much the weighted sum has changed, now that an input has been moved in place."""
        outputs = function(case)
        pairs = [(np.asarray(outputs[k], float), np.asarray(centre[k], float), weights[k]) for k in weights]
        if any(new.shape != old.shape for new, old, _ in pairs):
            return np.nan
        return sum(np.sum((new - old) * w, where=new != old) for new, old, w in pairs if w.size)

    with np.errstate(all="ignore"):
        slopes = {label: _slopes(inputs[label].data, rise, most) for label in {g.label for g in gradients}}
    for label, gradient, together, slack in gradients:
        (low, high), got = slopes[label], gradient.data
        coarse = inputs[label].dtype.itemsize == 4
        tolerance = COARSE_SLOPE_TOLERANCE if coarse else SLOPE_TOLERANCE[got.itemsize]
        at, count = _worst(got, low, high, tolerance, slack)
        if count:
            when = " when all inputs want one" if together else ""
            raise Fault(
                f"wrong gradient: {grad_var_name(label)}{at} is {got[*at]:.6g}"
                f"{when}, but finite differences give"
                f" {(low[*at] + high[*at]) / 2:.6g} ({count} of {got.size} elements differ)"
            )


def _slopes(array: np.ndarray, rise: Callable[[], float], most: int) -> tuple[np.ndarray, np.ndarray]:
    """The lower and higher one-sided slope at each element; NaN where it was not or cannot be measured."""
    sides = np.full((2, array.size), np.nan)
    for index in np.linspace(0, array.size - 1, min(array.size, most)).round().astype(int):
        value = array.flat[index]
        for side, sign in enumerate((-1, 1) if np.isfinite(value) else ()):
            array.flat[index] = value + sign * STEP[array.itemsize] * max(abs(value), 1)
            sides[side, index] = rise() / (array.flat[index] - value)
        array.flat[index] = value
    sides[:, ~np.isfinite(sides).all(axis=0)] = np.nan
    return sides.min(axis=0).reshape(array.shape), sides.max(axis=0).reshape(array.shape)
