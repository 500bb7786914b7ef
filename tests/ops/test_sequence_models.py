"""RNNs, the CRF and attention, beyond what check_op and Paddle's answers cover."""

import gzip
import itertools
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from support import ROOT, ragged, run_python, value_and_grads

import miniflow as mf
from miniflow import layers as L
from miniflow.testing import expected

GATES = {"gru": 3, "lstm": 4}
CELLS = {"gru": L.gru, "lstm": lambda *inputs, **attrs: L.lstm(*inputs, **attrs)[0]}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def normal(rng, *shape, dtype="float32"):
    return rng.normal(size=shape).astype(dtype)


def sequences(rng, lengths, width, dtype="float32"):
    return mf.LoDTensor.from_lengths(normal(rng, sum(lengths), width, dtype=dtype), [lengths])


def cell_inputs(rng, cell, lengths, width=2, dtype="float32"):
    """Input, Weight, Bias and the initial states."""
    columns = GATES[cell] * width
    states = normal(rng, GATES[cell] - 2, len(lengths), width, dtype=dtype)
    weight, bias = normal(rng, width, columns, dtype=dtype) / width**0.5, normal(rng, 1, columns, dtype=dtype)
    return sequences(rng, lengths, columns, dtype), weight, bias, *states


@pytest.mark.parametrize("cell", CELLS)
def test_wide_cells_match_the_reference(cell, rng, device):
    inputs = cell_inputs(rng, cell, [0, 300, *rng.integers(0, 9, 60), 0], width=24)
    out = mf.evaluate(CELLS[cell], *inputs, is_reverse=True, device=device)
    assert_allclose(out, expected(cell, *inputs, is_reverse=True)["Hidden"], atol=2e-5)


def test_gates_are_not_clipped(device):
    """Paddle stops a gate's input at -40 and at 13."""
    x = ragged([[[50, 0, 50]], [[-60, 0, 50]]], "float64")
    gru = mf.evaluate(L.gru, x, np.zeros((1, 3)), device=device)
    x = ragged([[[50, 50, 0, 0]], [[50, -60, 0, 0]]], "float64")
    _, cell = mf.evaluate(L.lstm, x, np.zeros((1, 4)), device=device)
    for out in gru, cell:
        assert_allclose(out, [[1], [np.exp(-60)]], rtol=1e-12)


@pytest.mark.parametrize("cell", CELLS)
def test_saturated_gates_have_finite_gradients(cell, rng, device):
    x, *rest = cell_inputs(rng, cell, [3, 2])
    x.data[:] *= 1e30
    assert all(np.isfinite(result).all() for result in value_and_grads(CELLS[cell], x, *rest, device=device))


def test_a_gradient_that_arrives_at_cell_counts(device):
    _, d_x, _ = value_and_grads(
        lambda x, w: L.lstm(x, w)[1], ragged([[[0] * 4] * 2]), np.zeros((1, 4), "float32"), device=device
    )
    assert d_x.tolist() == [[0.75, 0, 0, 0], [0.5, 0, 0, 0]]


@pytest.mark.parametrize("cell", CELLS)
def test_empty_sequences_leave_their_initial_states_out(cell, rng, device):
    x, weight, bias, *states = cell_inputs(rng, cell, [0, 2, 0, 3, 0])
    for state in states:
        state[::2] = nan
    got = value_and_grads(CELLS[cell], x, weight, bias, *states, device=device)
    without = mf.LoDTensor.from_lengths(x.data, [[2, 3]]), weight, bias, *(state[1::2] for state in states)
    want = value_and_grads(CELLS[cell], *without, device=device)
    for result, wanted in zip(got[:4] + [d_state[1::2] for d_state in got[4:]], want, strict=True):
        assert_allclose(result, wanted, atol=1e-6)
    assert not any(d_state[::2].any() for d_state in got[4:])


def test_one_plan_takes_batches_of_any_lengths(rng, device):
    with mf.Program(seed=0) as program:
        x = mf.data("x", [-1, 6], lod_level=1)
        out = L.dynamic_gru(x, 2, name="gru")
    executor, kept = mf.Executor(device), []
    for lengths in [2], [5, 0, 9, 9, 1], [], [0, 0], [1] * 300, [3, 2]:
        feed = sequences(rng, lengths, 6)
        kept.append((feed, executor.run(program, {"x": feed}, [out])[0]))
    for feed, result in kept:
        want = expected("gru", feed, executor.scope["gru.w"], executor.scope["gru.b"])["Hidden"]
        assert_allclose(result, want, atol=1e-6)
        assert_array_equal(result.lod, feed.lod)


