"""Clones and pickles of a program."""

import copy
import pickle

import numpy as np
import pytest
from checkpoints import FEED, contents, model

import miniflow as mf
from miniflow import layers as L


def quadratic():
    with mf.Program() as program:
        weight = mf.parameter("w", [], init=1)
        (weight * weight).named("loss")
    return program


def after_a_step(program):
    executor = mf.Executor()
    executor.run(program, {}, ["loss"])
    return float(executor.scope["w"])


def test_each_clone_trains_and_its_source_does_not():
    base = quadratic()
    listing, clones = repr(base), [base.clone(), base.clone()]
    for rate, loss in zip([0.25, 1], [clone.var("loss") for clone in clones], strict=True):
        mf.optimizer.SGD(rate).minimize(loss)
    assert [after_a_step(program) for program in (base, *clones)] == [1, 0.5, -1]
    assert repr(base) == listing


@pytest.mark.parametrize(
    "loss",
    [
        lambda base, clone: 2 * clone.var("loss"),
        lambda base, clone: base.var("loss") + clone.var("loss"),
        lambda base, clone: L.add_n([base.var("loss"), L.mean(clone.var("w")) * base.var("w")]),
    ],
)
def test_what_is_built_on_a_clones_variable_goes_into_the_clone(loss):
    base = quadratic()
    listing, clone = repr(base), base.clone()
    pairs = mf.append_backward(loss(base, clone))
    mf.optimizer.Momentum(lambda step: step + 1).apply_gradients(pairs)
    assert after_a_step(clone) == -3 and repr(base) == listing
    assert clone.var("w") in dict(pairs) and clone.var("w") in base


def test_training_a_test_clone_leaves_its_source_alone():
    base = quadratic()
    test = base.clone(for_test=True)
    mf.optimizer.SGD(1).minimize(test.var("loss"))
    with pytest.raises(mf.MiniflowError, match="changes no state"):
        after_a_step(test)
    assert after_a_step(base) == 1


@pytest.fixture(params=["pickle", "deepcopy"])
def duplicate(request):
    return copy.deepcopy if request.param == "deepcopy" else lambda value: pickle.loads(pickle.dumps(value))


def test_a_copy_trains_to_the_same_bits(duplicate):
    program, executors = model(), [mf.Executor(), mf.Executor()]
    copied = duplicate(program)
    assert repr(copied) == repr(program) and not set(copied.variables) & set(program.variables)
    for each, executor in zip([program, copied], executors, strict=True):
        for _ in range(2):
            executor.run(each, FEED)
    assert contents(executors[0].scope) == contents(executors[1].scope)


def test_a_copy_keeps_computed_sizes_and_checks(duplicate):
    with mf.Program() as program:
        ids = L.sequence_erase(mf.data("ids", [-1], "int64", lod_level=1), [0])
        regrouped = L.lod_reset(L.slice(ids, [0], [1], [9]), target_lod=[0, 1, 2])
    copied, out = duplicate((program, regrouped))
    assert mf.Executor().run(copied, {"ids": [[1, 0], [2, 3]]}, [out])[0].tolist() == [[2], [3]]
    with pytest.raises(mf.MiniflowError, match=r"lod_reset \(built at .*test_clones\.py"):
        mf.Executor().run(copied, {"ids": [[1]]}, [out])


@pytest.mark.parametrize("first", range(5))
def test_a_deep_program_its_clone_and_their_variables_are_copied_together(duplicate, first):
    with mf.Program() as program:
        out = x = mf.data("x", [1])
        for _ in range(600):
            out = L.stop_gradient(out)
    clone = program.prune(out.named("out"))
    group = [program, clone, x, out, clone.var("out")]
    _, program, clone, x, out, seen = duplicate([group[first], *group])
    assert program.var("x") is x and out.producer is program.operations[-1] is clone.operations[-1]
    assert (2 * seen) in clone and len(program.operations) == 600
    assert np.asarray(mf.Executor().run(clone, {"x": [3]}, [out])[0]).tolist() == [3]


@pytest.mark.parametrize("copied", [False, True])
def test_a_new_name_holds_in_every_program_that_shares_the_variable(copied):
    with mf.Program() as base:
        x = mf.data("x", [])
        (x * 2).named("out"), (x * 3).named("other")
    clone = base.clone()
    if copied:
        base, clone = pickle.loads(pickle.dumps((base, clone)))
    executor = mf.Executor()
    assert float(executor.run(clone, {"x": 1}, ["out"])[0]) == 2
    base.var("out").named("old"), base.var("other").named("out"), clone.var("x").named("y")
    assert [float(executor.run(program, {"y": 1}, ["out"])[0]) for program in (base, clone)] == [3, 3]
    (clone.var("y") + 1).named("own")
    with pytest.raises(mf.MiniflowError, match=r"a clone or source that shares .* named 'own'"):
        base.var("out").named("own")
    assert base.var("out").name == "out"
