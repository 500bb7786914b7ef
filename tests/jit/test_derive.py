"""Derived gradients are those of finite differences, or are refused with a line and a way out."""

import contextlib
import math
from collections.abc import Sequence
from math import exp, inf, log, sqrt, tanh

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import run_python, value_and_grads

import miniflow as mf
from miniflow import jit
from miniflow import layers as L
from miniflow.jit import (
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
    lanes,
    local,
    position,
    row,
)
from miniflow.jit.derive import NotDerivedError
from miniflow.jit.standard import copy

LENGTHS = [0, 1, 50, 3]
rng = np.random.default_rng(0)


def rows(width, lengths=LENGTHS):
    return mf.LoDTensor.from_lengths(rng.uniform(-1, 1, (sum(lengths), width)), [lengths])


def dense(*shape):
    return rng.uniform(-1, 1, shape)


def same(x, *others):
    return x.like()


def pooled(x, *others):
    return x.like(rows=x.rows.parent)


def like_last(*inputs):
    return inputs[-1].like()


@contextlib.contextmanager
def forward_only(kernel, infer=same):
    """An op of any inputs. Its kernel is a body for them and the output, or `kernel(ctx, *inputs, out)`."""

    @mf.op
    def forward_only(x: Sequence[mf.Variable]) -> mf.Variable:
        return infer(*x)

    @jit.kernel(forward_only)
    def declare(ctx):
        inputs, out = ctx.inputs("X"), ctx.output("Out")
        if getattr(kernel, "kind", None) == "element":
            kernel(*inputs, out=out)
        else:
            kernel(*([] if hasattr(kernel, "kind") else [ctx]), *inputs, out)

    try:
        yield lambda *inputs: forward_only(inputs)
    finally:
        mf.registry.remove_op("forward_only")


CASES = {}


def case(*inputs, infer=same):
    def add(kernel):
        CASES[kernel.__name__] = kernel, infer, [mf.LoDTensor(value) for value in inputs]
        return kernel

    return add


@case(dense(4, 3, 5), dense(3, 1), dense(5))
@jit.per_element
def every_function(x, y, z):
    size = abs(x) + 0.5
    smooth = sqrt(size) + log(size) * math.log1p(size) + math.expm1(y) / size + size**z + math.erf(x * z)
    waves = math.sin(x) * math.cos(y) - tanh(z) + 1.0 / (1.0 + exp(-x)) + math.fmod(7.0 * x, y + 2.0)
    return smooth + waves + max(x, y) * min(y, z) + math.floor(3.0 * x) * x


@case(dense(7, 3), dense(3))
@jit.per_element
def loop_in_an_element(x, y):
    state = x
    for step in range(5):
        if state > y:
            state = tanh(state * y + step)
        else:
            state = state * x
            y = y - 0.1
    return state


@case(rows(1), infer=pooled)
@jit.per_sequence
def values_across_loops(x: In, out: SeqOut):
    early, total, best, nested = exp(x[0]) if len(x) else 1.0, 2.0, -2.0, 1.0
    for t in range(len(x)):
        total += x[t] * x[t]
    for t in range(len(x)):
        if x[t] > best:
            best = x[t]
    for t in range(len(x)):
        for u in range(t, -1, -3):
            nested = 0.9 * nested + tanh(nested * x[t]) * x[u]
    out[0] = early / total + best * nested


@case(rows(19), rows(19))
@jit.per_sequence
def state_in_a_variable(x: In, gate: In, out: Out):
    for j in lanes(x.width):
        state = 0.0
        for t in range(len(x)):
            out[t, j] = state = gate[t, j] * state + x[t, j]


@case(rows(19), rows(19))
@jit.per_sequence
def state_in_the_output(x: In, gate: In, out: Out):
    for t in range(len(x)):
        for j in lanes(x.width):
            out[t, j] = gate[t, j] * (out[t - 1, j] if t else 0.0) + x[t, j]


@case(rows(6), dense(6, 6), dense(4, 6))
@jit.per_sequence
def state_in_a_local(x: In, weight: Shared, start: SeqIn, out: Out):
    state = local(x.width)
    for j in lanes(x.width):
        state[j] = start[j]
    for t in range(len(x)):
        for j in lanes(x.width):
            total = x[t, j]
            for k in range(x.width):
                total += state[k] * weight[k, j]
            out[t, j] = tanh(total)
        for j in lanes(x.width):
            state[j] = out[t, j]


