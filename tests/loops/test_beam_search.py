"""`beam_search`, against exhaustive search and against a plain beam in Python."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

import miniflow as mf
from miniflow import layers as L

V, H, START, END = 3, 4, 3, 1
RNG = np.random.default_rng(0)
TABLE, W, OUT = RNG.normal(size=(V + 1, H)), RNG.normal(size=(H, H)), RNG.normal(size=(H, V))
SOURCES = [RNG.normal(size=(length, H)) for length in (2, 0, 5, 1)]
STARTS = RNG.normal(size=(len(SOURCES), H))


def search(beam_size, max_length, device="cpu", sources=SOURCES, starts=STARTS, end_id=END, out=OUT):
    """Each source's hypotheses, as pairs of ids and score."""
    with mf.Program() as program:
        source = mf.data("source", [-1, H], "float64", lod_level=1)
        table, w, projection = (mf.parameter(None, a.shape, "float64", a) for a in (TABLE, W, out))

        def step(h, ids):
            scores = (source * L.sequence_expand_as(h, source)).sum(axis=1, keepdims=True)
            h = L.tanh(table[ids] + h @ w + L.sequence_pool(source * L.sequence_softmax(scores), "sum"))
            return h, L.log_softmax(h @ projection)

        found = L.beam_search(step, mf.data("h", [-1, H], "float64"), START, end_id, beam_size, max_length)
    source = mf.LoDTensor.from_lengths(np.concatenate([np.zeros((0, H)), *sources]), [[*map(len, sources)]])
    ids, scores = mf.Executor(device, check_bounds=True).run(program, {"source": source, "h": starts}, found)
    assert (ids.dtype, len(ids.shape), len(ids.lod), len(scores.lod)) == (np.int64, 1, 2, 1)
    return [[*zip(*pair, strict=True)] for pair in zip(ids.tolist(), scores.tolist(), strict=True)]


def score(ids, source, h):
    total = 0.0
    for before, id in zip([START, *ids], ids, strict=False):
        weights = np.exp(source @ h)
        h = np.tanh(TABLE[before] + h @ W + weights @ source / (weights.sum() or 1))
        total += (h @ OUT)[id] - np.log(np.exp(h @ OUT).sum())
    return total


def assert_found(found, hypotheses, source, h):
    assert [ids for ids, _ in found] == hypotheses
    assert_allclose([value for _, value in found], [score(ids, source, h) for ids in hypotheses])


def test_a_wide_beam_is_exhaustive_search(device):
    every = [list(ids) for length in range(1, 5) for ids in product(range(V), repeat=length)]
    whole = [ids for ids in every if END not in ids[:-1] and (ids[-1] == END or len(ids) == 4)]
    for found, source, h in zip(search(len(whole) + 3, 4, device), SOURCES, STARTS, strict=True):
        assert_found(found, sorted(whole, key=lambda ids: -score(ids, source, h)), source, h)


@pytest.mark.parametrize(("beam_size", "max_length"), [(1, 6), (2, 1), (3, 30)])
def test_a_narrow_beam_keeps_the_best_of_each_step(beam_size, max_length):
    for found, source, h in zip(search(beam_size, max_length), SOURCES, STARTS, strict=True):
        beam = [[]]
        for _ in range(max_length):
            longer = [
                ids + more for ids in beam for more in ([[]] if END in ids else [[i] for i in range(V)])
            ]
            beam = sorted(longer, key=lambda ids: -score(ids, source, h))[:beam_size]
        assert_found(found, beam, source, h)


def test_one_initial_state_serves_all_sources_or_none():
    assert search(3, 30, starts=STARTS[:1]) == search(3, 30, starts=STARTS[[0] * len(SOURCES)])
    assert search(3, 30, sources=[], starts=STARTS[:1]) == []


def test_it_stops_once_all_have_ended_and_leaves_out_what_is_impossible():
    with mf.Program() as program:
        logs = mf.data("logs", [-1, V])
        found = L.beam_search(
            lambda _, ids: (None, logs + 0 * ids.astype("float32")[:, None]), None, 0, END, 2, 10**6
        )
    feed = {"logs": [[-np.inf, -1, -np.inf], [-np.inf] * V]}
    with mf.profile() as report:
        ids, scores = mf.Executor().run(program, feed, found)
    assert (ids.tolist(), scores.tolist()) == ([[[END]], []], [[-1.0], []])
    assert len(report.events) < 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"end_id": V}, "end_id is 3, but the step scores only 3 ids"),
        ({"out": OUT * np.nan}, "the step gave NaN for id 0 of source 0"),
        ({"beam_size": 0}, "'beam_size'"),
        ({"beam_size": 2**63 - 1}, "a size must be from 0 to 2"),
        ({"max_length": 0}, "'max_length'"),
    ],
)
def test_faults(options, message):
    with pytest.raises(mf.MiniflowError, match=message):
        search(**{"beam_size": 3, "max_length": 30} | options)


def test_a_step_that_mixes_hypotheses_is_refused():
    with mf.Program(), pytest.raises(mf.MiniflowError, match="must keep them apart"):
        L.beam_search(lambda h, _: (h, L.log_softmax(h, axis=0)), mf.data("h", [-1, V]), 0, END, 2, 5)
