"""Parameter updates. An output `SOut` replaces the input `S` in the scope, if that is a parameter.

Every update first adds `weight_decay * p` to the gradient, where `p` is finite. A sparse gradient gives the
same result as a dense one, unless `lazy` is set: then the rows that it lacks are left alone. Given When, one
bool, an op changes nothing unless that is true, and takes a sparse gradient as a dense one.
"""

from typing import Annotated

import numpy as np
from pydantic import Field

from miniflow.core.dtypes import INTS
from miniflow.core.errors import InvalidError
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import (
    NonNegative,
    Positive,
    Probability,
    one_element,
    same_dtype,
    same_shape,
)

Beta = Annotated[float, Field(ge=0, lt=1)]


def _check_condition(when: Variable | None) -> None:
    if when is not None:
        same_dtype(when, among=["bool"])
        one_element(when)


def _check_update(
    param: Variable, grad: Variable, learning_rate: Variable, when: Variable | None, *moments: Variable
) -> None:
    _check_condition(when)
    same_dtype(param, grad, learning_rate, *moments)
    same_shape(param, grad, *moments)
    one_element(learning_rate)


@op(outputs=["ParamOut"], no_grad=True)
def sgd(
    param: Variable,
    grad: Variable,
    learning_rate: Variable,
    weight_decay: NonNegative = 0.0,
    lazy: bool = False,
    when: Variable | None = None,
) -> Variable:
    """`p -= lr * g`. Without weight decay, a sparse gradient costs only its rows."""
    _check_update(param, grad, learning_rate, when)
    return param.updated()


@op(outputs=["ParamOut", "VelocityOut"], no_grad=True)
def momentum(
    param: Variable,
    grad: Variable,
    learning_rate: Variable,
    velocity: Variable,
    mu: Probability,
    use_nesterov: bool = False,
    weight_decay: NonNegative = 0.0,
    lazy: bool = False,
    when: Variable | None = None,
) -> tuple[Variable, Variable]:
    """`v = mu * v + g`, then `p -= lr * v`; with `use_nesterov`, `p -= lr * (g + mu * v)`."""
    _check_update(param, grad, learning_rate, when, velocity)
    return param.updated(), velocity.updated()


@op(outputs=["ParamOut", "MomentOut"], no_grad=True)
def adagrad(
    param: Variable,
    grad: Variable,
    learning_rate: Variable,
    moment: Variable,
    epsilon: Positive = 1e-6,
    weight_decay: NonNegative = 0.0,
    lazy: bool = False,
    when: Variable | None = None,
) -> tuple[Variable, Variable]:
    """`m += g * g`, then `p -= lr * g / (sqrt(m) + epsilon)`.

    Without weight decay, a sparse gradient costs only its rows.
    """
    _check_update(param, grad, learning_rate, when, moment)
    return param.updated(), moment.updated()


@op(outputs=["ParamOut", "Moment1Out", "Moment2Out", "Beta1PowOut", "Beta2PowOut"], no_grad=True)
def adam(
    param: Variable,
    grad: Variable,
    learning_rate: Variable,
    moment1: Variable,
    moment2: Variable,
    beta1_pow: Variable,
    beta2_pow: Variable,
    beta1: Beta = 0.9,
    beta2: Beta = 0.999,
    epsilon: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
    decoupled: bool = False,
    lazy: bool = False,
    when: Variable | None = None,
) -> tuple[Variable, Variable, Variable, Variable, Variable]:
    """Adam. The moments are running means of `g` and `g * g`; the powers start at `beta1` and `beta2`.

    `p -= lr * (m / (1 - Beta1Pow)) / (sqrt(v / (1 - Beta2Pow)) + epsilon)`, and then each power is
    multiplied by its beta. `decoupled` (AdamW) takes `lr * weight_decay * p` from `p` and leaves `g` alone.
    """
    _check_update(param, grad, learning_rate, when, moment1, moment2)
    same_dtype(param, beta1_pow, beta2_pow)
    one_element(beta1_pow)
    one_element(beta2_pow)
    if np.array(max(beta1, beta2), param.dtype) == 1:
        raise InvalidError(f"the betas must be below 1, but {max(beta1, beta2)} rounds to 1 in {param.dtype}")
    return param.updated(), moment1.updated(), moment2.updated(), beta1_pow.updated(), beta2_pow.updated()


@op(no_grad=True)
def increment(x: Variable, when: Variable | None = None) -> Variable:
    """X + 1, for a counter in the scope. The other ops of the step see the old value."""
    same_dtype(x, among=INTS)
    _check_condition(when)
    return x.updated()