@case(rows(6), dense(6, 6))
@jit.per_sequence
def state_through_products(x: In, weight: Shared, out: Out):
    state, mixed = local(1, x.width), local(1, x.width)
    for j in lanes(x.width):
        state[0, j] = 0.5
    for t in range(len(x)):
        jit.dot(state, weight.T, mixed)
        jit.dot(x[t : t + 1], weight, mixed, add=True)
        for j in lanes(x.width):
            out[t, j] = state[0, j] = tanh(mixed[0, j])


@case(rows(5), dense(5, 5))
@jit.per_block
def product_of_a_block(x: In, weight: Shared, out: Out):
    jit.dot(x, weight.T, out)


@case(rows(5), rows(5, [2, 0, 7, 20]))
@jit.per_sequence
def attention(x: In, keys: In, out: Out):
    scores = local(len(x), len(keys))
    jit.dot(x, keys.T, scores)
    for t in range(len(x)):
        top, total = -inf, 0.0
        for u in lanes(len(keys)):
            top = max(top, scores[t, u])
        for u in lanes(len(keys)):
            scores[t, u] = weight = exp(scores[t, u] - top)
            total += weight
        for u in lanes(len(keys)):
            scores[t, u] /= total
    jit.dot(scores, keys, out)


@case(rows(5), rows(5, [2, 0, 7, 20]), dense(4, 5), infer=pooled)
@jit.per_row
def siblings(x: In, others: Siblings, scale: SeqIn, out: SeqSum):
    best = -9.0
    for t in range(len(others)):
        score = 0.0
        for j in lanes(len(x)):
            score += x[j] * others[t, j]
        best = max(best, score)
    for j in lanes(len(x)):
        out[j] += best * scale[j] * position()


@case(rows(21), dense(3))
@jit.per_row
def stencil(x: In, taps: Shared, out: Out):
    for j in lanes(len(x)):
        total = x[j] * x[0]
        for k in range(3):
            if j + k < len(x):
                total += taps[k] * x[j + k]
        out[j] = total


@case(rows(19), rows(19))
@jit.per_row
def both_directions(x: In, y: In, out: Out):
    for j in lanes(len(x)):
        out[j] = x[len(x) - 1 - j] * exp(x[j])
    for j in range(len(x)):
        out[j] += y[len(x) - 1 - j] * exp(y[j])


@case(rows(1))
@jit.per_sequence
def sorted_until_a_limit(x: In, out: Out):
    order, product = jit.argsort(x), 1.0
    for t in lanes(len(x)):
        out[t] = x[order[t]] * x[t]
    for t in range(len(x)):
        if x[t] > 0.9:
            break
        product *= 1.0 + x[t]
        out[t] += product


@jit.per_row
def square_in_place(x: InOut, factor: In):
    for j in lanes(1, len(x)):
        x[j] = x[j] * x[j] * factor[j]


@jit.per_row
def column_squares(x: In, total: Sum):
    for j in lanes(len(x)):
        total[j] += x[j] * x[j]


@jit.per_element
def multiply(x, y):
    return x * y


@jit.per_row
def only_reads(x: InOut, out: Out):
    for j in lanes(len(x)):
        out[j] = tanh(x[j])


@case(rows(5))
def several_launches(ctx, x, out):
    work, total = ctx.temporary(x.dims, x.dtype), ctx.temporary([x.width], x.dtype)
    copy(x, out=work)
    column_squares(work, total)
    square_in_place(work, x)
    square_in_place(work, x)
    only_reads(work, squashed := ctx.temporary(x.dims, x.dtype))
    square_in_place(squashed, work)
    multiply(squashed, total, out=(result := ctx.temporary(x.dims, x.dtype)))
    ctx.alias("Out", result.reshape(x.size))


@jit.per_row
def put_mirrored(x: In, first: int, whole: SharedOut):
    for j in lanes(len(x)):
        whole[first + row(), len(x) - 1 - j] = exp(x[j])


@case(dense(3, 4), dense(2, 4), infer=lambda x, y: x.like([5, 4]))
def shared_output(ctx, x, y, out):
    put_mirrored(x, 0, out)
    put_mirrored(y, 3, out)


