"""A model that is built again finds its unnamed weights in a loaded scope."""

import copy
import pickle

import numpy as np
import pytest
from resumable import FEED, losses, script
from support import ROOT, run_python

import miniflow as mf
from miniflow import layers as L

NEXT = [0.217032, 0.099285, 0.186984]  # the losses of `script(0)` at its steps 4 to 6


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def checkpoint(path, **options):
    """Saves the third step. Returns the next three losses of the unbroken run."""
    program, scope = script(**options), mf.Scope()
    losses(program, scope)
    mf.save(path, program, scope)
    return losses(program, scope)


def test_the_same_script_resumes_in_a_new_process_and_again(path):
    unbroken = checkpoint(path)
    first = run_python(f"""
        import miniflow as mf
        from resumable import losses, script
        program, scope = script(), mf.load({str(path)!r})[1]
        print(losses(program, scope, 1)[0])
        mf.save({str(path)!r}, program, scope)
    """)
    loaded, scope = mf.load(path)
    assert set(scope) == {parameter.name for parameter in loaded.parameters}
    assert [float(first), *losses(script(), scope, 2)] == unbroken


def test_the_loaded_program_and_the_script_share_one_run(path):
    unbroken, (loaded, scope), built = checkpoint(path), mf.load(path), script()
    assert [losses(program, scope, 1)[0] for program in (loaded, built, loaded)] == unbroken
    table = scope[built.parameters[0].name]
    assert table.tolist() == scope[loaded.parameters[0].name].tolist()


@pytest.mark.parametrize("program", ["loaded", "built"])
def test_version_1_resumes(program):
    """The file is `script(0)` after three steps, and the losses are those that came next."""
    loaded, scope = mf.load(ROOT / "tests/saved/unnamed1.safetensors")
    program = loaded if program == "loaded" else script()
    assert losses(program, scope) == pytest.approx(NEXT, rel=1e-4)
    table = program.parameters[0].name
    assert [int(scope[f"{table}@{counter}"].data) for counter in ("step", "step_1")] == [6, 6]
    assert f"{table}@moment1_1" in scope and len(scope) == len(program.parameters)


def test_seeded_first_values_are_those_of_version_1():
    assert losses(script(0), mf.Scope(), 6)[3:] == pytest.approx(NEXT, rel=1e-4)


@pytest.mark.parametrize(
    ("widths", "message"),
    [
        ((4, 4, 5), r"program: fc_\w+\.w \[4, 5\], fc_\w+\.b \[5\]; in the scope: none"),
        ((4,), r"program: fc_\w+\.w \[4, 4\].*scope: fc_\w+\.w \[4, 4\].*fc_\w+\.w \[4, 4\]"),
        ((), r"program: none; in the scope: fc_\w+\.w \[4, 4\]"),
    ],
)
def test_other_unnamed_weights_are_named_in_an_error(path, widths, message):
    unbroken, scope = checkpoint(path), mf.load(path)[1]
    with pytest.raises(mf.MiniflowError, match=message) as error:
        losses(script(widths=widths), scope)
    assert "embedding" not in str(error.value)
    assert losses(script(), scope) == unbroken


def test_deleted_weights_need_no_match(path):
    checkpoint(path)
    loaded, scope = mf.load(path)
    table, program = scope[loaded.parameters[0]], script(widths=(), train=False)
    for name in [name for name in scope if name.startswith("fc_")]:
        del scope[name]
    losses(program, scope, 1)
    assert scope[program.parameters[0]].tolist() == table.tolist()


@pytest.mark.parametrize("grown", ["loaded", "built"])
def test_new_layers_start_fresh(path, grown):
    unbroken, (loaded, scope) = checkpoint(path), mf.load(path)
    program, name = (loaded, None) if grown == "loaded" else (script(), "head")
    head = L.fc(program.var("logits") * 0 + 1, 1, name=name, init=2)
    loss, out = mf.Executor(scope=scope).run(program, FEED, ["loss", head])
    assert float(loss) == unbroken[0] and out.tolist() == [[4]] * 3


@pytest.mark.parametrize("saved", ["whole", "pruned"])
@pytest.mark.parametrize("run", ["clone", "pruned", "without dropout"])
def test_a_script_for_inference_finds_the_weights(path, saved, run):
    program, executor = script(), mf.Executor()
    executor.run(program, FEED)
    (wanted,) = executor.run(program.clone(for_test=True), FEED, ["logits"])
    mf.save(path, program if saved == "whole" else program.prune("logits"), executor.scope)
    built = {
        "clone": script().clone(for_test=True),
        "pruned": script().prune("logits"),
        "without dropout": script(dropout=False, train=False),
    }[run]
    (got,) = mf.Executor(scope=mf.load(path)[1]).run(built, {"text": FEED["text"]}, ["logits"])
    assert got.tolist() == wanted.tolist()


