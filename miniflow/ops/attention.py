"""Attention within each sequence of the last LoD level."""

from typing import Annotated

from pydantic import Field

from miniflow.core.dims import agree
from miniflow.core.errors import InvalidError
from miniflow.core.inference import side_outputs
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import rank, same_dtype, twin

MAX_HEAD_WIDTH = 512


@op
def sequence_attention(
    q: Variable,
    k: Variable,
    v: Variable,
    num_heads: Annotated[int, Field(ge=1)] = 1,
    causal: bool = False,
    scale: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None,
) -> Variable:
    """`softmax(scale * Q @ K.T) @ V` for each head, from sequence i of Q to sequence i of K and V.

    Q is [N, D], K is [M, D] and V is [M, E]; each head has an equal share of the columns, at most 512.
    Out is [N, E] with Q's LoD, and zero where there are no keys. With `causal`, the query at position t sees
    the keys up to position t. `scale` defaults to `1 / sqrt(D / num_heads)`. Memory is linear in the rows.
    """
    same_dtype(q, k, v)
    key_width, value_width = agree(rank(q, 2)[1], rank(k, 2)[1]), rank(v, 2)[1]
    agree(q.rows.parent, k.rows.parent)
    agree(k.rows, v.rows)
    for width in key_width, value_width:
        if not width.size or width.size % num_heads or width.size > MAX_HEAD_WIDTH * num_heads:
            wanted = (
                f"fixed widths that {num_heads} heads share evenly, with 1 to {MAX_HEAD_WIDTH} columns each"
            )
            raise InvalidError(f"expected {wanted}, but got a width of {width}")
    side_outputs(Norms=q.like([q.rows, 2 * num_heads]))
    return q.like([q.rows, value_width])


sequence_attention.grad_maker(twin("Q", "K", "V", "Out", "Norms"))