@jit.per_row
def add_squares(x: In, table: Scatter):
    for j in lanes(len(x)):
        table[j] += x[j] * x[j]


@case(dense(6, 4), [2, 0, 2, 2, 1, 0], dense(3, 4), infer=like_last)
def scatter(ctx, x, ids, table, out):
    multiply(table, table, out=out)
    add_squares(x, out, ids=ids)


@case(dense(3, 5), [4, 0, 2], infer=lambda x, ids: x.like([x.rows]))
@jit.per_row
def one_pick(x: In, ids: In, out: Out):
    out[0] = tanh(x[ids[0]])


@case(dense(4, 3), [2, 0, 2, 1], dense(3, 3), infer=like_last)
def scatter_by_ids_that_change(ctx, x, ids, table, out):
    copy(table, out=out)
    copy(ids, out=(own := ctx.temporary(ids.dims, "int64")))
    add_squares(x, out, ids=own)
    copy(0, out=own)


@case(rows(3), rows(3))
@jit.per_sequence
def state_stored_backwards(x: In, gate: In, out: Out):
    for j in lanes(x.width):
        state, total = x[0, j] if len(x) else 0.0, 0.0
        for t in reversed(range(len(x))):
            column = x.width - 1 - j
            total = 0.5 * total + state * x[t, j]
            out[t, column] = state = tanh(gate[t, j] * state + total)


@pytest.mark.parametrize("name", CASES)
def test_against_finite_differences(name, device):
    kernel, infer, values = CASES[name]
    if device != "cpu" and name not in ("state_in_a_local", "attention", "siblings", "stencil", "scatter"):
        pytest.skip("the CPU covers it")
    feed = {f"x{index}": value for index, value in enumerate(values)}
    with forward_only(kernel, infer) as op:
        with mf.Program() as program:
            inputs = [mf.data(name, t.shape, t.dtype, len(t.lod)) for name, t in feed.items()]
            out, floats = op(*inputs), [x for x in inputs if x.dtype == "float64"]
            grads = mf.gradients(out, floats, mf.data("seed", out.shape, "float64"))
        executor = mf.Executor()
        (result,) = executor.run(program, feed, [out])
        feed["seed"] = seed = np.random.default_rng(1).normal(size=result.shape)
        for x, gradient in zip(floats, mf.Executor(device).run(program, feed, grads), strict=True):
            value, slopes = feed[x.name], np.zeros(gradient.shape)
            for at in np.ndindex(slopes.shape):
                for step in (-1e-6, 1e-6):
                    moved = value.data.copy()
                    moved[at] += step
                    (result,) = executor.run(program, feed | {x.name: mf.LoDTensor(moved, value.lod)}, [out])
                    slopes[at] += np.sum(seed * result.data) / (2 * step)
            assert_allclose(np.asarray(gradient), slopes, rtol=1e-5, atol=1e-6)


@jit.per_row
def maxima(x: In, out: Out):
    in_lanes, in_turn, by_branch, least = -inf, -inf, -inf, inf
    for j in lanes(len(x)):
        in_lanes = max(in_lanes, x[j])
        least = min(least, -x[j])
    for j in range(len(x)):
        in_turn = max(x[j], in_turn)
        if x[j] > by_branch:
            by_branch = x[j]
    out[0] = in_lanes + 10.0 * in_turn + 100.0 * by_branch - 1000.0 * least + 10000.0 * max(x[0], x[1])


def test_a_tie_goes_to_the_first():
    with forward_only(maxima, lambda x: x.like([x.rows, 1])) as op:
        _, d_x = value_and_grads(op, np.float32([[7, 7, 1], [1, 7, 7]]))
    assert d_x.tolist() == [[11111, 0, 0], [0, 11111, 0]]


@jit.per_row
def guarded(x: In, out: Out):
    total = 0.0
    for j in lanes(len(x)):
        total += sqrt(x[j])
    for j in lanes(len(x)):
        out[j] = (log(x[j]) if x[j] > 0.0 else x[j]) + (total if total > 99.0 else 0.0)
        out[j] += 1.0 / (1.0 + exp(-1000.0 * x[j] - 500.0))


def test_a_branch_not_taken_spreads_no_nan():
    with forward_only(guarded) as op:
        _, d_x = value_and_grads(op, np.float32([[0, -1, 4]]))
    assert d_x.tolist() == [[1, 1, 0.25]]


