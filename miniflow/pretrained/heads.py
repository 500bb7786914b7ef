"""What a checkpoint does with its tokens' rows: sentence vectors, a text's logits, or each token's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt, model_validator

from miniflow import layers as L
from miniflow.core.errors import InvalidError
from miniflow.core.variable import Variable
from miniflow.pretrained.bert import ACTIVATIONS, Config
from miniflow.pretrained.checkpoint import InnerPath, Settings, UnsupportedError, Weights, read_json


def _weighted_mean(rows: Variable) -> Variable:
    """Token t has the weight t + 1."""
    weights = L.sequence_positions(rows).astype(rows.dtype)[:, None] + 1
    return L.sequence_pool(rows * weights, "sum") / L.sequence_pool(weights, "sum", pad_value=1)


# sentence-transformers' modes, each with its flag in older files. Those join modes in this order.
POOLINGS: dict[str, tuple[str, Callable[[Variable], Variable]]] = {
    "cls": ("cls_token", L.sequence_first_step),
    "max": ("max_tokens", lambda rows: L.sequence_pool(rows, "max")),
    "mean": ("mean_tokens", lambda rows: L.sequence_pool(rows, "average")),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda rows: L.sequence_pool(rows, "sqrt")),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", L.sequence_last_step),
}
TORCH_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": "linear",
    **{
        f"torch.nn.modules.activation.{name}": name.lower()
        for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
    },
}


class Module(Settings):
    """An entry in sentence-transformers' modules.json."""

    type: str
    path: InnerPath

    @property
    def kind(self) -> str:
        is_standard = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_standard else self.type


class Pooling(Settings):
    pooling_mode: list[Literal[*POOLINGS]]  # type: ignore[valid-type]

    @model_validator(mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        flagged = [mode for mode, (flag, _) in POOLINGS.items() if given.get(f"pooling_mode_{flag}")]
        modes = given.get("pooling_mode") or flagged or "mean"
        return {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class OnSentences(Settings):
    """What any module after the pooling may set."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class Dense(OnSentences):
    out_features: PositiveInt
    bias: bool = True
    activation_function: Literal[*TORCH_ACTIVATIONS] = "torch.nn.modules.activation.Tanh"  # type: ignore[valid-type]
    use_residual: Literal[False] = False


def _pooled(modes: Sequence[str], rows: Variable, _: str) -> Variable:
    pooled = [POOLINGS[mode][1](rows) for mode in modes]
    return L.concat(pooled, axis=1) if len(pooled) > 1 else pooled[0]


def _fc(own: str, size: int, act: str, bias: bool, x: Variable, name: str) -> Variable:
    return L.fc(x, size, ACTIVATIONS[act], name=f"{name}.{own}", bias=bias)


def _normalized(x: Variable, _: str) -> Variable:
    return L.l2_normalize(x)


@dataclass
class Head:
    """Steps that each take a variable and the encoder's name, and the parameters that they use."""

    width: int  # after the steps so far
    steps: list[Callable[[Variable, str], Variable]] = field(default_factory=list)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    labels: tuple[str, ...] = ()

    def add_pooling(self, modes: Sequence[str]) -> None:
        self.steps.append(partial(_pooled, modes))
        self.width *= len(modes)

    def add_fc(self, stored: Weights, layer: str, size: int, act: str = "linear", bias: bool = True) -> None:
        own = f"head.{len(self.steps)}"
        self.weights |= stored.fc(layer, own, self.width, size, bias)
        self.steps.append(partial(_fc, own, size, act, bias))
        self.width = size


def read_head(folder: Path, modules: Sequence[Module], config: Config, stored: Weights) -> Head:
    """`modules` are those that follow the encoder."""
    if modules:
        return _sentence_head(folder, modules, config.width)
    made_for = " and ".join(config.architectures or ["an unnamed architecture"])
    if not made_for.endswith(("ForSequenceClassification", "ForTokenClassification")):
        raise UnsupportedError(
            f"it was saved as {made_for}, and has no head for sentence vectors or for classifying texts or "
            "tokens; build one on the encoder's rows, as with `layers.sequence_pool`"
        )
    names = config.id2label or {number: f"LABEL_{number}" for number in range(config.num_labels)}
    if sorted(names) != list(range(len(names))):
        raise InvalidError(f"`id2label` in config.json must count from 0, but has the ids {sorted(names)}")
    head, last = Head(config.width, labels=tuple(names[number] for number in sorted(names))), "classifier"
    if made_for.endswith("ForSequenceClassification"):
        first, activation, last = config.architecture.text_head
        head.add_pooling(["cls"])
        head.add_fc(stored, first, config.width, activation)
    head.add_fc(stored, last, len(names))
    return head


def _sentence_head(folder: Path, modules: Sequence[Module], width: int) -> Head:
    head, kinds = Head(width), [module.kind for module in modules]
    if kinds[0] != "Pooling" or {*kinds[1:]} - {"Dense", "Normalize", "Dropout"}:
        raise UnsupportedError(
            f"its head has the modules {', '.join(kinds)}, but only Pooling, followed by any of Dense, "
            "Normalize and Dropout, is supported"
        )
    for module in modules:
        settings = folder / module.path / "config.json"
        if module.kind == "Pooling":
            head.add_pooling(read_json(settings, Pooling).pooling_mode)
        elif module.kind == "Dense":
            dense = read_json(settings, Dense)
            activation = TORCH_ACTIVATIONS[dense.activation_function]
            with Weights(settings.parent) as stored:
                head.add_fc(stored, "linear", dense.out_features, activation, dense.bias)
        elif module.kind == "Normalize":
            read_json(settings, OnSentences, "{}")
            head.steps.append(_normalized)
    return head
