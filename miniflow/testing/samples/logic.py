import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference
from miniflow.testing.samples.shared import with_lod

# Whole numbers, so that some are equal.
NUMBERS = [
    Sample(ragged(np.round(floats(7, 3))), np.round(floats(7, 3))),
    Sample(np.round(floats(3)), ragged(np.round(floats(7, 1)))),  # both broadcast
]
TRUTHS = [
    Sample(ragged(floats(7, 3) > 0), floats(7, 3) > 0),
    Sample(floats(3) > 0, ragged(floats(7, 1) > 0)),
]


@reference("equal", *NUMBERS)
def equal(x: Value, y: Value) -> object:
    return with_lod(x, y, x == y)


@reference("not_equal", *NUMBERS)
def not_equal(x: Value, y: Value) -> object:
    return with_lod(x, y, x != y)


@reference("less_than", *NUMBERS)
def less_than(x: Value, y: Value) -> object:
    return with_lod(x, y, x < y)


@reference("less_equal", *NUMBERS)
def less_equal(x: Value, y: Value) -> object:
    return with_lod(x, y, x <= y)


@reference("greater_than", *NUMBERS)
def greater_than(x: Value, y: Value) -> object:
    return with_lod(x, y, x > y)


@reference("greater_equal", *NUMBERS)
def greater_equal(x: Value, y: Value) -> object:
    return with_lod(x, y, x >= y)


@reference("logical_and", *TRUTHS)
def logical_and(x: Value, y: Value) -> object:
    return with_lod(x, y, x & y)


@reference("logical_or", *TRUTHS)
def logical_or(x: Value, y: Value) -> object:
    return with_lod(x, y, x | y)


@reference("logical_not", Sample(ragged(floats(7, 3) > 0)))
def logical_not(x: Value) -> object:
    return x.like(~x)
