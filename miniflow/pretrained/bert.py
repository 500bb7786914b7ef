"""BERT's encoder. RoBERTa and DistilBERT are the same model, with other names for settings and weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from miniflow import layers as L
from miniflow.core.errors import InvalidError
from miniflow.core.program import current_program
from miniflow.core.variable import Variable
from miniflow.ops.checks import Probability
from miniflow.pretrained.checkpoint import Settings, Weights


@dataclass(frozen=True)
class Architecture:
    """The names of a checkpoint's weights."""

    prefix: str
    layers: str
    parts: tuple[str, ...]  # of a layer, in the order of `PARTS`
    text_head: tuple[str, str, str]  # a linear layer, its activation, and the one that gives the logits
    skips_padding: bool = False  # whether positions count on from the padding id, and pass over that token


PARTS = "attention.q", "attention.k", "attention.v", "attention.out", "norm1", "fc1", "fc2", "norm2"
BERT = Architecture(
    prefix="bert.",
    layers="encoder.layer.",
    parts=(
        *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
        *("attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
    ),
    text_head=("pooler.dense", "tanh", "classifier"),
)
ROBERTA = replace(
    BERT, prefix="roberta.", text_head=("classifier.dense", "tanh", "classifier.out_proj"), skips_padding=True
)
DISTILBERT = Architecture(
    prefix="distilbert.",
    layers="transformer.layer.",
    parts=(
        *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
    ),
    text_head=("pre_classifier", "relu", "classifier"),
)
ARCHITECTURES = {
    "bert": BERT,
    "distilbert": DISTILBERT,
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], ROBERTA),
}

ACTIVATIONS: dict[str, Callable[[Variable], Variable]] = {
    **dict.fromkeys(["gelu", "gelu_python"], L.gelu),
    **dict.fromkeys(
        ["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"], partial(L.gelu, approximate=True)
    ),
    **dict.fromkeys(["silu", "swish"], L.silu),
    "quick_gelu": lambda x: x * L.sigmoid(1.702 * x),
    "relu": L.relu,
    "tanh": L.tanh,
    "sigmoid": L.sigmoid,
    "linear": lambda x: x,
}


def _named(bert: str, distilbert: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(bert, distilbert))


class Config(Settings):
    """config.json, with the defaults of transformers."""

    model_type: Literal[*ARCHITECTURES]  # type: ignore[valid-type]
    architectures: list[str] | None = None
    id2label: dict[int, str] | None = None
    num_labels: PositiveInt = 2
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    pad_token_id: NonNegativeInt | None = 1
    width: PositiveInt = _named("hidden_size", "dim")
    inner_width: PositiveInt = _named("intermediate_size", "hidden_dim")
    layers: NonNegativeInt = _named("num_hidden_layers", "n_layers")
    heads: PositiveInt = _named("num_attention_heads", "n_heads")
    activation: Literal[*ACTIVATIONS] = _named("hidden_act", "activation", "gelu")  # type: ignore[valid-type]
    dropout: Probability = _named("hidden_dropout_prob", "dropout", 0.1)
    attention_dropout: Probability = _named("attention_probs_dropout_prob", "attention_dropout", 0.1)
    layer_norm_eps: PositiveFloat = 1e-12
    # Any other value makes it another model.
    position_embedding_type: Literal["absolute"] | None = None
    is_decoder: Literal[False] = False
    add_cross_attention: Literal[False] = False
    quantization_config: None = None
    auto_map: None = None  # names code that comes with the checkpoint

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} attention heads cannot share a width of {self.width}")
        if self.architecture.skips_padding and self.pad_token_id is None:
            raise ValueError("`pad_token_id` is null, but positions count on from it")
        if self.architecture is DISTILBERT:  # which has neither setting
            self.type_vocab_size, self.layer_norm_eps = 0, 1e-12
        return self

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.model_type]

    @property
    def first_position(self) -> int:
        return (self.pad_token_id or 0) + 1 if self.architecture.skips_padding else 0

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.first_position


def read_weights(config: Config, stored: Weights) -> dict[str, np.ndarray]:
    """The parameters of `build`, by their names after the encoder's own."""
    names, width, inner = config.architecture, config.width, config.inner_width
    weights = stored.layer_norm("embeddings.LayerNorm", "norm", width)
    for own, name, rows in (
        ("words", "word", config.vocab_size),
        ("positions", "position", config.max_position_embeddings),
        ("types", "token_type", config.type_vocab_size),
    ):
        if rows:
            weights[own] = stored.take(f"embeddings.{name}_embeddings.weight", rows, width)
    shapes = {"fc1": (width, inner), "fc2": (inner, width)}
    for layer in range(config.layers):
        for part, stored_part in zip(PARTS, names.parts, strict=True):
            name, own = f"{names.layers}{layer}.{stored_part}", f"{layer}.{part}"
            if part.startswith("norm"):
                weights |= stored.layer_norm(name, own, width)
            else:
                weights |= stored.fc(name, own, *shapes.get(part, (width, width)))
    for name in stored.left:
        if name.startswith(("embeddings.", "encoder.", "transformer.")) and not name.endswith("_ids"):
            raise InvalidError(f"the model that config.json describes has no place for the weight {name!r}")
    return weights


def build(config: Config, name: str, ids: Variable, types: Variable | None, training: bool) -> Variable:
    """A row for each token. The parameters are already declared."""

    def table(own: str) -> Variable:
        return current_program().var(f"{name}.{own}")

    x = L.lookup_table(table("words"), ids) + L.lookup_table(table("positions"), _positions(config, ids))
    if types is not None and config.type_vocab_size > 1:
        x = x + L.lookup_table(table("types"), types)
    elif config.type_vocab_size:
        x = x + table("types")[0]
    x = L.layer_norm(x, epsilon=config.layer_norm_eps, name=f"{name}.norm")
    x = L.dropout(x, config.dropout) if training and config.dropout else x
    for layer in range(config.layers):
        x = L.transformer_encoder_layer(
            x,
            config.heads,
            config.inner_width,
            act=ACTIVATIONS[config.activation],
            dropout_prob=config.dropout if training else 0.0,
            attention_dropout_prob=config.attention_dropout if training else 0.0,
            epsilon=config.layer_norm_eps,
            name=f"{name}.{layer}",
        )
    return x


def _positions(config: Config, ids: Variable) -> Variable:
    positions = L.sequence_positions(ids, limit=config.max_length)
    if not config.architecture.skips_padding:
        return positions
    padding_id = config.first_position - 1
    is_padding = ids == padding_id
    return L.where(is_padding, padding_id, positions - L.sequence_cumsum(is_padding) + config.first_position)
