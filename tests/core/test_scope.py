"""What a scope takes, keeps and waits for."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ragged

import miniflow as mf
from miniflow.core.device import Device
from miniflow.core.initializer import Constant, Normal, Uniform, Xavier


def test_a_lod_is_refused():
    scope, sequences = mf.Scope(), ragged([[1], [], [2, 3]])
    with pytest.raises(mf.MiniflowError, match=r"'d'.*has a LoD"):
        scope["d"] = sequences
    assert not scope
    with mf.Program(), pytest.raises(mf.MiniflowError, match=r"'d'.*has a LoD"):
        mf.parameter("d", [3], init=sequences)


def test_a_parameter_is_renamed_only_before_it_has_a_value(tmp_path):
    with mf.Program() as program:
        weight = mf.parameter(None, [], init=0)
        mf.optimizer.Momentum(1, 0.5).minimize(weight)
    executor = mf.Executor()
    executor.run(program, {}, [weight.named("w")])
    mf.save(tmp_path / "model", program, executor.scope)
    for trained in weight, program.clone().var("w"), mf.load(tmp_path / "model")[0].var("w"):
        with pytest.raises(mf.MiniflowError, match="has a value under that name"):
            trained.named("other")
    executor.run(program)
    assert float(executor.scope["w"]) == -2.5


SHAPE = 4099, 1024
LIMIT = np.sqrt(6 / sum(SHAPE))


@pytest.mark.parametrize(
    ("init", "draw"),
    [
        (Normal(1, 2), lambda rng: rng.normal(1, 2, SHAPE)),
        (Uniform(), lambda rng: rng.uniform(-1, 1, SHAPE)),
        (Xavier(), lambda rng: rng.uniform(-LIMIT, LIMIT, SHAPE)),
        (Constant(0.5), lambda rng: np.full(SHAPE, 0.5)),
    ],
)
def test_a_large_table_is_initialised_in_its_own_memory(init, draw):
    with mf.Program(seed=7) as program:
        row = mf.layers.lookup_table(mf.parameter("table", SHAPE, init=init), mf.data("id", [1], "int64"))
    mf.Executor().run(program, {"id": [0]}, [row])  # compiles
    executor = mf.Executor()
    tracemalloc.start()
    try:
        executor.run(program, {"id": [0]}, [row])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    table = executor.scope["table"].data
    assert peak < 1.15 * table.nbytes
    assert_array_equal(table, draw(np.random.default_rng([7, 0])).astype("float32"))


def test_every_use_from_outside_a_run_waits_for_the_device(tmp_path):
    class Slow(Device):
        waits = 0

        def synchronize(self):
            self.waits += 1

    with mf.Program() as program:
        weight = mf.parameter("w", [2])
    for use in [
        lambda scope: scope["w"],
        lambda scope: scope.update(w=[1, 2]),
        lambda scope: scope.__delitem__("w"),
        lambda scope: mf.save(tmp_path / "model", program, scope),
        lambda scope: mf.save(tmp_path / "model", mf.Program(), scope),
        lambda scope: mf.Executor(scope=scope).run(program, {}, [weight]),
        pickle.dumps,
    ]:
        scope, device = mf.Scope(), Slow()
        for _ in range(2):
            scope.bind(program, [weight], device)
        assert not device.waits
        use(scope)
        assert device.waits
