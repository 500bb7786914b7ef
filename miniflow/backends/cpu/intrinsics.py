"""What only the CPU's own routines may use: the frame itself, memory by address, and bit masks."""

from typing import Any

from miniflow.jit.body import NumberType, simplified, translate
from miniflow.jit.builder import Builder
from miniflow.jit.expressions import Primitive
from miniflow.jit.inlining import inline
from miniflow.jit.tree import INT, Buffer, Expr, Routine

VECTOR_BYTES = 64  # of a `lanes` loop, on every CPU: LLVM splits vectors that are too wide

FRAME = Buffer("frame", INT)
FRAME_ADDRESS = Expr("var", (), INT, value="frame_address")

peek = Primitive("peek", effects=True)  # (address): the word there
poke = Primitive("poke", effects=True)  # (address, word)
fetch_add = Primitive("add", effects=True)  # (address, number): atomically; gives the old word
exchange = Primitive("xchg", effects=True)  # (address, word): likewise
address = Primitive("address", effects=True)  # (view, index): that of the element
prefetch_line = Primitive("prefetch_line", effects=True)  # (address): into the second cache; it never faults
invoke = Primitive("invoke", effects=True)  # (address, *words): calls a C function

NONZERO_BITS = 16
nonzeros = Primitive("nonzeros", effects=True)  # (view, index): a bit for each of so many elements from there
trailing_zeros = Primitive("trailing_zeros", effects=True)  # (word), which is not zero


def of_address(function: Any) -> Routine:
    """A helper of one address as a C function: a routine without parameters, called with that for a frame."""
    b = Builder()
    inline(b, simplified(translate(function, [NumberType(INT)])), [FRAME_ADDRESS])
    return Routine([], b.locals, b.block)
