import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference


@reference(
    "rotary_encoding",
    Sample(ragged(floats(7, 8)), 2),
    Sample(floats(2, 3, 2, 4), base=50.0, interleaved=True).only(["float32"]),
)
def rotary_encoding(x: Value, num_heads: int, base: float, interleaved: bool, inverse: bool) -> object:
    """Each pair is a complex number, which is multiplied by one of size 1."""
    half = x.shape[-1] // num_heads // 2
    positions = np.array([t for n in x.lengths for t in range(n)]) if x.lod else np.arange(x.shape[1])
    angles = positions.reshape(-1, *[1] * (x.ndim - (not x.lod))) / base ** (np.arange(half) / max(half, 1))
    axis, sizes = (-1, (half, 2)) if interleaved else (-2, (2, half))
    real, imaginary = np.moveaxis(x.data.reshape(*x.shape[:-1], num_heads, *sizes), axis, 0)
    turned = (real + 1j * imaginary) * np.exp((-1j if inverse else 1j) * angles)
    return x.like(np.stack([turned.real, turned.imag], axis).reshape(x.shape))
