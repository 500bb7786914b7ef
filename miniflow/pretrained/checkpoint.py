"""A checkpoint's files: finding them, and reading settings and weights. Nothing in them is executed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic

from miniflow.core.device import CPU
from miniflow.core.errors import InvalidError, MiniflowError, NotFoundError, WrongTypeError
from miniflow.core.optional import optional
from miniflow.io.disk import FileError, MissingFileError, file_error
from miniflow.io.tensors import TensorFile

T = TypeVar("T")

# What to download, in the top folder and in those of sentence-transformers' modules, such as `2_Dense`.
SETTINGS = ["config.json", "modules.json"]
ALL_FILES = [
    *SETTINGS,
    *("sentence_*_config.json", "config_sentence_transformers.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt"),
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"),
]


class UnsupportedError(InvalidError):
    """A checkpoint's head or tokenizer that miniflow lacks. The rest of the checkpoint can still be used."""


class Settings(pydantic.BaseModel):
    """A JSON object. A field's type lists the values that are supported; other fields do not matter."""

    model_config = pydantic.ConfigDict(defer_build=True, protected_namespaces=())


def _inside(path: str) -> str:
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise ValueError("it leads out of the checkpoint's folder")
    return path


InnerPath = Annotated[str, pydantic.AfterValidator(_inside)]


def find(source: str | os.PathLike[str], revision: str | None, files: Sequence[str]) -> Path:
    """The folder of a checkpoint. For a name on the hub, these files are first brought into its cache."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise WrongTypeError(f"expected a model's name or a folder, but got {source!r}")
    if os.path.isdir(folder := os.path.expanduser(source)):
        if revision is not None:
            raise InvalidError("it is a folder, and only a model on the hub has a revision")
        return Path(folder)
    if os.path.exists(folder):
        raise FileError("it is a file; give the folder that holds config.json and the weights")
    if not isinstance(source, str) or source.startswith((".", "/", "~")):
        raise MissingFileError("there is no such folder")
    hub = optional("huggingface_hub", "loading a model by name (miniflow's extra `pretrained`)")
    errors = optional("huggingface_hub.errors", "loading a model by name")
    patterns = [*files, *(f"[0-9]*_*/{file}" for file in files)]
    try:
        return Path(hub.snapshot_download(source, revision=revision, allow_patterns=patterns))
    except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise MissingFileError(
            "it is neither a folder nor a model that the Hugging Face hub will give you; check the name and "
            f"the revision, and for a private or gated model set HF_TOKEN ({error})"
        ) from error
    except Exception as error:  # which one depends on the version of the hub's client
        raise FileError(
            "it is not in the local cache, and could not be downloaded; check the name, the network and "
            f"HF_HUB_OFFLINE, or give a folder that holds its files ({error})"
        ) from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name this file in the errors of a block."""
    try:
        yield
    except MiniflowError as error:
        raise error.at(path) from None
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        value = "" if fault["type"] == "missing" else f" = {fault['input']!r:.80} is not supported"
        setting = f"`{'.'.join(map(str, fault['loc']))}`{value}: " if fault["loc"] else ""
        raise InvalidError(f"{path}: {setting}{fault['msg']}") from None
    except UnicodeDecodeError as error:
        raise InvalidError(f"{path} is not UTF-8 text ({error.reason})") from None
    except OSError as error:
        raise file_error(f"cannot read {path}", error) from None


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text("utf-8-sig")


def read_json(path: Path, kind: type[T], default: str | None = None) -> T:
    """A file's JSON as this type. `default` is the JSON that stands for a missing file."""
    text = read_text(path) if default is None or os.path.lexists(path) else default
    with reading(path):
        return pydantic.TypeAdapter(kind).validate_json(text)


class Index(Settings):
    weight_map: dict[str, InnerPath]


class Weights(ExitStack):
    """The tensors of a folder, from one file or from shards. Each can be taken once."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        """Names lose their `prefix`, which a checkpoint with a head puts before those of the encoder."""
        super().__init__()
        self.folder, files = folder, ["model.safetensors"]
        if not os.path.lexists(folder / files[0]):
            if not (index := folder / "model.safetensors.index.json").exists():
                raise MissingFileError(
                    f"{folder} has no model.safetensors. Pickled weights, such as pytorch_model.bin, are "
                    "never read; load the model in transformers, and `save_pretrained` writes safetensors"
                )
            files = sorted(set(read_json(index, Index).weight_map.values()))
        self.left: dict[str, tuple[Path, TensorFile, str]] = {}
        with ExitStack() as opened:
            for path in (folder / file for file in files):
                with reading(path):
                    file = opened.enter_context(TensorFile(path))
                for stored in file.entries:
                    name = stored.removeprefix(prefix)
                    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")  # TensorFlow's names
                    name = name.replace("LayerNorm.beta", "LayerNorm.bias")
                    if name in self.left:
                        raise InvalidError(f"{folder} holds the weight {name!r} twice")
                    self.left[name] = path, file, stored
            self.push(opened.pop_all())

    def take(self, name: str, *shape: int, transposed: bool = False) -> np.ndarray:
        """A weight of this shape, as float32."""
        if name not in self.left:
            raise NotFoundError(f"the weight {name!r} is missing from {self.folder}")
        path, file, stored = self.left.pop(name)
        with reading(path):
            array = file.read(stored)
            if array.shape != shape:
                found = f"{list(array.shape)}, but the settings need {list(shape)}"
                raise InvalidError(f"the weight {stored!r} has shape {found}")
            if array.dtype.kind != "f":
                raise InvalidError(f"the weight {stored!r} is {array.dtype}; only floats are supported")
        array = array.astype(np.float32, copy=False)
        return CPU.copy(array.T) if transposed else array

    def fc(self, name: str, own: str, inputs: int, outputs: int, bias: bool = True) -> dict[str, Any]:
        """A linear layer of PyTorch, as the parameters of `layers.fc(name=own)`."""
        matrix = {f"{own}.w": self.take(f"{name}.weight", outputs, inputs, transposed=True)}
        return matrix | ({f"{own}.b": self.take(f"{name}.bias", outputs)} if bias else {})

    def layer_norm(self, name: str, own: str, width: int) -> dict[str, Any]:
        """Likewise, for `layers.layer_norm`."""
        scale, bias = self.take(f"{name}.weight", width), self.take(f"{name}.bias", width)
        return {f"{own}.scale": scale, f"{own}.bias": bias}
