"""Computed sizes are bound natively, and the LoDs that they give belong to the caller."""

from itertools import chain, groupby

import numpy as np
import pytest

import miniflow as mf
from miniflow import layers as L

# The first needs the most memory. All have ten rows, in sequences of even length.
BATCHES = [
    [[1, 3, 3, 4], [5, 6], [7, 8, 9, 1]],
    [[2, 2], [1, 2, 3, 4], [7, 8, 2, 5]],
]


def lengths(x):
    return L.cast(L.sequence_pool(L.fill_like(L.cast(x, "float32"), 1), "sum"), "int64")


def one_sequence(x):
    return L.lod_reset(x, L.concat([L.fill_constant([1], offset, "int32") for offset in (0, 10)]))


def joined(lists):
    return [*chain.from_iterable(lists)]


# A graph on a column of ids, and what it makes of a batch of lists.
CASES = {
    "erase": (lambda x: L.sequence_erase(x, [2]), lambda b: [[n for n in s if n != 2] for s in b]),
    "filter": (lambda x: L.sequence_filter(x, x != 2), lambda b: [[n for n in s if n != 2] for s in b]),
    "matmul": (
        lambda x: L.sequence_pool(L.sequence_matmul(*[L.cast(x, "float32")] * 2), "last"),
        lambda b: [[n * s[-1] for n in s] for s in b],
    ),
    "greedy decoding": (
        lambda x: L.ctc_greedy_decoder(L.cast(L.concat([x < 3, x >= 3], 1), "float32")).reshape(-1, 1),
        lambda b: [[1 for high, _ in groupby(n >= 3 for n in s) if high] for s in b],
    ),
    "topk": (lambda x: L.sequence_topk(x, 3)[0], lambda b: [sorted(s)[::-1][:3] for s in b]),
    "slice": (
        lambda x: L.sequence_slice(x, L.fill_like(lengths(x), 1), lengths(x) - 1),
        lambda b: [s[1:] for s in b],
    ),
    "concat": (lambda x: L.concat([x, x, x]), lambda b: b * 3),
    "sequence_concat": (lambda x: L.sequence_concat([x, x, x]), lambda b: [s * 3 for s in b]),
    "reshape": (lambda x: L.sequence_reshape(L.sequence_reshape(x, 2), 1), lambda b: b),
    "fixed offsets": (
        lambda x: L.lod_reset(x, target_lod=[0, 3, 10]),
        lambda b: [joined(b)[:3], joined(b)[3:]],
    ),
    "offsets from data": (one_sequence, lambda b: [joined(b)]),
    "expand": (lambda x: L.sequence_expand(x, x), lambda b: [s for s in b for _ in s]),
    "unpad": (
        lambda x: L.sequence_unpad(L.sequence_pad(x)[0], lengths(x) - 1),
        lambda b: [s[:-1] for s in b],
    ),
    "mask": (
        lambda x: L.sequence_unpad(L.sequence_mask(L.reshape(lengths(x) - 1, [-1])), lengths(x) - 1),
        lambda b: [[1] * (len(s) - 1) for s in b],
    ),
}


def built(function):
    with mf.Program() as program:
        return program, function(mf.data("x", [-1, 1], "int64", lod_level=1))


def fed(batch):
    return {"x": mf.LoDTensor.from_lengths(np.reshape(joined(batch), (-1, 1)), [[*map(len, batch)]])}


@pytest.mark.parametrize("name", CASES)
def test_a_step_with_new_lengths_is_one_native_call(name):
    function, expected = CASES[name]
    program, out = built(function)
    executor = mf.Executor()
    for batch in BATCHES:
        executor.run(program, fed(batch), [out])
    (plan,) = program.plans.values()
    plan.frame.handlers[:] = [lambda *_: pytest.fail("stopped for Python")] * len(plan.frame.handlers)
    for batch in BATCHES:
        (result,) = executor.run(program, fed(batch), [out])
        assert len(plan.calls) == 1
        assert [*map(joined, result.tolist())] == expected(batch)


@pytest.mark.parametrize("name", CASES)
def test_a_computed_lod_is_the_callers_own(name, device):
    function, expected = CASES[name]
    program, out = built(function)
    executor, batches = mf.Executor(device), [[[1] * 10], *BATCHES, [[5, 6]] * 5]
    results = [executor.run(program, fed(batch), [out])[0] for batch in batches]
    for result, batch in zip(results, batches, strict=True):
        assert [*map(joined, result.tolist())] == expected(batch)
        with pytest.raises(ValueError, match="WRITEABLE"):
            result.lod[0].setflags(write=True)


def test_a_run_after_refused_lengths_is_right(device):
    program, out = built(lambda x: L.sequence_reshape(x, 2))
    executor = mf.Executor(device)
    with pytest.raises(ValueError, match=r"sequence_reshape.*sequence 1 has 3 elements"):
        executor.run(program, fed([[1, 2], [3, 4, 5], [6]]), [out])
    assert executor.run(program, fed([[1, 2], [], [3, 4]]), [out])[0].tolist() == [[[1, 2]], [], [[3, 4]]]


def doubled_offsets(offsets):
    return 2 * offsets


def doubled_lengths(offsets):
    yield from 2 * np.diff(offsets)


@pytest.mark.parametrize("function", [doubled_offsets, doubled_lengths])
def test_a_users_function_may_keep_the_offsets_that_it_gets(function):
    seen = []

    def spy(offsets):
        seen.append(offsets)
        return function(offsets)

    @mf.op(no_grad=True)
    def twice_as_long(x: mf.Variable) -> mf.Variable:
        return x.like(rows=mf.Dim.computed(spy, x.rows.offsets, parent=x.rows.parent))

    try:
        mf.kernel(twice_as_long, "cpu", "int64")(lambda ctx: ctx.output("Out").data.fill(0))
        program, out = built(lambda x: twice_as_long(L.sequence_erase(x, [2])))
        executor = mf.Executor()
        lods = [executor.run(program, fed(batch), [out])[0].lod[0].tolist() for batch in BATCHES]
    finally:
        mf.registry.remove_op("twice_as_long")
    assert lods == [[0, 8, 12, 20], [0, 0, 6, 12]]
    assert [offsets.tolist() for offsets in seen] == [[0, 4, 6, 10], [0, 0, 3, 6]]
