"""Generated graphs train as they do in NumPy.

Each op is added to a program together with a NumPy function, which returns the op's value and a function
from the gradient of that value to the gradients of its inputs.
"""

import math
import random
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from fuzzing import pick, reloaded, seeds, tally
from numpy.testing import assert_allclose

import miniflow as mf
from miniflow import layers as L
from miniflow.backends.cpu.emit import STREAM_BYTES

VOCABULARY, RATE, EPSILON = 23, 0.05, 0.1


@dataclass(eq=False)
class Node:
    var: mf.Variable
    level: int | None  # its rows are words (0), sentences (1) or documents (2); None if they are no batch
    function: object = None  # None for a feed or a parameter
    inputs: tuple = ()

    @property
    def row(self):
        return tuple(self.var.shape[1:])


def summed_to(grad, shape):
    grad = grad.sum(tuple(range(grad.ndim - len(shape))))
    return grad.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def scattered(grad, ids, shape):
    np.add.at(total := np.zeros(shape), ids, grad)
    return total


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {  # all are bounded, so that they can follow a large sum
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "sigmoid": (sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "erf": (np.vectorize(math.erf, [float]), lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
}


class Graph:
    def __init__(self, seed):
        self.rng, self.arrays = random.Random(seed), np.random.default_rng(seed)
        self.dtype, self.levels = self.rng.choice(["float32", "float64"]), self.rng.choice([1, 1, 2])
        self.nodes, self.state = [], {}
        self.lengths, self.ids = [], None  # of the current batch; the innermost level comes first
        with mf.Program() as self.program:
            self.x = self.leaf(mf.data("x", [-1, self.width()], self.dtype, self.levels), 0)
            self.words = mf.data("ids", [-1], "int64", self.levels)
            self.table = self.weights(VOCABULARY, self.width())
            self.lookup(self.x)
            moves = [self.lookup, self.activate, self.gram, self.concat, self.slice, self.convolve]
            moves += [self.reverse, self.choose, self.stack, self.rescale, self.accumulate, self.shift]
            moves += [self.stacked_product, self.filter, self.sort, self.take, self.max_sim]
            moves += 2 * [self.project, self.combine, self.heads, self.pool, self.expand, self.normalize]
            for _ in range(self.rng.randint(4, 8)):
                self.rng.choice(moves)(self.pick())
            used = {node for user in self.nodes for node in user.inputs}
            self.loss = None
            for node in [node for node in self.nodes if node not in used]:
                term = self.score(node)
                self.loss = self.binary("add", self.loss, term) if self.loss else term

    def width(self):
        return self.rng.choice([1, 4, 16, self.rng.randint(1, 9), *[self.rng.randint(1, 70)] * 3]) + 400 * (
            self.rng.random() < 0.04
        )

    def pick(self, level=None):
        """A matrix with a batch of rows; recent ones are likelier."""
        fitting = [
            n for n in self.nodes if n.level is not None and len(n.row) == 1 and level in (None, n.level)
        ]
        return fitting[max(self.rng.randrange(len(fitting)) for _ in range(2))]

    def leaf(self, var, level):
        self.nodes.append(Node(var, level))
        return self.nodes[-1]

    def weights(self, *shape, terms=1, name=None):
        name, value = name or f"p{len(self.state)}", self.arrays.normal(size=shape) / math.sqrt(terms)
        self.state[name] = value.astype(self.dtype).astype(float)
        return self.leaf(mf.parameter(name, shape, self.dtype, value), None)

    def add(self, var, function, *inputs, level="same"):
        self.nodes.append(Node(var, inputs[0].level if level == "same" else level, function, inputs))
        return self.nodes[-1]

    def spans(self, node):
        return [slice(*ends) for ends in pairwise([0, *np.cumsum(self.lengths[node.level])])]

    def owners(self, level):
        """The number of the sequence that each row is in."""
        return np.repeat(np.arange(len(self.lengths[level])), self.lengths[level])

    def ragged(self, node):
        return node if node.level < self.levels else self.pick(0)

    def lookup(self, _):
        def function(table):
            return table[self.ids], lambda g: [scattered(g, self.ids, table.shape)]

        return self.add(L.lookup_table(self.table.var, self.words), function, self.table, level=0)

    def binary(self, op, a, b):
        def function(x, y):
            value, d_x, d_y = {"add": (x + y, 1, 1), "sub": (x - y, 1, -1), "mul": (x * y, y, x)}[op]
            return value, lambda g: [summed_to(g * d_x, x.shape), summed_to(g * d_y, y.shape)]

        var = getattr(L, f"elementwise_{op}")(a.var, b.var)
        return self.add(var, function, a, b, level=b.level if a.level is None else a.level)

    def mix(self, a, b):
        return self.binary(self.rng.choice(["add", "sub", "mul"]), *self.rng.sample([a, b], 2))

    def activate(self, a):
        def function(x):
            return value(x), lambda g: [g * slope(x)]

        name, (value, slope) = self.rng.choice([*ACTIVATIONS.items()])
        return self.add(getattr(L, name)(a.var), function, a)

    def matmul(self, a, b, trans_x=False, trans_y=False):
        def function(x, y):
            x, y = x.T if trans_x else x, y.T if trans_y else y
            return x @ y, lambda g: [y @ g.T if trans_x else g @ y.T, g.T @ x if trans_y else x.T @ g]

        var = L.matmul(a.var, b.var, trans_x, trans_y)
        return self.add(var, function, a, b, level=None if trans_x else a.level)

    def project(self, a, width=None):
        (depth,), width = a.row, width or self.width()
        if self.rng.random() < 0.5:
            flip = self.rng.random() < 0.5
            return self.matmul(
                a, self.weights(*(depth, width)[:: -1 if flip else 1], terms=depth), False, flip
            )
        name = f"fc{len(self.state)}"
        w, b = (
            self.weights(depth, width, terms=depth, name=f"{name}.w"),
            self.weights(width, name=f"{name}.b"),
        )

        def function(x, w, b):
            return x @ w + b, lambda g: [g @ w.T, x.T @ g, g.sum(0)]

        return self.add(L.fc(a.var, width, name=name), function, a, w, b)

    def gram(self, a):
        """A product that sums over the batch, and then meets each row."""
        product = self.matmul(a, self.pick(a.level), trans_x=True)
        small = self.add(product.var * 1e-3, lambda x: (x * 1e-3, lambda g: [g * 1e-3]), product)
        return self.activate(self.matmul(a, small))

    def like(self, a, *row):
        """Another value for each of a's rows."""
        other = self.pick(a.level)
        other = other if other.row == (math.prod(row),) else self.project(other, math.prod(row))
        return self.reshape(other, *row) if len(row) > 1 else other

    def combine(self, a):
        row = self.rng.choice([a.row, a.row, (1,)])
        return self.mix(a, self.like(a, *row) if self.rng.random() < 0.7 else self.weights(*row))

    def reshape(self, a, *row):
        def function(x):
            return x.reshape(len(x), *row), lambda g: [g.reshape(x.shape)]

        return self.add(L.reshape(a.var, [0, *row]), function, a)

    def heads(self, a):
        """Rows of two axes."""
        h, d = self.rng.randint(1, 5), self.rng.choice([1, 2, 3, 8, 16, 19])
        a = self.like(a, h, d)
        for _ in range(self.rng.randint(1, 2)):
            row = self.rng.choice([(h, 1), (1, d), (h, d)])
            a = self.mix(a, self.like(a, *row) if self.rng.random() < 0.6 else self.weights(*row))
        if self.rng.random() < 0.3:
            a = self.normalize(a)
        if self.rng.random() < 0.4:
            return self.reshape(a, h * d)
        axis = self.rng.choice([1, 2])

        def function(x):
            return x.sum(axis), lambda g: [np.broadcast_to(np.expand_dims(g, axis), x.shape)]

        return self.activate(self.add(L.reduce_sum(a.var, axis), function, a))

    def normalize(self, a):
        """A softmax along an axis of the row, or along each sequence."""
        axis = self.rng.randint(0 if a.level < self.levels and len(a.row) == 1 else 1, len(a.row))

        def function(x):
            parts = [slice(None)] if axis else self.spans(a)
            y = np.concatenate([softmax(x[part], axis) for part in parts])
            return y, lambda g: [
                y * np.concatenate([g[p] - (g * y)[p].sum(axis, keepdims=True) for p in parts])
            ]

        return self.add(L.softmax(a.var, axis) if axis else L.sequence_softmax(a.var), function, a)

    def concat(self, a):
        def function(x, y):
            return np.hstack([x, y]), lambda g: np.hsplit(g, a.row)

        b = self.pick(a.level)
        return self.add(L.concat([a.var, b.var], 1), function, a, b)

    def slice(self, a):
        def function(x):
            return x[:, start:stop], lambda g: [np.pad(g, [(0, 0), (start, a.row[0] - stop)])]

        start, stop = sorted(self.rng.sample(range(a.row[0] + 1), 2))
        return self.add(L.slice(a.var, [1], [start], [stop]), function, a)

    def moved(self, var, move, a):
        """For an op that only picks elements, or 0: moving their numbers shows where the gradient goes."""

        def function(x):
            places = move(np.arange(1, x.size + 1).reshape(x.shape))
            return move(x), lambda g: [scattered(g, places, x.size + 1)[1:].reshape(x.shape)]

        return self.add(var, function, a)

    def by_sequence(self, a, function):
        return lambda x: np.concatenate([function(x[span]) for span in self.spans(a)])

    def reverse(self, a):
        a = self.ragged(a)
        return self.moved(L.sequence_reverse(a.var), self.by_sequence(a, lambda rows: rows[::-1]), a)

    def shift(self, a):
        def move(rows):
            return np.pad(rows, [(3, 3), (0, 0)])[3 - by : 3 - by + len(rows)]

        a, by = self.ragged(a), self.rng.randint(-3, 3)
        return self.moved(L.sequence_shift(a.var, by), self.by_sequence(a, move), a)

    def sort(self, _):
        """The words of each sentence in the order of their ids."""
        a = self.pick(0)
        var = L.sequence_gather(a.var, L.sequence_argsort(self.words))
        return self.moved(var, lambda x: x[np.lexsort([self.ids, self.owners(0)])], a)

    def take(self, a):
        """Columns by a stride or by a list, or one that each word's id chooses."""
        (width,) = a.row
        if a.level == 0 and self.rng.random() < 0.4:
            var = L.take_along_axis(a.var, self.words[:, None] % width, 1)
            return self.moved(var, lambda x: np.take_along_axis(x, self.ids[:, None] % width, 1), a)
        strided = slice(self.rng.randrange(width), None, self.rng.choice([-3, -1, 2]))
        index = self.rng.choice([strided, self.rng.choices(range(width), k=self.rng.randint(1, 20))])
        return self.moved(a.var[:, index], lambda x: x[:, index], a)

    def stack(self, a):
        def function(*xs):
            return np.stack(xs, axis), lambda g: [*np.moveaxis(g, axis, 0)]

        parts = [a, *(self.like(a, *a.row) for _ in range(self.rng.randint(1, 2)))]
        axis = self.rng.choice([1, 2])
        a = self.add(L.stack([part.var for part in parts], axis), function, *parts)
        if self.rng.random() < 0.5:
            a = self.moved(L.transpose(a.var, [0, 2, 1]), lambda x: x.mT, a)
        return self.reshape(a, math.prod(a.row))

    def stacked_product(self, a):
        """A small matrix for each row, times another or times one for all."""

        def function(x, y):
            return x @ y, lambda g: [g @ y.mT, summed_to(x.mT @ g, y.shape)]

        rows, depth, columns = (self.rng.choice([1, 2, 3, 5, 17]) for _ in range(3))
        x = self.like(a, rows, depth)
        y = self.like(a, depth, columns) if self.rng.random() < 0.5 else self.weights(depth, columns)
        return self.activate(self.reshape(self.add(x.var @ y.var, function, x, y), rows * columns))

    def choose(self, _):
        """By the signs of a feed, which no rounding changes. Its zeros then go into a product."""

        def function(x, y, feed):
            taken = feed > 0
            return np.where(taken, x, y), lambda g: [g * taken, summed_to(g * ~taken, y.shape), 0]

        def masked(x, feed):
            return x * (feed > 1), lambda g: [g * (feed > 1), 0]

        a = self.like(self.x, *self.x.row)
        if self.rng.random() < 0.5:
            b = self.like(a, *self.rng.choice([a.row, (1,)]))
            return self.add(L.where(self.x.var > 0, a.var, b.var), function, a, b, self.x)
        return self.project(self.add(a.var * (self.x.var > 1), masked, a, self.x))

    def rescale(self, a):
        """`log_softmax`, `logsumexp` or `l2_normalize` of each row."""

        def function(x):
            weights, total = softmax(x, 1), np.logaddexp.reduce(x, 1, keepdims=True)
            if kind == "log_softmax":
                return x - total, lambda g: [g - weights * g.sum(1, keepdims=True)]
            if kind == "logsumexp":
                return total, lambda g: [g * weights]
            y = (x + 3) / (norm := np.linalg.norm(x + 3, axis=1, keepdims=True))
            return y, lambda g: [(g - y * (g * y).sum(1, keepdims=True)) / norm]

        kind = self.rng.choice(["log_softmax", "logsumexp", "l2_normalize"])
        if kind == "l2_normalize":  # of rows that are far from zero
            a = self.activate(a)
            return self.add(L.l2_normalize(a.var + 3), function, a)
        var = L.log_softmax(a.var) if kind == "log_softmax" else L.logsumexp(a.var, 1, True)
        return self.add(var, function, a)

    def accumulate(self, a):
        """Running sums along each row, or along each sequence."""
        if self.rng.random() < 0.4:
            var = L.cumsum(a.var, 1)
            forward, backward = lambda x: x.cumsum(1), lambda g: g[:, ::-1].cumsum(1)[:, ::-1]
        else:
            a, reverse = self.ragged(a), self.rng.random() < 0.5
            var = L.sequence_cumsum(a.var, reverse)
            both = [lambda x: x.cumsum(0), lambda x: x[::-1].cumsum(0)[::-1]]
            forward, backward = (self.by_sequence(a, sums) for sums in both[:: -1 if reverse else 1])
        return self.activate(self.add(var / 16, lambda x: (forward(x) / 16, lambda g: [backward(g) / 16]), a))

    def filter(self, _):
        """The mean of each sentence's odd words: a size that comes from the data."""

        def function(x):
            owners, odd = self.owners(0), self.ids % 2
            shares = (odd / np.bincount(owners, odd).clip(min=1)[owners])[:, None]
            pooled = scattered(x * shares, owners, (len(self.lengths[0]), *a.row))
            return pooled, lambda g: [g[owners] * shares]

        a = self.pick(0)
        var = L.sequence_pool(L.sequence_filter(a.var, self.words % 2 == 1), "mean")
        return self.add(var, function, a, level=1)

    def max_sim(self, _):
        """Each word's best product with a row of the feed, in float64 to keep clear of ties."""

        def function(x, y):
            best = [span.start + (x[span] @ y[span].T).argmax(1) for span in self.spans(a) if len(x[span])]
            best = np.concatenate([np.zeros(0, int), *best])
            products = (x * y[best]).sum(1, keepdims=True)
            return products, lambda g: [g * y[best], scattered(g * x, best, y.shape)]

        a = self.like(self.x, *self.x.row)
        if self.dtype == "float64":
            var = L.sequence_pool(L.sequence_matmul(a.var, self.x.var), "max")
            self.activate(self.add(var, function, a, self.x))

    def convolve(self, a):
        def function(x, w):
            owners, seen = self.owners(a.level), np.arange(len(x))[:, None] + start + np.arange(size)
            ids = seen.clip(0, max(len(x) - 1, 0))
            inside = ((ids == seen) & (owners[ids] == owners[:, None]))[..., None]
            windows = (x[ids] * inside).reshape(len(x), len(w))
            return windows @ w, lambda g: [
                scattered((g @ w.T).reshape(len(x), size, *a.row) * inside, ids, x.shape),
                windows.T @ g,
            ]

        a, size, start = self.ragged(a), self.rng.randint(1, 4), self.rng.randint(-3, 1)
        w = self.weights(size * a.row[0], self.width(), terms=size * a.row[0])
        attrs = {"context_length": size, "context_start": start}
        return self.add(
            mf.append_op("sequence_conv", {"X": a.var, "Filter": w.var}, attrs)["Out"], function, a, w
        )

    def pool(self, a):
        def function(x):
            shares = np.zeros_like(x)  # of each element in its sequence's result
            for span in (span for span in self.spans(a) if span.stop > span.start):
                n = span.stop - span.start
                chosen = {"first": 0, "last": n - 1, "max": x[span].argmax(0)}.get(kind)
                if chosen is None:
                    shares[span] = {"sum": 1, "average": 1 / n, "sqrt": n**-0.5}[kind]
                else:
                    shares[span][chosen, np.arange(x.shape[1])] = 1
            pooled = np.array([(x[span] * shares[span]).sum(0) for span in self.spans(a)])
            return pooled, lambda g: [g[self.owners(a.level)] * shares]

        a, kind = self.ragged(a), self.rng.choice(["sum", "average", "sqrt", "first", "last", "max"])
        if kind == "max":  # of values that are far from ties, which rounding would break its own way
            a = self.binary("add", self.project(self.x, a.row[0]), self.activate(self.like(self.x, *a.row)))
            kind = "max" if self.dtype == "float64" else "sum"
        pooled = self.add(L.sequence_pool(a.var, kind), function, a, level=a.level + 1)
        return self.activate(pooled) if kind == "sum" else pooled

    def expand(self, a):
        def function(x):
            owners = self.owners(a.level - 1)
            return x[owners], lambda g: [scattered(g, owners, x.shape)]

        a = a if a.level else self.pool(a)
        rows = self.pick(a.level - 1)
        return self.combine(self.add(L.sequence_expand_as(a.var, rows.var), function, a, level=rows.level))

    def score(self, a):
        """One number, to which each element matters in its own way."""

        def function(x):
            return np.cos(x).sum() / 64, lambda g: [g * -np.sin(x) / 64]

        return self.add(L.reduce_sum(L.cos(a.var)) / 64, function, a, level=None)

    def next_batch(self):
        count, longest = self.rng.choice([(1, 3), (5, 0), (7, 9), (7, 9), (30, 40), (4, 700), (400, 12)])
        self.lengths = [self.arrays.integers(0, longest + 1, count) * (self.arrays.random(count) < 0.8)]
        if self.levels == 2:
            self.lengths.append(np.diff([0, *sorted(self.arrays.integers(0, count + 1, 3)), count]))
        self.ids = self.arrays.integers(0, VOCABULARY, self.lengths[0].sum())
        x = self.arrays.normal(size=(len(self.ids), *self.x.row)).astype(self.dtype)
        return {
            name: mf.LoDTensor.from_lengths(v, self.lengths[::-1])
            for name, v in [("x", x), ("ids", self.ids)]
        }

    def in_numpy(self, feed):
        """The value of each node, and the gradient of the loss for it."""
        given, values, backward = self.state | {"x": feed["x"].data.astype(float)}, {}, {}
        for node in self.nodes:
            if node.function:
                values[node], backward[node] = node.function(*map(values.get, node.inputs))
            else:
                values[node] = given[node.var.name]
        grads = {node: np.zeros_like(value) for node, value in values.items()} | {self.loss: np.ones(())}
        for node in reversed(backward):
            for source, grad in zip(node.inputs, backward[node](grads[node]), strict=True):
                grads[source] = grads[source] + grad
        return values, grads


def check_graph(seed, device):
    graph = Graph(seed)
    rng, parameters = graph.rng, [node for node in graph.nodes if node.var.name in graph.state]
    adam, clip, decay = rng.random() < 0.5, rng.choice([None, 0.1, 1e4]), rng.choice([0, 0, 0.1])
    shown = [graph.loss, *rng.sample(graph.nodes, rng.randint(0, 2))]
    sources = rng.sample([graph.x, rng.choice(parameters)], rng.randint(0, 2))
    with graph.program:
        fetches = [node.var for node in shown]
        fetches += mf.gradients([graph.loss.var], [node.var for node in sources]) if sources else []
        options = {"clip_norm": clip, "weight_decay": decay} | ({"epsilon": EPSILON} if adam else {})
        (mf.optimizer.Adam if adam else mf.optimizer.SGD)(RATE, **options).minimize(graph.loss.var)
    program, fetches = graph.program, [var.name for var in fetches]
    executor, moments = mf.Executor(device), dict.fromkeys(parameters, (0, 0))

    def compare(got, expected, what):
        tolerance = (1e-3 if graph.dtype == "float32" else 1e-9) * np.abs(expected).max(initial=0.1)
        assert_allclose(np.asarray(got), expected, 0, tolerance, err_msg=f"{what} of\n{graph.program}")

    for step in (1, 2, 3):
        values, grads = graph.in_numpy(feed := graph.next_batch())
        if graph.dtype == "float32" and max(np.abs(value).max(initial=0) for value in values.values()) > 1e4:
            tally("cut short")  # rounding such a value moves its cosine by the whole tolerance
            return
        expected = [*map(values.get, shown), *map(grads.get, sources)]
        if step == 3 and seed % 2:  # training goes on from a file
            program, executor.scope = reloaded(program, executor.scope, by_pickle=seed % 3 == 0)
        for name, got, value in zip(fetches, executor.run(program, feed, fetches), expected, strict=True):
            compare(got, value, f"{name} in step {step}")
        norm = math.sqrt(sum((grads[node] ** 2).sum() for node in parameters))
        for node in parameters:
            change = grads[node] * (clip / max(norm, clip) if clip else 1) + decay * values[node]
            if adam:
                m, v = moments[node]
                m, v = moments[node] = 0.9 * m + 0.1 * change, 0.999 * v + 0.001 * change**2
                change = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + EPSILON)
            graph.state[node.var.name] = new = np.asarray(executor.scope[node.var.name]).astype(float)
            compare((values[node] - new) / RATE, change, f"the update of {node.var.name} in step {step}")
            if np.abs(change).max() > 4:  # training would diverge, and then rounding decides the results
                graph.state[node.var.name] = values[node]
                executor.scope[node.var.name] = values[node].astype(graph.dtype)


@seeds(3)
def test_on_the_cpu(seed):
    check_graph(seed, "cpu")


@seeds(1)
def test_on_cuda(seed, cuda):
    check_graph(10**6 + seed, cuda)


@seeds(1)
def test_outputs_so_large_that_they_bypass_the_cache(seed):
    rng = np.random.default_rng(seed)
    dtype = pick(rng, ["float32", "float64", "int64"])
    width = int(pick(rng, [1, 16, *rng.integers(2, [16, 200])]))
    with mf.Program() as program:
        x, ids = mf.data("x", [-1, width], dtype, 1), mf.data("ids", [-1], "int64")
        fetches = [x + x, L.concat([x, x[:, :1]], 1), L.sequence_shift(x, 1), L.drop_lod(x)[ids]]
    rows = STREAM_BYTES // (width * np.dtype(dtype).itemsize) + rng.integers(1, 99)
    x, cut = rng.integers(99, size=(rows, width), dtype="int8").astype(dtype), rows // 3
    feed = {"x": mf.LoDTensor(x, [[0, cut, rows]]), "ids": np.arange(rows)[::-1]}
    doubled, joined, shifted, picked = (out.data for out in mf.Executor().run(program, feed, fetches))
    assert np.array_equal(doubled, x + x) and np.array_equal(joined, np.hstack([x, x[:, :1]]))
    assert np.array_equal(picked, x[::-1]) and not shifted[[0, cut]].any()
    shifted[cut] = x[cut - 1]
    assert np.array_equal(shifted[1:], x[:-1])
