"""Optimizers: each appends backward, then one update op for each parameter."""

import math
from collections.abc import Sequence
from numbers import Real

from miniflow.backward import append_backward
from miniflow.core.errors import InvalidError
from miniflow.core.leaves import parameter
from miniflow.core.program import current_program
from miniflow.core.variable import Parameter, Variable
from miniflow.ops import optimizers as ops
from miniflow.ops.basic import fill_constant

Pairs = list[tuple[Variable, Variable]]


class Optimizer:
    """`learning_rate` is a number, or a variable of one element."""

    def __init__(self, learning_rate: float | Variable) -> None:
        valid = isinstance(learning_rate, Real) and 0 <= float(learning_rate) < math.inf
        if not valid and not isinstance(learning_rate, Variable):
            raise InvalidError(
                f"the learning rate must be a number from 0 up or a variable, not {learning_rate!r}"
            )
        self.learning_rate = learning_rate

    def minimize(self, loss: Variable, parameters: Sequence[Variable | str] | None = None) -> Pairs:
        """Make every run of the loss's program a training step. Returns (parameter, gradient) pairs."""
        with current_program(loss).building("optimize"):
            pairs = append_backward(loss, parameters)
            self.apply_gradients(pairs)
        return pairs

    def apply_gradients(self, pairs: Pairs) -> None:
        """Append the updates for these (parameter, gradient) pairs."""
        if not pairs:
            raise InvalidError("there is nothing to train: the loss depends on no trainable parameter")
        with current_program(*pairs[0]).building("optimize"):
            for param, grad in pairs:
                if not isinstance(param, Parameter):
                    raise InvalidError(f"only parameters can be trained, but got {param!r}")
                rate = self.learning_rate
                self.update(
                    param,
                    grad,
                    rate if isinstance(rate, Variable) else fill_constant((1,), rate, param.dtype),
                )

    def update(self, param: Variable, grad: Variable, rate: Variable) -> None:
        raise NotImplementedError

    def state(
        self, param: Variable, name: str, init: float = 0.0, shape: Sequence[int] | None = None
    ) -> Variable:
        """A value that this kind of optimizer keeps for a parameter, as `<parameter>@<name>`."""
        return parameter(f"{param.name}@{name}", shape or param.shape, param.dtype, init, trainable=False)


class SGD(Optimizer):
    def update(self, param: Variable, grad: Variable, rate: Variable) -> None:
        ops.sgd(param, grad, rate)


class Adagrad(Optimizer):
    def __init__(self, learning_rate: float | Variable, epsilon: float = 1e-6) -> None:
        super().__init__(learning_rate)
        self.epsilon = epsilon

    def update(self, param: Variable, grad: Variable, rate: Variable) -> None:
        ops.adagrad(param, grad, rate, self.state(param, "moment"), self.epsilon)


class Adam(Optimizer):
    def __init__(
        self,
        learning_rate: float | Variable = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        lazy: bool = False,
    ) -> None:
        super().__init__(learning_rate)
        self.beta1, self.beta2, self.epsilon, self.lazy = beta1, beta2, epsilon, lazy

    def update(self, param: Variable, grad: Variable, rate: Variable) -> None:
        moments = self.state(param, "moment1"), self.state(param, "moment2")
        powers = (
            self.state(param, "beta1_pow", self.beta1, [1]),
            self.state(param, "beta2_pow", self.beta2, [1]),
        )
        ops.adam(param, grad, rate, *moments, *powers, self.beta1, self.beta2, self.epsilon, lazy=self.lazy)
