"""Products of matrices and vectors."""

from miniflow.core.dims import Dim, agree, check
from miniflow.core.errors import InvalidError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.inference import side_outputs
from miniflow.core.lod import Offsets, show
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import broadcast, rank, same_dtype, same_shape, twin


@op(promote="float32")
def mv(x: Variable, vec: Variable) -> Variable:
    """A matrix [M, K] times a vector [K]."""
    same_dtype(x, vec)
    agree(rank(x, 2)[1], rank(vec, 1)[0])
    return x.like([x.rows])


mv.grad_maker(twin("X", "Vec"))


def _matrix_dims(variable: Variable, transposed: bool) -> tuple[Dim, ...]:
    dims = variable.dims
    if not dims:
        raise InvalidError(f"expected at least one axis, but got {variable!r}")
    return (*dims[:-2], dims[-1], dims[-2]) if transposed and len(dims) > 1 else dims


@op(promote="float32")
def matmul(x: Variable, y: Variable, trans_x: bool = False, trans_y: bool = False) -> Variable:
    """NumPy's `matmul`. A transpose swaps the last two axes."""
    same_dtype(x, y)
    left, right = _matrix_dims(x, trans_x), _matrix_dims(y, trans_y)
    agree(left[-1].dense, right[-2 if len(right) > 1 else 0].dense)
    columns = right[-1:] if len(right) > 1 else ()
    return x.like([*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns])


# Not derived: each product chooses its own tiles, and on a GPU a large one is a call of cuBLAS.
matmul.grad_maker(twin("X", "Y"))


def _check_rows(x_rows: int, y_rows: int) -> None:
    if y_rows not in (x_rows, 1):
        raise InvalidError(f"Y must have one row or X's {x_rows}, but has {y_rows}")


def _check_lods(x_offsets: Offsets, y_offsets: Offsets) -> None:
    differences = abs(len(x_offsets) - len(y_offsets))
    for i in range(min(len(x_offsets), len(y_offsets))):
        differences += x_offsets[i] != y_offsets[i]
    if differences and y_offsets[len(y_offsets) - 1] != 1:
        raise InvalidError(
            f"LoDs must agree, but X has offsets {show(x_offsets)} and Y has {show(y_offsets)}"
        )


@op
def cos_sim(x: Variable, y: Variable) -> Variable:
    """The cosine between each row of X and the same row of Y, or Y's only row; 0 beside a row of zeros.

    Also outputs XNorm and YNorm.
    """
    same_dtype(x, y)
    same_shape(x, y, start=1)
    if x.rows is not y.rows:
        check(_check_rows, x.rows, y.rows)
        if x.lod_level and y.lod_level:
            check(_check_lods, x.rows.offsets, y.rows.offsets)
    side_outputs(XNorm=x.like([x.rows.dense, 1]), YNorm=y.like([y.rows.dense, 1]))
    return x.like([x.rows, 1])


@cos_sim.grad_maker
def _(g: GradContext) -> Grads:
    return g.grad_op(wrt=["X", "Y"], reads=["X", "Y", "Out", "XNorm", "YNorm"], optional=["XNorm", "YNorm"])
