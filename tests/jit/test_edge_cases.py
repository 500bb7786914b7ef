"""A body gives Python's answer, or is refused with its file and line."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ragged, throwaway_op

import miniflow as mf
from miniflow import jit
from miniflow import layers as L
from miniflow.jit import In, InOut, Out, lanes
from miniflow.jit.standard import copy
from miniflow.jit.tensor import Tensor


def run(declare, x, device="cpu", width=None):
    x = mf.LoDTensor(x)
    with throwaway_op(declare) as op, mf.Program() as program:
        out = op(mf.data("x", [-1, *([width] if width else x.shape[1:])], x.dtype, len(x.lod)))
        return np.asarray(mf.Executor(device).run(program, {"x": x}, [out])[0])


def each(function, x, *arguments, **options):
    return run(lambda x, out: jit.per_element(function)(x, *arguments, out=out), x, **options)


def mixed_min(x, i):
    return min(i, 2.5, x) + 10 * max(i, 3.5) + 100 * min(2.5, i, 7)


def mixed_choice(x, i):
    return (i if x > 0 else 0.5) + 10 * (i > 5 or 0.25) + 100 * (x > 0 and i / 2)


def mixed_bools(x, i):
    return (x > 0) + (i > 0) - (x > 0) * 0.5 + -(i > 0) + abs(x > 0) + (i > 0) / 4 + max(x > 0, 0.25)


def mixed_comparison(x, i):
    return (i < 3.5) + 2 * (i == 3.25) + 4 * (2.5 < i <= x) + i**-1 * 3 + 2**i


def mixed_variable(x, i):
    total = i / 2
    if x > 0:
        total = i
    return total + x


@pytest.mark.parametrize("body", [mixed_min, mixed_choice, mixed_bools, mixed_comparison, mixed_variable])
def test_mixed_types(body, device):
    x = np.array([9, -1, 0.5], "float32")
    assert_allclose(each(body, x, 3, device=device), [body(n, 3) for n in x.tolist()], rtol=1e-6)


def extremes(x):
    return min(x, 1) if jit.element() == 0 else min(1, x) if jit.element() == 1 else max(2, x, 3.5)


def test_min_and_max_keep_a_nan(device):
    assert np.isnan(each(extremes, np.full(3, np.nan), device=device)).all()


def minutes(t, unit):
    return int(t / 60) + int(t * unit > 0)


def through_a_variable(t, unit):
    hours = t / 60
    if unit > 0:
        hours = hours / 60
    return int(hours)


def floored(t, unit):
    return int(math.floor(t / 60) + float(t)) + int(t * 0.5)


@pytest.mark.parametrize("body", [minutes, through_a_variable, floored])
def test_large_integers_keep_their_digits_in_a_float32_kernel(body, device):
    times = np.array([1_700_000_039, 1_700_000_040, 1_700_002_799, -1_700_000_039])

    def declare(x, out):
        jit.standard.copy(1.0, out=(unit := Tensor.new(x.dims, "float32")))
        jit.per_element(body)(x, unit, out=out)

    assert run(declare, times, device).tolist() == [body(t, 1.0) for t in times.tolist()]


def wraps(n):
    return n * n + (n << 40) + (n >> 70) + (n << 64) + n // -1 + n % -1 + n**3


def exact(n):
    return math.floor(n) - int(3 ** (n & 31 | 8)) % 1000 + int((n & 1) ** (n & 3))


@pytest.mark.parametrize("body", [wraps, exact])
def test_integers_have_64_bits(body, device):
    numbers = [0, -1, 7, 2**40 + 1, 2**63 - 1, -(2**63)]
    expected = [(body(n) + 2**63) % 2**64 - 2**63 for n in numbers]
    assert each(body, np.array(numbers), device=device).tolist() == expected


def large_constants(x):
    return x * 10**20 / 2**64 + (1 << 70 >> 68)


def test_constants_are_exact_until_they_meet_a_number(device):
    assert_allclose(each(large_constants, np.array([3.0]), device=device), [large_constants(3.0)])


def below(n):
    return n < 2**63


def remainder(n):
    return n % 2**64


@pytest.mark.parametrize("body", [below, remainder])
def test_a_constant_that_would_wrap_to_a_wrong_answer_is_refused(body):
    with pytest.raises(mf.MiniflowError, match=rf"test_edge_cases.py:\d+, in {body.__name__}: .* 64 bits"):
        each(body, np.array([3]))


def floor_divides(n, zero):
    return 7 // n


def by_a_shared_zero(n, zero):
    return n % zero


def by_a_constant_zero(n, zero):
    return n // 0


def all_constant(n, zero):
    return 7 // 0


def shifts_back(n, zero):
    return 1 << n - 1


def rounds_infinity(n, zero):
    return int(1 / n)


@pytest.mark.parametrize(
    "body", [floor_divides, by_a_shared_zero, by_a_constant_zero, all_constant, shifts_back, rounds_infinity]
)
def test_what_python_refuses_is_an_error_with_its_line(body, device):
    place = f"test_edge_cases.py:{body.__code__.co_firstlineno + 1}, in {body.__name__}"
    with pytest.raises(mf.MiniflowError, match=place):
        each(body, np.array([3] * 20 + [0]), 0, device=device)


def guarded(n, zero):
    return (7 // n if n else -1) + (n > 100 and n % zero)


def test_lanes_that_do_not_divide_cannot_fail(device):
    assert each(guarded, np.array([3, 0] * 10 + [2]), 0, device=device).tolist() == [2, -1] * 10 + [3]


def pairs(x: In, out: Out, loop=lanes):
    for i in loop(len(x)):
        out[i] = 0
    for i in loop(len(x)):
        out[i // 2] += x[i]


def running_sum(x: In, out: Out, loop=lanes):
    out[0] = x[0]
    for i in loop(1, len(x)):
        out[i] = out[i - 1] + x[i]


def histogram(x: In, out: Out, loop=lanes):
    for i in loop(len(x)):
        out[i] = 0
    for i in loop(len(x)):
        out[int(x[i]) % 3] += 1


@pytest.mark.parametrize("body", [pairs, running_sum, histogram])
@pytest.mark.parametrize("width", [4, 100])
def test_lanes_that_collide_run_in_order(body, width, device):
    x = np.arange(2 * width, dtype="float32").reshape(2, width)
    expected = np.empty_like(x)
    for row, out in zip(x, expected, strict=True):
        body(row, out, range)
    assert_array_equal(run(jit.per_row(body), x, device), expected)


@jit.per_row
def shift_right(source: In, target: InOut):
    for i in lanes(1, len(source)):
        target[i] = source[i - 1]


def test_lanes_collide_through_two_views_of_one_tensor(device):
    def declare(x, out):
        jit.standard.copy(x, out=out)
        shift_right(out, out)

    assert_array_equal(run(declare, np.arange(1.0, 41).reshape(2, 20), device), [[1] * 20, [21] * 20])


@jit.helper
def positive(x):
    jit.require(x > 0, "not positive")
    return x


@jit.helper
def place(x):
    return x + jit.position()


TABLE = (positive, place)


@jit.per_row
def through_a_table(x: In, out: Out, which):
    out[0] = TABLE[which[0]](x[0])


def test_position_behind_a_table(device):
    out = run(lambda x, out: through_a_table(x, out, (1,)), ragged([[10, 20], [], [30]]), device)
    assert out.tolist() == [10, 21, 30]


@jit.per_row
def overwrite(x: In, parameter: InOut):
    parameter[0] = TABLE[0](x[0])


def test_require_behind_a_table_leaves_state_alone(device, monkeypatch):
    def update(ctx):
        overwrite(ctx.input("Grad"), ctx.output("ParamOut"))

    with mf.Program() as program:
        weights, x = mf.parameter("w", [4], init=np.zeros(4)), mf.data("x", [4])
        mf.optimizer.SGD(1.0).minimize(L.reduce_sum(weights * x))
    monkeypatch.setattr(mf.registry, "_kernels", {k: dict(v) for k, v in mf.registry._kernels.items()})
    jit.kernel("sgd", library="overwriting")(update)
    executor = mf.Executor(device, library="overwriting")
    executor.run(program, {"x": [1, 2, 3, 4]})
    with pytest.raises(mf.MiniflowError, match="not positive"):
        executor.run(program, {"x": [5, 6, -7, 8]})
    assert np.asarray(executor.scope["w"]).tolist() == [1, 2, 3, 4]


@jit.per_row
def reverse_through_scratch(x: In, out: Out):
    spare = jit.local(x.width)
    for j in lanes(x.width):
        spare[j] = x[j]
    for j in lanes(x.width):
        out[j] = spare[x.width - 1 - j]


@pytest.mark.parametrize("declared", [None, -1])
@pytest.mark.parametrize("width", [0, 1, 3, 20, 5000])
def test_local_takes_every_width(width, declared, device):
    x = np.arange(70 * width, dtype="float32").reshape(70, width)
    assert_array_equal(run(reverse_through_scratch, x, device, width=declared), x[:, ::-1])


def by_size(x: In, y: In, d_out: In, d_x: Out, d_y: Out):
    for j in lanes(d_x.size):
        d_x[j] = d_out[j] * y[j]
    for j in lanes(len(d_y)):
        d_y[j] = d_out[j] * x[j]


def by_reading_back(x: In, y: In, d_out: In, d_x: Out, d_y: Out):
    for j in lanes(len(x)):
        d_x[j] = d_out[j] * y[j]
        d_y[j] = d_x[j] / y[j] * x[j]


def by_slices(x: In, y: In, d_out: In, d_x: Out, d_y: Out):
    for j in lanes(len(x)):
        d_x[0:][j] = d_out[j] * y[j]
        d_y.row(0)[j] = d_out[j] * x[j]


def multiply(x, y):
    return x * y


@pytest.mark.parametrize("body", [by_size, by_reading_back, by_slices])
@pytest.mark.parametrize("wanted", [0, 1])
def test_a_body_may_use_a_gradient_that_nobody_wants(body, wanted, device):
    @mf.op
    def product(x: mf.Variable, y: mf.Variable) -> mf.Variable:
        return x.like()

    def forward(ctx):
        jit.per_element(multiply)(ctx.input("X"), ctx.input("Y"), out=ctx.output("Out"))

    def backward(ctx):
        jit.per_row(body)(ctx.input("X"), ctx.input("Y"), ctx.grad("Out"), ctx.grad("X"), ctx.grad("Y"))

    product.grad_maker(lambda g: g.grad_op(wrt=["X", "Y"], reads=["X", "Y"]))
    jit.kernel(product)(forward)
    jit.kernel(product.grad)(backward)
    feed = {"x": [[1.0, 2.0, 4.0]], "y": [[8.0, 16.0, 32.0]]}
    try:
        with mf.Program() as program:
            inputs = [mf.data(name, [-1, 3]) for name in feed]
            grads = mf.gradients([L.reduce_sum(product(*inputs))], [inputs[wanted]])
        assert mf.Executor(device).run(program, feed, grads)[0].tolist() == feed["yx"[wanted]]
    finally:
        mf.registry.remove_op("product")


def power_of_three(x):
    return 3**x


def test_a_power_of_integers_is_exact_or_refused(device):
    assert each(power_of_three, np.arange(34), device=device).tolist() == [3**k for k in range(34)]
    with pytest.raises(mf.MiniflowError, match=r"test_edge_cases.py:\d+.*too large to be exact"):
        each(power_of_three, np.array([39]), device=device)


def test_a_parameter_may_share_its_name_with_an_option_of_the_launch():
    def priced(x, cost=1.0, when=0.0):
        return x * cost + when

    def declare(x, out):
        jit.per_element(priced)(x, cost=3.0, when=1.0, out=out)

    assert run(declare, np.float32([1, 2])).tolist() == [4, 7]


def test_a_per_element_launch_without_an_output_is_refused():
    with pytest.raises(mf.MiniflowError, match="launch it with out="):
        run(lambda x, out: jit.per_element(extremes)(x), np.float32([1, 2]))


def test_a_list_that_changes_between_launches_is_read_anew():
    @jit.per_element
    def scaled(x, factors):
        return x * factors[0]

    def declare(x, out):
        scaled(x, factors := [2.0], out=(doubled := Tensor.new(x.dims, x.dtype)))
        factors[0] = 5.0
        scaled(doubled, factors, out=out)

    assert run(declare, np.float32([1, 2])).tolist() == [10, 20]


def test_a_nested_body_may_hold_lines_that_are_indented_less():
    def doubled(x):
        """Its docstring goes on
