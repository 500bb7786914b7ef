"""Kernels written once, in Python, for every device. docs/fast-kernels.md describes the language."""

from miniflow.jit.context import Context, SparseRows, kernel
from miniflow.jit.function import helper, per_block, per_element, per_row, per_sequence
from miniflow.jit.language import (
    In,
    InOut,
    Out,
    Scatter,
    SeqIn,
    SeqOut,
    SeqSum,
    Shared,
    SharedOut,
    Siblings,
    Sum,
    View,
    dot,
    element,
    finfo,
    lanes,
    length,
    local,
    position,
    prefetch,
    require,
    row,
    sequence,
)
from miniflow.jit.sorting import argsort
from miniflow.jit.tensor import Tensor
