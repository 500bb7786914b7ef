"""The ops without a backward pass, against NumPy and finite differences."""

import forward_only as ops
import numpy as np
import pytest

import miniflow as mf

rng = np.random.default_rng(0)


def rows(*lengths):
    return mf.LoDTensor.from_lengths(rng.uniform(-1, 1, (sum(lengths), 6)), [lengths])


def rms_scale(x, weight):
    return x / np.sqrt(np.mean(x * x, 1, keepdims=True) + 1e-6) * weight


def max_sim(query, document):
    pairs = zip(query.sequences, document.sequences, strict=True)
    return np.array([(q @ d.T).max(1).sum() if len(d) else 0.0 for q, d in pairs])


def gated_scan(x, gate):
    out = np.array(x)
    for t in np.setdiff1d(np.arange(len(x)), x.lod[-1]):
        out[t] += gate[t] * out[t - 1]
    return out


def log_sum_exp_pool(x):
    return x.pool(lambda s: np.logaddexp.reduce(s) if len(s) else np.zeros(x.shape[1]))


def rotary(x):
    def turned(s):
        half = s.shape[1] // 2
        angles = np.outer(np.arange(len(s)), 10000.0 ** -(np.arange(half) / half))
        z = (s[:, :half] + 1j * s[:, half:]) * np.exp(1j * angles)
        return np.hstack([z.real, z.imag])

    return x.map(turned)


SAMPLES = {
    rms_scale: (rows(3, 2), rng.normal(size=6)),
    max_sim: (rows(3, 2), rows(2, 4)),
    gated_scan: (rows(4, 1), rows(4, 1)),
    log_sum_exp_pool: (rows(4, 1),),
    rotary: (rows(4, 1),),
}


@pytest.mark.parametrize("reference", SAMPLES, ids=lambda reference: reference.__name__)
def test_check_op(reference, device):
    op = getattr(ops, reference.__name__)
    assert op.derived
    mf.testing.check_op(op, [SAMPLES[reference]], reference, device=device, dtype="float32", stretch=False)
