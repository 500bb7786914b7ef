"""The LoD ops beyond their samples: worked examples, edges, bad input and their use together."""

import tracemalloc

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from support import ragged, value_and_grads

import miniflow as mf
from miniflow import layers as L


def ids(sequences, lod_level=1):
    return ragged(sequences, "int64", lod_level)


def run(function, *values, device="cpu"):
    """Like `mf.evaluate`, but no row count is known before the run."""
    feed = {f"x{index}": mf.LoDTensor(value) for index, value in enumerate(values)}
    with mf.Program(seed=0) as program:
        outputs = function(
            *(mf.data(name, [-1, *t.shape[1:]], t.dtype, len(t.lod)) for name, t in feed.items())
        )
    return [t.tolist() for t in mf.Executor(device, check_bounds=True).run(program, feed, outputs)]


# Ragged rows [N, 2] in, ragged or dense floats out.
EDITS = {
    "reverse": L.sequence_reverse,
    "slice": lambda x: L.sequence_slice(x, (length := L.sequence_pad(x)[1]) - length, length),
    "reshape": lambda x: L.sequence_reshape(x, 1),
    "lod_reset": lambda x: L.lod_reset(x, L.sequence_reverse(x)),
    "expand": lambda x: L.sequence_expand(x, x),
    "expand dense": lambda x: L.sequence_expand(L.sequence_last_step(x), x),
    "expand_as": lambda x: L.sequence_expand_as(L.sequence_first_step(x), x),
    "pad": lambda x: L.sequence_pad(x, 0.5)[0],
    "unpad": lambda x: L.sequence_unpad(*L.sequence_pad(x)),
    "sequence_concat": lambda x: L.sequence_concat([x, 2 * x]),
    "concat rows": lambda x: L.concat([x, 2 * x]),
    "concat columns": lambda x: L.concat([x, 2 * x], axis=1),
    "conv": lambda x: L.sequence_conv(x, 3),
    "log_softmax": lambda x: L.sequence_log_softmax(L.sequence_reshape(x, 1)),
    "topk": lambda x: L.sequence_topk(L.sequence_reshape(x, 1), 3)[0],
    "rank_loss": lambda x: L.sequence_rank_loss(scores := L.sequence_reshape(x, 1), -scores),
}


@pytest.mark.parametrize("name", EDITS)
def test_one_plan_follows_changing_batches(name, device):
    """Against unfused runs on the CPU. Batches may be all empty, none, or have more sequences than rows."""
    with mf.Program(seed=0) as program:
        x = mf.data("x", [-1, 2], lod_level=1)
        out = EDITS[name](x * x + x)
        fetches = [out, *mf.gradients([out * out], [x])]
    executor, rng = mf.Executor(device), np.random.default_rng(0)
    for lengths in [2, 0, 3], [0, 0], [], [0, 0, 1, 0, 0], [3, 2, 0], [60, 1]:
        rows = rng.normal(size=(2, sum(lengths))).astype("float32").T  # a view with strides
        rows.flags.writeable = False
        feed = {"x": mf.LoDTensor.from_lengths(rows, [lengths])}
        wanted = mf.Executor(fuse=False, check_bounds=True).run(program, feed, fetches)
        for got, want in zip(executor.run(program, feed, fetches), wanted, strict=True):
            assert_allclose(np.asarray(got), np.asarray(want), rtol=1e-4, atol=1e-4, equal_nan=False)
            assert [*map(list, got.lod)] == [*map(list, want.lod)]


@pytest.mark.parametrize("name", [name for name in EDITS if not name.startswith("concat")])
def test_a_dense_input_is_refused_when_the_graph_is_built(name):
    with mf.Program(), pytest.raises(mf.MiniflowError, match=r"test_sequence_ops\.py.*lod_level=1"):
        EDITS[name](mf.data("x", [-1, 2]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: L.sequence_reshape(x, 1),
        lambda x: L.lod_reset(x, target_lod=[0, 2]),
        lambda x: L.concat([x]),
    ],
)
def test_a_view_is_not_the_feed_or_an_earlier_result(function, device):
    with mf.Program() as program:
        out = function(mf.data("x", [-1], lod_level=1))
    executor, x = mf.Executor(device), ragged([[1], [2]])
    (first,) = executor.run(program, {"x": x}, [out])
    x.data[:] = 5
    executor.run(program, {"x": x}, [out])
    assert np.asarray(first).ravel().tolist() == [1, 2]