at the margin."""  # fmt: skip
        return 2 * x

    assert each(doubled, np.float32([1, 2])).tolist() == [2, 4]


def test_int_of_a_constant_saturates_too():
    def saturated(x):
        return int(1e30) == int(x)

    assert each(saturated, np.float32([1e30, 1])).tolist() == [1, 0]


@pytest.mark.parametrize("message", ["{} {} {}", "{name}", None])
def test_a_message_that_require_could_not_format_is_refused(message):
    def checked(x):
        jit.require(x > 0, message, 1, 2, 3)
        return x

    with pytest.raises(mf.MiniflowError, match=r"test_edge_cases.py:\d+, in checked: the message"):
        each(checked, np.float32([-1]))


def test_the_sizes_of_a_launch_may_be_plain_integers():
    @jit.per_row
    def add(out: InOut, term: float):
        out[0] += term

    def declare(x, out):
        copy(x, out=out)
        add(out, 10, when=1, over=2)
        add(out, 100, when=0)
        add(out, 1000, unless=0)

    assert run(declare, np.float32([1, 2])).tolist() == [1011, 1012]


def test_unary_operators_on_a_numpy_scalar_that_changes():
    def body(x, n):
        for _ in range(2):
            n = ~n * 2
        return +x + n

    assert each(body, np.float32([0.5]), np.int64(3)).tolist() == [body(0.5, 3)]
    with pytest.raises(mf.MiniflowError, match=r"'n' of body is .* 64 bits"):
        each(body, np.float32([0.5]), 2**70)


def test_an_underscore_discards_values_of_any_kind():
    @jit.per_row
    def body(x: In, out: Out):
        view, _ = x, 1
        for j in range(len(x)):
            _, term = x, 2.0
            out[j] = view[j] + term

    assert run(body, np.float32([[1, 2]])).tolist() == [[3, 4]]


def test_a_kernel_that_leaves_its_output_unwritten_is_refused():
    with throwaway_op(lambda x, out: None) as op, mf.Program() as program:
        out = op(mf.data("x", [-1, 2]))
        with pytest.raises(mf.MiniflowError, match="nothing that writes its output Out"):
            mf.Executor().run(program, {"x": [[1.0, 2.0]]}, [out])
