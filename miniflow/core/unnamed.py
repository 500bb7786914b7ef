"""Layers without a name: their generated names, and how a model built again finds their saved weights.

Each such layer draws a random name, so that two models never share weights by accident. A scope
remembers the unnamed layers of each model that used it. In a loaded scope those layers are *waiting* until
a program with the same layers runs there. The scope then renames their values to that program's names.
"""

from __future__ import annotations

import re
import secrets
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from miniflow.core.errors import InvalidError
from miniflow.core.program import Program
from miniflow.core.variable import Parameter

Shape: TypeAlias = tuple[int, ...]
Layers: TypeAlias = dict[str, dict[str, Shape]]  # layer -> its parameters' suffixes, such as ".w" -> shape

_LAYER = re.compile(r"^[a-z_]+_[0-9a-f]{12}(?=$|[.@])")
# The latest generated names, since a user may choose others of the same form. A layer declares its parameters
# right after it has drawn its name.
_drawn: deque[str] = deque(maxlen=1024)


def generated_name(stem: str) -> str:
    """A name that is unique across programs, processes and saved files. A random op's ends in `_seed`."""
    _drawn.appendleft(name := f"{stem}_{secrets.token_hex(6)}")
    return name


def given_name(name: str) -> str:
    """A name without the part that `generated_name` drew, which differs from process to process."""
    return re.sub("_[0-9a-f]{12}", "", name)


def layer_of(name: str) -> str:
    """The start of this name that has the form of a generated name; empty if there is none."""
    return match[0] if (match := _LAYER.match(name)) else ""


def drawn_layer(name: str) -> str:
    """Like `layer_of`, but only if that name was just generated."""
    if not (layer := layer_of(name)) or layer not in _drawn:
        return ""
    _drawn.appendleft(layer)  # a deep stack of layers goes on using it, while its dropouts draw others
    return layer


def is_lookalike(parameter: Parameter) -> bool:
    """Whether the user chose a name that has the form of a generated one, such as `head_202701041230`."""
    return "@" not in parameter.name and layer_of(parameter.name) not in ("", parameter.layer)


def renamed(name: str, layers: Mapping[str, str]) -> str:
    """A value's name, once these layers have their new names."""
    layer = layer_of(name)
    return layers.get(layer, layer) + name.removeprefix(layer)


def _layers(shapes: Iterable[tuple[str, Shape]]) -> Layers:
    layers: Layers = {}
    for name, shape in shapes:
        if (layer := layer_of(name)) and "@" not in name:  # an optimizer's state follows its parameter
            layers.setdefault(layer, {})[name.removeprefix(layer)] = shape
    return layers


def _has_weights(layer: str) -> bool:
    """False for a random op's counter, which needs no match since dropout may be added or removed."""
    return not given_name(layer).endswith("_seed")


@dataclass(frozen=True)
class Model:
    """A program's unnamed layers in the order of declaration, and what tells it from similar programs."""

    layers: Layers
    named: tuple[str, ...] = ()  # its other weights
    feeds: tuple[str, ...] = ()
    seed: int | None = None  # None for layers of no known program; their order is then unknown too

    @staticmethod
    def of(program: Program) -> Model:
        weights = [parameter for parameter in program.parameters if "@" not in parameter.name]
        named = {p.name for p in weights if not layer_of(p.name) or is_lookalike(p)}
        shapes = [(p.name, p.shape) for p in weights if p.name not in named]
        feeds = sorted(feed.name for feed in program.feeds)
        return Model(_layers(shapes), tuple(sorted(named)), tuple(feeds), program.seed)

    @property
    def lookalikes(self) -> set[str]:
        """Its named layers whose names have the form of generated ones."""
        return {layer for name in self.named if (layer := layer_of(name))}

    def without(self, layers: Collection[str]) -> Model:
        return replace(self, layers={key: held for key, held in self.layers.items() if key not in layers})

    @property
    def has_weights(self) -> bool:
        return any(map(_has_weights, self.layers))

    def likeness(self, other: Model) -> tuple[int, bool, bool]:
        return len({*self.named} & {*other.named}), self.feeds == other.feeds, self.seed == other.seed

    def listing(self, layers: Iterable[str]) -> str:
        shown = [
            f"{layer}{end} {list(shape)}" for layer in layers for end, shape in self.layers[layer].items()
        ]
        return ", ".join(shown) or "none"


