"""The vocabulary of `jit` bodies. Bodies are translated and never run, so these are only declarations."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NoReturn

from miniflow.core.errors import CompileError

LOOKAHEAD = 12  # rows: how far ahead a prefetch hides the wait for memory


def only_in_a_body() -> NoReturn:
    raise CompileError("this works only inside a jit body")


class View:
    """Rows of a tensor: `x[t, j]` is column j of row t, and `x[i]` counts elements from the start.

    A row with several axes also takes an index for each: `x[h, j]`, or among several rows `x[t, h, j]`.
    `x[a:b]` and `x[a:b, c:d]` are views of some of its rows and columns. The annotation of a body's
    parameter says which rows it gets and what it may do with them.
    """

    reads: ClassVar[bool] = False
    writes: ClassVar[bool] = False
    sums: ClassVar[bool] = False  # only `+=`, onto zeros
    part: ClassVar[str] = "whole"  # or "own", "sequence" (its one row of the tensor), "siblings"

    width: int  # elements in a row
    size: int  # elements in all
    shape: tuple[int, ...]  # its rows, if it has several, and then the axes of a row
    dtype: str
    T: Any  # its transpose, for `dot`

    def __len__(self) -> int:
        """The width when the view is one row, else the number of rows."""
        only_in_a_body()

    def __iter__(self) -> Iterator[Any]:
        """The numbers of one row, or of a tensor with one axis; else the rows."""
        only_in_a_body()

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Any:
        only_in_a_body()

    def __setitem__(self, index: int | tuple[int, ...], value: Any) -> None:
        only_in_a_body()

    def row(self, index: int) -> Any:
        only_in_a_body()


class In(View):
    """The item's own rows, to read."""

    reads, part = True, "own"


class Out(View):
    """The item's own rows, to write in full. What was written may be read back."""

    writes, part = True, "own"


class InOut(View):
    """The item's own rows, to change in place."""

    reads, writes, part = True, True, "own"


class SeqIn(View):
    """From a tensor with a row for each sequence: this sequence's row, to read."""

    reads, part = True, "sequence"


class SeqOut(View):
    """The same, for a `per_sequence` body to write."""

    writes, part = True, "sequence"


class SeqSum(View):
    """The same, for a `per_row` body to sum its sequence's rows into."""

    writes, sums, part = True, True, "sequence"


class Siblings(View):
    """For a `per_row` body: all of the current sequence, from any tensor with as many sequences."""

    reads, part = True, "siblings"


class Shared(View):
    """A whole tensor, to read."""

    reads = True


class SharedOut(View):
    """A whole tensor, to read and write. No two items may touch the same element."""

    reads, writes = True, True


class InTurn(SharedOut):
    """The same, but items may collide: one thread takes them all, in order. Only the host can do that."""


class Sum(View):
    """A whole tensor that all items sum into, in a fixed order."""

    writes, sums = True, True


class Scatter(View):
    """The row that `ids=` picks for this row. Rows with one id are summed, then added to what is there."""

    reads, writes, sums = True, True, True


def lanes(start_or_stop: int, stop: int = 0, /) -> Iterable[int]:
    """Like `range`, but the iterations run at once: on SIMD lanes, or on a team of GPU threads.

    A variable from outside the loop may change only by `total += ...`, `best = max(best, ...)` or
    `min`, and can be read again after the loop. Iterations that might touch the same element run in order.
    """
    only_in_a_body()


def prange(stop: int, /) -> Iterable[int]:
    """Like `range`, with the promise that no iteration touches an element that another writes.

    The warps of a GPU's team then share out the iterations. Nothing tests the promise, so it is not in `jit`.
    """
    only_in_a_body()


def local(size: int, width: int = 0, /, dtype: type | str = float) -> Any:
    """Scratch with undefined contents: a row, or `size` rows of `width`. `float` is the kernel's own type.

    Sizes are made of constants, the sizes of views, `length()` and integer parameters.
    """
    only_in_a_body()


def dot(a: Any, b: Any, out: Any, add: bool = False) -> None:
    """The matrix product `out = a @ b`, or with `add` or onto a sum `out += a @ b`. Transpose with `.T`."""
    only_in_a_body()


def row() -> int:
    """The index of this row in the whole tensor; in a body that sees several rows, of the first."""
    only_in_a_body()


def element() -> int:
    """In a `per_element` body: the index of this element in the flattened result."""
    only_in_a_body()


def sequence() -> int:
    """The index of the current sequence."""
    only_in_a_body()


def position() -> int:
    """The index of this row within its sequence."""
    only_in_a_body()


def length() -> int:
    """The number of rows in the current sequence."""
    only_in_a_body()


def prefetch(view: View, index: int) -> None:
    """Hint that row `index` of a view will be needed soon. Any index is safe."""
    only_in_a_body()


def finfo() -> Any:
    """NumPy's `finfo` for the kernel's float type, as constants."""
    only_in_a_body()


def require(condition: bool, message: str, *values: int) -> None:
    """Fail the run, before any state changes, unless `condition` holds. Up to two `{}` take integers."""
    only_in_a_body()
