"""Optimizers: each appends backward, then one update op for each parameter."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import ClassVar

from miniflow.backward import append_backward
from miniflow.core.errors import InvalidError
from miniflow.core.leaves import parameter
from miniflow.core.program import current_program
from miniflow.core.variable import Parameter, Variable
from miniflow.ops import optimizers as ops
from miniflow.ops.activations import sqrt
from miniflow.ops.arithmetic import where
from miniflow.ops.axes import cast
from miniflow.ops.basic import add_n, fill_constant
from miniflow.ops.clipping import clip_by_global_norm, merge_rows, squared_l2_norm
from miniflow.ops.state import assign
from miniflow.schedules import (
    Schedule,
    check_rates,
    cosine_decay,
    exponential_decay,
    linear_decay,
    piecewise_decay,
    warmup,
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Momentum",
    "Optimizer",
    "cosine_decay",
    "exponential_decay",
    "linear_decay",
    "piecewise_decay",
    "warmup",
]

Pairs = list[tuple[Variable, Variable]]


@dataclass(eq=False)
class Optimizer:
    """What all optimizers share. A subclass gives `update`.

    `learning_rate` is a number, a variable of one element, or a schedule. `clip_norm` limits the norm of
    all gradients together, and then `weight_decay` times each parameter is added to its gradient. With
    `lazy`, the rows that a sparse gradient lacks are left alone, moments included. With `accumulate`, only
    every so many runs take a step, along the mean of their gradients; `update` then gives its ops `due`.
    """

    learning_rate: float | Variable | Schedule
    _: KW_ONLY
    weight_decay: float = 0.0
    clip_norm: float | None = None
    lazy: bool = False
    accumulate: int = 1
    # To fetch, once the updates are appended: the step's rate; with `clip_norm`, the norm before clipping;
    # and with `accumulate`, whether this run takes a step.
    rate: Variable = field(init=False, repr=False)
    grad_norm: Variable = field(init=False, repr=False)
    due: Variable | None = field(init=False, repr=False, default=None)
    _state: dict[tuple[Variable, str], Parameter] = field(init=False, repr=False, default_factory=dict)

    def __post_init__(self) -> None:
        if not (isinstance(self.learning_rate, Variable) or callable(self.learning_rate)):
            check_rates(self.learning_rate)
        if not isinstance(self.accumulate, Integral) or self.accumulate < 1:
            raise InvalidError(f"accumulate must be a whole number from 1 up, but is {self.accumulate!r}")
        if self.lazy and self.accumulate > 1:
            raise InvalidError("accumulated gradients are dense, so lazy=True cannot go with accumulate")

    def minimize(self, loss: Variable, parameters: Iterable[Variable | str] | None = None) -> Pairs:
        """Make every run of the loss's program a training step. Returns (parameter, gradient) pairs."""
        with current_program(loss, self.learning_rate).building("optimize"):
            pairs = append_backward(loss, parameters)
            self.apply_gradients(pairs)
        return pairs

    def apply_gradients(self, pairs: Pairs) -> None:
        """Append the updates for these (parameter, gradient) pairs."""
        if not pairs:
            raise InvalidError("there is nothing to train: the loss depends on no trainable parameter")
        params, grads = zip(*pairs, strict=True)
        for param in params:
            if not isinstance(param, Parameter):
                raise InvalidError(f"only parameters can be trained, but got {param!r}")
        with current_program(*params, *grads, self.learning_rate).building("optimize"):
            operations = current_program().operations
            if self.accumulate > 1:
                grads = self._accumulated(params, grads)
            first_update, self.rate = len(operations), self._rate(params[0])
            rates = {dtype: cast(self.rate, dtype) for dtype in sorted({param.dtype for param in params})}
            for param, grad in zip(params, self._clipped(grads), strict=True):
                self.update(param, grad, rates[param.dtype])
            for operation in operations[first_update:]:
                if self.accumulate > 1 and operation.updates_state and "When" not in operation.inputs:
                    raise InvalidError("with accumulate, each update needs `when=self.due`").at(operation)

    def _accumulated(self, params: Sequence[Variable], grads: Sequence[Variable]) -> tuple[Variable, ...]:
        """The means of the gradients since the last step. The first run after it ignores the stored ones."""
        runs = parameter(current_program().unique_name(f"{params[0].name}@runs"), [], "int64")
        ops.increment(runs)
        count = cast(runs % int(self.accumulate) + 1, "float64")
        self.due, is_first = count == int(self.accumulate), count == 1
        counts = {dtype: cast(count, dtype) for dtype in sorted({param.dtype for param in params})}
        means = []
        for param, grad in zip(params, grads, strict=True):
            stored = self.state(param, "mean_grad")
            means.append(where(is_first, grad, stored + (grad - stored) / counts[param.dtype]))
            assign(stored, means[-1])
        return tuple(means)

    def _rate(self, first: Variable) -> Variable:
        """The step's learning rate. A schedule gets a step counter, named after the first parameter."""
        given = self.learning_rate
        if callable(given):
            step = parameter(current_program().unique_name(f"{first.name}@step"), [], "int64")
            ops.increment(step, self.due)
            given = given(cast(step, "float64"))
        if isinstance(given, Variable):
            return given
        check_rates(given)
        return fill_constant((), float(given), "float64")

    def _clipped(self, grads: Sequence[Variable]) -> Sequence[Variable]:
        if self.clip_norm is None:
            return grads
        grads = [merge_rows(grad) for grad in grads]
        self.grad_norm = sqrt(add_n([squared_l2_norm(grad) for grad in grads]))
        return [clip_by_global_norm(grad, self.grad_norm, self.clip_norm) for grad in grads]

    def update(self, param: Variable, grad: Variable, rate: Variable) -> None:
        raise NotImplementedError

    def state(
        self, param: Variable, name: str, init: float = 0.0, shape: Sequence[int] | None = None
    ) -> Variable:
        """A value kept for a parameter, as `<parameter>@<name>`; numbered if another optimizer has that."""
        program = current_program()
        if self._state.get((param, name)) not in program:
            unique = program.unique_name(f"{param.name}@{name}")
            sizes = param.shape if shape is None else shape
            self._state[param, name] = parameter(unique, sizes, param.dtype, init, trainable=False)
        return self._state[param, name]


