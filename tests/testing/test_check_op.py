"""check_op passes right kernels, and names the fault in each wrong one."""

import itertools

import numpy as np
import pytest
from support import ragged

import miniflow as mf
from miniflow import jit
from miniflow.testing import check_op

X = ragged([[0.5, -1.0, 2.0], [0.25], [1.5, 0.75]], "float64")


@pytest.fixture(autouse=True)
def forget_ops():
    before = set(mf.registry.ops)
    yield
    for type in mf.registry.ops.keys() - before:
        if mf.registry.ops[type].infer.__module__ == __name__:
            mf.registry.remove_op(type)


def spans(tensor):
    return [slice(start, stop) for start, stop in itertools.pairwise(tensor.lod[-1])]


def softmax(values):
    return np.exp(values) / np.exp(values).sum()


def right_forward(ctx):
    x, out = ctx.input("X"), ctx.output("Out")
    for span in spans(x):
        out.data[span] = softmax(x.data[span])


def right_backward(ctx):
    out, d_out, d_x = ctx.input("Out"), ctx.input("Out@GRAD").data, ctx.output("X@GRAD").data
    for span in spans(out):
        d_x[span] = out.data[span] * (d_out[span] - out.data[span] @ d_out[span])


def my_softmax(forward=right_forward, backward=right_backward, dtype=mf.FLOATS):
    @mf.op
    def planted(x: mf.Variable) -> mf.Variable:
        return x.like()

    planted.grad_maker(lambda g: g.grad_op(wrt=["X"], reads=["Out"]))
    mf.kernel(planted, "cpu", dtype)(forward)
    mf.kernel(planted.grad, "cpu", dtype)(backward)
    return planted


def reference(x):
    return x.map(softmax)


def wrong_value(ctx):
    right_forward(ctx)
    ctx.output("Out").data[4:5] *= 1.001


def wrong_gradient(ctx):
    right_backward(ctx)
    ctx.output("X@GRAD").data[1:2] *= 1.01


def zero_gradient(ctx):
    ctx.output("X@GRAD").data[...] = 0


def skips_an_element(ctx):
    kept = ctx.output("Out").data[3:4].copy()
    right_forward(ctx)
    ctx.output("Out").data[3:4] = kept


def adds_into_its_output(ctx):
    old = ctx.output("Out").data.copy()
    right_forward(ctx)
    ctx.output("Out").data[...] += old


def changes_its_input(ctx):
    right_forward(ctx)
    ctx.input("X").data[2:3] = 0


def changes_a_forward_output(ctx):
    right_backward(ctx)
    ctx.input("Out").data[...] = 0


def changes_the_arriving_gradient(ctx):
    right_backward(ctx)
    ctx.input("Out@GRAD").data[...] *= 2


def fails_on_an_empty_sequence(ctx):
    for span in spans(ctx.input("X")):
        ctx.input("X").data[span].max()
    right_forward(ctx)


def fails_on_an_empty_batch(ctx):
    ctx.input("X").data.max()
    right_forward(ctx)


def writes_past_the_end(ctx):
    right_forward(ctx)
    out = ctx.output("Out").data
    np.lib.stride_tricks.as_strided(out, (out.size + 1,))[-1] = 0


def differs_between_runs(ctx, runs=itertools.count()):  # noqa: B008
    right_forward(ctx)
    ctx.output("Out").data[...] += next(runs) * 1e-6


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        ({"forward": wrong_value}, r"wrong value: Out\[4\] is .* \(1 of 6"),
        ({"backward": wrong_gradient}, r"planted_grad.* wrong gradient: X@GRAD\[1\]"),
        ({"backward": zero_gradient}, r"wrong gradient: X@GRAD\[\d\] is 0,"),
        ({"forward": skips_an_element}, r"Out\[3\] is unwritten"),
        ({"forward": adds_into_its_output}, r"Out\[0\] .* adds into its output"),
        ({"forward": changes_its_input}, r"changed its input X\[2\] from 2.0 to 0.0"),
        ({"backward": changes_a_forward_output}, r"planted_grad.* changed its input Out\[0\]"),
        ({"backward": changes_the_arriving_gradient}, r"changed its input Out@GRAD\[0\]"),
        ({"forward": fails_on_an_empty_sequence}, r"(?s)ValueError.*sample 0 with empty sequences"),
        ({"forward": fails_on_an_empty_batch}, r"sample 0 as an empty batch"),
        ({"forward": writes_past_the_end}, r"wrote outside Out, after"),
        ({"forward": differs_between_runs}, r"not deterministic"),
    ],
    ids=lambda value: next(iter(value.values())).__name__ if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("dtype", [mf.FLOATS, "float32"], ids=["floats", "float32"])
def test_a_planted_fault_is_named(kernels, message, dtype):
    with pytest.raises(AssertionError, match=message) as caught:
        check_op(my_softmax(**kernels, dtype=dtype), [X], reference)
    assert "'cpu', 'float32'), library 'plain'" in str(caught.value)
    assert "X = LoDTensor(" in str(caught.value)


@pytest.mark.parametrize("dtype", [mf.FLOATS, "float32"], ids=["floats", "float32"])
def test_gradients_are_checked_without_a_reference(dtype):
    check_op(my_softmax(dtype=dtype), [X])
    with pytest.raises(AssertionError, match="wrong gradient"):
        check_op(my_softmax(backward=zero_gradient, dtype=dtype), [X])


@pytest.mark.parametrize(
    "samples", [[X], X, [(X,)], [[X]], [{"x": X}], {"X": X}, [({"X": X}, {})], [{"inputs": {"X": X}}]]
)
def test_samples_may_be_spelt_in_many_ways(samples):
    check_op(my_softmax(), samples, reference)
    with pytest.raises(AssertionError, match="wrong value"):
        check_op(my_softmax(wrong_value), samples, reference)


