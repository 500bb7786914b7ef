from miniflow.testing import Sample, Value, floats, ragged, reference
from miniflow.testing.samples.shared import with_lod

PAIRS = [
    Sample(ragged(floats(7, 3)), floats(7, 3, low=0.5)),
    Sample(floats(3), ragged(floats(7, 1, low=0.5))),  # both broadcast
]


@reference("elementwise_add", *PAIRS)
def elementwise_add(x: Value, y: Value) -> object:
    return with_lod(x, y, x + y)


@reference("elementwise_sub", *PAIRS)
def elementwise_sub(x: Value, y: Value) -> object:
    return with_lod(x, y, x - y)


@reference("elementwise_mul", *PAIRS)
def elementwise_mul(x: Value, y: Value) -> object:
    return with_lod(x, y, x * y)


@reference("elementwise_div", *PAIRS)
def elementwise_div(x: Value, y: Value) -> object:
    return with_lod(x, y, x / y)


@reference("scale", Sample(ragged(floats(7, 3)), 1.5), Sample(floats(4, 3), -2, 0.5, bias_after_scale=False))
def scale(x: Value, scale: float, bias: float, bias_after_scale: bool) -> object:
    return x.like(x * scale + bias if bias_after_scale else (x + bias) * scale)
