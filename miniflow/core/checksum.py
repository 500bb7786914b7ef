"""The checksum of tensors, by which files are verified and tables are told apart."""

from collections.abc import Iterable

import numpy as np
from zlib_ng import zlib_ng  # the same CRC as zlib's, several times as fast


def checksum(blocks: Iterable[np.ndarray]) -> int:
    """The CRC-32 of the bytes of these contiguous arrays, one after the other."""
    total = 0
    for block in blocks:
        total = zlib_ng.crc32(block.data, total)
    return total
