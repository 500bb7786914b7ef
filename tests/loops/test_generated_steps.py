"""Random steps: `scan` gives the values and slopes of a NumPy loop, and `beam_search` a plain beam's ids."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
from fuzzing import pick, reloaded, seeds, tally
from numpy.testing import assert_allclose

import miniflow as mf
from miniflow import layers as L

VOCABULARY, STEP = 7, 1e-6


def softmax(x, axis):
    weights = np.exp(x)
    return weights / weights.sum(axis, keepdims=True)


def attend(query, source):
    scores = (source * L.sequence_expand_as(query, source)).sum(axis=1, keepdims=True) / source.shape[1]
    return L.sequence_pool(source * L.sequence_softmax(scores), "sum")


# The same words for all sequences as variables, and for one sequence as arrays of one row.
ON_VARIABLES = SimpleNamespace(**vars(L), attend=attend)
ON_ARRAYS = SimpleNamespace(
    tanh=np.tanh,
    sin=np.sin,
    where=np.where,
    concat=np.concatenate,
    cumsum=np.cumsum,
    split=np.split,
    softmax=softmax,
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    attend=lambda query, source: softmax(query @ source.T / source.shape[1], 1) @ source,
)
# Each makes a value from two earlier ones and the givens `g`. All keep their values small, and have no kink.
MOVES = [
    "F.tanh({a} @ g.w + {b})",
    "F.tanh({a} @ g.w.T) - {b} / 2",
    "F.tanh(F.concat([{a}, {b}], 1) @ g.tall + g.bias)",
    "F.sigmoid({a}) * {b}",
    "{a} + F.sigmoid({b}) * (F.tanh({b}) - {a})",
    "F.sin({a} * g.context + g.bias)",
    "F.tanh({a} + g.table[id])",
    "F.where(id[:, None] > 2, {a}, {b})",
    "F.where(count[:, None] % 2 == 0, {a}, g.context)",
    "F.softmax({a}, 1) * {b}",
    "{a} - {b}.mean(axis=1, keepdims=True)",
    "{a}[:, ::-1] * {b}[:, :1] / 4",
    "F.sin(F.cumsum({a}, 1) / 8)",
    "F.tanh(F.split(F.concat([{a}, {b}], 1), 2, 1)[1] * {a})",
    "F.attend({a}, g.source)",
    "g.context",
]


def write_step(random):
    """The source of a step with two float states and a counter."""
    names, lines = ["x", "c", "h"], []
    for index in range(random.integers(2, 6)):
        a, b = (names[random.integers(len(names), size=2).max()] for _ in range(2))
        move = pick(random, MOVES if index else MOVES[:-1])
        lines.append(f"    v{index} = {move.format(a=a, b=b)}")
        names.append(f"v{index}")
    state = f"F.tanh({names[-1]} + {pick(random, names[:-1])}) * 0.7, {pick(random, ['c', 'h', 'x'])}"
    head = ["def step(F, g, state, inputs):", "    (h, c, count), (x, id) = state, inputs"]
    return "\n".join([*head, *lines, f"    return ({state}, count + 1), x + {pick(random, names)}"])


def in_numpy(step, given, lengths, source_lengths, reverse):
    """The two final states and the outputs, one sequence at a time."""
    h, c, outputs = np.empty((3, max(len(lengths), sum(lengths)), given["x"].shape[1]))
    spans = [pairwise(np.cumsum([0, *each])) for each in (lengths, source_lengths)]
    for i, (rows, keys) in enumerate(zip(*spans, strict=True)):
        own = {"context": given["context"][[i]], "source": given["source"][slice(*keys)]}
        state, g = (given["h"][[i]], given["c"], np.zeros(1, int)), SimpleNamespace(**given | own)
        for t in range(*rows)[:: -1 if reverse else 1]:
            state, outputs[t] = step(ON_ARRAYS, g, state, (given["x"][[t]], given["ids"][[t]]))
        h[i], c[i], _ = state
    return h[: len(lengths)], c[: len(lengths)], outputs[: sum(lengths)]


def check_scan(seed, device, batches):
    random = np.random.default_rng(seed)
    exec(text := write_step(random), names := {})
    step, reverse, dtype = names["step"], bool(random.integers(2)), pick(random, ["float32", "float64"])
    width = int(pick(random, [1, 16, 64, *random.integers(2, [9, 40, 40, 140])]))
    fixed = {"w": [width, width], "tall": [2 * width, width], "bias": [width], "c": [1, width]}
    fixed["table"] = [VOCABULARY, width]
    with mf.Program() as program:
        floats = {name: mf.parameter(name, shape, dtype) for name, shape in fixed.items()}
        for name, levels in {"x": 1, "source": 1, "h": 0, "context": 0}.items():
            floats[name] = mf.data(name, [-1, width], dtype, levels)
        g, ids = SimpleNamespace(**floats), mf.data("ids", [-1], "int64", 1)
        start = g.h, g.c, L.fill_constant([1], 0, "int64")
        (h, c, _), outputs = L.scan(lambda *both: step(ON_VARIABLES, g, *both), start, (g.x, ids), reverse)
        loss = L.add_n([L.sin(out).sum() for out in (h, c, outputs)])
        fetches = [var.name for var in (h, c, outputs, *mf.gradients(loss, [*floats.values()]))]
    executor, tolerance = mf.Executor(device), 1e-3 if dtype == "float32" else 1e-7
    if seed % 3 == 1:
        program, _ = reloaded(program, mf.Scope(), by_pickle=seed % 2)

    def normal(*shape, terms=4):
        return (random.normal(size=shape) / terms**0.5).astype(dtype).astype(float)

    for count, longest in batches(random):
        lengths, source_lengths = random.integers(0, [[longest + 1], [6]], (2, count))
        given = {name: normal(*shape, terms=4 * shape[0]) for name, shape in fixed.items()}
        given |= {"x": normal(lengths.sum(), width), "source": normal(source_lengths.sum(), width)}
        given |= {"h": normal(count, width), "context": normal(count, width)}
        given["ids"] = random.integers(VOCABULARY, size=lengths.sum())
        executor.scope.update({name: given[name].astype(dtype) for name in fixed})
        feed = {"h": given["h"], "context": given["context"]}
        for name, own in {"x": lengths, "ids": lengths, "source": source_lengths}.items():
            feed[name] = mf.LoDTensor.from_lengths(given[name], [own])
        results = [*map(np.asarray, executor.run(program, feed, fetches))]
        batch, where = (lengths, source_lengths, reverse), f"{count} sequences of {width} {dtype}\n{text}"
        for got, wanted in zip(results, in_numpy(step, given, *batch), strict=False):
            assert_allclose(got, wanted, tolerance, tolerance, err_msg=where)
        for name, gradient in zip(floats, results[3:], strict=True):
            change = STEP * random.normal(size=given[name].shape)
            ends = (in_numpy(step, given | {name: given[name] + side * change}, *batch) for side in (1, -1))
            rise = sum((np.sin(above) - np.sin(below)).sum() for above, below in zip(*ends, strict=True)) / 2
            slack = tolerance * (np.linalg.norm(gradient) + 1) * STEP
            assert abs((gradient * change).sum() - rise) <= slack, f"the gradient of {name}, for {where}"
        tally()


@seeds(2)
def test_scan_on_the_cpu(seed):
    edges = [(0, 0), (3, 0), (1, 1), (1, 30)]
    check_scan(seed, "cpu", lambda random: [(6, 7), pick(random, edges), (random.integers(9, 80), 4)])


@seeds(1)
def test_scan_on_cuda(seed, cuda):
    check_scan(10**6 + seed, cuda, lambda random: [(random.integers(1, 12), 5)])


STATES = 997


def plain_beam(table, bias, state, end_id, beam_size, max_length):
    """One source's pairs of ids and score. It adds as the program does, so it rounds alike."""
    beam = [([], table.dtype.type(0), state)]
    for _ in range(max_length):
        longer = [hypothesis for hypothesis in beam if end_id in hypothesis[0]]
        for ids, score, state in beam:
            if end_id not in ids:
                state = (31 * state + (ids[-1] if ids else 0) + 1) % STATES
                scores = score + (table[state] + bias)
                longer += [([*ids, id], total, state) for id, total in enumerate(scores) if total > -np.inf]
        beam = sorted(longer, key=lambda hypothesis: -hypothesis[1])[:beam_size]
    return [(ids, float(score)) for ids, score, _ in beam]


