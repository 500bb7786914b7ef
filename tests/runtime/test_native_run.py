"""From its second run on, a plan binds feeds and makes results natively. Nothing else may differ."""

import gc
import pickle
import sys
import tracemalloc
import weakref
from itertools import count, takewhile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import run_python

import miniflow as mf
from miniflow import layers as L

ROWS = np.arange(12, dtype="float32").reshape(6, 2)
LOD = [[0, 1, 3], [0, 2, 2, 6]]
GOOD = {"x": mf.LoDTensor(ROWS, LOD), "y": np.ones(2, "float32")}


def model():
    """Its fetches have a fed LoD, a computed LoD, another shape than their memory, and no axes."""
    with mf.Program() as program:
        out = mf.data("x", [-1, 2], lod_level=2) * mf.data("y", [2])
        return program, [out, L.sequence_reshape(out + 1, 1), L.reshape(out + 2, [-1]), L.mean(out)]


def warm():
    (program, fetches), executor = model(), mf.Executor()
    for _ in range(2):
        executor.run(program, GOOD, fetches)
    return lambda feed: executor.run(program, feed, fetches)


def outcome(run, feed):
    try:
        return [(r.dtype, r.shape, r.data.tolist(), [level.tolist() for level in r.lod]) for r in run(feed)]
    except mf.MiniflowError as error:
        return type(error), str(error)


def with_data(data):
    tensor = mf.LoDTensor(ROWS, LOD)
    tensor.data = data
    return {"x": tensor}


class Subclass(np.ndarray):
    pass


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


ACCEPTED = {
    "usual": {},
    "float64": with_data(ROWS.astype("float64")),
    "big-endian": with_data(ROWS.astype(">f4")),
    "column-major": with_data(np.asfortranarray(ROWS)),
    "strided": with_data(ROWS.repeat(2, 0)[::2]),
    "misaligned": with_data(misaligned(ROWS)),
    "subclass": with_data(ROWS.view(Subclass)),
    "pickled": pickle.loads(pickle.dumps(GOOD)),
    "lists": {"x": GOOD["x"].tolist(), "y": [1, 1]},
    "dense tensor": {"y": mf.LoDTensor(GOOD["y"])},
    "broadcast": {"y": np.broadcast_to(np.float32(1), 2)},
}
REFUSED = {
    "no LoD": {"x": ROWS},
    "one level": {"x": mf.LoDTensor(ROWS, LOD[1:])},
    "a LoD too many": {"y": mf.LoDTensor(GOOD["y"], [[0, 2]])},
    "fewer rows than the LoD": with_data(ROWS[:5]),
    "width": with_data(np.ones((6, 3), "float32")),
    "rank": with_data(ROWS.reshape(6, 2, 1)),
    "0-D": {"y": np.ones((), "float32")},
    "masked": {"y": np.ma.array(GOOD["y"], mask=[0, 1])},
    "text": {"y": "ab"},
    "None": {"y": None},
    "unknown name": {"z": ROWS},
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_every_form_of_a_feed_gives_the_same(name):
    run = warm()
    run({"x": mf.LoDTensor(ROWS[:1], [[0, 1], [0, 1]]), "y": 2 * GOOD["y"]})
    assert outcome(run, GOOD | ACCEPTED[name]) == [
        ("float32", (6, 2), ROWS.tolist(), LOD),
        ("float32", (12, 1), (ROWS + 1).reshape(12, 1).tolist(), [LOD[0], [0, 4, 4, 12]]),
        ("float32", (12,), (ROWS + 2).ravel().tolist(), []),
        ("float32", (), 5.5, []),
    ]


@pytest.mark.parametrize(
    "feed", [*(GOOD | change for change in REFUSED.values()), {}], ids=[*REFUSED, "none"]
)
def test_a_bad_feed_is_refused_as_on_the_first_run(feed):
    (program, fetches), executor = model(), mf.Executor()
    first, good, again, after = (
        outcome(lambda given: executor.run(program, given, fetches), given) for given in [feed, GOOD] * 2
    )
    assert issubclass(first[0], mf.MiniflowError)
    assert (again, after) == (first, good)


def test_a_bad_feed_initialises_no_parameter():
    with mf.Program() as program:
        out = L.fc(mf.data("x", [-1, 2]), 2)
    executor = mf.Executor()
    for _ in range(3):
        with pytest.raises(ValueError, match="expected shape"):
            executor.run(program, {"x": np.ones((1, 3), "float32")}, [out])
    assert not executor.scope


def test_results_of_any_size_are_the_callers_own():
    run, counts = warm(), [0, 3, 100_000, 3, 8192, 8193, 0, 8193]
    feeds = [mf.LoDTensor(np.full((n, 2), i, "float32"), [[0, 1], [0, n]]) for i, n in enumerate(counts)]
    results = [run(GOOD | {"x": x}) for x in feeds]
    for x, (out, recut, flat, _) in zip(feeds, results, strict=True):
        assert_array_equal(out, x)
        assert_array_equal(flat, x.data.ravel() + 2)
        assert recut.lod[1].tolist() == [0, x.data.size]
        assert out.data.flags.writeable and not recut.lod[1].flags.writeable


def test_a_usual_run_calls_no_more_python_than_the_executors_own():
    run, called = warm(), []
    feed = GOOD | {"x": mf.LoDTensor(ROWS[:4], [[0, 2], [0, 1, 4]])}
    run(GOOD)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_filename))
    try:
        run(feed)
    finally:
        sys.setprofile(None)
    assert [name.rpartition("/")[2] for name in called if name != __file__] == ["executor.py", "plan.py"]


