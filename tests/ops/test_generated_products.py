"""Matrix products and their gradients, at random shapes, layouts and shares of zeros, NaNs and infinities.

The operands are small whole numbers, so every order of summing gives the same result.
"""

import numpy as np
from fuzzing import pick, seeds, tally
from numpy.testing import assert_array_equal

import miniflow as mf
from miniflow import layers as L

EDGES = [6, 8, 12, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]  # of vectors, tiles, panels and masks
STACKS = [((), ())] * 8 + [((3,), (3,)), ((2,), ()), ((), (2,)), ((2, 1), (3,))]


def size(random, most):
    near_an_edge = pick(random, EDGES) + random.integers(-1, 2)
    choices = [random.integers(1, 5), *random.integers(1, [40, 200, 700]), near_an_edge, near_an_edge]
    return int(pick(random, choices) - 1) % most + 1


def operand(random, shape, dtype, flawed):
    values = random.integers(-3, 4, shape) * (random.random(shape) < pick(random, [0, 0.02, 0.1, 0.4, 1, 1]))
    values = values.astype(dtype)
    for _ in range(random.integers(3) if flawed and values.size else 0):
        at = pick(random, [0, values.size - 1, *random.integers(values.size, size=2)])
        values.flat[at] = pick(random, [np.nan, np.inf, -np.inf])
    return values


def product(x, y, shape=None):
    """Summed over the stack axes that `shape` lacks. BLAS may skip a zero that meets a NaN."""
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(x).all() and np.isfinite(y).all()
        full = x @ y if finite else np.einsum("...ij,...jk->...ik", x, y)
        shape = shape or full.shape
        full = full.sum(tuple(range(full.ndim - len(shape))))
        return full.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def check_products(seed, device, most, batches):
    """One program, on several batches. Its second factor is a feed or a parameter, which gets packed."""
    random = np.random.default_rng(seed)
    dtype, (x_stack, y_stack) = pick(random, ["float32", "float32", "float64"]), pick(random, STACKS)
    trans_x, trans_y, is_parameter, all_open = map(bool, random.random(4) < [0.3, 0.4, 0.4, 0.25])
    batch_axis = int(trans_x and not is_parameter)  # of the rows, the depth and the columns
    is_open = [axis == batch_axis or (all_open and not is_parameter) for axis in range(3)]
    fixed = [-1 if varies else size(random, most) for varies in is_open]

    def shapes(rows, depth, columns):
        x, y = (rows, depth)[:: -1 if trans_x else 1], (depth, columns)[:: -1 if trans_y else 1]
        return (*x_stack, *x), (*y_stack, *y), (*np.broadcast_shapes(x_stack, y_stack), rows, columns)

    with mf.Program() as program:
        x_shape, y_shape, _ = shapes(*fixed)
        x = mf.data("x", x_shape, dtype)
        y = (mf.parameter if is_parameter else mf.data)("y", y_shape, dtype)
        out = L.matmul(x, y, trans_x, trans_y)
        fetches = [out, *mf.gradients([out], [x, y], [mf.data("d_out", out.shape, dtype)])]
    executor = mf.Executor(device)
    for batch in range(batches):
        sizes = [size(random, most) * (random.random() > 0.04) if n < 0 else n for n in fixed]
        flawed = random.random() < 0.3
        x, y, d_out = (operand(random, shape, dtype, flawed) for shape in shapes(*sizes))
        feed = {"x": x, "y": y, "d_out": d_out}
        if is_parameter:
            executor.scope["y"] = feed.pop("y")
        a, b = x.mT if trans_x else x, y.mT if trans_y else y
        d_a, d_b = product(d_out, b.mT, a.shape), product(a.mT, d_out, b.shape)
        expected = product(a, b), d_a.mT if trans_x else d_a, d_b.mT if trans_y else d_b
        for var, got, wanted in zip(fetches, executor.run(program, feed, fetches), expected, strict=True):
            where = f"{var.name} in batch {batch}, of sizes {sizes}:\n{program}"
            assert_array_equal(np.asarray(got), wanted, where, strict=True)
        tally("not finite" if flawed else "finite")


@seeds(2)
def test_on_the_cpu(seed):
    check_products(seed, "cpu", most=700, batches=12)


@seeds(1)
def test_on_cuda(seed, cuda):
    check_products(10**6 + seed, cuda, most=70, batches=3)
