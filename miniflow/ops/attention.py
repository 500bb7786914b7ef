"""Attention within each sequence of the last LoD level."""

from typing import Annotated

from pydantic import Field

from miniflow.core.dims import Dim, agree
from miniflow.core.errors import InvalidError
from miniflow.core.inference import side_outputs
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import (
    Positive,
    Probability,
    rank,
    same_dtype,
    twin,
)
from miniflow.ops.random import check_seed

MAX_HEAD_WIDTH = 512

Count = Annotated[int, Field(ge=1, lt=2**63)]


def _head_width(width: Dim, heads: int) -> int:
    if not width.size or width.size % heads or width.size > MAX_HEAD_WIDTH * heads:
        wanted = f"fixed widths that {heads} heads share evenly, with 1 to {MAX_HEAD_WIDTH} columns each"
        raise InvalidError(f"expected {wanted}, but got a width of {width}")
    return width.size // heads


@op(no_grad=["Seed"])
def sequence_attention(
    q: Variable,
    k: Variable,
    v: Variable,
    num_heads: Count = 1,
    causal: bool = False,
    scale: Positive | None = None,
    num_kv_heads: Count | None = None,
    window: Count | None = None,
    seed: Variable | None = None,
    dropout_prob: Probability = 0.0,
) -> Variable:
    """`softmax(scale * Q @ K.T) @ V` for each head, from sequence i of Q to sequence i of K and V.

    Q is [N, D], K is [M, D] and V is [M, E]; each head has an equal share of the columns, at most 512.
    Out is [N, E] with Q's LoD, and zero where there are no keys. With `causal`, the query at position t sees
    the keys up to position t. `scale` defaults to `1 / sqrt(D / num_heads)`. Memory is linear in the rows.

    With `num_kv_heads`, K and V have only so many heads, each of which serves a run of Q's heads. With
    `window`, a query sees only the keys fewer than that many positions away. `dropout_prob` drops weights as
    `dropout` would, by Seed.
    """
    same_dtype(q, k, v)
    kv_heads = num_kv_heads or num_heads
    if num_heads % kv_heads:
        raise InvalidError(f"num_kv_heads must divide num_heads, but they are {kv_heads} and {num_heads}")
    q_width, k_width = rank(q, 2)[1], rank(k, 2)[1]
    if kv_heads == num_heads:
        q_width = k_width = agree(q_width, k_width)
    if _head_width(q_width, num_heads) != _head_width(k_width, kv_heads):
        wanted = f"heads of one width, {num_heads} in Q and {kv_heads} in K"
        raise InvalidError(f"expected {wanted}, but got widths of {q_width} and {k_width}")
    agree(q.rows.parent, k.rows.parent)
    agree(k.rows, v.rows)
    if seed is not None:
        check_seed(seed)
    elif dropout_prob:
        raise InvalidError("dropout_prob needs a Seed")
    side_outputs(Norms=q.like([q.rows, 2 * num_heads]))
    return q.like([q.rows, _head_width(rank(v, 2)[1], kv_heads) * num_heads])


# Not derived: it makes the weights again tile by tile, so memory is linear in the rows.
sequence_attention.grad_maker(twin("Q", "K", "V", "Seed", "Out", "Norms"))