def test_cells_take_views_and_other_dtypes(rng, device):
    x, weight, *_ = cell_inputs(rng, "gru", [2, 3])
    with mf.Program() as program:
        out = L.gru(mf.data("x", [-1, 6], lod_level=1), mf.data("w", [2, 6]))
    view = np.asfortranarray(weight)
    view.flags.writeable = False
    (result,) = mf.Executor(device).run(
        program, {"x": mf.LoDTensor(x.data.tolist(), x.lod), "w": view}, [out]
    )
    assert_allclose(result, expected("gru", x, weight)["Hidden"], atol=1e-6)


def test_widths_may_be_left_to_the_run(rng, device):
    with mf.Program() as program:
        out = L.gru(mf.data("x", [-1, -1], lod_level=1), mf.data("w", [-1, -1]))
    executor = mf.Executor(device)
    for width in 2, 20:
        x, weight, *_ = cell_inputs(rng, "gru", [2, 3], width)
        (result,) = executor.run(program, {"x": x, "w": weight}, [out])
        assert_allclose(result, expected("gru", x, weight)["Hidden"], atol=1e-5)
    with pytest.raises(mf.MiniflowError, match=r"Weight \[D, 3D\], but got \[N, 60\] and \[19, 60\]"):
        executor.run(program, {"x": x, "w": weight[1:]}, [out])


def attention_of(heads=1, **attrs):
    return partial(L.sequence_attention, num_heads=heads, **attrs)


ROWS = {width: ragged([np.zeros((1, width)), np.zeros((2, width))]) for width in (1, 2, 3, 4, 6, 513)}
SWAPPED = ragged([np.zeros((2, 2)), np.zeros((1, 2))])
TAGS = ragged([[0], [1, 1]], "int64")


def zeros(*shape):
    return np.zeros(shape, "float32")


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (L.gru, (zeros(3, 6), zeros(2, 6)), "with a LoD"),
        (L.lstm, (zeros(3, 4), zeros(1, 4)), "with a LoD"),
        (L.crf_decoding, (zeros(3, 2), zeros(4, 2)), "with a LoD"),
        (L.sequence_attention, (ROWS[2], zeros(3, 2), zeros(3, 2)), "with a LoD"),
        (L.lstm, (ROWS[6], zeros(2, 6)), r"Input \[N, 4D\]"),
        (L.gru, (ROWS[6], zeros(2, 6), zeros(2, 6)), "sizes must agree"),
        (L.gru, (ROWS[6], zeros(2, 6), None, zeros(3, 2)), "number of sequences .* is 2"),
        (L.gru, (ROWS[6], np.zeros((2, 6))), "all the same"),
        (partial(L.gru, activation="gelu"), (ROWS[6], zeros(2, 6)), "'activation'"),
        (partial(L.dynamic_gru, size=6), (ROWS[6],), r"3 \* size columns"),
        (partial(L.dynamic_lstm, size=1), (ROWS[4],), "four times the state's width"),
        (L.linear_chain_crf, (ROWS[2], zeros(2, 2), TAGS), r"Transition \[K \+ 2, K\]"),
        (L.linear_chain_crf, (SWAPPED, zeros(4, 2), TAGS), r"lengths \[2, 1\].*lengths \[1, 2\]"),
        (L.linear_chain_crf, (ROWS[2], zeros(4, 2), ROWS[1]), "int64"),
        (L.sequence_attention, (ROWS[2], ROWS[2], SWAPPED), r"lengths \[1, 2\].*lengths \[2, 1\]"),
        (L.sequence_attention, (ROWS[2], *[ragged([np.zeros((3, 2))])] * 2), "sizes must agree"),
        (L.sequence_attention, (ROWS[2], ROWS[4], ROWS[4]), "sizes must agree"),
        (attention_of(2), (ROWS[3],) * 3, "2 heads share evenly"),
        (L.sequence_attention, (ROWS[513],) * 3, "1 to 512 columns"),
        (attention_of(scale=0), (ROWS[2],) * 3, "'scale'"),
    ],
)
def test_bad_input_is_refused(function, inputs, message):
    with pytest.raises(mf.MiniflowError, match=message):
        mf.evaluate(function, *inputs)


