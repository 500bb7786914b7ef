"""Saving, loading and pruning. MINIFLOW_TEST_KILLS=100 lengthens the test of killed saves."""

import math
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from checkpoints import FEED, contents, model, operation, rewrite, trained
from safetensors.numpy import load_file, save_file
from support import FULL, ROOT, run_python

import miniflow as mf
from miniflow import layers as L
from miniflow.testing.references import known
from miniflow.testing.sampling import Case
from miniflow.testing.trial import labelled

SAVED = ROOT / "tests/saved"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("steps", [0, 3])
def test_a_new_process_trains_on_to_the_same_bits(path, steps):
    program, executor = trained(steps)
    mf.save(path, program, executor.scope)
    run_python(f"""
        import miniflow as mf
        program, scope = mf.load({str(path)!r})
        for _ in range(4):
            mf.Executor(scope=scope).run(program, {{"ids": {FEED["ids"].tolist()}, "label": {FEED["label"]}}})
        mf.save({str(path)!r}, program, scope)
    """)
    for _ in range(4):
        executor.run(program, FEED)
    assert contents(mf.load(path)[1]) == contents(executor.scope)


def test_a_file_moves_between_devices(path, cuda):
    program, executor = trained(device=cuda)
    for device in "cpu", cuda:
        mf.save(path, program, executor.scope)
        (wanted,) = executor.run(program, FEED, ["loss"])
        program, scope = mf.load(path)
        executor = mf.Executor(device, scope)
        assert float(executor.run(program, FEED, ["loss"])[0]) == pytest.approx(float(wanted), rel=1e-5)


def test_saving_again_gives_the_same_file_and_any_reader_gets_the_weights(path, tmp_path):
    program, executor = trained()
    executor.scope["epoch"] = np.array([3], ">i2")
    mf.save(path, program, executor.scope)
    np.testing.assert_equal(load_file(path), {name: value.data for name, value in executor.scope.items()})
    mf.save(tmp_path / "again", *mf.load(path))
    assert path.read_bytes() == (tmp_path / "again").read_bytes()
    assert __file__.encode() not in path.read_bytes()


def test_a_loaded_program_initialises_and_grows_as_the_original(path):
    with mf.Program() as program:
        out = L.fc(mf.data("x", [-1, 2]), 2) * mf.parameter("u", [2], init=mf.initializer.Uniform(1, 2))
    mf.save(path, program, mf.Scope())
    results = []
    for each in mf.load(path)[0], program:
        grown = L.fc(each.var(out.name), 1)
        results.append(mf.Executor().run(each, {"x": [[1, 2]]}, [grown])[0].tolist())
    assert results[0] == results[1]
    mf.save(path, model(), mf.Scope())
    with pytest.raises(mf.MiniflowError, match="scope that `load` returned"):
        mf.Executor().run(mf.load(path)[0], FEED)


@pytest.mark.parametrize("name", sorted(mf.registry.ops))
def test_every_op_and_its_gradient_load(path, name):
    op = mf.registry.op(name)
    for sample in known(op)[0]:
        case = Case.of(op, sample)
        with mf.Program() as program:
            feeds = {k: mf.data(k, t.shape, t.dtype, len(t.lod)) for k, t in labelled(case.inputs).items()}
            listed = iter(feeds.values())
            inputs = {k: [next(listed) for _ in labelled({k: held})] for k, held in case.inputs.items()}
            outputs = mf.append_op(name, inputs, case.attrs)
            targets = [outputs[slot] for slot in op.outputs if outputs[slot].dtype in mf.FLOATS]
            if op.maker and targets:
                mf.gradients(targets, [feed for feed in feeds.values() if feed.dtype in mf.FLOATS])
        mf.save(path, program, mf.Scope())
        loaded = mf.load(path)[0]
        assert sorted(map(repr, loaded.variables)) == sorted(map(repr, program.variables))
        assert [repr(o.attrs) for o in loaded.operations] == [repr(o.attrs) for o in program.operations]


def test_attributes_that_json_lacks(path):
    @mf.op
    def with_anything(x: mf.Variable, setting: Any = None, number: int | float = 0) -> mf.Variable:
        return x.like()

    def saved(**attrs):
        with mf.Program() as program:
            with_anything(mf.data("x", [1]), **attrs)
        mf.save(path, program, mf.Scope())
        return mf.load(path)[0].operations[0].attrs

    try:
        for number in math.nan, -math.inf, -0.0, 1.0, 2**63 - 1, 5e-324:
            assert repr(saved(number=number)["number"]) == repr(number)
        for setting in print, math.inf:
            with pytest.raises(mf.MiniflowError, match=r"with_anything.*attribute"):
                saved(setting=setting)
    finally:
        mf.registry.remove_op("with_anything")
    with pytest.raises(mf.MiniflowError, match="'with_anything' is not registered"):
        mf.load(path)