@jit.per_element
def masked_roots(x, mask):
    return mask * (sqrt(x) + x**0.3)


@jit.per_element
def unbounded(x):
    return log(x) + 1 / x + x**-2 + exp(1000 - 1000 * x)


def test_a_mask_cuts_off_an_infinite_slope(device):
    x = np.float32([0, 1])
    with forward_only(masked_roots) as op:
        _, d_x = value_and_grads(lambda x: op(x, (x > 0).astype(x.dtype)), x, device=device)
    assert_allclose(d_x, [0, 0.8], rtol=1e-6)
    with forward_only(unbounded) as op:
        _, d_x = value_and_grads(lambda x: L.where(x > 0, op(x), 0), x, device=device)
    assert_allclose(d_x, [0, -1002], rtol=1e-6)


@pytest.mark.parametrize(("exponent", "unused"), [(-2, 0), (-3, 0), (-0.5, 0), (2, inf), (5, 1e30)])
def test_a_power_that_is_not_selected_has_no_gradient(exponent, unused):
    _, d_x = value_and_grads(lambda x: L.where(x == 2, x**exponent, 0), np.float32([unused, 2]))
    assert_allclose(d_x, [0, exponent * 2.0 ** (exponent - 1)], rtol=1e-6)


def test_derived_losses_at_their_edges():
    label, x = np.float32([1, 1, 1, -1]), np.float32([0, 1, np.nan, inf])
    loss, _, d_x = value_and_grads(lambda label, x: L.margin_rank_loss(label, x, 0 * label, 1.0), label, x)
    assert_array_equal([loss, d_x], [[1, 0, np.nan, inf], [-1, 0, 0, 1]])

    logits, shares = np.float32([[1000, 1000, -inf]]), np.float32([[1, 0, 0]])
    loss, d_logits, d_shares = value_and_grads(
        lambda x, y: L.softmax_with_cross_entropy(x, y, soft_label=True), logits, shares
    )
    assert_allclose([*loss[0], *d_logits[0], *d_shares[0]], [log(2), -0.5, 0.5, 0, log(2), log(2), 0], 1e-6)


def test_a_dtype_with_no_derived_gradient_is_told_which_have_one():
    @mf.op
    def partly_jit(x: mf.Variable) -> mf.Variable:
        return x.like()

    try:
        mf.kernel(partly_jit, "cpu", "float64")(lambda ctx: ctx.output("Out").data.fill(0))
        jit.kernel(partly_jit, "float32")(lambda ctx: unbounded(ctx.input("X"), out=ctx.output("Out")))
        with pytest.raises(mf.MiniflowError, match=r"kernels for: \('partly_jit_grad', 'cpu', 'float32'\)"):
            value_and_grads(partly_jit, np.ones(2))
    finally:
        mf.registry.remove_op("partly_jit")


def test_inputs_that_share_memory_get_their_own_gradients():
    with forward_only(multiply) as op:
        assert value_and_grads(lambda x: op(x, x), [3.0])[1] == 6
        assert value_and_grads(lambda x: op(x, L.stop_gradient(x)), [3.0])[1] == 3


def backward_listing(kernel, *widths, stage="loops", wanted=1):
    with forward_only(kernel) as op, mf.Program() as program:
        inputs = [mf.data(f"x{index}", [-1, width], lod_level=1) for index, width in enumerate(widths)]
        gradient = mf.gradients(out := op(*inputs), inputs[:wanted], mf.data("seed", [-1, widths[0]]))
        return mf.Executor().explain(program, [out, *gradient], stage)


def test_outputs_are_used_in_place_of_costly_functions():
    @jit.per_element
    def sigmoid(x):
        return 1 / (1 + exp(-x))

    @jit.per_row
    def squash(x: In, out: Out):
        for j in lanes(len(x)):
            out[j] = tanh(x[j])

    assert backward_listing(sigmoid, 32).count("exp(") == 1
    assert backward_listing(squash, 32).count("tanh(") == 1


def test_the_backward_pass_is_vectorised_and_fused():
    listing = backward_listing(state_in_a_variable, 32, 32)
    assert listing.count("def routine") == 1
    assert "serial" not in listing
    assert all("ramp" in line for line in listing.splitlines() if "float32 = p" in line)