def test_sequence_concat_fills_two_levels(device):
    """Paddle accepts these, but leaves part of the output unwritten."""
    first, second = ids([[[1], [2, 3]], [[4]]], 2), ids([[[5, 6], []], [[7]]], 2)
    assert run(lambda *x: L.sequence_concat(x), first, second, device=device) == [
        [[[1, 5, 6], [2, 3]], [[4, 7]]]
    ]


def test_concat_puts_sequences_in_turn_at_every_level(device):
    first, second = [[[1], [2, 3]], []], [[[], [4]]]
    assert run(lambda *x: L.concat(x), ids(first, 2), ids(second, 2), device=device) == [first + second]


def test_expand_keeps_copies_within_their_outer_sequence(device):
    x, y = ids([[[1, 2], [3]], [[4]]], 2), ids([[0, 0], [], [0]])
    assert run(L.sequence_expand, x, y, device=device) == [[[[1, 2], [1, 2]], [[4]]]]


def test_padding_there_and_back_keeps_every_level(device):
    x = [[[[1], [2]], []], [[[3]]]]
    padded, length = mf.evaluate(L.sequence_pad, ids(x, 2), pad_value=-1, device=device)
    assert (padded.tolist(), length.tolist()) == ([[[[1], [2]], [[-1], [-1]]], [[[3], [-1]]]], [[2, 0], [1]])
    assert mf.evaluate(L.sequence_unpad, padded, length, device=device).tolist() == x


def test_a_padded_detour_rejoins_its_source(device):
    def detour(x):
        padded, length = L.sequence_pad(x)
        return x + L.sequence_unpad(padded * 10, length), L.sequence_mask(length, dtype="bool")

    total, mask = run(detour, ragged([[[1], [2]], [[3]]]), device=device)
    assert (total, mask) == ([[[11], [22]], [[33]]], [[True, True], [True, False]])


def test_padding_does_not_leak(device):
    padded = np.array([[1, nan], [inf, inf]], "float32")
    out, d_padded = value_and_grads(L.sequence_unpad, padded, [1, 0], device=device)
    assert (out.tolist(), d_padded.tolist()) == ([[1]], [[1, 0], [0, 0]])


def test_a_pad_value_of_unknown_size_may_be_one_number(device):
    assert run(L.sequence_pad, ragged([[[1, 2]], []]), [7], device=device)[0] == [[[1, 2]], [[7, 7]]]


def test_large_ids_pass_unrounded(device):
    big = 2**62 + 1

    def edits(x):
        return (
            L.sequence_pad(x, big)[0],
            L.sequence_enumerate(x, 2, big),
            L.sequence_erase(x, [big - 1]),
            L.sequence_topk(x, 1)[0],
        )

    assert run(edits, ids([[big - 1, big], []]), device=device) == [
        [[big - 1, big], [big, big]],
        [[[big - 1, big], [big, big]], []],
        [[big], []],
        [[big], []],
    ]


@pytest.mark.parametrize("tokens", [[], {2**40, -1}, range(-50, 400, 3), [*range(128)], [5] * 99])
def test_erase_takes_any_number_of_tokens(tokens, device):
    x = np.arange(-60, 410, dtype="int32")
    (out,) = run(lambda x: L.sequence_erase(x, tokens), mf.LoDTensor(x, [[0, 470]]), device=device)
    assert out == [[id for id in x.tolist() if id not in tokens]]


def test_conv_layer_owns_its_filter_and_stays_within_sequences(device):
    def sums(x):
        return [L.sequence_conv(x, 1, init=1, name="sum", padding_start=start) for start in (None, -2)]

    centred, causal = run(sums, ragged([[[1], [2], [4]], [[inf]], [[8]]]), device=device)
    assert (centred, causal) == ([[[3], [7], [6]], [[inf]], [[8]]], [[[1], [3], [7]], [[inf]], [[8]]])