def test_a_pruned_program_stores_only_what_it_needs(path):
    program, executor = trained()
    (wanted,) = executor.run(program.clone(for_test=True), FEED, ["score"])
    mf.save(path, program.prune(["score"]), executor.scope)
    pruned, scope = mf.load(path)
    assert pruned.for_test and [feed.name for feed in pruned.feeds] == ["ids"]
    assert {"table", "gain", "out.w"} < set(scope) and not any("@" in name for name in scope)
    before = contents(scope)
    assert (
        mf.Executor(scope=scope).run(pruned, {"ids": FEED["ids"]}, ["score"])[0].tolist() == wanted.tolist()
    )
    assert contents(scope) == before


def test_pruning_to_a_gradient(path):
    with mf.Program() as program:
        x = mf.data("x", [-1])
        (slope,) = mf.gradients([L.exp(x) * x], [x])
    mf.save(path, program.prune(slope), mf.Scope())
    assert mf.Executor().run(mf.load(path)[0], {"x": [0]}, ["x@GRAD"])[0].tolist() == [1]


def test_pruning_refuses_updates_and_strangers():
    program = model()
    with pytest.raises(mf.MiniflowError, match="changes no state"):
        program.prune([program.operations[-1].outputs["ParamOut"]])
    with pytest.raises(mf.MiniflowError, match="did you mean 'score'"):
        program.prune(["scores"])


def test_a_refused_save_leaves_the_old_file(path):
    program, executor = trained()
    mf.save(path, program, executor.scope)
    old, reserved, misfit = path.read_bytes(), mf.Scope(), mf.Scope()
    reserved["__metadata__"], misfit["table"] = 1, [1.0]
    for arguments, message in [
        ((path, program, executor), "executor.scope"),
        ((path, program.prune("score"), mf.Scope()), "not in the scope"),
        ((path, program, reserved), "__metadata__"),
        ((path, program, misfit), "expected shape"),
        ((path.parent, program, executor.scope), "not a regular file"),
        ((path.parent / "absent" / "model", program, executor.scope), "No such file"),
    ]:
        with pytest.raises(mf.MiniflowError, match=message):
            mf.save(*arguments)
    assert path.read_bytes() == old and os.listdir(path.parent) == [path.name]


def test_a_save_that_runs_out_of_space_leaves_the_old_file(path):
    mf.save(path, model(), mf.Scope())
    old = path.read_bytes()
    printed = run_python(f"""
        import resource
        import miniflow as mf
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            mf.save({str(path)!r}, *mf.load({str(path)!r}))
        except OSError as error:
            print(isinstance(error, mf.MiniflowError), error)
    """)
    assert printed.startswith("True cannot save") and "too large" in printed
    assert path.read_bytes() == old and os.listdir(path.parent) == [path.name]


def test_killed_saves_leave_a_whole_file_and_no_litter(path):
    saver = f"""if True:
        import itertools, numpy as np, miniflow as mf
        program, scope = mf.Program(), mf.Scope()
        scope["w"] = np.arange(2**21)
        for step in itertools.count():
            scope["step"] = step
            mf.save({str(path)!r}, program, scope)
            print(flush=True)
    """
    for delay in np.random.default_rng(0).uniform(0, 0.05, int(os.environ.get("MINIFLOW_TEST_KILLS", 4))):
        with subprocess.Popen([sys.executable, "-c", saver], stdout=subprocess.PIPE) as process:
            assert process.stdout.readline()
            time.sleep(delay)
            process.kill()
        np.testing.assert_array_equal(mf.load(path)[1]["w"], np.arange(2**21))
    mf.save(path, *mf.load(path))
    assert os.listdir(path.parent) == [path.name]


def test_a_save_spares_that_of_a_host_whose_name_begins_alike(path):
    no_process = 2**22 + 1
    own = path.with_name(f".miniflow-saving-{platform.node()}-{no_process}-abc_1")
    foreign = path.with_name(f".miniflow-saving-{platform.node()}-{no_process}-77-abc_1")
    own.mkdir()
    foreign.mkdir()
    mf.save(path, mf.Program(), mf.Scope())
    assert foreign.exists() and not own.exists()


def test_saving_keeps_links_and_permissions(path, tmp_path):
    (tmp_path / "plain").touch()
    mf.save(path, mf.Program(), mf.Scope())
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    (tmp_path / "latest").symlink_to(path)
    mf.save(tmp_path / "latest", model(), mf.Scope())
    assert "table" in mf.load(path)[1] and path.stat().st_mode & 0o777 == 0o640


def test_a_protected_file_is_kept():
    with tempfile.TemporaryDirectory() as directory:  # pytest's own is closed to other users
        os.chmod(directory, 0o777)
        mf.save(path := Path(directory, "model"), model(), mf.Scope())
        old = path.read_bytes()
        path.chmod(0o444)
        printed = run_python(f"""
            import os, miniflow as mf
            saved = mf.load({str(path)!r})
            mf.save({str(path)!r} + ".copy", *saved)  # imports all that saving needs
            if os.getuid() == 0:  # root may write anything
                os.setuid(65534)
            try:
                mf.save({str(path)!r}, mf.Program(), mf.Scope())
            except mf.MiniflowError as error:
                print(error)
        """)
        assert "Permission denied" in printed and path.read_bytes() == old


