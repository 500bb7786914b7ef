"""Six everyday ragged models, each written once for miniflow and once for both peers.

The miniflow form takes `layers`, the parameters and the fed variables; a layer finds its parameters by name.
The peers' form takes the functions of packed_torch.py or packed_jax.py, the parameters, and the batch. There
ids have already been looked up, and `s` holds the `Segments` of each ragged input.
"""

from typing import Any

import numpy as np

from benchmarks.data import Ragged, long_tailed, normal, zipf
from benchmarks.step_case import Batch, Model, Shapes

CLASSES = 10


def dense(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.w": (inputs, outputs), f"{name}.b": (outputs,)}


def deep_interest(item_width: int, category_width: int, history: int) -> Model:
    """Zhou et al., 2018: a small network weighs each item of a user's history against the candidate."""
    counts, width = {"items": 50_000, "categories": 800}, item_width + category_width

    def batch(rng: np.random.Generator, size: int) -> Batch:
        lengths = long_tailed(rng, size, history)
        return {
            "items": Ragged(zipf(rng, lengths.sum(), counts["items"]), lengths),
            "categories": Ragged(zipf(rng, lengths.sum(), counts["categories"]), lengths),
            "item": zipf(rng, size, counts["items"]),
            "category": zipf(rng, size, counts["categories"]),
            "label": rng.integers(2, size=(size, 1)).astype(np.float32),
        }

    def miniflow(L: Any, p: Any, items: Any, categories: Any, item: Any, category: Any, label: Any) -> Any:
        def embed(items: Any, categories: Any) -> Any:
            parts = L.lookup_table(p["item_table"], items), L.lookup_table(p["category_table"], categories)
            return L.concat(list(parts), 1)

        keys, candidate = embed(items, categories), embed(item, category)
        query = L.sequence_expand_as(candidate, keys)
        x = L.concat([query, keys, query - keys, query * keys], 1)
        x = L.fc(L.fc(x, 80, "sigmoid", name="unit1"), 40, "sigmoid", name="unit2")
        interest = L.sequence_pool(keys * L.sequence_softmax(L.fc(x, 1, name="score", bias=False)), "sum")
        x = L.fc(L.fc(L.concat([interest, candidate], 1), 200, "relu", name="top1"), 80, "relu", name="top2")
        return L.mean(L.sigmoid_cross_entropy_with_logits(L.fc(x, 1, name="out"), label))

    def peer(
        F: Any, p: Any, s: Any, items: Any, categories: Any, item: Any, category: Any, label: Any
    ) -> Any:
        keys, candidate = F.concat([items, categories]), F.concat([item, category])
        query = F.expand(candidate, s["items"])
        x = F.concat([query, keys, query - keys, query * keys])
        x = F.sigmoid(F.fc(p, "unit2", F.sigmoid(F.fc(p, "unit1", x))))
        interest = F.weighted_sum(keys, F.softmax(x @ p["score.w"], s["items"]), s["items"])
        x = F.relu(F.fc(p, "top2", F.relu(F.fc(p, "top1", F.concat([interest, candidate])))))
        return F.binary_cross_entropy(F.fc(p, "out", x), label)

    return Model(
        {
            "item_table": (counts["items"], item_width),
            "category_table": (counts["categories"], category_width),
        }
        | (dense("unit1", 4 * width, 80) | dense("unit2", 80, 40) | {"score.w": (40, 1)})
        | (dense("top1", 2 * width, 200) | dense("top2", 200, 80) | dense("out", 80, 1)),
        batch,
        miniflow,
        peer,
        "SGD",
        lambda b: {
            ("unit1", "unit2", "score"): len(b["items"].data),
            ("top1", "top2", "out"): len(b["item"]),
        },
        tables=dict.fromkeys(["items", "item"], "item_table")
        | dict.fromkeys(["categories", "category"], "category_table"),
    )


def graph_attention(features: int, heads: int, width: int, degree: int) -> Model:
    """Veličković et al., 2018: one layer, and a classifier of nodes. A sequence is a node's neighbours."""

    def batch(rng: np.random.Generator, size: int) -> Batch:
        nodes = size + rng.integers(size // 10 + 1)
        lengths = long_tailed(rng, nodes, degree)
        return {
            "x": normal(rng, nodes, features),
            "neighbours": Ragged(rng.integers(nodes, size=lengths.sum()), lengths),
            "label": rng.integers(CLASSES, size=nodes),
        }

    def miniflow(L: Any, p: Any, x: Any, neighbours: Any, label: Any) -> Any:
        z = L.reshape(L.fc(x, heads * width, name="project", bias=False), [-1, heads, width])
        source, target = L.reduce_sum(z * p["source"], 2), L.reduce_sum(z * p["target"], 2)
        scores = L.gather(source, neighbours) + L.sequence_expand_as(target, neighbours)
        weights = L.sequence_softmax(0.2 * scores + 0.8 * L.relu(scores))
        nodes = L.sequence_pool(L.gather(z, neighbours) * L.reshape(weights, [-1, heads, 1]), "sum")
        logits = L.fc(L.relu(L.reshape(nodes, [-1, heads * width])), CLASSES, name="out")
        return L.mean(L.softmax_with_cross_entropy(logits, label))

    def peer(F: Any, p: Any, s: Any, x: Any, neighbours: Any, label: Any) -> Any:
        z, edges = (x @ p["project.w"]).reshape(-1, heads, width), s["neighbours"]
        scores = F.take((z * p["source"]).sum(2), neighbours) + F.expand((z * p["target"]).sum(2), edges)
        nodes = F.aggregate(z, neighbours, F.softmax(F.leaky_relu(scores, 0.2), edges), edges)
        return F.cross_entropy(F.fc(p, "out", F.relu(nodes.reshape(-1, heads * width))), label)

    return Model(
        {"project.w": (features, heads * width), "source": (heads, width), "target": (heads, width)}
        | dense("out", heads * width, CLASSES),
        batch,
        miniflow,
        peer,
        "Adam",
        lambda b: {("project", "out"): len(b["x"])},
        on_feed="project",
    )


def hierarchical_attention(embedding: int, hidden: int, attention: int, sentences: int, words: int) -> Model:
    """Yang et al., 2016, with `fc` encoders: attention pools words into sentences, and those into a text."""
    vocabulary = 30_000

    def batch(rng: np.random.Generator, size: int) -> Batch:
        outer = long_tailed(rng, size, sentences)
        lengths = long_tailed(rng, outer.sum(), words)
        ids = Ragged(zipf(rng, lengths.sum(), vocabulary), lengths, outer)
        return {"words": ids, "label": rng.integers(CLASSES, size=size)}

    def miniflow(L: Any, p: Any, words: Any, label: Any) -> Any:
        x = L.lookup_table(p["table"], words)
        for level in "word", "sentence":
            x = L.fc(x, hidden, "tanh", name=level)
            scores = L.fc(
                L.fc(x, attention, "tanh", name=f"{level}_key"), 1, name=f"{level}_score", bias=False
            )
            x = L.sequence_pool(x * L.sequence_softmax(scores), "sum")
        return L.mean(L.softmax_with_cross_entropy(L.fc(x, CLASSES, name="out"), label))

    def peer(F: Any, p: Any, s: Any, words: Any, label: Any) -> Any:
        x = words
        for level, segments in ("word", s["words"]), ("sentence", s["words.outer"]):
            x = F.tanh(F.fc(p, level, x))
            scores = F.tanh(F.fc(p, f"{level}_key", x)) @ p[f"{level}_score.w"]
            x = F.weighted_sum(x, F.softmax(scores, segments), segments)
        return F.cross_entropy(F.fc(p, "out", x), label)

    def multiplied(b: Batch) -> dict[tuple[str, ...], int]:
        return {
            ("word", "word_key", "word_score"): len(b["words"].data),
            ("sentence", "sentence_key", "sentence_score"): len(b["words"].lengths),
            ("out",): len(b["label"]),
        }

    shapes = {"table": (vocabulary, embedding)} | dense("out", hidden, CLASSES)
    for level, inputs in ("word", embedding), ("sentence", hidden):
        shapes |= dense(level, inputs, hidden) | dense(f"{level}_key", hidden, attention)
        shapes[f"{level}_score.w"] = (attention, 1)
    return Model(shapes, batch, miniflow, peer, "SGD", multiplied, tables={"words": "table"})


def text_cnn(embedding: int, filters: int, words: int) -> Model:
    """Kim, 2014: convolutions over three and five words, and the maximum of each filter."""
    vocabulary = 5_000

    def batch(rng: np.random.Generator, size: int) -> Batch:
        lengths = long_tailed(rng, size, words)
        ids = Ragged(zipf(rng, lengths.sum(), vocabulary), lengths)
        return {"words": ids, "label": rng.integers(CLASSES, size=size)}

    def miniflow(L: Any, p: Any, words: Any, label: Any) -> Any:
        x = L.lookup_table(p["table"], words)
        maps = [L.sequence_conv(x, filters, size, act="relu", name=f"conv{size}") for size in (3, 5)]
        logits = L.fc(L.concat([L.sequence_pool(x, "max") for x in maps], 1), CLASSES, name="out")
        return L.mean(L.softmax_with_cross_entropy(logits, label))

    def peer(F: Any, p: Any, s: Any, words: Any, label: Any) -> Any:
        texts = s["words"]
        shifted = [F.shift(words, -by) * texts.inside[by + 2] if by else words for by in range(-2, 3)]
        windows = {"conv3": shifted[1:4], "conv5": shifted}
        pooled = [F.max(F.relu(F.fc(p, name, F.concat(rows))), texts) for name, rows in windows.items()]
        return F.cross_entropy(F.fc(p, "out", F.concat(pooled)), label)

    return Model(
        {"table": (vocabulary, embedding)}
        | (dense("conv3", 3 * embedding, filters) | dense("conv5", 5 * embedding, filters))
        | dense("out", 2 * filters, CLASSES),
        batch,
        miniflow,
        peer,
        "Adam",
        lambda b: {("conv3", "conv5"): len(b["words"].data), ("out",): len(b["label"])},
        tables={"words": "table"},
    )


def deep_sets(hidden: int, pooled: int, top: int, members: int) -> Model:
    """Zaheer et al., 2017: a network on each member of a set, their mean, and a network on that."""
    features = 6

    def batch(rng: np.random.Generator, size: int) -> Batch:
        lengths = long_tailed(rng, size, members)
        return {"x": Ragged(normal(rng, lengths.sum(), features), lengths), "target": normal(rng, size, 1)}

    def miniflow(L: Any, p: Any, x: Any, target: Any) -> Any:
        x = L.fc(L.fc(x, hidden, "relu", name="member1"), pooled, "relu", name="member2")
        error = L.fc(L.fc(L.sequence_pool(x, "average"), top, "relu", name="top"), 1, name="out") - target
        return L.mean(error * error)

    def peer(F: Any, p: Any, s: Any, x: Any, target: Any) -> Any:
        x = F.relu(F.fc(p, "member2", F.relu(F.fc(p, "member1", x))))
        error = F.fc(p, "out", F.relu(F.fc(p, "top", F.sum(x, s["x"]) / s["x"].lengths[:, None]))) - target
        return (error * error).mean()

    return Model(
        (dense("member1", features, hidden) | dense("member2", hidden, pooled))
        | (dense("top", pooled, top) | dense("out", top, 1)),
        batch,
        miniflow,
        peer,
        "Adam",
        lambda b: {("member1", "member2"): len(b["x"].data), ("top", "out"): len(b["target"])},
        on_feed="member1",
    )


def listwise_ranker(features: int, first: int, second: int, documents: int) -> Model:
    """Cao et al., 2007: a perceptron scores each document, under a softmax over the query's list."""

    def batch(rng: np.random.Generator, size: int) -> Batch:
        lengths = long_tailed(rng, size, documents)
        gain = rng.integers(5, size=(lengths.sum(), 1)).astype(np.float32)
        return {"x": Ragged(normal(rng, lengths.sum(), features), lengths), "gain": Ragged(gain, lengths)}

    def miniflow(L: Any, p: Any, x: Any, gain: Any) -> Any:
        x = L.fc(L.fc(x, first, "relu", name="first"), second, "relu", name="second")
        return -L.mean(gain * L.sequence_log_softmax(L.fc(x, 1, name="score", bias=False)))

    def peer(F: Any, p: Any, s: Any, x: Any, gain: Any) -> Any:
        x = F.relu(F.fc(p, "second", F.relu(F.fc(p, "first", x))))
        return -(gain * F.log_softmax(x @ p["score.w"], s["x"])).mean()

    return Model(
        dense("first", features, first) | dense("second", first, second) | {"score.w": (second, 1)},
        batch,
        miniflow,
        peer,
        "SGD",
        lambda b: {("first", "second", "score"): len(b["x"].data)},
        on_feed="first",
    )