class Pairing:
    """Pairs the layers of two models that have the same kind and shapes, first with first."""

    def __init__(self, saved: Model, built: Model) -> None:
        self.saved, self.built = saved, built
        self.pairs: dict[str, str] = {}  # saved layer -> built layer
        self.saved_left: list[str] = []
        self.built_left: list[str] = []
        alike: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, model in enumerate((saved, built)):
            for layer, shapes in model.layers.items():
                alike[given_name(layer), frozenset(shapes.items())][side].append(layer)
        for old, new in alike.values():
            certain = len(old) == len(new) and (len(old) == 1 or saved.seed is not None)
            if certain or not _has_weights((old or new)[0]):
                self.pairs.update(zip(old, new, strict=False))
            else:
                self.saved_left += old
                self.built_left += new

    @property
    def faults(self) -> int:
        return len(self.saved_left) + len(self.built_left)

    def error(self) -> InvalidError:
        return InvalidError(
            "the unnamed weights of this program and of the loaded scope differ. Without a certain match "
            f"in the program: {self.built.listing(self.built_left)}; in the scope: "
            f"{self.saved.listing(self.saved_left)}. Give new layers a `name`, and delete from the scope "
            "the weights that you no longer want"
        )


class UnnamedLayers:
    """What one scope knows of the unnamed layers whose values it holds."""

    def __init__(self, models: Iterable[Model] = ()) -> None:
        self.models = list(models)  # in the order of their first use
        self.taken: set[str] = set()  # layers that were built, not loaded; the others are waiting
        self.successors: dict[str, str] = {}  # a layer's former name -> its present one

    def match(self, built: Model, stored: Mapping[str, Shape]) -> dict[str, str]:
        """Map waiting layers to the layers of `built` that resume them. Raises if none match fully.

        `stored` has the shape of each value in the scope.
        """
        listed = {layer for model in self.models for layer in model.layers}
        known, held = listed & built.layers.keys(), _layers(stored.items())
        new = built.without(known)
        if new.layers.keys() <= held.keys():
            return {}
        chosen = {layer for model in [built, *self.models] for layer in model.lookalikes}
        strays = Model(held).without({*listed, *self.taken, *built.layers})  # such as values copied by name
        # Of each model that shares exactly the known layers with `built`, the layers that are left.
        rests = [
            model.without(known | chosen)
            for model in [*self.models, strays]
            if model.layers.keys() & built.layers.keys() == known
        ]
        waiting = [
            rest
            for rest in rests
            if rest.layers and self.taken.isdisjoint(rest.layers) and rest.has_weights == new.has_weights
        ]
        if not (new.has_weights or known):  # counters have no shapes to go by, so the named weights decide
            waiting = [rest for rest in waiting if not rest.named or {*rest.named} & {*new.named}]
        if not waiting:
            return {}
        pairings = [Pairing(model, new) for model in waiting]
        best = max(pairings, key=lambda pairing: (-pairing.faults, pairing.saved.likeness(new)))
        if best.faults:
            raise best.error()
        return {old: layer for old, layer in best.pairs.items() if layer not in held}

    def remember(self, model: Model, built: Iterable[str]) -> None:
        if all((other.layers, other.lookalikes) != (model.layers, model.lookalikes) for other in self.models):
            self.models.append(model)
        self.taken.update(built)

    def rename(self, layers: Mapping[str, str]) -> None:
        self.models = [
            replace(model, layers={layers.get(layer, layer): held for layer, held in model.layers.items()})
            for model in self.models
        ]
        self.taken = {layers.get(layer, layer) for layer in self.taken}
        successors = {old: layers.get(new, new) for old, new in self.successors.items()} | dict(layers)
        self.successors = {old: new for old, new in successors.items() if old != new}

    def forget(self, name: str) -> None:
        """A deleted value no longer needs a match."""
        layer = layer_of(name)
        for index, model in enumerate(self.models):
            if layer in model.layers:
                left = {end: shape for end, shape in model.layers[layer].items() if layer + end != name}
                changed = replace(model, layers=model.layers | {layer: left})
                self.models[index] = changed if left else model.without([layer])
