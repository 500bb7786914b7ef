"""What references in several files use.

The other files do not import each other, since their random samples would then depend on which loads first.
"""

from typing import Any

import numpy as np

from miniflow.testing import Value


def with_lod(x: Value, y: Value, result: np.ndarray) -> object:
    """An elementwise result, with the LoD of the first input whose rows it keeps."""
    ragged_inputs = (v for v in (x, y) if v.lod and (v.ndim, len(v)) == (result.ndim, len(result)))
    return next((v.like(result) for v in ragged_inputs), result)


def log_sum_exp(data: np.ndarray, axis: Any, keepdims: bool) -> np.ndarray:
    top = np.nan_to_num(data.max(axis, keepdims=True, initial=-np.inf), nan=0, posinf=0, neginf=0)
    result = np.log(np.exp(data - top).sum(axis, keepdims=True)) + top
    return result if keepdims else result.squeeze(axis)
