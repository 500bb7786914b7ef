"""A model to save, and ways to look into its file and to edit it."""

import json
import math

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import ragged

import miniflow as mf
from miniflow import layers as L

FEED = {"ids": ragged([[1, 2, 2], [], [0, 4]], "int64"), "label": [[1], [0], [2]]}


def model():
    """It has every kind of state and initializer, a sparse gradient, and an infinite attribute."""
    with mf.Program(seed=0) as program:
        words = L.embedding(mf.data("ids", [-1], "int64", lod_level=1), [5, 4], name="table")
        words = L.dropout(words * mf.parameter("gain", [4], init=[1, 2, 3, 4]), 0.25)
        hidden = L.clip(L.fc(L.sequence_pool(words, "sum"), 3, "tanh"), min=-0.5, max=math.inf)
        score = L.fc(hidden, 1, name="out", init=lambda shape, rng: rng.random(shape)).named("score")
        error = score - mf.data("label", [-1, 1])
        mf.optimizer.Adam(0.05).minimize(L.mean(error * error).named("loss"))
    return program


def trained(steps=2, device="cpu"):
    program, executor = model(), mf.Executor(device)
    for _ in range(steps):
        executor.run(program, FEED)
    return program, executor


def contents(scope):
    return {name: (value.dtype, value.shape, np.asarray(value).tobytes()) for name, value in scope.items()}


def rewrite(path, change):
    """Change a file's JSON or tensors, as `change(record, tensors)` does."""
    with safe_open(path, "np") as file:
        record = json.loads(file.metadata()["miniflow"])
    tensors = load_file(path)
    change(record, tensors)
    save_file(tensors, path, {"miniflow": json.dumps(record)})


def operation(record, type):
    return next(operation for operation in record["program"]["operations"] if operation["type"] == type)