@seeds(1)
def test_beam_search(seed, device):
    """The state is a hash of the ids so far, and picks the row of scores from a table."""
    random = np.random.default_rng(seed)
    dtype, classes = pick(random, ["float32", "float64"]), int(random.integers(1, pick(random, [5, 20, 150])))
    limits = [int(n) for n in random.integers([0, 1, 1], [classes, pick(random, [4, 9, 40]), 9])]
    with mf.Program() as program:
        table, bias = mf.data("table", [STATES, classes], dtype), mf.data("bias", [-1, classes], dtype)

        def step(state, ids):
            return (state := (31 * state + ids + 1) % STATES), table[state] + bias

        fetches = [var.name for var in L.beam_search(step, mf.data("start", [-1], "int64"), 0, *limits)]
    if seed % 3 == 1:
        program, _ = reloaded(program, mf.Scope(), by_pickle=seed % 2)
    executor = mf.Executor(device)
    for sources in random.integers(0, [2, 5, 5, 20]):
        table, bias = (-random.exponential(size=(rows, classes)).astype(dtype) for rows in (STATES, sources))
        table[random.random(table.shape) < pick(random, [0, 0.3, 0.9])] = -np.inf
        bias[:, limits[0]] += pick(random, [0, 1.5])  # so that some beams end early
        feed = {"table": table, "bias": bias, "start": random.integers(STATES, size=sources)}
        ids, scores = (result.tolist() for result in executor.run(program, feed, fetches))
        found = [[*zip(*pair, strict=True)] for pair in zip(ids, scores, strict=True)]
        assert found == [plain_beam(table, *each, *limits) for each in zip(bias, feed["start"], strict=True)]
        tally()
