"""The checksum of tensors, by which files are verified and tables are told apart."""

import zlib
from collections.abc import Iterable

import numpy as np


def checksum(blocks: Iterable[np.ndarray]) -> int:
    """The CRC-32 of the bytes of these contiguous arrays, one after the other."""
    total = 0
    for block in blocks:
        total = zlib.crc32(block.data, total)
    return total
