"""Sequence models in float32, with a new ragged batch each step. Lengths are log-normal.

The tagger (examples/tagger.py without dropout; 16 words a sentence, 4 characters a word) and the two-layer
Transformer encoder (32 words) are whole Adam steps. The ops run forward and backward, 128 wide or on 17 tags;
the RNNs include their input projection, as PyTorch's must. "Buckets" pads only within a factor of the length.
JAX is compiled for each batch, and its loops are `lax.scan` over sequences laid end to end.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np

from benchmarks.case import Case, Options
from benchmarks.data import Ragged, long_tailed, normal, position_encoding, zipf
from benchmarks.dense_ops import jax_cross_entropy
from benchmarks.model_case import Batch, Model, Shapes, model_case
from benchmarks.step_models import dense

WIDTH, HEADS, TAGS, WORDS, CHARS = 128, 4, 17, 8000, 100
PADDINGS = {"padded": inf, "buckets of 2x": 2, "buckets of 4x": 4}
JAX_PADDINGS = {"buckets of 2x": 2, "buckets of 4x": 4}


def cases(options: Options) -> Iterator[Case]:
    for name, model, sizes in [
        ("tagger step", tagger(), (8, 32, 128)),
        ("Transformer step, width 128", transformer(128, options.device), (8, 128)),
        ("Transformer step, width 256", transformer(256, options.device), (32,)),
        ("lstm", lstm(), (8, 128)),
        ("gru", gru(), (8, 128)),
        ("linear_chain_crf", crf(), (8, 128)),
        ("crf_decoding", decoding(), (8, 128)),
        ("sequence_attention", attention(False, 32), (8, 128)),
        ("sequence_attention, causal", attention(True, 32), (128,)),
        ("sequence_attention, 512 words", attention(False, 512), (4,)),
    ]:
        yield from (model_case(name, model, size) for size in sizes)


def vectors(mean: int, names: str, width: int, result: int | None = None) -> Any:
    """Batches of ragged inputs with these names, and a cotangent of the result's width."""

    def batch(rng: np.random.Generator, size: int) -> Batch:
        lengths = long_tailed(rng, size, mean)
        widths = dict.fromkeys(names, width) | ({"cotangent": result} if result else {})
        return {
            name: Ragged(normal(rng, lengths.sum(), columns), lengths) for name, columns in widths.items()
        }

    return batch


def sentences(mean: int, rng: np.random.Generator, size: int) -> Batch:
    lengths = long_tailed(rng, size, mean)
    return {
        name: Ragged(zipf(rng, lengths.sum(), count), lengths)
        for name, count in (("words", WORDS), ("tags", TAGS))
    }


def linear(p: Any, name: str, x: Any) -> Any:
    return p[f"{name}.b"].addmm(x, p[f"{name}.w"])


def jax_linear(p: Any, name: str, x: Any) -> Any:
    return x @ p[f"{name}.w"] + p[f"{name}.b"]


def lstm_shapes(name: str, inputs: int, width: int) -> Shapes:
    return {f"{name}.x": (inputs, 4 * width), f"{name}.h": (width, 4 * width), f"{name}.b": (4 * width,)}


def miniflow_lstm(L: Any, p: Any, name: str, x: Any) -> Any:
    return L.lstm(x @ p[f"{name}.x"], p[f"{name}.h"], p[f"{name}.b"], is_reverse=name.endswith("back"))[0]


def torch_lstm(
    ratio: float | None, T: Any, p: Any, names: Sequence[str], x: Any, layout: Any, only_ends: bool = False
) -> Any:
    weights = [[p[f"{name}.{role}"] for role in "xhb"] for name in names]
    return (partial(T.padded_lstm, ratio) if ratio else T.packed_lstm)(x, layout, weights, only_ends)


def lstm() -> Model:
    def peer(ratio: float | None, T: Any, p: Any, layouts: Any, x: Any) -> Any:
        return torch_lstm(ratio, T, p, ["lstm"], x, layouts["x"])

    forms = {label: partial(peer, ratio) for label, ratio in {"packed": None, **PADDINGS}.items()}
    batch = vectors(16, "x", WIDTH, WIDTH)
    return Model(
        lstm_shapes("lstm", WIDTH, WIDTH),
        batch,
        lambda L, p, x: miniflow_lstm(L, p, "lstm", x),
        forms,
        {"scan": lambda J, p, host, x: J.lstm(p, "lstm", x, host["x"])},
    )


def gru() -> Model:
    def peer(T: Any, p: Any, layouts: Any, x: Any) -> Any:
        return T.stepped_gru(T.gru_cell, linear(p, "input", x), layouts["x"], p["h"])

    return Model(
        dense("input", WIDTH, 3 * WIDTH) | {"h": (WIDTH, 3 * WIDTH)},
        vectors(16, "x", WIDTH, WIDTH),
        lambda L, p, x: L.gru(x @ p["input.w"], p["h"], p["input.b"]),
        {"packed loop": peer},
        {"scan": lambda J, p, host, x: J.gru(jax_linear(p, "input", x), p["h"], host["x"])},
    )


