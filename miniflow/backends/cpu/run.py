"""A whole run as one native call, in the kernel language: it binds feeds, allocates results, plays tapes and
makes the tensors to return.

`runtime/native_run.py` lists these calls in a table, and makes in Python any that fails a `require` here.
Names in capitals are the offsets in bytes of 64-bit words.
"""

import ctypes
from collections.abc import Callable

from miniflow.backends.backend import FAILURE
from miniflow.backends.cpu import machine_code
from miniflow.backends.cpu import objects as py
from miniflow.backends.cpu.intrinsics import FRAME_ADDRESS, peek, poke
from miniflow.jit.body import NumberType, simplified, translate
from miniflow.jit.builder import Builder
from miniflow.jit.function import helper
from miniflow.jit.inlining import inline
from miniflow.jit.language import require
from miniflow.jit.tree import INT, Routine, cast

SMALL = 2**16  # bytes that the allocator hands out quickly enough

# The table starts with the block that objects.py describes. A name that ends in WORD holds the address of a
# word in the frame.
#   FRAME                          the address of the frame's words
#   FED, ARRAYS, OFFSETS, FETCHED  the frame's Python containers of these names
#   DONE_WORD                      counts the calls that are done
#   HANDLER                        the failure code that makes Python do the current call
#   DIMS, NDIMS, SHAPE             room for NumPy's `PyArray_Dims`, and for the shape that it points to
#   CALLS                          the address of each call's record, up to a 0
FRAME, FED, ARRAYS, OFFSETS, FETCHED, DONE_WORD, HANDLER = range(py.API_SIZE, py.API_SIZE + 56, 8)
DIMS, NDIMS, SHAPE = range(HANDLER + 8, HANDLER + 32, 8)
CALLS = SHAPE + 8 * 64

# A record starts with its kind. A tape's then has its function and argument. The others describe a tensor,
# and end with its axes and then its LoD levels. DETAIL is a feed's name, a result's list of loans, or
# whether a fetch must be reshaped.
FEED, RESULT, FETCH, TAPE = range(4)
FUNCTION, ARGUMENT = 8, 16
KIND, STORAGE, DTYPE, ITEM_SIZE, ADDRESS_WORD, DETAIL, NDIM, LEVELS, AXES = range(0, 72, 8)
FIXED, SIZE_WORD, AXIS_SIZE = range(0, 24, 8)  # FIXED is -1 if a run decides
DIM, SEQUENCES_WORD, ROWS_WORD, OFFSETS_WORD, LEVEL_SIZE = range(0, 40, 8)


@helper
def axis_at(call: int, number: int) -> int:
    return call + AXES + AXIS_SIZE * number


@helper
def level_at(call: int, number: int) -> int:
    return axis_at(call, peek(call + NDIM)) + LEVEL_SIZE * number


@helper
def set_array(table: int, call: int, array: int) -> None:
    py.put(table, peek(table + ARRAYS), peek(call + STORAGE), array)
    poke(peek(call + ADDRESS_WORD), peek(array + py.DATA))


@helper
def bind_levels(table: int, call: int, lod: int) -> int:
    """Returns the number of rows that the LoD covers."""
    py.require_tuple(table, lod, peek(call + LEVELS))
    rows = 0
    for number in range(peek(call + LEVELS)):
        level, offsets = level_at(call, number), py.item_of(table, lod, number)
        py.require_array(table, offsets, py.named(table, "int64"), 1)
        sequences, start = py.axis_length(offsets, 0) - 1, peek(offsets + py.DATA)
        require(sequences >= 0, "")
        rows = peek(start + 8 * sequences)
        py.put(table, peek(table + OFFSETS), peek(level + DIM), offsets)
        poke(peek(level + SEQUENCES_WORD), sequences)
        poke(peek(level + OFFSETS_WORD), start)
        if number + 1 < peek(call + LEVELS):  # the last level's size is that of the first axis
            poke(peek(level + ROWS_WORD), rows)
    return rows


