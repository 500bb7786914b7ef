"""Encoder: a checkpoint's model, head and tokenizer, as one object."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from tqdm import tqdm

from miniflow.batching import batches
from miniflow.core.checksum import checksum
from miniflow.core.dtypes import INTS
from miniflow.core.errors import InvalidError, MiniflowError, WrongTypeError
from miniflow.core.initializer import Constant
from miniflow.core.leaves import data, parameter
from miniflow.core.lod import lengths_of
from miniflow.core.program import Program, current_program
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import Variable
from miniflow.layers.dense import layer_name
from miniflow.pretrained import bert, checkpoint
from miniflow.pretrained.checkpoint import Settings, UnsupportedError, Weights, read_json
from miniflow.pretrained.heads import Module, read_head
from miniflow.pretrained.tokenizer import BLOCK, Text, Tokenizer, paired, read_tokenizer
from miniflow.runtime.executor import Executor

T = TypeVar("T")

BATCH_ROWS = 1536  # of `predict`: enough for products to run at full speed
PROGRESS_DELAY = 2  # seconds


def load(
    name_or_folder: str | os.PathLike[str], *, revision: str | None = None, name: str | None = None
) -> "Encoder":
    """A BERT, RoBERTa or DistilBERT checkpoint in safetensors, from the Hugging Face hub or a folder.

    `revision` is a branch, tag or commit on the hub. `name` begins the names of the parameters. By default
    it follows from the weights, so it is the same in every process, and differs between checkpoints.
    """
    try:
        # The settings come first, so that a model which is not supported costs no download.
        folder = checkpoint.find(name_or_folder, revision, checkpoint.SETTINGS)
        _read_settings(folder)
        return Encoder(checkpoint.find(name_or_folder, revision, checkpoint.ALL_FILES), name)
    except MiniflowError as error:
        raise type(error)(f"cannot load {name_or_folder}: {error}") from error.__cause__


def _read_settings(folder: Path) -> tuple[Path, bert.Config, list[Module]]:
    """The encoder's own folder, its settings, and the modules of sentence-transformers that follow it."""
    modules = read_json(folder / "modules.json", list[Module], "[]")
    own = folder / modules[0].path if modules else folder
    return own, read_json(own / "config.json", bert.Config), modules[1:]


def _check_ids(role: str, given: object) -> None:
    if not (isinstance(given, Variable) and given.lod_level and given.ndim == 1 and given.dtype in INTS):
        wanted = f'`mf.data("{role}", [-1], "int64", lod_level=1)`'
        raise InvalidError(f"{role} must be a variable like {wanted}, but is {given!r:.200}")


class SentenceModel(Settings):
    """config_sentence_transformers.json. Either setting would change every vector."""

    default_prompt_name: None = None
    truncate_dim: None = None


class Part(Generic[T]):
    """A head or a tokenizer, or the reason why the checkpoint has none that can be used."""

    def __init__(self, read: Callable[[], T]) -> None:
        self.value: T | None = None
        try:
            self.value = read()
        except UnsupportedError as error:
            self.reason = str(error)

    def get(self) -> T:
        if self.value is None:
            raise UnsupportedError(f"this checkpoint cannot do that: {self.reason}")
        return self.value