def crf() -> Model:
    def batch(rng: np.random.Generator, size: int) -> Batch:
        tags = sentences(16, rng, size)["tags"]
        return {
            "x": Ragged(normal(rng, len(tags.data), TAGS), tags.lengths),
            "tags": tags,
            "cotangent": normal(rng, size, 1),
        }

    def peer(partition: str, T: Any, p: Any, layouts: Any, x: Any, tags: Any) -> Any:
        return T.crf_cost(getattr(T, f"{partition}_partition"), x, p["transition"], tags, layouts["x"])

    def scan(partition: str, J: Any, p: Any, host: Batch, x: Any, tags: Any) -> Any:
        return J.crf_cost(getattr(J, f"{partition}_partition"), x, p["transition"], tags, host["x"])

    return Model(
        {"transition": (TAGS + 2, TAGS)},
        batch,
        lambda L, p, x, tags: L.linear_chain_crf(x, p["transition"], tags),
        {f"packed loop, {partition}": partial(peer, partition) for partition in ("log", "scaled")},
        {f"scan, {partition}": partial(scan, partition) for partition in ("log", "scaled")},
    )


def decoding() -> Model:
    return Model(
        {"transition": (TAGS + 2, TAGS)},
        vectors(16, "x", TAGS),
        lambda L, p, x: L.crf_decoding(x, p["transition"]),
        {"packed loop": lambda T, p, layouts, x: T.viterbi(x, p["transition"], layouts["x"])},
        {"scan": lambda J, p, host, x: J.viterbi(x, p["transition"], host["x"])},
        mode="infer",
    )


ATTENTIONS = {
    **{label: lambda T, ratio=ratio: partial(T.padded_attention, ratio) for label, ratio in PADDINGS.items()},
    "each sequence": lambda T: T.looped_attention,
    "nested": lambda T: T.nested_attention,
}


def attention(causal: bool, mean: int) -> Model:
    def peer(form: Any, T: Any, p: Any, layouts: Any, **qkv: Any) -> Any:
        return form(T)([x.unflatten(1, (HEADS, -1)) for x in qkv.values()], layouts["q"], causal).flatten(1)

    def in_jax(ratio: float, J: Any, p: Any, host: Batch, q: Any, k: Any, v: Any) -> Any:
        return J.attention(ratio, [q, k, v], HEADS, host["q"], causal)

    return Model(
        {},
        vectors(mean, "qkv", WIDTH, WIDTH),
        lambda L, p, q, k, v: L.sequence_attention(q, k, v, HEADS, causal),
        {
            label: partial(peer, form)
            for label, form in ATTENTIONS.items()
            if not (causal and label == "nested")
        },
        {label: partial(in_jax, ratio) for label, ratio in JAX_PADDINGS.items()},
    )


def tagger() -> Model:
    chars_lstms, words_lstms = ("chars_lstm", "chars_lstm_back"), ("words_lstm", "words_lstm_back")
    shapes = {"char_table": (CHARS, 32), "word_table": (WORDS, 64), "transition": (TAGS + 2, TAGS)}
    for names, widths in (chars_lstms, (32, 64)), (words_lstms, (192, 128)):
        shapes |= lstm_shapes(names[0], *widths) | lstm_shapes(names[1], *widths)

    def batch(rng: np.random.Generator, size: int) -> Batch:
        made = sentences(16, rng, size)
        lengths = long_tailed(rng, len(made["words"].data), 4)
        return made | {"chars": Ragged(zipf(rng, lengths.sum(), CHARS), lengths)}

    def miniflow(L: Any, p: Any, words: Any, tags: Any, chars: Any) -> Any:
        letters = L.lookup_table(p["char_table"], chars)
        ahead, back = (miniflow_lstm(L, p, name, letters) for name in chars_lstms)
        x = L.concat(
            [
                L.lookup_table(p["word_table"], words),
                L.sequence_last_step(ahead),
                L.sequence_first_step(back),
            ],
            1,
        )
        context = L.concat([miniflow_lstm(L, p, name, x) for name in words_lstms], 1)
        return L.mean(L.linear_chain_crf(L.fc(context, TAGS, name="out"), p["transition"], tags))

    def peer(ratio: float | None, T: Any, p: Any, layouts: Any, words: Any, tags: Any, chars: Any) -> Any:
        spelling = torch_lstm(
            ratio, T, p, chars_lstms, p["char_table"].index_select(0, chars), layouts["chars"], True
        )
        x = T.torch.cat([p["word_table"].index_select(0, words), spelling], 1)
        emission = linear(p, "out", torch_lstm(ratio, T, p, words_lstms, x, layouts["words"]))
        return T.crf_cost(T.scaled_partition, emission, p["transition"], tags, layouts["words"]).mean()

    def scan(J: Any, p: Any, host: Batch, words: Any, tags: Any, chars: Any) -> Any:
        letters = p["char_table"].at[chars].get(**J.SURE)
        spelling = [J.lstm(p, name, letters, host["chars"], only_ends=True) for name in chars_lstms]
        x = J.jnp.hstack([p["word_table"].at[words].get(**J.SURE), *spelling])
        emission = jax_linear(p, "out", J.jnp.hstack([J.lstm(p, n, x, host["words"]) for n in words_lstms]))
        return J.crf_cost(J.scaled_partition, emission, p["transition"], tags, host["words"]).mean()

    forms = {label: partial(peer, ratio) for label, ratio in {"packed": None, **PADDINGS}.items()}
    return Model(shapes | dense("out", 256, TAGS), batch, miniflow, forms, {"scan": scan}, mode="train")