def path_scores(emission, transition):
    """Every path of one sequence, with its score in float64."""
    emission, transition = emission.astype(float), transition.astype(float)
    paths = np.array(list(itertools.product(range(emission.shape[1]), repeat=len(emission))))
    moves = transition[0, paths[:, 0]] + transition[2 + paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, moves + transition[1, paths[:, -1]] + emission[np.arange(len(emission)), paths].sum(1)


@pytest.mark.parametrize("size", [1, 100, 1e4, 1e30])
def test_crf_is_stable_for_any_scores(size, rng, device):
    """Paddle overflows at transition scores of 100."""
    emission, transition = size * normal(rng, 5, 3), size * normal(rng, 5, 3)
    paths, scores = path_scores(emission, transition)
    inputs, costs = (ragged([emission]), transition), np.logaddexp.reduce(scores) - scores
    beliefs = np.tensordot(np.exp(-costs), np.eye(3)[paths], 1)
    for chosen in scores.argmax(), scores.argmin():
        label = ragged([paths[chosen]], "int64")
        cost, d_emission, d_transition = value_and_grads(L.linear_chain_crf, *inputs, label, device=device)
        assert_allclose(cost.item(), costs[chosen], rtol=1e-5, atol=1e-6)
        assert_allclose(d_emission, beliefs - np.eye(3)[paths[chosen]], atol=1e-5)
        assert_allclose(d_transition[:2], d_emission[[0, -1]], atol=1e-6)
        assert_allclose(d_transition[2:].sum(0), d_emission[1:].sum(0), atol=1e-5)
    best = mf.evaluate(L.crf_decoding, *inputs, device=device)
    assert_array_equal(np.ravel(best), paths[scores.argmax()])


def test_crf_with_forbidden_choices(device):
    """Tags must alternate, from tag 0. In the last sequence no path is left."""
    transition = np.array([[0, -inf], [0, 0], [-inf, 0], [0, -inf]], "float32")
    emission = ragged([[[1, 2]] * 3, [[1, 2]] * 2, [[-inf, 0]] * 2])
    label = ragged([[0, 1, 0], [0, 0], [0, 1]], "int64")
    cost, *gradients = value_and_grads(L.linear_chain_crf, emission, transition, label, device=device)
    assert cost.ravel().tolist() == [0, inf, inf]
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert mf.evaluate(L.crf_decoding, emission, transition, device=device).tolist()[0] == [[0], [1], [0]]


def test_crf_keeps_nan_in_its_sequence_and_breaks_ties_low(device):
    emission = ragged([[[1, nan], [0, 0]], [[7, 7], [7, 7]]])
    cost = mf.evaluate(
        L.linear_chain_crf, emission, zeros(4, 2), ragged([[0, 0]] * 2, "int64"), device=device
    )
    assert_allclose(np.ravel(cost), [nan, np.log(4)], rtol=1e-6)
    first, tied = mf.evaluate(L.crf_decoding, emission, zeros(4, 2), device=device).tolist()
    assert tied == [[0], [0]] and set(np.ravel(first)) <= {0, 1}


def test_crf_on_a_long_sequence(rng):
    emission, transition = sequences(rng, [30_000], 3), normal(rng, 5, 3)
    label = mf.LoDTensor(rng.integers(0, 3, 30_000), emission.lod)
    single = value_and_grads(L.linear_chain_crf, emission, transition, label)
    precise = mf.LoDTensor(emission.data.astype(float), emission.lod), transition.astype(float)
    for got, want in zip(single, value_and_grads(L.linear_chain_crf, *precise, label), strict=True):
        assert_allclose(got, want, atol=2e-5 * abs(want).max())


@pytest.mark.parametrize("bad", [3, -1])
def test_a_label_out_of_range_changes_nothing(bad, rng, device):
    with mf.Program(seed=0) as program:
        emission, tags = mf.data("x", [-1, 3], lod_level=1), mf.data("tags", [-1], "int64", lod_level=1)
        loss = L.mean(L.linear_chain_crf(emission, mf.parameter("transition", [5, 3], init=1), tags))
        mf.optimizer.SGD(0.1).minimize(loss)
    executor = mf.Executor(device)
    with pytest.raises(IndexError, match=f"label {bad} is outside the 3 tags"):
        executor.run(
            program, {"x": sequences(rng, [2, 1], 3), "tags": ragged([[0, 1], [bad]], "int32")}, [loss]
        )
    assert_array_equal(executor.scope["transition"], 1)


def test_gradients_have_the_same_bits_at_any_thread_count():
    code = """
        import zlib, numpy as np
        from support import L, mf, value_and_grads
        normal = lambda rng, *shape: rng.normal(size=shape).astype("float32")
        sequences = lambda rng, sizes, D: mf.LoDTensor.from_lengths(normal(rng, sum(sizes), D), [sizes])
        rng = np.random.default_rng(0)
        emission, x = sequences(rng, [10] * 3000, 3), sequences(rng, [900, *[30] * 100], 1)
        label = mf.LoDTensor(rng.integers(0, 3, 30_000), emission.lod)
        results = value_and_grads(L.linear_chain_crf, emission, normal(rng, 5, 3), label)
        print(*map(zlib.crc32, results + value_and_grads(L.sequence_attention, x, x, x)))
    """
    assert run_python(code, MINIFLOW_NUM_THREADS="1") == run_python(code, MINIFLOW_NUM_THREADS="3")


def peak_bytes(function):
    """Of a second call, when the kernels are compiled."""
    function()
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_a_gradient_that_is_not_wanted_is_not_allocated(rng):
    with mf.Program() as program:
        x, transition = mf.data("x", [-1, 1000], lod_level=1), mf.data("transition", [1002, 1000])
        cost = L.linear_chain_crf(x, transition, mf.data("tags", [-1], "int64", lod_level=1))
        d_x, _ = mf.gradients([cost], [x, transition])
    feed = {"x": sequences(rng, [1, 2], 1000), "transition": zeros(1002, 1000), "tags": TAGS}
    assert peak_bytes(lambda: mf.Executor().run(program, feed, [d_x])) < feed["transition"].nbytes / 2


def attention_inputs(rng):
    """Queries and keys of different lengths, on both sides of the kernels' tiles and blocks."""
    queries, keys = [1, 16, 0, 70, 17, 5], [1, 16, 4, 9, 130, 0]
    inputs = sequences(rng, queries, 40), sequences(rng, keys, 40), sequences(rng, keys, 16)
    return inputs, normal(rng, sum(queries), 16)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_matches_the_reference(causal, rng, device):
    inputs, _ = attention_inputs(rng)
    out = mf.evaluate(attention_of(2, causal=causal), *inputs, device=device)
    assert_allclose(out, expected("sequence_attention", *inputs, 2, causal)["Out"], atol=1e-5)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.needs("torch")
def test_attention_matches_pytorch(causal, rng, device):
    import torch

    inputs, seed = attention_inputs(rng)
    leaves, outs = [torch.tensor(x.data, requires_grad=True) for x in inputs], []
    parts = (leaf.split(np.diff(x.lod[0]).tolist()) for leaf, x in zip(leaves, inputs, strict=True))
    for sequence in zip(*parts, strict=True):
        heads = (x.unflatten(1, (2, -1)).transpose(0, 1) for x in sequence)
        out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=causal)
        outs.append(out.transpose(0, 1).flatten(1))
    want = torch.cat(outs).detach(), *torch.autograd.grad(torch.cat(outs), leaves, torch.tensor(seed))
    got = value_and_grads(attention_of(2, causal=causal), *inputs, seed=seed, device=device)
    for result, wanted in zip(got, want, strict=True):
        assert_allclose(result, wanted.numpy(), atol=2e-5)


