"""Recurrent cells, run along each sequence of the last LoD level."""

from typing import Literal

from miniflow.core.dims import Dim, agree, check
from miniflow.core.errors import InvalidError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.inference import side_outputs
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import rank, same_dtype, twin

Activation = Literal["sigmoid", "tanh", "relu", "identity"]


def _state_width(
    gates: int, input: Variable, weight: Variable, bias: Variable | None, *initial: Variable | None
) -> Dim:
    """D, once every input is known to fit a cell with this many gates."""
    same_dtype(input, weight, bias, *initial)
    (rows, columns), (width, weight_columns) = rank(input, 2), rank(weight, 2)
    sequences = rows.parent

    def check_columns(columns: int, width: int, weight_columns: int) -> None:
        if not columns == weight_columns == gates * width:
            found = f"[N, {columns}] and [{width}, {weight_columns}]"
            raise InvalidError(f"expected Input [N, {gates}D] and Weight [D, {gates}D], but got {found}")

    check(check_columns, columns, width, weight_columns)
    width = agree(width.dense, *([] if columns.size is None else [columns.size // gates]))
    if bias:
        agree(1, *rank(bias, 1, 2)[:-1])
        agree(columns, bias.dims[-1])
    for state in filter(None, initial):
        agree(sequences, rank(state, 2)[0])
        agree(width, state.dims[1])
    return width


@op(outputs=["Hidden"])
def gru(
    input: Variable,
    weight: Variable,
    bias: Variable | None = None,
    h0: Variable | None = None,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
) -> Variable:
    """A gated recurrent unit. Input is [N, 3D], already projected to update, reset and candidate columns.

    Weight is [D, 3D] in shape, but holds a [D, 2D] matrix Wg and then a [D, D] matrix Wc. With x an
    Input row plus Bias: `u, r = gate_activation(x[:2D] + h @ Wg)`, `c = activation(x[2D:] + (r * h) @ Wc)`
    and `h = (1 - u) * h + u * c`. `origin_mode` swaps u and 1 - u. H0 has a row for each sequence.
    """
    width = _state_width(3, input, weight, bias, h0)
    side_outputs(Gates=input.like())
    return input.like([input.rows, width])


# Not derived: like that of `lstm`, it is a loop the other way, over the gates that forward saved.
gru.grad_maker(twin("Weight", "H0", "Gates", "Hidden"))


@op(outputs=["Hidden", "Cell"])
def lstm(
    input: Variable,
    weight: Variable,
    bias: Variable | None = None,
    h0: Variable | None = None,
    c0: Variable | None = None,
    is_reverse: bool = False,
    gate_activation: Activation = "sigmoid",
    cell_activation: Activation = "tanh",
    candidate_activation: Activation = "tanh",
) -> tuple[Variable, Variable]:
    """Long short-term memory, without peepholes. Input is [N, 4D], already projected; Weight is [D, 4D].

    `x + Bias + h @ Weight` splits into the candidate g and the input, forget and output gates. Once
    they are activated, `c = f * c + i * g` and `h = o * cell_activation(c)`. H0 and C0 have a row for
    each sequence.
    """
    dims = [input.rows, _state_width(4, input, weight, bias, h0, c0)]
    side_outputs(Gates=input.like())
    return input.like(dims), input.like(dims)


@lstm.grad_maker
def _(g: GradContext) -> Grads:
    return g.grad_op(wrt=g.wanted, reads=["Weight", "H0", "C0", "Gates", "Hidden", "Cell"], optional=["Cell"])