def transformer(width: int, device: str) -> Model:
    shapes: Shapes = {"table": (WORDS, width), **dense("out", width, TAGS)}
    for layer in "encoder.0", "encoder.1":
        for name in "q", "k", "v", "out":
            shapes |= dense(f"{layer}.attention.{name}", width, width)
        shapes |= dense(f"{layer}.fc1", width, 4 * width) | dense(f"{layer}.fc2", 4 * width, width)
        shapes |= {f"{layer}.norm{n}.{role}": (width,) for n in "12" for role in ("scale", "bias")}

    def miniflow(L: Any, p: Any, words: Any, tags: Any) -> Any:
        x = L.transformer_encoder(L.lookup_table(p["table"], words), 2, HEADS, name="encoder")
        return L.mean(L.softmax_with_cross_entropy(L.fc(x, TAGS, name="out"), tags))

    def project(w: Any, x: Any) -> list[Any]:
        return [linear(w, f"attention.{name}", x).unflatten(1, (HEADS, -1)) for name in "qkv"]

    def finish(w: Any, x: Any, attended: Any) -> Any:
        from torch.nn.functional import layer_norm as norm

        x = norm(x + linear(w, "attention.out", attended), [width], w["norm1.scale"], w["norm1.bias"])
        return norm(
            x + linear(w, "fc2", linear(w, "fc1", x).relu_()), [width], w["norm2.scale"], w["norm2.bias"]
        )

    encodings: dict[Any, Any] = {}

    def peer(form: Any, compiles: bool, T: Any, p: Any, layouts: Any, words: Any, tags: Any) -> Any:
        """Every form keeps the rows packed outside attention, and that part is what gets compiled."""
        layout, functional = layouts["words"], T.torch.nn.functional
        if layout not in encodings:
            encodings[layout] = layout.tensor(position_encoding(max(layout.sizes), width)[layout.positions])
        before, after = map(T.compiled, (project, finish)) if compiles else (project, finish)
        x = p["table"].index_select(0, words) + encodings[layout]
        for prefix in "encoder.0.", "encoder.1.":
            w = {name.removeprefix(prefix): value for name, value in p.items() if name.startswith(prefix)}
            x = after(w, x, form(T)(before(w, x), layout, False).flatten(1))
        return functional.cross_entropy(linear(p, "out", x), tags)

    def in_jax(ratio: float, J: Any, p: Any, host: Batch, words: Any, tags: Any) -> Any:
        def norm(name: str, x: Any) -> Any:
            return J.jax.nn.standardize(x, epsilon=1e-5) * p[f"{name}.scale"] + p[f"{name}.bias"]

        layout = host["words"]
        x = (
            p["table"].at[words].get(**J.SURE)
            + position_encoding(max(layout.lengths), width)[layout.positions]
        )
        for layer in "encoder.0", "encoder.1":
            qkv = [jax_linear(p, f"{layer}.attention.{name}", x) for name in "qkv"]
            attended = J.attention(ratio, qkv, HEADS, layout)
            x = norm(f"{layer}.norm1", x + jax_linear(p, f"{layer}.attention.out", attended))
            hidden = J.jax.nn.relu(jax_linear(p, f"{layer}.fc1", x))
            x = norm(f"{layer}.norm2", x + jax_linear(p, f"{layer}.fc2", hidden))
        return jax_cross_entropy(J.jax, jax_linear(p, "out", x), tags).mean()

    jitted = {label: partial(in_jax, ratio) for label, ratio in JAX_PADDINGS.items()}
    on_gpu = device != "cpu"  # where the forms with the fewest launches do best
    eager = {label: partial(peer, f, False) for label, f in ATTENTIONS.items() if on_gpu or label != "nested"}
    labels = "buckets of 2x", *(("padded", "nested") if on_gpu else ("each sequence",))
    compiled = {label: partial(peer, ATTENTIONS[label], True) for label in labels}
    return Model(shapes, partial(sentences, 32), miniflow, eager, jitted, compiled, "train")