def test_a_failed_require_stops_the_gradient_too():
    @jit.per_row
    def pick(x: In, ids: In, out: Out):
        jit.require(0 <= ids[0] < len(x), "no column {}", ids[0])
        out[0] = x[ids[0]]

    with forward_only(pick, lambda x, ids: x.like([x.rows, 1])) as op, mf.Program() as program:
        x = mf.data("x", [-1, 2])
        gradient = mf.gradients(op(x, mf.data("ids", [-1], "int64")), x)
        with pytest.raises(IndexError, match="no column 99999999"):
            mf.Executor().run(program, {"x": [[1.0, 2.0]], "ids": [99999999]}, gradient)


@jit.per_row
def halving(x: In, out: Out):
    value = x[0]
    while value > 1.0:
        value *= 0.5
    out[0] = value


@jit.per_row
def power_by_data(x: In, out: Out):
    value = 1.0
    for _ in range(int(x[0])):
        value *= x[0]
    out[0] = value


def double(x, out):
    out[...] = 2 * x


@pytest.mark.parametrize(
    ("kernel", "function", "line", "way_out"),
    [
        (halving, halving.function, 3, "range.limit. *` with a `break`"),
        (power_by_data, power_by_data.function, 3, "min.n, limit"),
        (lambda ctx, x, out: ctx.call(double, x, out, writes=[out]), double, 0, "in a body"),
    ],
)
def test_refusals(kernel, function, line, way_out):
    place = f"test_derive.py:{function.__code__.co_firstlineno + line}"
    with forward_only(kernel) as op, pytest.raises(NotDerivedError, match=f"{place}.*{way_out}.*grad_maker"):
        value_and_grads(op, [[3.0]])


def test_the_derived_kernel_is_listed_until_a_maker_is_written():
    with forward_only(multiply) as op:
        assert ("forward_only_grad", "cuda", "float32") in mf.registry.keys_of("forward_only_grad")
        mf.registry.op("forward_only").grad_maker(lambda g: {"X": [g.grad(), None]})
        assert not mf.registry.keys_of("forward_only_grad")
        assert_array_equal(value_and_grads(op, [2.0], [5.0]), [[10], [1], [0]])


def test_a_saved_program_trains_in_a_new_process(tmp_path):
    (tmp_path / "cube.py").write_text(
        "import miniflow as mf\n"
        "@mf.op\ndef cube(x: mf.Variable) -> mf.Variable: return x.like()\n"
        "@mf.jit.per_element\ndef body(x): return x * x * x\n"
        "mf.jit.kernel(cube)(lambda ctx: body(ctx.input('X'), out=ctx.output('Out')))\n"
    )
    start = f"import os, sys, miniflow; os.chdir({str(tmp_path)!r}); from cube import *\n"
    run_python(
        start
        + "with mf.Program() as p: mf.optimizer.SGD(0.25).minimize(cube(mf.parameter('w', [], init=2.0)))\n"
        "e = mf.Executor(); e.run(p, {}, []); mf.save('f', p, e.scope)"
    )
    resume = "p, scope = mf.load('f'); mf.Executor(scope=scope).run(p, {}, []); print(scope['w'].data)"
    assert float(run_python(start + resume)) == -1.75


def test_a_built_in_op_keeps_its_gradient_under_other_kernels():
    code = """
        import numpy as np
        from support import L, mf, value_and_grads
        def kernel(ctx): np.exp(ctx.input("X").data, out=ctx.output("Out").data)
        mf.kernel("exp", "cpu", "float64", library="numpy")(kernel)
        print(value_and_grads(L.exp, [0.0], library="numpy")[1])
        mf.kernel("exp", "cpu", "float64", replace=True)(kernel)
        print(value_and_grads(L.exp, [0.0])[1])
    """
    assert run_python(code).split() == ["[1.]", "[1.]"]


@pytest.mark.parametrize("width", [5, -1])
def test_rows_that_read_apart_need_no_sum(width):
    with mf.Program() as program:
        x = mf.data("x", [-1, width])
        (d_x,) = mf.gradients(x[1::2] * 3, x)
    assert "Sum " not in mf.Executor().explain(program, d_x, "declare")
    assert mf.Executor().run(program, {"x": np.ones((3, 5))}, [d_x])[0].data[:, 0].tolist() == [0, 3, 0]
