"""The model and its heads against NumPy, and their use in training and serving."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file
from tiny_encoders import POSITIONS, WIDTH, Tiny

import miniflow as mf
from miniflow import layers as L

KINDS = "bert", "roberta", "distilbert"
IDS = [[2, 5, 1, 6, 39, 3], [7], [4] * (POSITIONS - 2)]  # 1 is RoBERTa's padding
TYPES = [[0, 0, 0, 1, 1, 1], [1], [0] * (POSITIONS - 2)]
TEXTS = ["my cards?", "", "is my card lost"]


def feeds(*names):
    return [mf.data(name, [-1], "int64", lod_level=1) for name in names]


def run(encoder, head=False, device="cpu"):
    with mf.Program() as program:
        rows = encoder(*feeds("ids", "types"))
        out = encoder.head(rows) if head else rows
    return mf.Executor(device).run(program, {"ids": IDS, "types": TYPES}, [out])[0]


def assert_close(found, expected):
    assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("task", ["ForSequenceClassification", "ForTokenClassification"])
def test_classifiers(tmp_path, kind, task):
    tiny = Tiny(tmp_path, kind, task)
    encoder = mf.pretrained.load(tmp_path)
    logits = run(encoder, head=True)
    assert_close(logits, np.vstack([*map(tiny.logits, IDS, TYPES)]))
    assert len(logits.lod) == (task == "ForTokenClassification")
    assert encoder.labels == ("yes", "no", "maybe")


def test_rows_on_each_device(tmp_path, device):
    tiny = Tiny(tmp_path, "roberta")
    rows = run(mf.pretrained.load(str(tmp_path)), device=device)
    assert_close(rows, np.vstack([*map(tiny.rows, IDS)]))
    assert rows.lod[0].tolist() == [0, 6, 7, 19]


def test_without_types_all_tokens_have_the_first(tmp_path):
    tiny = Tiny(tmp_path)
    with mf.Program() as program:
        rows = mf.pretrained.load(tmp_path)(*feeds("ids"))
    assert_close(mf.Executor().run(program, {"ids": IDS}, [rows])[0], np.vstack([*map(tiny.rows, IDS)]))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("relu", lambda x: np.maximum(x, 0)),
        ("gelu_new", lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
        ("swish", lambda x: x / (1 + np.exp(-x))),
    ],
)
def test_activations(tmp_path, name, function):
    tiny = Tiny(tmp_path, hidden_act=name)
    expected = [tiny.rows(*sequence, function) for sequence in zip(IDS, TYPES, strict=True)]
    assert_close(run(mf.pretrained.load(tmp_path)), np.vstack(expected))


POOLINGS = {
    "cls_token": lambda x: x[0],
    "max_tokens": lambda x: x.max(0),
    "mean_tokens": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / np.sqrt(len(x)),
    "weightedmean_tokens": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
    "lasttoken": lambda x: x[-1],
}


@pytest.mark.parametrize(
    ("settings", "modes"),
    [
        ({f"pooling_mode_{mode}": True for mode in reversed(POOLINGS)}, POOLINGS),
        ({"pooling_mode": ["mean", "cls"]}, ["mean_tokens", "cls_token"]),
        ({"pooling_mode": "cls"}, ["cls_token"]),
    ],
)
def test_pooling_modes(tmp_path, settings, modes):
    tiny = Tiny(tmp_path).add_modules(Pooling=settings)
    expected = [np.hstack([POOLINGS[mode](rows) for mode in modes]) for rows in map(tiny.rows, IDS, TYPES)]
    assert_close(run(mf.pretrained.load(tmp_path), head=True), expected)


@pytest.mark.parametrize("plain", [False, True])
def test_dense_and_normalize(tmp_path, plain):
    dense = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"} if plain else {}
    tiny = Tiny(tmp_path).add_modules(Pooling={}, Dense={"out_features": 5, **dense}, Normalize=None)
    w, b = tiny.normal(5, WIDTH), tiny.normal(5)
    save_file(
        {"linear.weight": w} | ({} if plain else {"linear.bias": b}), tmp_path / "2_Dense/model.safetensors"
    )
    vectors = np.array([rows.mean(0) for rows in map(tiny.rows, IDS, TYPES)]) @ w.T
    vectors = vectors if plain else np.tanh(vectors + b)
    expected = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert_close(run(mf.pretrained.load(tmp_path), head=True), expected)


def test_with_another_head_only_the_head_fails(tmp_path):
    tiny = Tiny(tmp_path, task="ForMaskedLM")
    encoder = mf.pretrained.load(tmp_path)
    assert_close(run(encoder), np.vstack([*map(tiny.rows, IDS, TYPES)]))
    with pytest.raises(mf.MiniflowError, match="BertForMaskedLM"):
        encoder.predict(TEXTS)
    tiny.add_modules(SpladePooling={})
    with pytest.raises(mf.MiniflowError, match="SpladePooling"):
        run(mf.pretrained.load(tmp_path), head=True)


@pytest.mark.parametrize(("kind", "limit"), [("bert", POSITIONS), ("roberta", POSITIONS - 2)])
def test_ids_past_the_limit_are_an_error(tmp_path, kind, limit):
    Tiny(tmp_path, kind)
    with mf.Program() as program:
        rows = mf.pretrained.load(tmp_path)(*feeds("ids"))
    executor = mf.Executor()
    assert executor.run(program, {"ids": [[4] * limit]}, [rows])[0].shape == (limit, WIDTH)
    with pytest.raises(mf.MiniflowError, match=f"{limit + 1} rows.* {limit} positions"):
        executor.run(program, {"ids": [[4], [4] * (limit + 1)]}, [rows])


def test_ids_must_be_sequences_of_integers(tmp_path):
    Tiny(tmp_path)
    encoder = mf.pretrained.load(tmp_path)
    with mf.Program():
        for ids in IDS, mf.data("padded", [-1, 8], "int64"), mf.data("floats", [-1], lod_level=1):
            with pytest.raises(mf.MiniflowError, match="lod_level=1"):
                encoder(ids)


@pytest.mark.parametrize("task", ["ForSequenceClassification", "ForTokenClassification"])
def test_predict_keeps_the_order_across_batches(tmp_path, monkeypatch, capsys, task):
    for name, value in ("BATCH_ROWS", 20), ("BLOCK", 7), ("PROGRESS_DELAY", 0):
        monkeypatch.setattr(f"miniflow.pretrained.encoder.{name}", value)
    tiny = Tiny(tmp_path, task=task)
    encoder = mf.pretrained.load(tmp_path)
    texts, pairs = ["card " * (n % 5) for n in range(17)], ["lost " * (n % 4) for n in range(17)]
    ids, types = (tensor.tolist() for tensor in encoder.tokenize(texts, pairs).values())
    found = encoder.predict(iter(texts), np.array(pairs))
    assert_close(found, np.vstack([*map(tiny.logits, ids, types)]))
    assert found.count == 17 and "/17" in capsys.readouterr().err
    nothing = encoder.predict([])
    assert (nothing.shape, nothing.count) == ((0, 3), 0) and not capsys.readouterr().err


def test_threads_predict_at_once(tmp_path):
    tiny = Tiny(tmp_path, task="ForSequenceClassification")
    encoder = mf.pretrained.load(tmp_path)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(encoder.predict, [[text] for text in TEXTS * 20]))
    assert_close(np.vstack(found), [*map(tiny.logits, encoder.tokenize(TEXTS)["ids"].tolist())] * 20)


def test_two_checkpoints_stay_apart_and_one_is_shared(tmp_path):
    tinies = [Tiny(tmp_path / name, seed=name == "other") for name in ("one", "other", "copy")]
    executor = mf.Executor()
    for tiny in tinies:
        with mf.Program() as program:
            rows = mf.pretrained.load(tiny.folder)(*feeds("ids"))
        assert_close(executor.run(program, {"ids": IDS[:1]}, [rows])[0], tiny.rows(IDS[0]))
    assert len(executor.scope) == 2 * len(program.parameters)
    with program:
        count = len(program.parameters)
        mf.pretrained.load(tmp_path / "one")(*feeds("again"))
        assert len(program.parameters) == count
        mf.pretrained.load(tmp_path / "one", name="tower")(*feeds("apart"))
        assert len(program.parameters) == 2 * count and program.find("tower.words")


def test_fine_tune_save_and_serve(tmp_path):
    Tiny(tmp_path / "tiny", task="ForSequenceClassification")
    encoder = mf.pretrained.load(tmp_path / "tiny")
    before = encoder.predict(TEXTS)
    with mf.Program(seed=0) as program:
        logits = encoder.head(encoder(*feeds("ids", "types"), dropout=True)).named("logits")
        loss = L.mean(L.softmax_with_cross_entropy(logits, mf.data("label", [-1, 1], "int64")))
        mf.optimizer.Adam(0.01).minimize(loss)
    executor, feed = mf.Executor(), {**encoder.tokenize(TEXTS), "label": [[2], [0], [1]]}
    assert not np.allclose(executor.run(program, feed, [logits])[0], before, atol=1e-3)  # dropout
    for _ in range(300):
        executor.run(program, feed)
    tuned = encoder.predict(TEXTS, executor=executor)
    assert np.argmax(tuned, 1).tolist() == [2, 0, 1]
    assert_array_equal(encoder.predict(TEXTS), before)

    mf.save(tmp_path / "model.safetensors", program.prune(logits), executor.scope)
    encoder.tokenizer.save(tmp_path / "tokenizer.json")
    model, scope = mf.load(tmp_path / "model.safetensors")
    feed = mf.pretrained.Tokenizer.load(tmp_path / "tokenizer.json")(TEXTS)
    assert_close(mf.Executor(scope=scope).run(model, feed, "logits")[0], tuned)


@pytest.mark.parametrize("task", ["ForSequenceClassification", "sentences"])
def test_a_pickled_encoder_predicts_alike(tmp_path, task):
    if task == "sentences":
        Tiny(tmp_path).add_modules(Pooling={}, Normalize=None)
    else:
        Tiny(tmp_path, "bert", task)
    encoder = mf.pretrained.load(tmp_path)
    expected, again = encoder.predict(TEXTS), pickle.loads(pickle.dumps(encoder))
    assert_array_equal(again.predict(TEXTS), expected)
    assert not any(array.flags.writeable for array in again.weights.values())
    with pytest.raises(mf.MiniflowError, match="must be an Executor"):
        again.predict(TEXTS, executor="cpu")
