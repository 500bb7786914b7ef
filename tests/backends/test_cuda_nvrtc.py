"""Every registered CUDA kernel compiles with NVRTC, which needs no GPU.

By default each is built for its first sample, and float64 for every fourth op.
MINIFLOW_TEST_FULL=1 builds them all.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import training_steps
from kernel_resources import resources, sources_of
from support import FULL, ranker

import miniflow as mf
from miniflow.backends import cache
from miniflow.backends.cuda import commands, emit, nvrtc
from miniflow.testing.references import known
from miniflow.testing.sampling import Case
from miniflow.testing.trial import Trial

pytestmark = pytest.mark.cuda_emulated

TARGETS = ("sm_80", "sm_90") if FULL else ("sm_90",)
# Their float32 kernels convert to float64, sum in it, or call CUDA's sine, which reduces huge angles in it.
WITH_DOUBLES = {"cast", "squared_l2_norm", "cumsum", "beam_search", "sin", "cos", "normal_like"}
BUILT_IN = sorted(type for type, op in mf.registry.ops.items() if op.infer.__module__.startswith("miniflow."))


@pytest.fixture(scope="module")
def real():
    """CuPy's own NVRTC, found before the emulator takes CuPy's place."""
    real = pytest.importorskip("cupy").cuda.nvrtc
    try:
        real.getVersion()
    except (RuntimeError, ImportError) as error:
        pytest.skip(f"CuPy finds no NVRTC: {error}")
    return real


@pytest.fixture(scope="module")
def ptx_of(real):
    """Compiles sources to machine code for each target, and gives the PTX of each on the way."""
    version = str(real.getVersion())
    keeping_ptx = SimpleNamespace(**vars(real) | {"getCUBIN": lambda p: real.getCUBIN(p) and real.getPTX(p)})

    def compile_all(sources):
        unit = "".join(re.sub(r"\b(body|part\d+)\(", rf"\1_{i}(", text) for i, text in enumerate(sources))

        def build(target):
            key = cache.key("ptx", version, target, nvrtc.PRELUDE, unit)
            return cache.fetch(key, lambda: nvrtc.build(keeping_ptx, unit, target)).decode()

        with ThreadPoolExecutor() as pool:
            return list(pool.map(build, TARGETS))

    return compile_all


@pytest.fixture
def sources(emulated, monkeypatch):
    """Collects the C++ of the plans that a test makes, and compiles none of it for the emulator."""
    found, source = [], emit.source
    monkeypatch.setattr(emit, "source", lambda kernel: found.append(source(kernel)) or found[-1])
    monkeypatch.setattr(commands, "load", lambda *_: None)
    return found


def plan(program, fetches, library="plain"):
    mf.Executor("cuda", library=library).explain(program, fetches, "code")


def plan_both_ways(op, case, library, sources):
    count = len(sources)
    trial = Trial(op, case, mf.backends.find("cuda"), library)
    del sources[count:]  # its own plan tests every index
    fetches = [*trial.outputs.values()]
    with trial.program:
        if trial.wrt:
            fetches += mf.gradients(
                [trial.outputs[s] for s in trial.targets], [*map(trial.feeds.get, trial.wrt)]
            )
    plan(trial.program, fetches, library)


compiled = set()


@pytest.mark.parametrize("type", BUILT_IN)
def test_op_compiles(type, ptx_of, sources):
    op, single = mf.registry.op(type), []
    for key in (key for key in mf.registry.keys_of(type) if key[1] == "cuda"):
        samples = [sample for sample in known(op)[0] if key[2] in sample.dtypes]
        assert samples, key
        if key[2] == "float64" and not FULL and BUILT_IN.index(type) % 4:
            continue
        for sample in samples if FULL else samples[:1]:
            case, count = Case.of(op, sample).cast(op, key[2]), len(sources)
            for library in mf.registry.libraries(key):
                plan_both_ways(op, case, library, sources)
            if key[2] == "float32" and type not in WITH_DOUBLES:
                single += sources[count:]
    unit = [source for source in dict.fromkeys(sources) if source not in compiled]
    compiled.update(unit)
    for ptx in ptx_of(unit) if unit else ():
        entries = dict(re.findall(r"\.entry (\w+)(.*?)\n}\n\s*(?=\.visible|//|\0|\Z)", ptx, re.DOTALL))
        for i, source in enumerate(unit):
            code = entries[f"body_{i}"]
            assert not re.search(r"\b(atom|red)\.\S*f(32|64)", code), source
            assert source not in single or ".f64" not in code, source


def test_ranker_compiles_to_vectors_in_registers(ptx_of, sources):
    program, loss = ranker(128)
    plan(program, [loss])
    for ptx in ptx_of([*dict.fromkeys(sources)]):
        assert "ld.global.nc.v4.f32" in ptx and "st.global.v4.f32" in ptx
        assert "__local_depot" not in ptx


STEPS = {
    "scanned lstm": partial(training_steps.lstm, scanned=True),
    "lstm": training_steps.lstm,
    "ranker": training_steps.ranker,
    "transformer": training_steps.transformer,
}


@pytest.mark.parametrize("model", [*STEPS] if FULL else [*STEPS][:2])
def test_no_kernel_of_a_training_step_spills(model, real, emulated):
    program, loss, _ = STEPS[model]()
    used = resources(real, sources_of(program, [loss]))
    assert used and not any(kernel.spilled or kernel.stack for kernel in used), used


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_attention_keeps_its_scratch_in_shared_memory(dtype, real, emulated, monkeypatch):
    routines, make = [], emit.Emitter
    monkeypatch.setattr(emit, "Emitter", lambda routine: routines.append(routine) or make(routine))
    with mf.Program() as program:
        inputs = [mf.data(name, [-1, 256], dtype, 1) for name in "qkv"]
        out = mf.layers.sequence_attention(*inputs, 2, causal=True)
        fetches = [out, *mf.gradients([out], inputs)]
    sources = sources_of(program, fetches)
    homes = [home for routine in routines for home in routine.homes.values()]
    assert len(homes) >= 10 and set(homes) == {"shared"}
    if FULL:
        used = resources(real, sources)
        assert all(kernel.shared <= 48 * 1024 and not kernel.stack for kernel in used), used