def test_log_softmax_neither_overflows_nor_underflows(device):
    x = ragged([[1000, 1001], [-1000, -999], [0, -200], [-inf, -inf], [], [0, -inf], [-inf], [nan, 1]])
    out, d_x = value_and_grads(L.sequence_log_softmax, x, device=device)
    assert_allclose(out, [-1.3132616, -0.3132617] * 2 + [0, -200, -inf, -inf, 0, -inf, -inf, nan, nan], 1e-6)
    assert np.isfinite(d_x[:-2]).all()


@pytest.mark.parametrize("tail", [0, 200])  # short and long lists take different paths
def test_topk_takes_the_first_of_ties_and_nan_as_largest(tail, device):
    x = ragged([[*head, *[-inf] * tail] for head in ([7, 7, 1], [nan, 1, nan], [1, nan, inf], [-inf] * 3)])
    out, indices = mf.evaluate(L.sequence_topk, x, k=2, device=device)
    assert_array_equal(out.tolist(), [[7, 7], [nan, nan], [nan, inf], [-inf, -inf]])
    assert indices.tolist() == [[0, 1], [0, 2], [1, 2], [0, 1]]
    _, d_x = value_and_grads(lambda x: L.sequence_topk(x, 1)[0], x, device=device)
    assert d_x[:3].tolist() == [1, 0, 0]


@pytest.mark.parametrize("k", [0, 3, 40, 90, 2**40])
def test_topk_is_a_stable_sort_cut_short(k, device):
    rng = np.random.default_rng(0)
    lists = [rng.integers(high, size=size).tolist() for size in (0, 33, 150, 400) for high in (2, 30, 9999)]
    lists.append([*range(300)])
    _, indices = run(lambda x: L.sequence_topk(x, k), ragged(lists), device=device)
    assert indices == [sorted(range(len(scores)), key=lambda i: -scores[i])[:k] for scores in lists]


def test_rank_loss_of_a_list_does_not_overflow(device):
    scores, labels = ragged([[100, 0], [100, 0], [1, 2], [0, -inf], []]), np.array([0, 1, 1, 0, 3, 3, 1, 0])
    loss, d_scores = value_and_grads(L.sequence_rank_loss, scores, labels, device=device)
    assert_allclose(loss.ravel(), [100, 0, 0, 0, 0], atol=1e-30)
    assert_allclose(d_scores, [1, -1, 0, 0, 0, 0, 0, 0], atol=1e-30)