@helper
def bind_feed(table: int, call: int) -> None:
    array, rows = py.look_up(table, peek(table + FED), peek(call + DETAIL)), 0
    if py.is_a(table, array, "LoDTensor"):
        rows = bind_levels(table, call, py.attribute(table, array, "_lod"))
        array = py.attribute(table, array, "data")
    else:
        require(peek(call + LEVELS) == 0, "")
    py.require_array(table, array, peek(call + DTYPE), peek(call + NDIM))
    require(peek(call + LEVELS) == 0 or py.axis_length(array, 0) == rows, "")
    for number in range(peek(call + NDIM)):
        axis, size = axis_at(call, number), py.axis_length(array, number)
        require(peek(axis + FIXED) < 0 or peek(axis + FIXED) == size, "")
        poke(peek(axis + SIZE_WORD), size)
    set_array(table, call, array)


@helper
def read_shape(table: int, call: int) -> bool:
    """Leaves it in the table. Returns whether an array of it is small."""
    size = peek(call + ITEM_SIZE)
    for number in range(peek(call + NDIM)):
        length = poke(table + SHAPE + 8 * number, peek(peek(axis_at(call, number) + SIZE_WORD)))
        size = min(size, SMALL + 1) * min(max(length, 1), SMALL + 1)
    return size <= SMALL


@helper
def allocate_result(table: int, call: int) -> None:
    require(read_shape(table, call), "")
    require(py.list_length(table, peek(call + DETAIL)) == 0, "")  # Python lets go of loans
    set_array(table, call, py.empty(table, peek(call + NDIM), table + SHAPE, peek(call + DTYPE)))


@helper
def fetch(table: int, call: int) -> None:
    array = py.look_up(table, peek(table + ARRAYS), peek(call + STORAGE))
    lod = py.new_tuple(table, peek(call + LEVELS))
    require(py.is_a(table, array, "ndarray"), "")
    if peek(call + DETAIL):
        read_shape(table, call)
        poke(table + DIMS, table + SHAPE)
        poke(table + NDIMS, peek(call + NDIM))
        array = py.reshaped(table, array, table + DIMS)
    for number in range(peek(call + LEVELS)):
        level = level_at(call, number)
        offsets = py.look_up(table, peek(table + OFFSETS), peek(level + DIM))
        if peek(offsets + py.FLAGS) & py.WRITEABLE:
            offsets = py.frozen(table, offsets, peek(peek(level + SEQUENCES_WORD)) + 1)
        py.set_item(table, lod, number, offsets)
    py.append(table, peek(table + FETCHED), py.new_tensor(table, array, lod))


@helper
def run(table: int) -> None:
    """Like a tape, it stops at a failure, and its next call goes on from there."""
    failure, done = peek(table + FRAME) + 8 * FAILURE, peek(table + DONE_WORD)
    while peek(table + CALLS + 8 * peek(done)):
        call = peek(table + CALLS + 8 * peek(done))
        if peek(call + KIND) == TAPE:
            py.call_without_gil(table, peek(call + FUNCTION), peek(call + ARGUMENT))
            require(peek(failure) == 0, "")
        else:
            poke(failure, peek(table + HANDLER))  # it stays, if a `require` returns early
            if peek(call + KIND) == FEED:
                bind_feed(table, call)
            elif peek(call + KIND) == RESULT:
                allocate_result(table, call)
            else:
                fetch(table, call)
            poke(failure, 0)
            py.let_go(table)
        poke(done, peek(done) + 1)
    poke(done, 0)


def _routine(head: int) -> Routine:
    """`head` tells apart, in the disk cache, builds of Python whose objects differ."""
    b, body = Builder(), simplified(translate(run, [NumberType(INT)]))  # type: ignore[arg-type]
    inline(b, body, [FRAME_ADDRESS], failure_code=lambda _: cast(1, INT))
    return Routine([], b.locals, b.block)


def runner() -> Callable[[object], None]:
    """`run` as a function of a table, which keeps the GIL."""
    return ctypes.PYFUNCTYPE(None)(machine_code.load_own(_routine, py.HEAD).address)