def test_attention_on_extreme_scores(device):
    """Large scores, huge tied ones, a NaN, and scores that are all -inf."""
    q, k = ragged([[[1]]] * 4), ragged([[[1000], [1001]], [[1e30], [1e30]], [[nan], [0]], [[-inf], [-inf]]])
    out, _, d_k, d_v = value_and_grads(L.sequence_attention, q, k, ragged([[[0], [1]]] * 4), device=device)
    assert_allclose(out.ravel(), [0.73105858, 0.5, nan, 0], rtol=1e-6)
    assert_allclose(d_v.ravel(), [0.26894142, 0.73105858, 0.5, 0.5, nan, nan, 0, 0], rtol=1e-6)
    assert_allclose(d_k.ravel(), [-0.19661193, 0.19661193, -0.25, 0.25, nan, nan, 0, 0], rtol=1e-6)


def test_attention_to_itself_sums_three_gradients(rng, device):
    x = sequences(rng, [3, 2], 1)
    _, total = value_and_grads(lambda x: L.sequence_attention(x, x, x), x, device=device)
    assert_allclose(total, sum(value_and_grads(L.sequence_attention, x, x, x, device=device)[1:]), atol=1e-6)


def test_the_widest_head(rng, device):
    x = sequences(rng, [11, 2], 512)
    out = mf.evaluate(L.sequence_attention, x, x, x, scale=0.01, device=device)
    assert_allclose(out, expected("sequence_attention", x, x, x, scale=0.01)["Out"], atol=1e-4)