class SGD(Optimizer):
    """Plain gradient descent."""

    def update(self, param: Variable, grad: Variable, rate: Variable) -> None:
        ops.sgd(param, grad, rate, self.weight_decay, self.lazy, self.due)


@dataclass(eq=False)
class Momentum(Optimizer):
    """Gradient descent along a decaying sum of the gradients."""

    momentum: float = 0.9
    use_nesterov: bool = False

    def update(self, param: Variable, grad: Variable, rate: Variable) -> None:
        velocity = self.state(param, "velocity")
        ops.momentum(
            param,
            grad,
            rate,
            velocity,
            self.momentum,
            self.use_nesterov,
            self.weight_decay,
            self.lazy,
            self.due,
        )


@dataclass(eq=False)
class Adagrad(Optimizer):
    """Divides each element's step by the root of the sum of its squared gradients."""

    epsilon: float = 1e-6

    def update(self, param: Variable, grad: Variable, rate: Variable) -> None:
        ops.adagrad(
            param,
            grad,
            rate,
            self.state(param, "moment"),
            self.epsilon,
            self.weight_decay,
            self.lazy,
            self.due,
        )


@dataclass(eq=False)
class Adam(Optimizer):
    """Steps along the gradients' running mean, divided by the root of their squares' running mean."""

    learning_rate: float | Variable | Schedule = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    decoupled: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.beta1, Real) and isinstance(self.beta2, Real)):
            raise InvalidError(f"beta1 and beta2 must be numbers, but are {self.beta1!r} and {self.beta2!r}")

    def update(self, param: Variable, grad: Variable, rate: Variable) -> None:
        ops.adam(
            param,
            grad,
            rate,
            self.state(param, "moment1"),
            self.state(param, "moment2"),
            self.state(param, "beta1_pow", self.beta1, [1]),
            self.state(param, "beta2_pow", self.beta2, [1]),
            self.beta1,
            self.beta2,
            self.epsilon,
            self.weight_decay,
            self.decoupled,
            self.lazy,
            self.due,
        )


@dataclass(eq=False)
class AdamW(Adam):
    """Adam whose weight decay shrinks the parameter itself, and so stays out of the moments."""

    weight_decay: float = field(default=0.01, kw_only=True)
    decoupled: ClassVar[bool] = True