@pytest.mark.parametrize("feed", [GOOD, GOOD | ACCEPTED["float64"]], ids=["usual", "converted"])
def test_an_interrupt_after_any_call_leaves_nothing_behind(feed):
    run = warm()
    expected = outcome(run, GOOD), outcome(run, {"x": GOOD["x"]})

    def is_interrupted(calls):
        def count_down(frame, event, _):
            nonlocal calls
            if (
                event == "c_return"
                and frame.f_code.co_filename.endswith("plan.py")
                and (calls := calls - 1) < 0
            ):
                raise KeyboardInterrupt

        try:
            sys.setprofile(count_down)
            run(feed)
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)

    for calls in takewhile(is_interrupted, count()):
        assert outcome(run, {"x": GOOD["x"]}) == expected[1]
        assert is_interrupted(calls) and outcome(run, GOOD) == expected[0]
    assert calls > 3


def test_a_run_keeps_no_feed_or_result():
    run, x = warm(), ROWS.copy()
    with pytest.raises(ValueError, match="its LoD covers"):
        run(GOOD | with_data(short := ROWS[:5].copy()))
    refused = weakref.ref(short)
    del short
    gc.collect()
    assert refused() is None
    references = [weakref.ref(array) for array in (x, *(r.data for r in run(GOOD | with_data(x))))]
    del x
    assert [reference() for reference in references] == [None] * 5


def test_references_balance():
    run = warm()
    feeds = [GOOD, GOOD | ACCEPTED["float64"], GOOD | REFUSED["rank"]]
    shared = [np.dtype("float32"), np.dtype("int64"), mf.LoDTensor, ROWS, GOOD["x"].lod, *GOOD["x"].lod]

    def after(rounds):
        for feed in feeds * rounds:
            outcome(run, feed)
        gc.collect()
        return [*map(sys.getrefcount, shared)], tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (counts, memory), (later_counts, later_memory) = after(20), after(300)
    finally:
        tracemalloc.stop()
    assert later_counts == counts
    assert later_memory - memory < 4096


def test_python_exits_while_a_daemon_thread_runs():
    code = """
        import threading, numpy as np, miniflow as mf
        with mf.Program() as program:
            out = mf.layers.mean(mf.data("x", [-1]))
        executor, feed, warm = mf.Executor(), {"x": np.ones(100_000, "float32")}, threading.Semaphore(0)
        def work():
            while True:
                executor.run(program, feed, [out])
                warm.release()
        threading.Thread(target=work, daemon=True).start()
        print(all(warm.acquire() for _ in range(5)))
    """
    assert run_python(code) == "True"