def test_attention_memory_is_linear_in_the_rows(rng):
    x = sequences(rng, [6000], 1)
    assert peak_bytes(lambda: value_and_grads(L.sequence_attention, x, x, x)) < 6000**2 * 4 / 20


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.needs("torch")
def test_encoder_layer_matches_pytorch(norm_first, rng):
    import torch

    torch.manual_seed(0)
    peer = torch.nn.TransformerEncoderLayer(8, 2, 12, dropout=0, norm_first=norm_first)
    state = {name: value.normal_(std=0.5).numpy() for name, value in peer.state_dict().items()}
    with mf.Program() as program:
        out = L.transformer_encoder_layer(
            mf.data("x", [-1, 8], lod_level=1), 2, 12, norm_first=norm_first, name="e"
        )
    executor, x = mf.Executor(), sequences(rng, [5, 1, 19], 8)
    for ours, theirs, norm in ("w", "weight", "scale"), ("b", "bias", "bias"):
        values = dict(zip("qkv", np.split(state[f"self_attn.in_proj_{theirs}"], 3), strict=True))
        for name, value in (values | {"out": state[f"self_attn.out_proj.{theirs}"]}).items():
            executor.scope[f"e.attention.{name}.{ours}"] = value.T
        for n in "12":
            executor.scope[f"e.fc{n}.{ours}"] = state[f"linear{n}.{theirs}"].T
            executor.scope[f"e.norm{n}.{norm}"] = state[f"norm{n}.{theirs}"]
    want = torch.cat([peer(part) for part in torch.tensor(x.data).split([5, 1, 19])])
    assert_allclose(executor.run(program, {"x": x}, [out])[0], want.detach().numpy(), atol=2e-5)


def test_a_causal_encoder_sees_only_its_own_past(rng, device):
    with mf.Program(seed=0) as program:
        out = L.transformer_encoder(mf.data("x", [-1, 8], lod_level=1), 2, 2, causal=True, dropout_prob=0.5)
    executor, x = mf.Executor(device), sequences(rng, [4, 6], 8)
    (noisy,) = executor.run(program, {"x": x}, [out])
    run = partial(executor.run, program.clone(for_test=True), fetch_list=[out])
    whole, prefix = (np.asarray(run({"x": feed})[0]) for feed in (x, ragged([x.data[4:7]])))
    assert_allclose(prefix, whole[4:7], atol=1e-5)
    assert not np.allclose(noisy, whole)


def test_the_tagger_example_learns(tmp_path, rng):
    words = {"the": "DET", "#": "SYM", "café": "NOUN", "dog": "NOUN", "runs": "VERB"}
    text = ""
    for _ in range(400):
        text += "# text = ...\n1-2\tskipped" + "\t_" * 8 + "\n"
        for number, word in enumerate(rng.choice(list(words), rng.integers(1, 6)), 1):
            text += f"{number}\t{word}\t_\t{words[word]}" + "\t_" * 6 + "\n"
        text += "\n"
    (tmp_path / "x-train.conllu.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "x-test.conllu").write_text(text.rstrip(), "utf-8-sig", newline="\r\n")
    command = [sys.executable, ROOT / "examples/tagger.py", tmp_path, "--epochs", "2"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == "Test accuracy: 1.0000\n"
