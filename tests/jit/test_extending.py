"""Ops and kernels from outside miniflow: in files, in notebook cells and in plugins."""

import ctypes
import itertools
import linecache
import os
import pickle
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, blocks

import miniflow as mf
from miniflow import jit
from miniflow import layers as L

PLUGIN = ROOT / "examples/plugin"
cell_numbers = itertools.count()


@pytest.fixture
def notebook(monkeypatch):
    """Runs cells as IPython does: in one namespace, each under a new file name that only linecache knows."""
    names = {"__name__": "notebook", "mf": mf, "jit": jit, "np": np}

    def run(source):
        file = f"<cell {next(cell_numbers)}>"
        monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(True), file))
        exec(compile(source, file, "exec"), names)
        return names

    yield run
    for op in [op for op in mf.registry.ops.values() if op.infer.__module__ == "notebook"]:
        mf.registry.remove_op(op.type)


OP = """
@mf.op(no_grad=True)
def times(x: mf.Variable, factor: float = 1.0) -> mf.Variable:
    return x.like()
"""
PLAIN = """
@mf.kernel(times, "cpu", "float32")
def {name}(ctx):
    ctx.output("Out").data[...] = {factor} * ctx.input("X").data
"""
HELPER = """
@jit.helper
def scaled(x):
    return {factor} * x
"""
JIT = """
@jit.per_element
def body(x):
    return scaled(x) + {bias}

@jit.kernel(times)
def kernel(ctx):
    body(ctx.input("X"), out=ctx.output("Out"))
"""


def times(notebook):
    return float(mf.evaluate(notebook("")["times"], [1.0]))


def test_a_cell_may_run_twice(notebook):
    for factor in 2, 2, 3:
        notebook(OP + PLAIN.format(name="kernel", factor=factor))
        assert times(notebook) == factor


def test_a_cell_with_only_a_kernel_may_run_twice(notebook):
    with mf.Program() as program:
        out = notebook(OP)["times"](mf.data("x", [1]))
    executor = mf.Executor()
    for factor in 2, 2, 3:
        notebook("\n" * factor + PLAIN.format(name="kernel", factor=factor))
        assert float(executor.run(program, {"x": [1]}, [out])[0]) == factor


def test_another_function_cannot_take_a_key(notebook):
    notebook(OP + PLAIN.format(name="kernel", factor=2))
    with pytest.raises(mf.MiniflowError, match="replace=True"):
        notebook(PLAIN.format(name="other", factor=3))
    with pytest.raises(mf.MiniflowError, match="replace=True"):
        notebook(OP + PLAIN.format(name="_", factor=2) + PLAIN.format(name="_", factor=3))
    assert times(notebook) == 2


def test_a_built_in_op_cannot_be_defined_again(notebook):
    with pytest.raises(mf.MiniflowError, match="already defined in miniflow"):
        notebook(OP.replace("times", "mean"))


def test_an_op_may_have_the_name_of_a_newer_built_in_one(notebook, tmp_path):
    source = (OP + PLAIN.format(name="kernel", factor=2)).replace("(times,", '("times",')
    own = notebook(source.replace("times", "abs"))["abs"]
    with mf.Program() as program:
        x = mf.data("x", [-1])
        outputs = [own(x), mf.append_op("abs", {"X": x})["Out"], L.abs(x), abs(x)]
    mf.save(tmp_path / "both", program, mf.Scope())
    for copy in program, mf.load(tmp_path / "both")[0], pickle.loads(pickle.dumps(program)):
        results = mf.Executor().run(copy, {"x": [-3.0]}, [output.name for output in outputs])
        assert [result.data.item() for result in results] == [-6, -6, 3, 3]

    mf.registry.remove_op("abs")
    assert float(mf.evaluate(L.abs, [-3.0])) == 3
    with pytest.raises(mf.MiniflowError, match="'abs' is not registered"):
        mf.load(tmp_path / "both")


def test_an_edited_body_or_helper_never_runs_stale_code(notebook):
    notebook(OP + HELPER.format(factor=2) + JIT.format(bias=10))
    assert times(notebook) == 12
    notebook(JIT.format(bias=20))
    assert times(notebook) == 22
    notebook(HELPER.format(factor=3))
    assert times(notebook) == 23


def test_an_executor_that_has_run_sees_an_edited_helper(notebook):
    with mf.Program() as program:
        out = notebook(OP + HELPER.format(factor=2) + JIT.format(bias=10))["times"](mf.data("x", [1]))
    executor = mf.Executor()
    for factor in 2, 3:
        notebook(HELPER.format(factor=factor))
        assert float(executor.run(program, {"x": [1]}, [out])[0]) == 10 + factor


