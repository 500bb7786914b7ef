"""Parameter updates. An output `SOut` replaces the input `S` in the scope, if that is a parameter."""

from typing import Annotated

from pydantic import Field

from miniflow.core.dims import agree, product
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import same_dtype, same_shape

Epsilon = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _check_update(param: Variable, grad: Variable, learning_rate: Variable, *moments: Variable) -> None:
    same_dtype(param, grad, learning_rate, *moments)
    same_shape(param, grad, *moments)
    agree(product(learning_rate.dims), 1)


@op(outputs=["ParamOut"], no_grad=True)
def sgd(param: Variable, grad: Variable, learning_rate: Variable) -> Variable:
    """`p -= lr * g`. A sparse gradient costs only its rows."""
    _check_update(param, grad, learning_rate)
    return param.updated()


@op(outputs=["ParamOut", "MomentOut"], no_grad=True)
def adagrad(
    param: Variable, grad: Variable, learning_rate: Variable, moment: Variable, epsilon: Epsilon = 1e-6
) -> tuple[Variable, Variable]:
    """`m += g * g`, then `p -= lr * g / (sqrt(m) + epsilon)`. A sparse gradient costs only its rows."""
    _check_update(param, grad, learning_rate, moment)
    return param.updated(), moment.updated()