class Encoder:
    """What `load` returns.

    `width` is that of a token's row, `labels` names a classifier's logits, and `weights` holds the
    checkpoint's values, read-only, by the names of their parameters.
    """

    def __init__(self, folder: Path, name: str | None = None) -> None:
        own, config, modules = _read_settings(folder)
        read_json(folder / "config_sentence_transformers.json", SentenceModel, "{}")
        with Weights(own, config.architecture.prefix) as stored:
            self._body = bert.read_weights(config, stored)
            self._head = Part(lambda: read_head(folder, modules, config, stored))
        self._tokenizer = Part(lambda: read_tokenizer(own, config.max_length))
        self._config, head = config, self._head.value
        weights = self._body | (head.weights if head else {})
        for array in weights.values():
            array.flags.writeable = False
        self.name = (
            f"encoder_{checksum(weights.values()):08x}" if name is None else layer_name(name, "encoder")
        )
        self.weights = {f"{self.name}.{own}": array for own, array in weights.items()}
        self.width, self.labels = config.width, head.labels if head else ()
        self._starts = {name: Constant(array) for name, array in self.weights.items()}
        self._predictor: tuple[Program, Variable, Executor] | None = None
        self._building = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictor": None, "_building": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _building=threading.Lock())
        for array in self.weights.values():
            array.flags.writeable = False

    def __repr__(self) -> str:
        config = self._config
        return f"<Encoder {self.name}: {config.model_type}, {config.layers} layers of width {self.width}>"

    def __call__(self, ids: Variable, types: Variable | None = None, dropout: bool = False) -> Variable:
        """Build the encoder in the current program. Returns a row for each token, with the LoD of `ids`.

        `types` tells the texts of a pair apart. `dropout` applies the checkpoint's rates, for training.
        """
        _check_ids("ids", ids)
        if types is not None:
            _check_ids("types", types)
        with current_program(ids, types):
            self._declare(self._body)
            return bert.build(self._config, self.name, ids, types, dropout)

    def head(self, rows: Variable) -> Variable:
        """What the checkpoint was made for: a vector or logits for each text, or logits for each token."""
        head = self._head.get()
        if not (isinstance(rows, Variable) and rows.shape[1:] == (self.width,)):
            raise InvalidError(f"expected the encoder's rows, of width {self.width}, but got {rows!r:.200}")
        with current_program(rows):
            self._declare(head.weights)
            for step in head.steps:
                rows = step(rows, self.name)
            return rows

    def _declare(self, weights: Mapping[str, np.ndarray]) -> None:
        for own, array in weights.items():
            name = f"{self.name}.{own}"
            parameter(name, array.shape, init=self._starts[name])

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer.get()

    def tokenize(self, texts: Iterable[str], pairs: Iterable[str] | None = None) -> dict[str, LoDTensor]:
        """The feeds "ids" and "types". With `pairs`, text i and pair i make one sequence."""
        return self.tokenizer(texts, pairs)

    def predict(
        self, texts: Iterable[str], pairs: Iterable[str] | None = None, *, executor: Executor | None = None
    ) -> LoDTensor:
        """The head's output for each text, in their order. Threads may call it at once.

        It uses the checkpoint's weights on the CPU, or else the device and the scope of `executor`.
        """
        if not isinstance(executor, Executor | None):
            raise WrongTypeError(f"executor must be an Executor, but is a {type(executor).__name__}")
        program, out, own = self._predictor or self._build_predictor()
        given, executor = paired(texts, pairs), executor or own
        results = [executor.run(program, feed, [out])[0] for feed in self._feeds(given)]
        rows = np.concatenate([np.asarray(result) for result in results])
        if not out.lod_level:
            return LoDTensor.trusted(rows)
        return LoDTensor.from_lengths(rows, [np.concatenate([lengths_of(r.lod[0]) for r in results])])

    def _build_predictor(self) -> tuple[Program, Variable, Executor]:
        with self._building:
            if not self._predictor:
                with Program() as program:
                    ids, types = (data(name, [-1], "int64", lod_level=1) for name in ("ids", "types"))
                    out = self.head(self(ids, types))
                executor = Executor()
                for name, array in self.weights.items():
                    executor.scope.adopt(name, array)  # nothing trains there, so it needs no copy
                self._predictor = program, out, executor
            return self._predictor

    def _feeds(self, texts: list[Text]) -> Iterator[dict[str, LoDTensor]]:
        first = self.tokenizer.encode(texts[:BLOCK])
        if len(texts) <= BLOCK and len(first["ids"].data) <= BATCH_ROWS:
            yield first
            return
        with tqdm(total=len(texts), unit="text", delay=PROGRESS_DELAY, leave=False) as progress:
            for start in range(0, len(texts), BLOCK):
                block = self.tokenizer.encode(texts[start : start + BLOCK]) if start else first
                for feed in batches(block, rows=len(block) * BATCH_ROWS, shuffle=False):  # of both columns
                    yield feed
                    progress.update(feed["ids"].count)
