"""An LSTM written with `scan`, in float32: forward plus backward, with a new ragged batch each step.

The input is as wide as the state. Its projection is included, as PyTorch's must be. Lengths are log-normal
with a mean of 16. PyTorch runs its fused LSTM on length buckets, and on a GPU also packed and padded. JAX is
compiled for each batch, and its `lax.scan` goes over sequences laid end to end, which pads less than buckets.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import numpy as np

from benchmarks.case import Case, Options
from benchmarks.model_case import Model, model_case
from benchmarks.suites.models import lstm_shapes, torch_lstm, vectors

WIDTHS, BATCHES = (32, 128, 256), (8, 64, 256)
PADDINGS = {"buckets of 2x": 2, "buckets of 4x": 4}


def cases(options: Options) -> Iterator[Case]:
    for width in WIDTHS:
        for size in BATCHES:
            yield replace(
                model_case(f"width {width}", lstm(width, options.device), size), flops=partial(flops, width)
            )


def flops(width: int, given: Any) -> float:
    """Two products forward, and each has two in backward."""
    return 6 * 2 * width * 4 * width * float(np.mean([len(batch["x"].data) for batch in given[1]]))


def scanned_lstm(L: Any, p: Any, x: Any) -> Any:
    def step(state: Any, x: Any) -> Any:
        g, i, f, o = L.split(x @ p["lstm.x"] + p["lstm.b"] + state[0] @ p["lstm.h"], 4, axis=1)
        c = L.sigmoid(f) * state[1] + L.sigmoid(i) * L.tanh(g)
        h = L.sigmoid(o) * L.tanh(c)
        return (h, c), h

    zeros = L.fill_constant([1, p["lstm.h"].shape[0]], 0)
    return L.scan(step, (zeros, zeros), x)[1]


def lstm(width: int, device: str) -> Model:
    def peer(ratio: float | None, T: Any, p: Any, layouts: Any, x: Any) -> Any:
        return torch_lstm(ratio, T, p, ["lstm"], x, layouts["x"])

    paddings = PADDINGS | ({} if device == "cpu" else {"packed": None, "padded": inf})
    return Model(
        lstm_shapes("lstm", width, width),
        vectors(16, "x", width, width),
        scanned_lstm,
        {label: partial(peer, ratio) for label, ratio in paddings.items()},
        {"scan": lambda J, p, host, x: J.lstm(p, "lstm", x, host["x"])},
    )
