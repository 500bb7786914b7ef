"""Shorthands that many tests share."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import miniflow as mf
from miniflow import layers as L

ROOT = Path(__file__).parent.parent
FULL = bool(os.environ.get("MINIFLOW_TEST_FULL"))
GC_THRESHOLD = 50_000  # compiling makes many objects; at Python's default, collecting takes 15% of the time
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page):
    """The Python blocks of a Markdown file."""
    return BLOCK.findall(page.read_text("utf-8"))


def ragged(sequences, dtype="float32", lod_level=1):
    return mf.LoDTensor.from_sequences(sequences, lod_level, dtype)


def value_and_grads(function, *values, seed=None, device="cpu", **options):
    """A graph function's result, then its gradient for each float argument, as NumPy arrays."""
    feed = {f"x{index}": mf.LoDTensor(value) for index, value in enumerate(values)}
    with mf.Program(seed=0) as program:
        inputs = [mf.data(name, t.shape, t.dtype, len(t.lod)) for name, t in feed.items()]
        out = function(*inputs)
        if seed is not None:
            feed["seed"] = seed
            seed = [mf.data("seed", seed.shape, out.dtype)]
        grads = mf.gradients([out], [x for x in inputs if x.dtype in mf.FLOATS], seed)
    return [np.asarray(result) for result in mf.Executor(device, **options).run(program, feed, [out, *grads])]


def ranker(width=16, vocabulary=50, optimizer=mf.optimizer.SGD, dtype="float32"):
    """The README's ranker. Returns its program and its loss."""
    with mf.Program(seed=0) as program:
        table = mf.parameter("table", [vocabulary, width], dtype, mf.initializer.Normal())
        attention = mf.parameter("attention", [width], dtype)

        def encode(name):
            ids = mf.data(name, [-1], "int64", lod_level=1)
            words = L.add_position_encoding(L.lookup_table(table, ids), alpha=1.0, beta=0.1)
            weights = L.sequence_softmax(L.mv(words, attention))
            return L.sequence_pool(words * L.reshape(weights, [-1, 1]), "sum")

        query, good, bad = encode("query"), encode("good"), encode("bad")
        label = mf.data("label", [-1, 1], dtype)
        loss = L.mean(L.rank_loss(label, 10 * L.cos_sim(query, good), 10 * L.cos_sim(query, bad)))
        optimizer(0.1).minimize(loss)
    return program, loss


def ranker_batch(rng, size, longest=9, vocabulary=50):
    feed = {"label": np.ones((size, 1), "float32")}
    for name in ("query", "good", "bad"):
        lengths = rng.integers(0, longest + 1, size)
        feed[name] = mf.LoDTensor.from_lengths(rng.integers(0, vocabulary, lengths.sum()), [lengths])
    return feed


def run_python(code, **environment):
    """Run code in a new process that can import this file, and return what it prints."""
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(__file__), **environment}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@contextlib.contextmanager
def throwaway_op(declare, infer=lambda x: x.like()):
    """An op of one input whose `jit` kernel is `declare(x, out)`."""

    @mf.op
    def throwaway(x: mf.Variable) -> mf.Variable:
        return infer(x)

    mf.jit.kernel(throwaway, (*mf.FLOATS, *mf.INTS))(lambda ctx: declare(ctx.input("X"), ctx.output("Out")))
    try:
        yield throwaway
    finally:
        mf.registry.remove_op("throwaway")