def test_files_that_are_not_whole_or_not_ours(path):
    with pytest.raises(FileNotFoundError, match="cannot load"):
        mf.load(path)
    mf.save(path, model(), mf.Scope())
    whole = path.read_bytes()
    for damaged in b"", whole[:5], whole[:500], whole[:-1], whole + b"\0", b"\xff" * 64, b"plain text" * 9:
        path.write_bytes(damaged)
        with pytest.raises(mf.MiniflowError, match="truncated, damaged or not a safetensors file"):
            mf.load(path)
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(mf.MiniflowError, match="checksum"):
        mf.load(path)
    for metadata, message in (None, "holds no program"), ({"miniflow": "[" * 9999}, "damaged"):
        save_file({"w": np.ones(1)}, path, metadata)
        with pytest.raises(mf.MiniflowError, match=message):
            mf.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r, t: r.update(version=99, program="anything"), "newer format version 99"),
        (lambda r, t: r["program"].pop("feeds"), "damaged.*program.feeds"),
        (lambda r, t: t.pop("table"), "'table' is missing"),
        (lambda r, t: r["program"]["parameters"][0].update(shape=[2**40, 4]), "cannot load"),
        (lambda r, t: r["program"]["parameters"][0]["init"].update(type="dataclass"), "damaged"),
        (lambda r, t: r["program"]["operations"].reverse(), "no variable named"),
        (lambda r, t: operation(r, "dropout")["attrs"].update(dropout_prob=7), "dropout_prob"),
        (lambda r, t: operation(r, "lookup_table_grad")["inputs"].update(Ids="label"), "does not fit"),
        (lambda r, t: operation(r, "tanh_grad")["inputs"].update({"Out@GRAD": "gain"}), "does not fit"),
        (lambda r, t: operation(r, "tanh_grad").update(forward=0), "not the gradient of"),
        (lambda r, t: operation(r, "tanh_grad").update(forward=10**6), "damaged"),
    ],
)
def test_a_tampered_program_is_refused(path, change, message):
    mf.save(path, model(), mf.Scope())
    rewrite(path, change)
    with pytest.raises(mf.MiniflowError, match=message):
        mf.load(path)


def test_weights_can_be_edited_by_dropping_their_checksum(path):
    def halve(record, tensors):
        tensors["gain"] = tensors["gain"].astype("float16") / 2
        del record["checksums"]["gain"]

    mf.save(path, model(), mf.Scope())
    rewrite(path, halve)
    program, scope = mf.load(path)
    assert mf.Executor(scope=scope).run(program, FEED, ["gain"])[0].tolist() == [0.5, 1, 1.5, 2]


def test_version_1_still_opens_and_trains():
    """The file is `model()` after two steps. Never write it again: add another for a new version."""
    program, scope = mf.load(SAVED / "version1.safetensors")
    executor = mf.Executor(scope=scope)
    losses = [float(executor.run(program, FEED, ["loss"])[0]) for _ in range(3)]
    assert losses == pytest.approx([0.687023, 0.678083, 0.408196], rel=1e-4)


def test_grad_ops_that_are_now_derived_resume():
    """The file has each whose op had a grad maker in version 1, with only the slots that it read."""
    program, scope = mf.load(SAVED / "makers1.safetensors")
    executor, feed = mf.Executor(scope=scope), {"x": [[[1, -2, 0.5, 3], [0, 1, -1, 2]], [[2, 2, -3, 0]]]}
    losses = [float(executor.run(program, feed, ["loss"])[0]) for _ in range(3)]
    assert losses == pytest.approx([9.927608, 9.779249, 9.645831], rel=1e-5)


def test_every_op_of_version_1_opens_and_gives_what_it_gave():
    """Release 0.1.0 saved each op but the collectives, with its gradient, feeds and results."""
    program, scope = mf.load(SAVED / "every_op1.safetensors")
    names = [name.removeprefix("result/") for name in scope if name.startswith("result/")]
    executor = mf.Executor(scope=scope, fuse=False)
    executor.explain(program, names, "declare")  # each kernel finds the slots that it reads
    if FULL:  # compiling them all takes long
        feed = {}
        for x in program.feeds:
            lod = [scope[f"lod{level}/{x.name}"].data for level in range(x.lod_level)]
            feed[x.name] = mf.LoDTensor(scope[f"feed/{x.name}"], lod)
        for name, result in zip(names, executor.run(program, feed, names), strict=True):
            np.testing.assert_allclose(result.data, scope[f"result/{name}"].data, 1e-4, 1e-5, err_msg=name)
