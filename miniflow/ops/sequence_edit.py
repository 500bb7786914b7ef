"""Ops that rearrange sequences, or make new ones."""

import numpy as np

from miniflow.core.dims import Dim
from miniflow.core.lod import Offsets, offsets_of
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import Ints, column, integers


@op
def sequence_erase(x: Variable, tokens: Ints) -> Variable:
    """The ids that are not among `tokens`. An emptied sequence stays, with length 0."""
    integers(x)
    rows = column(x)

    def kept(ids: np.ndarray, offsets: Offsets) -> Offsets:
        return offsets_of(np.isin(ids, tokens, invert=True))[offsets]

    return x.like(rows=Dim.computed(kept, x, rows.offsets, parent=rows.parent))
