"""Random ops. Each is a pure function of a counter in the scope, which `increment` advances."""

from typing import Annotated

from pydantic import Field

from miniflow.core.dims import agree, product
from miniflow.core.grad import GradContext, Grads
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import same_dtype


@op(no_grad=["Seed"])
def dropout(x: Variable, seed: Variable, dropout_prob: Annotated[float, Field(ge=0, le=1)] = 0.5) -> Variable:
    """Zero each element with this probability, and scale the rest up to keep the mean. In a test clone: X.

    Seed is one int64. It and an element's index decide the mask, on every device alike.
    """
    same_dtype(x)
    same_dtype(seed, among=["int64"])
    agree(product(seed.dims), 1)
    return x.like()


@dropout.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": dropout(g.grad(), g.input("Seed"), g.attr("dropout_prob"))}
