"""`scan`: its values and gradients, against PyTorch, NumPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import miniflow as mf
from miniflow import layers as L

LENGTHS, SOURCE_LENGTHS, H = [3, 0, 5, 1, 3, 2], [2, 3, 4, 1, 0, 5], 4
B = len(LENGTHS)


def normal(*shape, lod=None, seed=0):
    values = np.random.default_rng([seed, *shape]).normal(size=shape) / 2
    return mf.LoDTensor.from_lengths(values, lod) if lod else mf.LoDTensor(values)


def rows(width=H, seed=0, lengths=LENGTHS):
    return normal(sum(lengths), width, lod=[lengths], seed=seed)


class Model:
    """A graph function of named feeds, and the gradients of a fixed weighting of all that it returns."""

    def __init__(self, function, feed, device="cpu", fixed=("w", "v", "b"), **options):
        self.feed, self.executor = feed, mf.Executor(device, **options)
        with mf.Program(seed=0) as self.program:
            inputs = {
                name: mf.data(name, t.shape if name in fixed else [-1, *t.shape[1:]], t.dtype, len(t.lod))
                for name, t in feed.items()
            }
            self.outputs = list(function(**inputs))
            self.loss = L.add_n(
                [L.reduce_sum(L.tanh(out + 1)) for out in self.outputs if out.dtype in mf.FLOATS]
            )
            self.floats = [name for name, x in inputs.items() if x.dtype in mf.FLOATS]
            self.grads = mf.gradients(self.loss, [inputs[name] for name in self.floats])

    def run(self, **changes):
        """The outputs, the loss, and the gradients by name."""
        self.executor.scope = mf.Scope()  # so that random ops draw the same again
        results = self.executor.run(
            self.program, self.feed | changes, [*self.outputs, self.loss, *self.grads]
        )
        results, count = (
            [mf.LoDTensor(np.asarray(result), result.lod) for result in results],
            len(self.outputs),
        )
        return (
            results[:count],
            float(results[count]),
            dict(zip(self.floats, results[count + 1 :], strict=True)),
        )

    def checked(self):
        """The outputs, once each gradient has matched a finite difference."""
        outputs, _, grads = self.run()
        for name, grad in grads.items():
            x = self.feed[name]
            change = 1e-6 * np.random.default_rng(1).normal(size=x.shape)
            above, below = (self.run(**{name: mf.LoDTensor(x.data + s * change, x.lod)})[1] for s in (1, -1))
            assert_allclose(np.sum(np.asarray(grad) * change), (above - below) / 2, 1e-5, 1e-13, err_msg=name)
        return outputs


def by_hand(step, init, x, reverse=False, stack=np.stack):
    """`step(state, row, sequence number)` along each sequence in turn."""
    finals, outputs = [], []
    for i, length in enumerate(LENGTHS):
        state, made, start = init(i), [], sum(LENGTHS[:i])
        for t in range(length)[:: -1 if reverse else 1]:
            state, out = step(state, x[start + t], i)
            made.append(out)
        finals.append(state)
        outputs += made[:: -1 if reverse else 1]
    return finals, stack(outputs)


def sequence(source, i):
    return source[sum(SOURCE_LENGTHS[:i]) : sum(SOURCE_LENGTHS[: i + 1])]


def assert_as_torch(model, reference):
    import torch

    leaves = {name: torch.tensor(t.data, requires_grad=True) for name, t in model.feed.items()}
    expected = reference(torch, **leaves)
    sum((out + 1).tanh().sum() for out in expected).backward()
    outputs, _, grads = model.run()
    for out, wanted in zip(outputs, expected, strict=True):
        assert_allclose(np.asarray(out), wanted.detach(), 1e-9, 1e-12)
    for name, grad in grads.items():
        assert_allclose(np.asarray(grad), leaves[name].grad, 1e-9, 1e-12, err_msg=name)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("reverse", [False, True])
def test_an_lstm_matches_pytorch(reverse, device):
    def lstm(x, v, w, b, h0, c0):
        def step(state, x):
            i, f, g, o = L.split(x @ v + state[0] @ w + b, 4, axis=1)
            c = L.sigmoid(f) * state[1] + L.sigmoid(i) * L.tanh(g)
            h = L.sigmoid(o) * L.tanh(c)
            return (h, c), h

        (h, c), states = L.scan(step, (h0, c0), x, reverse)
        return h, c, states

    def reference(torch, x, v, w, b, h0, c0):
        def step(state, x, _):
            h, c = torch.lstm_cell(x[None], [part[None] for part in state], v.T, w.T, b, 0 * b)
            return (h[0], c[0]), h[0]

        finals, states = by_hand(step, lambda i: (h0[i], c0[0]), x, reverse, torch.stack)
        return *map(torch.stack, zip(*finals, strict=True)), states

    feed = {"x": rows(3), "v": normal(3, 4 * H), "w": normal(H, 4 * H), "b": normal(4 * H)}
    assert_as_torch(Model(lstm, feed | {"h0": normal(B, H), "c0": normal(1, H)}, device), reference)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("reverse", [False, True])
def test_a_gru_matches_pytorch(reverse, device):
    def gru(x, v, w, h0):
        def step(h, x):
            (x_r, x_z, x_n), (h_r, h_z, h_n) = L.split(x @ v, 3, axis=1), L.split(h @ w, 3, axis=1)
            z = L.sigmoid(x_z + h_z)
            h = (1 - z) * L.tanh(x_n + L.sigmoid(x_r + h_r) * h_n) + z * h
            return h, h

        return L.scan(step, h0, x, reverse)

    def reference(torch, x, v, w, h0):
        def step(h, x, _):
            return (h := torch.gru_cell(x[None], h[None], v.T, w.T)[0]), h

        finals, states = by_hand(step, h0.__getitem__, x, reverse, torch.stack)
        return torch.stack(finals), states

    feed = {"x": rows(3), "v": normal(3, 3 * H), "w": normal(H, 3 * H), "h0": normal(B, H)}
    assert_as_torch(Model(gru, feed, device), reference)


def decoder(x, source, w, v, h0, reverse=False):
    def step(h, x):
        scores = L.tanh(source + L.sequence_expand_as(h @ w, source)) @ v
        h = L.tanh(x + L.sequence_pool(source * L.sequence_softmax(scores), "sum"))
        return h, h @ w

    return L.scan(step, h0, x, reverse)


def decoder_feed():
    source = rows(lengths=SOURCE_LENGTHS)
    return {"x": rows(), "source": source, "w": normal(H, H), "v": normal(H, 1), "h0": normal(B, H)}


@pytest.mark.needs("torch")
@pytest.mark.parametrize("reverse", [False, True])
def test_an_attention_decoder_matches_pytorch(reverse, device):
    def reference(torch, x, source, w, v, h0):
        def step(h, x, i):
            own = sequence(source, i)
            h = (x + (own * ((own + h @ w).tanh() @ v).softmax(0)).sum(0)).tanh()
            return h, h @ w

        finals, outputs = by_hand(step, h0.__getitem__, x, reverse, torch.stack)
        return torch.stack(finals), outputs

    assert_as_torch(Model(lambda **feed: decoder(**feed, reverse=reverse), decoder_feed(), device), reference)


def test_op_by_op_with_checks_gives_the_same():
    outputs, _, grads = Model(decoder, decoder_feed()).run()
    again, _, same = Model(decoder, decoder_feed(), fuse=False, check_bounds=True, check_nan=True).run()
    for first, second in zip([*outputs, *grads.values()], [*again, *same.values()], strict=True):
        assert_allclose(first.data, second.data, 1e-10, 1e-13)


def test_other_batches_on_one_plan():
    model = Model(decoder, decoder_feed())
    for lengths in [], [0, 0], [0, 40, 0], [1] * 70:
        count, empty = len(lengths), np.equal(lengths, 0)
        model.feed |= {
            "x": rows(lengths=lengths),
            "source": rows(lengths=[2] * count),
            "h0": normal(count, H),
        }
        last, outputs = model.checked()
        assert outputs.lod[0].tolist() == model.feed["x"].lod[0].tolist()
        assert_array_equal(last.data[empty], model.feed["h0"].data[empty])


def test_sizes_may_be_fixed_even_at_one_row():
    x, source, w, v, h0 = (
        rows(lengths=[1]),
        rows(lengths=[1], seed=1),
        normal(H, H),
        normal(H, 1),
        normal(1, H),
    )
    last, _ = mf.evaluate(decoder, x, source, w, v, h0)
    assert_allclose(last.data, np.tanh(x.data + source.data))


def test_wide_rows_in_many_blocks():
    """Wide values are recomputed and kept in scratch, and threads share the steps."""

    def two_loops(x, source, w, h0):
        def cell(h, x):
            gate, new = L.split(L.concat([h, x], axis=1) @ w, 2, axis=1)
            return (h := h + L.sigmoid(gate) * (L.tanh(new) - h)), h

        def step(state, x):
            h, _ = cell(state[0], x + state[1])
            weights = L.sequence_softmax(
                (encoded * L.sequence_expand_as(h, encoded)).sum(axis=1, keepdims=True)
            )
            context = L.sequence_pool(source * weights, "sum")
            return (h, context), L.log_softmax(h + context)

        last, encoded = L.scan(cell, h0, source, reverse=True)
        return L.scan(step, (last, h0), x)[1:]

    lengths = np.random.default_rng(0).integers(0, 15, (2, 150)).tolist()
    feed = {"x": rows(40, lengths=lengths[0]), "source": rows(40, lengths=lengths[1]), "h0": normal(1, 40)}
    Model(two_loops, feed | {"w": mf.LoDTensor(normal(80, 80).data / 4)}).checked()


def test_an_outer_value_is_per_sequence_only_where_it_meets_the_rows():
    def both(x, context, b):
        def step(h, x):  # `b` has as many rows as there are sequences, but a product takes all of it
            h = L.tanh(L.tanh(L.matmul(h, context, trans_y=True)) @ b + context * x + b)
            return h, L.cos_sim(h, context)

        return L.scan(step, context, x)

    feed = {"x": rows(), "context": normal(B, H), "b": normal(B, H, seed=1)}
    last, cosines = Model(both, feed).checked()
    context, b = feed["context"].data, feed["b"].data

    def step(h, x, i):
        h = np.tanh(np.tanh(context @ h) @ b + context[i] * x + b[i])
        return h, [h @ context[i] / np.linalg.norm(h) / np.linalg.norm(context[i])]

    finals, expected = by_hand(step, context.__getitem__, feed["x"].data)
    assert_allclose(last.data, finals)
    assert_allclose(cosines.data, expected)


def test_states_may_swap_be_integers_or_be_outer_values():
    def swapping(x, first, second):
        def step(state, x):
            a, b, count, _ = state
            return (b, a, count + 1, first), [a * x, count, None]

        zero = L.fill_constant([1], 0, "int64")
        finals, (products, counts, nothing) = L.scan(step, (first, second, zero, second), x)
        assert nothing is None
        return *finals, products, counts

    feed = {"x": rows(), "first": normal(B, H), "second": normal(B, H, seed=1)}
    a, _, count, reset, products, counts = Model(swapping, feed).checked()
    pair, lengths = np.stack([feed["first"].data, feed["second"].data]), np.array(LENGTHS)
    positions = np.concatenate([*map(np.arange, LENGTHS)])
    assert_array_equal(a.data, pair[lengths % 2, range(B)])
    assert_array_equal(reset.data, pair[(lengths == 0) * 1, range(B)])
    assert (count.data.tolist(), counts.data.tolist()) == (LENGTHS, positions.tolist())
    assert_allclose(products.data, pair[positions % 2, np.repeat(range(B), LENGTHS)] * feed["x"].data)


def test_a_step_without_state_needs_no_loop():
    model = Model(lambda x, b: L.scan(lambda _, x: (None, x * b), None, x)[1:], {"x": rows(), "b": normal(H)})
    assert "scan" not in {operation.type for operation in model.program.operations}
    assert_allclose(model.checked()[0].data, model.feed["x"].data * model.feed["b"].data)


def test_levels_above_and_below_the_sequences():
    """The loop runs along the last level of `x`. `source` has two more levels within each sequence."""

    def deep(x, source, h0):
        def step(h, x):
            queries = L.sequence_expand_as(L.sequence_expand_as(h, L.sequence_pool(source, "sum")), source)
            h = x + L.sequence_pool(L.tanh(L.sequence_pool(source * queries, "sum")), "sum")
            return h, h

        return L.scan(step, h0, x)

    groups, inner = [2, 0, 4], np.arange(sum(SOURCE_LENGTHS)) % 3
    x, source = normal(14, H, lod=[groups, LENGTHS]), normal(15, H, lod=[groups, SOURCE_LENGTHS, inner])
    last, states = Model(deep, {"x": x, "source": source, "h0": normal(1, H)}).checked()
    sums = np.array([part.sum(axis=0) for part in np.split(source.data, source.lod[-1][1:-1])])

    def step(h, x, i):
        return (h := x + np.tanh(sequence(sums, i) * h).sum(axis=0)), h

    finals, expected = by_hand(step, lambda _: normal(1, H).data[0], x.data)
    assert_allclose(last.data, finals)
    assert_allclose(states.data, expected)
    assert [level.tolist() for level in last.lod] == [[0, 2, 2, 6]] and len(states.lod) == 2


def test_a_scan_inside_a_scan(device):
    def nested(x, source, w, h0):
        def outer(h, x):
            last, seen = L.scan(lambda g, s: (g := L.tanh(g @ w + s * x), g * h), h, source, reverse=True)
            return (h := last + L.sequence_pool(seen, "sum")), h

        return L.scan(outer, h0, x)

    feed = decoder_feed()
    del feed["v"]
    _, states = Model(nested, feed, device).checked()

    def step(h, x, i):
        g, total = h, 0
        for s in sequence(feed["source"].data, i)[::-1]:
            g = np.tanh(g @ feed["w"].data + s * x)
            total += g * h
        return g + total, g + total

    assert_allclose(states.data, by_hand(step, feed["h0"].data.__getitem__, feed["x"].data)[1])


def test_sizes_in_a_step_may_come_from_its_data_and_rows_may_change_shape():
    def picky(x, source, w, h0):
        def step(h, x):
            scores = (source * L.sequence_expand_as(h, source)).sum(axis=1)
            chosen = L.sequence_pool(L.sequence_filter(source, scores > 0), "sum")
            halves = L.tanh(L.reshape(h + chosen + x, [-1, H // 2]) @ w)
            return (h := L.reshape(halves, [-1, H])), h

        return L.scan(step, h0, x)

    feed = decoder_feed() | {"w": normal(H // 2, H // 2)}
    del feed["v"]
    _, states = Model(picky, feed).checked()

    def step(h, x, i):
        own = sequence(feed["source"].data, i)
        return (
            h := np.tanh((h + own[own @ h > 0].sum(axis=0) + x).reshape(2, -1) @ feed["w"].data).ravel()
        ), h

    assert_allclose(states.data, by_hand(step, feed["h0"].data.__getitem__, feed["x"].data)[1])


def test_derived_gradients_in_a_step():
    """These ops have no grad kernels of their own. The second works on ragged values."""

    def wavy(x, source, h0):
        def step(h, x):
            context = L.sequence_pool(L.softplus(source * L.sequence_expand_as(h, source)), "sum")
            return L.sin(L.rms_norm(h + x) + context), L.softplus(h)

        return L.scan(step, h0, x)

    feed = decoder_feed()
    Model(wavy, {name: feed[name] for name in ("x", "source", "h0")}).checked()


def test_a_step_may_feed_back_ids():
    def greedy(x, w, h0):
        return L.scan(lambda h, x: (h := L.tanh(x + h + w[L.argmax(h, axis=1)]), h), h0, x)

    feed = {"x": rows(), "w": normal(H, H), "h0": normal(B, H)}

    def step(h, x, _):
        return (h := np.tanh(x + h + feed["w"].data[h.argmax()])), h

    expected = by_hand(step, feed["h0"].data.__getitem__, feed["x"].data)[1]
    assert_allclose(Model(greedy, feed).checked()[1].data, expected)


@pytest.fixture
def cube():
    """An op whose kernels are plain Python, and the numbers of rows that its forward kernel has seen."""
    seen = []

    @mf.op
    def cube(x: mf.Variable) -> mf.Variable:
        return x.like()

    cube.grad_maker(lambda g: g.grad_op(wrt=["X"], reads=["X"]))

    @mf.kernel(cube, "cpu", "float64")
    def forward(ctx):
        seen.append(len(ctx.input("X").data))
        ctx.output("Out").data[...] = ctx.input("X").data ** 3

    @mf.kernel(cube.grad, "cpu", "float64")
    def backward(ctx):
        ctx.grad("X").data[...] = 3 * ctx.input("X").data ** 2 * ctx.grad("Out").data

    yield cube, seen
    mf.registry.remove_op("cube")


def test_a_python_kernel_sees_only_the_running_sequences_or_all_rows_at_once(cube):
    op, seen = cube
    model = Model(
        lambda x, h0: L.scan(lambda h, x: (h := L.tanh(op(h) + op(x)), op(h)), h0, x),
        {"x": rows(), "h0": normal(B, H)},
    )
    seen.clear()
    model.run()
    assert seen == [14, 5, 4, 3, 1, 1, 14]
    model.checked()


def test_dropout_draws_for_every_step_and_again_in_backward():
    def noisy(x, source, w, h0):
        def step(h, x):
            masks = L.dropout(h * 0 + 1), L.dropout(x * 0 + 1), L.dropout(h0 * 0 + 1)
            context = L.sequence_pool(L.dropout(source * L.sequence_expand_as(h, source)), "sum")
            return L.tanh(L.dropout(h) @ L.dropout(w) + L.dropout(x) + context), masks

        last, masks = L.scan(step, h0, x)
        return last, *masks

    feed = {
        "x": rows(32),
        "source": rows(32, lengths=SOURCE_LENGTHS),
        "w": normal(32, 32),
        "h0": normal(B, 32),
    }
    model = Model(noisy, feed)
    _, *masks = model.checked()
    later = model.executor.run(model.program, feed, [*model.outputs, model.loss, *model.grads])[1:4]
    drawn = np.concatenate([np.asarray(mask) for mask in (*masks, *later)])
    assert len(np.unique(drawn, axis=0)) == len(drawn) and abs(drawn.mean() - 1) < 0.1
    for mask in model.executor.run(model.program.clone(for_test=True), feed, model.outputs[1:]):
        assert_array_equal(np.asarray(mask), 1)


@pytest.mark.parametrize(
    "mix",
    [
        lambda h, x: h - h.mean(axis=0, keepdims=True),
        lambda h, x: h / L.reduce_sum(x),
        lambda h, x: L.softmax(h, axis=0),
        lambda h, x: L.cumsum(h, 0),
        lambda h, x: L.matmul(h, x, trans_y=True) @ h,
        lambda h, x: h[::-1],
        lambda h, x: h[L.argmax(x, axis=1)],
    ],
)
def test_a_step_that_mixes_sequences_is_refused(mix):
    with mf.Program() as program:
        x, h0 = mf.data("x", [-1, H], lod_level=1), mf.data("h0", [-1, H])
        with pytest.raises(mf.MiniflowError, match=r"test_scan.py.*must keep them apart"):
            L.scan(lambda h, x: (mix(h, x), h), h0, x)
    assert [feed.name for feed in program.feeds] == ["x", "h0"]


@pytest.mark.parametrize("fixed", [(), ("c",)])
def test_an_outer_value_may_have_its_sequences_on_a_later_axis(fixed):
    def moved(h, x, c, xp):
        weighted = (xp.stack([h, c]) * xp.stack([c, x])).sum(axis=0)
        return (xp.tanh(weighted.T + c.T).T,) * 2

    feed = {"x": rows(), "c": normal(B, H)}
    model = Model(lambda x, c: L.scan(lambda h, x: moved(h, x, c, L), c, x), feed, fixed=fixed)
    c = feed["c"].data
    expected = by_hand(lambda h, x, i: moved(h, x, c[i], np), lambda i: c[i], feed["x"].data)
    for found, wanted in zip(model.checked(), expected, strict=True):
        assert_allclose(np.asarray(found), wanted, 1e-9)


@pytest.mark.parametrize(
    ("next_state", "message"),
    [
        (lambda h, x: h + x, "test_scan.py.*has the rows of all steps.*pass it in `xs`"),
        (lambda h, x: L.concat([h, 2 * x], 1)[:, :H], "has the rows of all steps"),
        (lambda h, x: x, "has the rows of all steps"),
        (lambda h, x: h.T.reshape(H, 1, -1).sum(axis=1).T, "transpose the sequences to axis 0"),
    ],
)
def test_a_refused_step_is_told_what_to_write(next_state, message):
    with mf.Program(), pytest.raises(mf.MiniflowError, match=message):
        x = mf.data("x", [-1, H], lod_level=1)
        L.scan(lambda h, row: (next_state(h, x), h), mf.data("h0", [-1, H]), x)


def test_check_nan_sees_inside_a_loop():
    with mf.Program() as program:
        x = mf.data("x", [-1, 1], lod_level=1)
        last, _ = L.scan(lambda h, x: (L.tanh(L.log(h + x)), None), L.fill_constant([1, 1], 0), x)
    executor = mf.Executor(check_nan=True)
    assert executor.run(program, {"x": [[[1], [1]], [], [[1]]]}, [last])[0].tolist() == [[0], [0], [0]]
    with pytest.raises(FloatingPointError, match=r"^log .*test_scan.py.*infinity"):
        executor.run(program, {"x": [[[1], [0], [3]], [[1]]]}, [last])


def test_a_users_op_is_tried_to_see_whether_it_mixes():
    @mf.op(no_grad=True)
    def centred(x: mf.Variable) -> mf.Variable:
        return x.like()

    @mf.kernel(centred, "cpu", "float32")
    def kernel(ctx):
        ctx.output("Out").data[...] = ctx.input("X").data - ctx.input("X").data.mean(axis=0)

    try:
        with mf.Program(), pytest.raises(mf.MiniflowError, match=r"keep them apart.*declare_mixing\(centred"):
            L.scan(lambda h, x: (centred(h), h), mf.data("h", [-1, H]), mf.data("x", [-1, H], lod_level=1))
    finally:
        mf.registry.remove_op("centred")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, h: L.scan(h, h, x), "step must be a function"),
        (lambda x, h: L.scan(lambda h, x: h, h, x), "must return a pair"),
        (lambda x, h: L.scan(lambda h, x: ((h, h), h), h, x), "nested as `init` is"),
        (lambda x, h: L.scan(lambda h, x: (h[:, :2], h), h, x), "keep its shape and dtype"),
        (lambda x, h: L.scan(lambda h, x: (h > 0, h), h, x), "keep its shape and dtype"),
        (lambda x, h: L.scan(lambda h, x: (h, 1.0), h, x), "variable or a tuple of them"),
        (
            lambda x, h: L.scan(lambda h, _: (h, L.sequence_expand_as(h, x)), h, x),
            "one row for each sequence",
        ),
        (lambda x, h: L.scan(lambda h, x: (h, h), h, h), "with a LoD"),
        (lambda x, h: L.scan(lambda h, x: (h, h), x, x), "initial state needs a row for each sequence"),
        (lambda x, h: L.scan(lambda h, x: (L.batch_norm(h), h), h, x), "cannot change a parameter"),
        (
            lambda x, h: mf.gradients(mf.gradients(L.scan(lambda h, x: (h * x, h), h, x)[0], h), h),
            "of gradients",
        ),
    ],
)
def test_bad_calls(call, message):
    with mf.Program(), pytest.raises(mf.MiniflowError, match=message):
        call(mf.data("x", [-1, H], lod_level=1), mf.data("h", [-1, H]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"h0": normal(2, H)}, "one for each of 6 sequences, but got 2"),
        ({"source": rows(lengths=[1, 2])}, "sizes must agree"),
    ],
)
def test_bad_feeds(change, message):
    with pytest.raises(mf.MiniflowError, match=message):
        Model(decoder, decoder_feed()).run(**change)


@pytest.mark.slow
def test_many_kinds_of_op_in_one_step():
    """Side outputs, rows with several axes, integer inputs, and a built-in cell along a ragged value."""

    def assorted(x, labels, source, w, v, b, h0):
        def step(h, inputs):
            x, label = inputs
            heads = L.layer_norm(h + x, name="norm").reshape(-1, 2, 2)
            mixed = L.matmul(heads, L.softmax(heads), trans_y=True).reshape(-1, H) * b
            cell = L.gru(source @ v, v, h0=L.where(x > 0, mixed, L.stack([h, x], axis=1).max(axis=1)))
            h = L.sequence_last_step(cell) + L.tanh(L.matmul(w, h.T).T) + w[label]
            return h, (L.softmax_with_cross_entropy(h, label), L.topk(h, 2)[0])

        last, outputs = L.scan(step, h0, (x, labels))
        return last, *outputs

    feed = decoder_feed() | {"v": normal(H, 3 * H), "b": normal(H)}
    Model(assorted, feed | {"labels": mf.LoDTensor(np.arange(14) % H, feed["x"].lod)}).checked()


def test_a_window_that_the_state_chooses_has_gradients():
    """In backward, the window's length only gives a size: no operation reads it."""
    with mf.Program() as program:
        x, source = (mf.data(name, [-1, 1], lod_level=1) for name in ("x", "source"))

        def step(length, x):
            window = L.sequence_slice(source, length - 1, length)
            return length + 1, L.sequence_pool(window, "sum") * x

        _, out = L.scan(step, L.fill_constant([1, 1], 1, "int64"), x)
        grads = mf.gradients(out.sum(), [x, source])
    feed = {"x": [[[1], [10]], [], [[100]]], "source": [[[1], [2], [3]], [[4]], [[5], [6]]]}
    d_x, d_source = mf.Executor().run(program, feed, grads)
    assert d_x.data.ravel().tolist() == [1, 5, 5]
    assert d_source.data.ravel().tolist() == [1, 10, 10, 0, 100, 0]


def test_a_variable_of_the_step_says_how_to_get_it_out():
    with mf.Program(), pytest.raises(mf.MiniflowError, match="return it from the step"):
        x, inside = mf.data("x", [-1, 1], lod_level=1), []
        L.scan(lambda _, row: (inside.append(row + 1), row), None, x)
        L.tanh(inside[0])


def test_a_step_cannot_assign_even_an_outer_value():
    with mf.Program() as program:
        x, count = mf.data("x", [-1, 2], lod_level=1), mf.parameter("count", [], init=0)

        def step(state, row):
            L.assign(count, count + 1)
            return state, row

        with pytest.raises(mf.MiniflowError, match="a step cannot change a parameter"):
            L.scan(step, None, x)
    assert not any(operation.updates_state for operation in program.operations)
