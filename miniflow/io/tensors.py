"""Reading a safetensors file straight into aligned memory, and writing one in blocks.

The safetensors library only validates the file. Its reader would cost a second copy to align a tensor, and
refuses bfloat16. Its writer needs all tensors whole, which a sharded table never is.
"""

import json
import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np
from safetensors import SafetensorError, safe_open

from miniflow.core.checksum import checksum
from miniflow.core.device import CPU
from miniflow.core.errors import InvalidError
from miniflow.io.disk import FileError

_NUMBERS = "F16", "F32", "F64", "C64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"
_DTYPES = {name: np.dtype(f"<{name[0].lower()}{int(name[1:]) // 8}") for name in _NUMBERS}
_DTYPES |= {"BOOL": np.dtype(bool), "BF16": np.dtype("<u2")}
_CODES = {dtype: name for name, dtype in _DTYPES.items() if name != "BF16"}


class Blocks(NamedTuple):
    """A tensor that comes some rows at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Iterable[np.ndarray]


def in_file_order(tensors: Mapping[str, Blocks]) -> dict[str, Blocks]:
    """The widest dtypes first, which leaves every tensor aligned."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))


def write(
    path: Path, tensors: Mapping[str, Blocks], metadata: Callable[[dict[str, int]], dict[str, str]]
) -> None:
    """Write the tensors, and then the header. `metadata` makes the header's metadata from their checksums."""
    tensors, entries, end = in_file_order(tensors), {}, 0
    for name, (shape, dtype, _) in tensors.items():
        if dtype not in _CODES:
            raise InvalidError(f"{name!r} has the dtype {dtype}, which safetensors lacks")
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}

    def header(checksums: dict[str, int]) -> bytes:
        contents = {"__metadata__": metadata(checksums), **entries}
        return json.dumps(contents, separators=(",", ":"), ensure_ascii=False).encode()

    # The checksums are known last, so the header gets room for the longest ones, in whole 8-byte words.
    room = 8 * math.ceil(len(header(dict.fromkeys(tensors, 2**32 - 1))) / 8)
    with path.open("wb") as file:
        file.seek(8 + room)
        checksums = {name: checksum(_written(file, tensor.blocks)) for name, tensor in tensors.items()}
        file.seek(0)
        file.write(room.to_bytes(8, "little") + header(checksums).ljust(room))
    with TensorFile(path):  # the library must accept it
        pass


def _written(file: BinaryIO, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Write each block and pass it on, since blocks that come from other ranks can be taken only once."""
    for block in blocks:
        file.write(block.data)
        yield block


class TensorFile:
    """An open file. `entries` has the header's `dtype`, `shape` and `data_offsets` for each tensor."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise FileError("it is not a regular file")
        self._file = path.open("rb")  # first, since safetensors reports every failure as a missing file
        try:
            with safe_open(path, framework="np"):
                self._start = 8 + int.from_bytes(self._file.read(8), "little")
                self.entries = json.loads(self._file.read(self._start - 8))
        except SafetensorError as error:
            self._file.close()
            raise InvalidError(f"it is truncated, damaged or not a safetensors file ({error})") from None
        self.metadata = self.entries.pop("__metadata__", None) or {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, name: str, mapped: bool = False) -> np.ndarray:
        """A tensor, in memory of its own, or `mapped`: as a read-only view of the file.

        bfloat16 becomes float32, of which it is the upper half.
        """
        entry = self.entries[name]
        start, end = entry["data_offsets"]
        if mapped:
            memory, offset = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), self._start + start
        else:
            memory, offset = CPU.allocate(end - start), 0
            self._file.seek(self._start + start)
            if self._file.readinto(memory) != len(memory):
                raise InvalidError(f"it is truncated within tensor {name!r}")
        try:
            array = np.ndarray(entry["shape"], _DTYPES[entry["dtype"]], memory, offset)
        except (KeyError, ValueError) as error:
            raise InvalidError(f"tensor {name!r} has a dtype or shape that NumPy lacks: {error}") from None
        return (array.astype(np.uint32) << 16).view(np.float32) if entry["dtype"] == "BF16" else array