def two_heads():
    with mf.Program() as program:
        x = mf.data("x", [-1, 2])
        L.fc(x, 1).named("first"), L.fc(x, 1).named("second")
    return program


def outputs(program, scope, *names):
    return [float(out) for out in mf.Executor(scope=scope).run(program, {"x": [[1, 2]]}, names)]


@pytest.mark.parametrize("saved", ["whole", "pruned"])
def test_a_pruned_part_finds_its_own_weights(path, saved):
    program, scope = two_heads(), mf.Scope()
    wanted = outputs(program, scope, "first", "second")
    mf.save(path, program if saved == "whole" else program.prune("second"), scope)
    assert outputs(two_heads().prune("second"), mf.load(path)[1], "second") == wanted[1:]


def test_two_models_stay_apart_and_both_resume(path):
    models, scope = [two_heads(), two_heads()], mf.Scope()
    wanted = [outputs(model, scope, "first", "second") for model in models]
    mf.save(path, models[1], scope)
    scope = mf.load(path)[1]
    got = [outputs(two_heads(), scope, "first", "second") for _ in range(3)]
    assert got[:2] == wanted and len({*np.ravel(got)}) == 6


def test_a_layer_added_to_a_loaded_program_is_not_another_models(path):
    with mf.Program() as named:
        L.fc(mf.data("x", [-1, 2]), 1, name="first")
    scope = mf.Scope()
    outputs(two_heads(), scope, "first", "second")
    mf.save(path, named, scope)
    loaded, scope = mf.load(path)
    L.fc(loaded.var("x"), 1, init=1).named("added")
    assert outputs(loaded, scope, "added") == [3]


def test_a_model_that_runs_on_its_own_file_is_not_taken_over(path):
    program = two_heads()
    mf.save(path, program, mf.Scope())
    scope = mf.load(path)[1]
    assert outputs(program, scope, "first") != outputs(two_heads(), scope, "first")


def test_dropout_resumes_where_all_weights_are_named(path):
    def build():
        with mf.Program() as program:
            L.dropout(mf.parameter("w", [64], init=1)).named("out")
        return program

    program, executor = build(), mf.Executor()
    executor.run(program)
    mf.save(path, program, executor.scope)
    resumed = mf.Executor(scope=mf.load(path)[1])
    assert resumed.run(build(), {}, ["out"])[0].tolist() == executor.run(program, {}, ["out"])[0].tolist()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda scope: pickle.loads(pickle.dumps(scope))])
def test_a_copied_scope_is_like_a_loaded_one(duplicate):
    program, scope = script(), mf.Scope()
    losses(program, scope)
    assert losses(script(), duplicate(scope)) == losses(program, scope)


def test_a_parameter_finds_its_value_before_the_first_run(path):
    checkpoint(path)
    loaded, scope = mf.load(path)
    wanted = scope[loaded.parameters[0]].tolist()
    assert scope[script().parameters[0]].tolist() == wanted


def test_values_copied_by_name_match_only_where_shapes_tell_them_apart():
    for widths in (3, 4), (4, 4):
        program, scope, other = script(widths=widths, dropout=False, train=False), mf.Scope(), mf.Scope()
        wanted = losses(program, scope, 1)
        other.update(scope)
        again = script(widths=widths, dropout=False, train=False)
        if widths == (3, 4):
            assert losses(again, other, 1) == wanted
        else:
            with pytest.raises(mf.MiniflowError, match="Without a certain match"):
                losses(again, other, 1)


def dated(name, init=None):
    with mf.Program() as program:
        x = mf.data("x", [-1, 2])
        L.fc(x, 1).named("first"), L.fc(x, 1, name=name, init=init).named("second")
    return program


@pytest.mark.parametrize("stem", ["head", "fc"])
def test_a_chosen_name_of_the_generated_form_is_found_only_by_name(path, stem):
    old, new = f"{stem}_202701041230", f"{stem}_0a1b2c3d4e5f"
    mf.save(path, pickle.loads(pickle.dumps(dated(old, 1))), mf.Scope())
    loaded, scope = mf.load(path)
    (first,) = outputs(loaded, scope, "first")
    assert outputs(dated(new, 2), scope, "first", "second") == [first, 6]
    assert outputs(dated(old), mf.load(path)[1], "first", "second") == [first, 3]
    assert scope[f"{old}.w"].tolist() == [[1], [1]]


def test_an_unnamed_layer_leaves_a_chosen_name_of_its_form_alone(path):
    def build(name, init):
        with mf.Program() as program:
            L.fc(mf.data("x", [-1, 2]), 1, name=name, init=init).named("out")
        return program

    mf.save(path, build("fc_202701041230", 1), mf.Scope())
    assert outputs(build(None, 2), mf.load(path)[1], "out") == [6]
