"""Tiny checkpoints in the layout of transformers, and what that library computes from them, in NumPy."""

import json
import math

import numpy as np
from safetensors.numpy import save_file

WIDTH, INNER, HEADS, LAYERS, POSITIONS, VOCABULARY = 16, 24, 2, 2, 14, 40
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "my", "card", "##s", "is", "lost", "cafe", "?", "Card"]
PIECES = ["<s>", "<pad>", "</s>", "<unk>", "a", "b", "Ġ", "ab", "Ġab", "<mask>"]
MERGES = ["a b", "Ġ ab"]
BERT_LAYER = """attention.self.query attention.self.key attention.self.value attention.output.dense
    attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"""
DISTILBERT_LAYER = """attention.q_lin attention.k_lin attention.v_lin attention.out_lin
    sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm"""
TEXT_HEADS = {
    "bert": ("bert.pooler.dense", np.tanh, "classifier"),
    "roberta": ("classifier.dense", np.tanh, "classifier.out_proj"),
    "distilbert": ("pre_classifier", lambda x: np.maximum(x, 0), "classifier"),
}


def gelu(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value), "utf-8")


class Tiny:
    """Writes a checkpoint. `task` ends the name of its class in transformers."""

    def __init__(self, folder, kind="bert", task="Model", seed=0, **settings):
        self.folder, self.kind, self.task = folder, kind, task
        self.prefix = "" if task == "Model" else f"{kind}."
        self.rng, self.weights = np.random.default_rng(seed), {}
        self.config = {
            "model_type": kind,
            "architectures": [kind.capitalize() + task],
            "vocab_size": VOCABULARY,
            "max_position_embeddings": POSITIONS,
            "id2label": {"1": "no", "0": "yes", "2": "maybe"},
        }
        if kind == "distilbert":
            self.config |= {"dim": WIDTH, "hidden_dim": INNER, "n_heads": HEADS, "n_layers": LAYERS}
        else:
            self.config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "layer_norm_eps": 0.01}
            self.config |= {"num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
            self.config |= {"type_vocab_size": 1, "pad_token_id": 1} if kind == "roberta" else {}
        self.config |= settings
        self._draw_weights()
        self.write()
        if kind == "roberta":
            write_json(folder / "vocab.json", {piece: id for id, piece in enumerate(PIECES)})
            (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), "utf-8")
        else:
            (folder / "vocab.txt").write_text("\n".join([*WORDS, ""]), "utf-8")

    def _draw_weights(self):
        types = {"bert": 2, "roberta": 1, "distilbert": 0}[self.kind]
        for table, rows in ("word", VOCABULARY), ("position", POSITIONS), ("token_type", types):
            if rows:
                self.weights[f"{self.prefix}embeddings.{table}_embeddings.weight"] = self.normal(rows, WIDTH)
        square, norm = (WIDTH, WIDTH), (WIDTH,)
        shapes = {f"{self.prefix}embeddings.LayerNorm": norm}
        for layer in range(LAYERS):
            sizes = [*[square] * 4, norm, (INNER, WIDTH), (WIDTH, INNER), norm]
            shapes |= dict(zip(self.parts(layer), sizes, strict=True))
        if self.task == "ForSequenceClassification":
            shapes |= {TEXT_HEADS[self.kind][0]: square, TEXT_HEADS[self.kind][2]: (3, WIDTH)}
        elif self.task == "ForTokenClassification":
            shapes["classifier"] = 3, WIDTH
        for name, shape in shapes.items():
            self.weights |= {f"{name}.weight": self.normal(*shape), f"{name}.bias": self.normal(shape[0])}

    def normal(self, *shape):
        return self.rng.normal(0, 0.4, shape).astype(np.float32)

    def parts(self, layer):
        stem, parts = (
            ("transformer", DISTILBERT_LAYER) if self.kind == "distilbert" else ("encoder", BERT_LAYER)
        )
        return [f"{self.prefix}{stem}.layer.{layer}.{part}" for part in parts.split()]

    def write(self):
        write_json(self.folder / "config.json", self.config)
        save_file(self.weights, self.folder / "model.safetensors")

    def add_modules(self, **modules):
        """Make it a model of sentence-transformers, from each module's class and settings."""
        listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
        for kind, settings in modules.items():
            listed.append({"path": f"{len(listed)}_{kind}", "type": f"sentence_transformers.models.{kind}"})
            if settings is not None:
                write_json(self.folder / listed[-1]["path"] / "config.json", settings)
        write_json(self.folder / "modules.json", listed)
        return self

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, x, name):
        x = x - x.mean(1, keepdims=True)
        x = x / np.sqrt(x.var(1, keepdims=True) + self.config.get("layer_norm_eps", 1e-12))
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def rows(self, ids, types=None, activation=gelu):
        """The last hidden states of one sequence."""

        def table(name):
            return self.weights[f"{self.prefix}embeddings.{name}_embeddings.weight"].astype(np.float64)

        real = np.array(ids) != 1
        positions = np.cumsum(real) * real + 1 if self.kind == "roberta" else np.arange(len(ids))
        x = table("word")[ids] + table("position")[positions]
        if self.kind != "distilbert":
            x += table("token_type")[types if types and self.kind == "bert" else 0]
        x = self.norm(x, f"{self.prefix}embeddings.LayerNorm")
        for *projections, out, norm1, up, down, norm2 in map(self.parts, range(LAYERS)):
            q, k, v = (self.linear(x, name).reshape(len(x), HEADS, -1) for name in projections)
            weights = np.exp(np.einsum("ihd,jhd->hij", q, k) / math.sqrt(WIDTH / HEADS))
            mixed = np.einsum("hij,jhd->ihd", weights / weights.sum(2, keepdims=True), v)
            x = self.norm(x + self.linear(mixed.reshape(x.shape), out), norm1)
            x = self.norm(x + self.linear(activation(self.linear(x, up)), down), norm2)
        return x

    def logits(self, ids, types=None):
        rows = self.rows(ids, types)
        if self.task == "ForTokenClassification":
            return self.linear(rows, "classifier")
        first, activation, last = TEXT_HEADS[self.kind]
        return self.linear(activation(self.linear(rows[0], first)), last)


def stand_ins(folder):
    """Folders under the names of the models that the docs load, which are found before the hub is asked."""
    Tiny(folder / "sentence-transformers/all-MiniLM-L6-v2").add_modules(Pooling={}, Normalize=None)
    Tiny(folder / "cross-encoder/ms-marco-MiniLM-L6-v2", task="ForSequenceClassification")