def test_an_op_without_samples_fails():
    with pytest.raises(AssertionError, match=r"no sample runs the kernel \('planted', 'cpu', 'float32'\)"):
        check_op(my_softmax())


def test_every_library_is_checked():
    op = my_softmax()
    mf.kernel(op, "cpu", "float64", library="other")(wrong_value)
    with pytest.raises(AssertionError, match=r"'float64'\), library 'other': wrong value"):
        check_op(op, [X], reference)


def test_inferred_shapes_and_lods_are_checked():
    with pytest.raises(AssertionError, match=r"inferred shape \[6\], but the reference gives \[6, 1\]"):
        check_op(my_softmax(), [X], lambda x: x[:, None])
    with pytest.raises(
        AssertionError, match=r"inferred LoD \[\[0, 3, 4, 6\]\], but the reference gives \[\]"
    ):
        check_op(my_softmax(), [X], lambda x: mf.LoDTensor(reference(x).data))


@pytest.mark.parametrize("alone", [True, False])
def test_a_gradient_is_checked_alone_and_with_the_others(alone):
    @mf.op
    def planted(x: mf.Variable, y: mf.Variable) -> mf.Variable:
        return x.like()

    planted.grad_maker(lambda g: g.grad_op(wrt=["X", "Y"], reads=[]))

    @mf.kernel(planted, "cpu", "float64")
    def forward(ctx):
        ctx.output("Out").data[...] = ctx.input("X").data + ctx.input("Y").data

    @mf.kernel(planted.grad, "cpu", "float64")
    def backward(ctx):
        wanted = [slot for slot in ("X@GRAD", "Y@GRAD") if ctx.has_output(slot)]
        for slot in wanted:
            ctx.output(slot).data[...] = ctx.input("Out@GRAD").data * (
                2 if (len(wanted) == 1) == alone else 1
            )

    with pytest.raises(AssertionError, match="wrong gradient") as caught:
        check_op(planted, [(X, X)], np.add)
    assert ("when all inputs want one" in str(caught.value)) != alone


@jit.per_sequence
def first_row(x: jit.In, out: jit.SeqOut):
    out[0] = x[0]


@jit.per_sequence
def mean_row(x: jit.In, out: jit.SeqOut):
    total = 0.0
    for i in jit.lanes(x.size):
        total += x[i]
    out[0] = total / x.size


@jit.per_sequence
def far_away(x: jit.In, out: jit.SeqOut):
    out[1_000_000_000_000] = 0.0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (first_row, r"(?s)in first_row: index 0 is out of bounds for size 0.*with empty sequences"),
        (mean_row, r"(?s)Out\[0\] is not finite.*with empty sequences"),
        (far_away, r"test_check_op.py:\d+, in far_away: index 1000000000000 is out of bounds"),
    ],
    ids=["first_row", "mean_row", "far_away"],
)
def test_a_faulty_jit_body_does_not_crash(body, message, device):
    @mf.op(no_grad=True)
    def planted(x: mf.Variable) -> mf.Variable:
        return x.like(rows=x.rows.parent)

    jit.kernel(planted, "float32")(lambda ctx: body(ctx.input("X"), ctx.output("Out")))
    with pytest.raises(AssertionError, match=message):
        check_op(planted, [X], device=device)


def test_a_built_in_op_takes_other_samples_and_passes_at_a_tie():
    check_op("sequence_pool", [(ragged([[7, 7, 1]]), "max")], device="cpu", dtype="float64")


def test_a_reference_can_be_called_on_any_input():
    assert mf.testing.expected("sequence_pool", X, "max")["Out"].tolist() == [2.0, 0.25, 1.5]


def test_an_op_may_refuse_empty_sequences():
    def refuse_empty(offsets):
        if not np.diff(offsets).all():
            raise ValueError("every sequence needs a row")

    @mf.op(no_grad=True)
    def planted(x: mf.Variable) -> mf.Variable:
        mf.check(refuse_empty, x.rows.offsets)
        return x.like(rows=x.rows.parent)

    jit.kernel(planted, "float32")(lambda ctx: first_row(ctx.input("X"), ctx.output("Out")))
    check_op(planted, [X], lambda x: x.pool(lambda rows: rows[0]))


def test_a_weight_as_long_as_the_batch_is_not_taken_for_part_of_it():
    @mf.op(no_grad=True)
    def planted(x: mf.Variable, w: mf.Variable) -> mf.Variable:
        return x.like()

    @mf.kernel(planted, "cpu", "float32")
    def forward(ctx):
        np.multiply(ctx.input("X").data, ctx.input("W").data, out=ctx.output("Out").data)

    rows = np.arange(9.0).reshape(3, 3)
    check_op(planted, [(rows, rows[1]), (mf.LoDTensor(rows, [[0, 1, 2, 3]]), rows[1])], np.multiply)


def test_a_float32_reference_is_not_differentiated():
    check_op(my_softmax(dtype="float32"), [X], lambda x: reference(x).data.astype("float32"))


def test_a_size_taken_from_shape_is_explained():
    @mf.op
    def planted(x: mf.Variable) -> mf.Variable:
        return x.like([x.shape[0], 1])

    with mf.Program(), pytest.raises(mf.MiniflowError, match=r"take sizes from `x.dims`"):
        planted(mf.data("x", [-1]))


def test_a_layer_is_not_taken_for_an_op():
    with pytest.raises(mf.MiniflowError, match="takes an op or its name"):
        check_op(mf.layers.fc)


def test_a_reference_with_too_few_outputs_is_explained():
    with pytest.raises(AssertionError, match="but the reference returns 1"):
        check_op("topk", reference=lambda x: x, device="interpreter", dtype="float32")