def test_a_plain_kernel_that_launches_a_body_is_told_what_to_use(notebook):
    notebook(
        OP
        + HELPER.format(factor=2)
        + JIT.format(bias=0).replace("jit.kernel(times", "mf.kernel(times, 'cpu', 'float32'")
    )
    with pytest.raises(mf.MiniflowError, match=r"@jit\.kernel"):
        times(notebook)


def test_a_missing_kernel_lists_the_keys(notebook):
    op = notebook(OP + PLAIN.format(name="kernel", factor=2))["times"]
    with pytest.raises(
        mf.MiniflowError, match=r"'float64'\); there are kernels for: \('times', 'cpu', 'float32'\)"
    ):
        mf.evaluate(op, np.ones(1))


def test_an_exception_in_a_kernel_names_the_op_and_the_line(notebook):
    op = notebook(OP + PLAIN.format(name="kernel", factor="1 / 0"))["times"]
    with mf.Program() as program:
        out, line = op(mf.data("x", [1])), sys._getframe().f_lineno
    with pytest.raises(mf.MiniflowError, match=rf"^times \(built at .*test_extending.py:{line}\)") as caught:
        mf.Executor().run(program, {"x": [1]}, [out])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("build", "near"),
    [
        (lambda x: mf.append_op("scael", {"X": x}), "scale"),
        (lambda x: mf.append_op("mv", {"X": x, "Vect": x}), "Vec"),
        (lambda x: mf.append_op("scale", {"X": x}, {"bais": 1}), "bias"),
        (lambda x: L.scale(x, bais=1), "bias"),
        (lambda x: mf.kernel("cos_simm_grad", "cpu", "float32")(print), "cos_sim"),
    ],
)
def test_a_misspelt_name_suggests_the_near_one(build, near):
    with mf.Program(), pytest.raises(mf.MiniflowError, match=f"did you mean '{near}'"):
        build(mf.data("x", [1]))


def test_the_guides_ops_pass_on_cuda(notebook, cuda, monkeypatch):
    """Their checks take in CUDA wherever it can run."""
    cupy = sys.modules["cupy"]
    if cupy.__name__ != "cupy":
        monkeypatch.setitem(vars(cupy), "RawKernel", emulated_raw_kernel)
    for page in "add-an-op.md", "fast-kernels.md":
        names = [notebook(block) for block in blocks(ROOT / "docs" / page)][-1]
    mf.testing.check_op(names["twice"], [np.linspace(0, 1, 300)], lambda x: 2 * x, device=cuda)


def emulated_raw_kernel(source, name):
    from emulator import cupy, driver, machine

    module = cupy.Module()
    as_generated = "__shared__ char spare;" + source.replace(" void ", " void __launch_bounds__(256) ")
    module.load(machine.compile_kernels(as_generated))

    def launch(grid, block, arguments):
        words = [ctypes.c_int64(a.data.ptr if isinstance(a, cupy.ndarray) else a) for a in arguments]
        pointers = (ctypes.c_void_p * len(words))(*map(ctypes.addressof, words))
        sizes = (*grid, 1, 1, *block, 1, 1)
        driver.checked(
            "cuLaunchKernel", module.get_function(name).ptr, *sizes, 0, 0, ctypes.addressof(pointers), 0
        )

    return launch


def with_plugins(folder, entry_points, script):
    """The result of a script in a process that finds these entry points, as pip would record them."""
    record = folder / "some_plugin-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: some-plugin\nVersion: 1\n")
    lines = [f"{name} = {target}" for name, target in entry_points.items()]
    (record / "entry_points.txt").write_text("\n".join(["[miniflow.plugins]", *lines]))
    path = os.pathsep.join(map(str, [folder, PLUGIN, Path(mf.__file__).parent.parent]))
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_example_plugin(tmp_path):
    entry_points = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]["entry-points"]
    script = """
import sys, miniflow as mf
assert "miniflow_example_plugin" not in sys.modules
mf.testing.check_op("sequence_center")
print(("sequence_center", "cuda", "float32") in mf.registry.keys())
"""
    done = with_plugins(tmp_path, entry_points["miniflow.plugins"], script)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_broken_plugin_is_left_out_with_a_warning(tmp_path):
    (tmp_path / "broken.py").write_text(f"import miniflow as mf\n{OP}\nraise RuntimeError('no licence')")
    (tmp_path / "variant.py").write_text("""
import miniflow as mf

def register():
    mf.kernel("mean", "cpu", "float32", replace=True)(lambda ctx: ctx.output("Out").data.fill(7))
""")
    script = (
        "import miniflow as mf; print(float(mf.evaluate(mf.layers.mean, [1.0])), 'times' in mf.registry.ops)"
    )
    done = with_plugins(tmp_path, {"broken": "broken", "variant": "variant:register"}, script)
    assert done.stdout == "7.0 False\n"
    assert "plugin 'broken' is left out: RuntimeError: no licence" in done.stderr
