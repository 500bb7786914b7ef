"""The small typed tree that bodies become, and that every back end compiles.

Outside a `Lanes` loop every value is uniform. Inside one, a varying value has one number per lane,
and an `If` on a varying condition runs each branch under a mask. Loop bounds are always uniform.
A statement's `where` is the file and line of a body that it came from, for messages.
"""

from miniflow.jit.tree.expressions import (
    BOOL,
    COMPARISONS,
    INT,
    ZERO,
    Expr,
    Value,
    apply,
    cast,
    common_dtype,
    computed_as,
    identity,
    is_float,
    parts_of,
    ramp,
    rebuilt,
    select,
)
from miniflow.jit.tree.statements import (
    CHUNK,
    CHUNKS,
    WORKER,
    Assign,
    Block,
    Buffer,
    Dot,
    For,
    If,
    InBounds,
    Intrinsic,
    Lanes,
    Load,
    Prefetch,
    Reduce,
    Require,
    Routine,
    Statement,
    Store,
    Tile,
    While,
    accesses,
    blocks_in,
    copied,
    escaping,
    expressions_in,
    walk,
)
