"""The proof that a `lanes` loop is free of collisions: sound, and strong enough for built-in kernels."""

import itertools
import random

import pytest

import miniflow as mf
from miniflow import backends, jit
from miniflow.compiler import launches
from miniflow.compiler.declare import declare
from miniflow.jit import tree
from miniflow.jit.body import NumberType, ViewType, translate
from miniflow.testing import references, trial
from miniflow.testing.sampling import Case

TEMPLATE = """
def body(out, n, m):
    moving = m
    before = moving
    moving += {step}
    for i in lanes({bounds}):
        own = i % 2
        if i > 2:
            own = 3
        for t in range(2):
            out[{written}] = out[{read}]
"""
BOUNDS = ["n", "1, n", "m, n", "m, m + n", "2 * n", "n + 1", "n * m", "4", "2, 5", "2", "before", "moving"]
TERMS = ["1", "2", "3", "4", "8", "n", "m", "t", "own", "before", "moving", "2 * n", "4 * t", "2 * own"]
TERMS += ["t * n", "own * n", "n * m", "i // 2", "i * t", "i * n", "(n - m)", "(n + 1) * t"]


def index(rng, step):
    return " + ".join([f"{step} * i", *rng.sample(TERMS, rng.choice([0, 1, 1, 2]))])


def collides(function):
    """Whether, for some small sizes, an iteration touches an element that another writes."""

    class Recorder:
        def __getitem__(self, at):
            touched.setdefault(at, set()).add(current[0])

        def __setitem__(self, at, _):
            self[at]
            written.add(at)

    def lanes(*bounds):
        for current[0] in range(*bounds):
            yield current[0]

    function.__globals__["lanes"], current = lanes, [0]
    for sizes in itertools.product(range(6), range(4)):
        touched, written = {}, set()
        function(Recorder(), *sizes)
        if any(len(touched[at]) > 1 for at in written):
            return True
    return False


def is_serial(body):
    return any(isinstance(s, tree.Lanes) and s.serial for s in tree.walk(body.block))


@pytest.mark.parametrize("axes", [1, 2])
def test_no_loop_that_collides_is_proved_safe(axes, tmp_path):
    rng, verdicts = random.Random(axes), []
    for number in range(400):
        steps = [rng.choice([1, 1, 1, 2, 3, -1, -2]), rng.choice([0, 0, 1])][:axes]
        rng.shuffle(steps)
        written = ", ".join(index(rng, step) for step in steps)
        other = ", ".join(index(rng, step if rng.random() < 0.9 else 2) for step in steps)
        source = TEMPLATE.format(
            step=rng.randint(1, 2),
            bounds=rng.choice(BOUNDS),
            written=written,
            read=rng.choice([written, other, other]),
        )
        (path := tmp_path / f"body{number}.py").write_text(source)
        exec(
            compile(source, str(path), "exec"), names := {"lanes": jit.lanes, "__name__": f"{axes}.{number}"}
        )
        types = (
            ViewType(jit.InOut, "float32", rng.choice([None, 1000]), axes == 1),
            *[NumberType("int64")] * 2,
        )
        verdicts.append(is_serial(translate(jit.helper(names["body"]), types)))
        assert verdicts[-1] or not collides(names["body"]), source
    assert 80 < sum(verdicts) < 320


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("emulated", marks=pytest.mark.cuda_emulated)], indirect=True
)
def test_built_in_kernels_keep_their_lanes(device, monkeypatch):
    bodies, backend = [], backends.find(device)

    def translating(*args, **kwargs):
        bodies.append(translate(*args, **kwargs))
        return bodies[-1]

    monkeypatch.setattr(launches, "translate", translating)
    monkeypatch.setattr(
        trial, "GuardedPlan", lambda p, fetches, *_: declare(p, [*fetches.values()], backend.device)
    )
    for op in [op for op in mf.registry.ops.values() if op.built_in]:
        dtypes = [dtype for type, kind, dtype in mf.registry.keys() if (type, kind) == (op.type, device)]  # noqa: SIM118
        dtype = "float32" if "float32" in dtypes else dtypes[0]
        for sample in (sample for sample in references.known(op)[0] if dtype in sample.dtypes):
            _ = trial.Trial(op, Case.of(op, sample).cast(op, dtype), backend, "plain").backward
    assert len({body.name for body in bodies}) > 100
    assert not {body.name for body in bodies if is_serial(body)}
