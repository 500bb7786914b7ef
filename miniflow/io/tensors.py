"""Reading a safetensors file straight into memory that is fit for kernels.

The library checks the file. Its own reader would cost a second copy to align, and refuses bfloat16.
"""

import json
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open

from miniflow.core.device import CPU
from miniflow.core.errors import InvalidError
from miniflow.io.disk import FileError

_NUMBERS = "F16", "F32", "F64", "C64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"
_DTYPES = {name: np.dtype(f"<{name[0].lower()}{int(name[1:]) // 8}") for name in _NUMBERS}
_DTYPES |= {"BOOL": np.dtype(bool), "BF16": np.dtype("<u2")}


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

    def read(self, name: str) -> np.ndarray:
        """A tensor, in memory of its own. bfloat16 becomes float32, of which it is the upper half."""
        entry = self.entries[name]
        start, end = entry["data_offsets"]
        block = CPU.allocate(end - start)
        self._file.seek(self._start + start)
        if self._file.readinto(block) != len(block):
            raise InvalidError(f"it is truncated within tensor {name!r}")
        try:
            array = CPU.view(block, entry["shape"], _DTYPES[entry["dtype"]])
        except (KeyError, ValueError) as error:
            raise InvalidError(f"tensor {name!r} has a dtype or shape that NumPy lacks: {error}") from None
        return (array.astype(np.uint32) << 16).view(np.float32) if entry["dtype"] == "BF16" else array
