"""Bodies that the compiler itself launches, and that many kernels share."""

from miniflow.jit.expressions import Primitive
from miniflow.jit.function import helper, per_element, per_row
from miniflow.jit.language import (
    LOOKAHEAD,
    In,
    Out,
    Scatter,
    Shared,
    SharedOut,
    View,
    lanes,
    prefetch,
    require,
    row,
    sequence,
)

truncate = Primitive("truncate")  # like `int`, but it cannot fail: it saturates, and gives 0 for NaN

ROW_BITS = 32  # a sort key is `id << ROW_BITS | row`
ROW_MASK = 2**ROW_BITS - 1
MAX_DIGIT = 11  # bits that one pass of the radix sort orders
FEW_KEYS = 32  # so few are sorted quickest by insertion


@per_element
def copy(x: float) -> float:
    return x


@per_row
def add_rows(values: In, table: Scatter) -> None:
    for j in lanes(len(values)):
        table[j] += values[j]


@helper
def checked(id: int, height: int) -> int:
    require(0 <= id < height, "id {} is outside a table of {} rows", id, height)
    return id


@per_row
def check_ids(ids: In, height: int, out: Out) -> None:
    out[0] = checked(ids[0], height)


@helper
def copy_row(table: Shared, id: int, ids: Shared, out: Out, is_padding: bool) -> None:
    """Copy row `id` of a table, or zeros for padding. The row of a later one of `ids` is prefetched."""
    prefetch(table, ids[min(row() + LOOKAHEAD, len(ids) - 1)])
    picked = table.row(id)
    for j in lanes(len(out)):
        out[j] = 0 if is_padding else picked[j]


@per_row
def pick_row(ids: Shared, table: Shared, out: Out, padding_idx: int | None = None) -> None:
    id = checked(ids[row()], len(table))
    copy_row(table, id, ids, out, padding_idx is not None and id == padding_idx)


@per_row
def make_keys(ids: In, height: int, key: Out, number: Out) -> None:
    """A sort key for each row, and if `number` is wanted, the row's sequence."""
    key[0] = checked(ids[0], height) << ROW_BITS | row()
    if number is not None:
        number[0] = sequence()


@per_row
def take_keys(order: In, keys: Shared, out: Out) -> None:
    """Put keys in the order in which other, sorted keys have the same rows."""
    out[0] = keys[order[0] & ROW_MASK]


@helper
def order_by_digit(keys: View, ordered: View, starts: View, shift: int, digits: int) -> None:
    """One pass of a radix sort: a counting sort by the digit that starts at bit `shift`."""
    for digit in lanes(digits):
        starts[digit] = 0
    for i in range(keys.size):
        starts[keys[i] >> (shift & 63) & digits - 1] += 1
    before = 0
    for digit in range(digits):
        starts[digit], before = before, before + starts[digit]
    for i in range(keys.size):
        key = keys[i]
        own = key >> (shift & 63) & digits - 1
        place = starts[own]
        ordered[place], starts[own] = key, place + 1


@per_row
def sort_keys(keys: SharedOut, spare: SharedOut, starts: SharedOut, height: int) -> None:
    """A stable sort by ids below `height`: by insertion if they are few, else by radix."""
    if keys.size <= FEW_KEYS:
        for i in range(1, keys.size):
            key, place = keys[i], i
            while place and keys[place - 1] > key:
                keys[place], place = keys[place - 1], place - 1
            keys[place] = key
    else:
        bits = 1
        while bits < MAX_DIGIT and height > 1 << (2 * bits & 63):
            bits += 1
        shift, digits = 0, 1 << (bits & 63)
        while height > 1 << (shift & 63):
            order_by_digit(keys, spare, starts, ROW_BITS + shift, digits)
            order_by_digit(spare, keys, starts, min(ROW_BITS + shift + bits, 63), digits)
            shift += 2 * bits
