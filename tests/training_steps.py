"""The training steps whose cost on CUDA is counted, by the tests and by `python -m benchmarks cuda_counts`.

Each function returns a program, its loss and a feed.
"""

import numpy as np

import miniflow as mf
from miniflow import layers as L

WORDS, TAGS = 500, 17


def ids(count, lengths):
    values = np.random.default_rng(count).integers(count, size=sum(lengths))
    return mf.LoDTensor.from_lengths(values, [lengths])


def ranker(batch=100):
    """The one in docs/tutorial.md."""
    with mf.Program(seed=0) as program:
        table = mf.parameter("table", [WORDS, 64], init=mf.initializer.Normal())
        attention = mf.parameter("attention", [64], init=0)

        def encode(name):
            words = L.lookup_table(table, mf.data(name, [-1], "int64", lod_level=1))
            words = L.add_position_encoding(words, alpha=1.0, beta=0.1)
            weights = L.sequence_softmax(L.mv(words, attention))
            return L.sequence_pool(words * L.reshape(weights, [-1, 1]), "sum")

        query, good, bad = encode("query"), encode("good"), encode("bad")
        scores = 10 * L.cos_sim(query, good), 10 * L.cos_sim(query, bad)
        loss = L.mean(L.rank_loss(mf.data("label", [-1, 1]), *scores))
        mf.optimizer.Adagrad(0.1).minimize(loss)
    rng, longest = np.random.default_rng(0), {"query": 5, "good": 14, "bad": 14}
    feed = {name: ids(WORDS, rng.integers(2, most + 1, size=batch)) for name, most in longest.items()}
    return program, loss, feed | {"label": np.ones((batch, 1), np.float32)}


def tagger(encode, width, lengths):
    """A table of words, then `encode`, then a tag for each word; under Adam."""
    with mf.Program(seed=0) as program:
        words, tags = (mf.data(name, [-1], "int64", lod_level=1) for name in ("words", "tags"))
        table = mf.parameter("table", [WORDS, width], init=mf.initializer.Normal())
        logits = L.fc(encode(L.lookup_table(table, words)), TAGS)
        loss = L.mean(L.softmax_with_cross_entropy(logits, tags))
        mf.optimizer.Adam(0.001).minimize(loss)
    return program, loss, {"words": ids(WORDS, lengths), "tags": ids(TAGS, lengths)}


def transformer(width=64, heads=4, lengths=(20, 3, 9)):
    """A tagger with two encoder layers."""
    return tagger(lambda x: L.transformer_encoder(x, 2, heads), width, lengths)


def lstm(longest=12, scanned=False, width=64):
    """A tagger with one LSTM: the built-in one, or one written with `scan`."""

    def built_in(x):
        return L.dynamic_lstm(L.fc(x, 4 * width, bias=False), 4 * width)[0]

    def step(state, x):
        g, i, f, o = L.split(L.fc(x, 4 * width) + L.fc(state[0], 4 * width, bias=False), 4, axis=1)
        c = L.sigmoid(f) * state[1] + L.sigmoid(i) * L.tanh(g)
        h = L.sigmoid(o) * L.tanh(c)
        return (h, c), h

    def with_scan(x):
        zeros = L.fill_constant([1, width], 0)
        return L.scan(step, (zeros, zeros), x)[1]

    return tagger(with_scan if scanned else built_in, width, (3, longest, 0, 2))