def test_rank_loss_of_a_long_list_is_accurate_in_linear_memory():
    half = 3000
    scores, labels = mf.LoDTensor(np.zeros(2 * half, "float32"), [[0, 2 * half]]), np.arange(2 * half) % 2
    value_and_grads(L.sequence_rank_loss, scores, labels)  # compiles
    tracemalloc.start()
    loss, d_scores = value_and_grads(L.sequence_rank_loss, scores, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < half**2
    assert_allclose(loss, half**2 * np.log(2), 1e-5)
    assert_allclose(d_scores, (0.5 - labels) * half, 1e-5)


@pytest.mark.parametrize("x", [np.zeros((1, 1), "float32"), ragged([[[0]]])], ids=["dense", "ragged"])
def test_the_gradient_of_many_copies_is_accurate(x):
    y, seed = mf.LoDTensor(np.zeros(10**6, "int32"), [[0, 10**6]]), np.full((10**6, 1), 0.1, "float32")
    assert_allclose(value_and_grads(L.sequence_expand, x, y, seed=seed)[1], 1e5, 1e-5)


def test_one_wanted_gradient_of_conv(device):
    x = ragged([[[1], [2]]])
    with mf.Program() as program:
        out = L.sequence_conv(mf.data("x", [-1, 1], lod_level=1), 1, name="conv", bias=False)
        (d_filter,) = mf.gradients([out], [program.var("conv.w")])
    assert list(d_filter.producer.outputs) == ["Filter@GRAD"]
    assert mf.Executor(device).run(program, {"x": x}, [d_filter])[0].tolist() == [[1], [3], [2]]


X = ragged([[1], [2, 3]])
BAD = {
    r"2 rows from offset 1 of sequence 1, which has 2": (L.sequence_slice, X, [0, 1], [1, 2]),
    r"1 rows from offset -1": (L.sequence_slice, X, [0, -1], [1, 1]),
    r"take -1 rows": (L.sequence_slice, X, [0, 0], [1, -1]),
    r"from offset 4611686018427387904": (L.sequence_slice, X, [0, 2**62], [0, 2**62]),
    r"sequence_slice.*sizes must agree": (L.sequence_slice, X, [0], [1]),
    r"expected int32 or int64": (L.sequence_slice, X, [0.0, 0.0], [1, 1]),
    r"2 rows does not fit in a padded length of 1": (lambda x: L.sequence_pad(x, 0, maxlen=1), X),
    r"one number or a row of 1, but has 2": (L.sequence_pad, X, np.zeros(2, "float32")),
    r"expected int64 values": (lambda x: L.sequence_pad(x, 0.5), ids([[1]])),
    r"4 rows does not fit in a padded length of 3": (L.sequence_unpad, np.zeros((2, 3)), [1, 4]),
    r"cannot be negative, but one is -1": (L.sequence_unpad, np.zeros((2, 3)), [2, -1]),
    r"sequence_unpad.*2 rows does not fit": (
        lambda x, short: L.sequence_unpad(short, L.sequence_pad(x)[1]),
        X,
        np.zeros((2, 1)),
    ),
    r"sequence 0 has 1 elements, which do not make rows of 3": (lambda x: L.sequence_reshape(x, 3), X),
    r"from 0 to 3.*\[0, 9, 3\]": (lambda x: L.lod_reset(x, target_lod=[0, 9, 3]), X),
    r"from 0 to 3.*\[1, 2\].*lengths": (L.lod_reset, X, [1, 2]),
    r"lod_reset.*sizes must agree": (L.lod_reset, X, ids([[1, 2]])),
    r"as y or as target_lod": (L.lod_reset, X),
    r"sequence_expand_as.*sizes must agree": (L.sequence_expand_as, np.zeros(3), X),
    r"sequence_expand .*sizes must agree": (L.sequence_expand, ids([[1]]), X),
    r"has no level 1": (lambda x: L.sequence_expand(x, x, 1), X),
    r"sequence_concat.*sizes must agree": (lambda *x: L.sequence_concat(x), X, ragged([[1]])),
    r"lengths \[1, 1\].*lengths \[2, 0\]": (
        lambda *x: L.sequence_concat(x),
        ids([[[1]], [[2]]], 2),
        ids([[[1], [2]], []], 2),
    ),
    r"same lod_level": (lambda *x: L.concat(x), X, np.zeros(2, "float32")),
    r"agree apart from axis 0": (lambda *x: L.concat(x), np.zeros((2, 2)), np.zeros((2, 3))),
    r"concat.*lengths \[1, 2\].*lengths \[2, 1\]": (
        lambda *x: L.concat(x, 1),
        ids([[[1]], [[2], [3]]]),
        ids([[[1], [2]], [[3]]]),
    ),
    r"rank_loss.*lengths \[1, 2\].*lengths \[2, 1\]": (L.sequence_rank_loss, X, ids([[1, 2], [3]])),
    r"expected int32 values, but got 4294967296": (
        lambda x: L.sequence_enumerate(x, 2, 2**32),
        ragged([[1]], "int32"),
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_explained(message):
    with pytest.raises(mf.MiniflowError, match=message) as raised:
        run(*BAD[message])
    assert "test_sequence_ops.py" in str(raised.value)


def test_a_refused_slice_changes_no_parameter(device):
    with mf.Program() as program:
        x, length = mf.data("x", [-1], lod_level=1), mf.data("length", [-1], "int64")
        scaled = x * mf.parameter("w", [], init=1)
        mf.optimizer.SGD(1).minimize(L.mean(L.sequence_slice(scaled, length - length, length)))
    executor = mf.Executor(device)
    executor.run(program, {"x": X, "length": np.array([0, 1], "int32")})
    with pytest.raises(IndexError):
        executor.run(program, {"x": X, "length": [2, 1]})
    assert float(executor.scope["w"]) == -1
