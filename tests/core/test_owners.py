"""Moments belong to an optimizer's kind and betas, and a counter to its schedule."""

import pytest
from checkpoints import rewrite
from resumable import losses, script
from support import ROOT

import miniflow as mf
from miniflow import optimizer as O

LINEAR = O.linear_decay(1, 100)


def build(*optimizers, trained=("ab",), names="ab"):
    """Every gradient is 1. Each optimizer trains the parameters in its entry of `trained`."""
    with mf.Program() as program:
        first, second = (mf.parameter(name, [], "float64", init=0) for name in names)
        for index, optimizer in enumerate(optimizers):
            optimizer.minimize(first + second, list(trained[index % len(trained)]))
            (1 * optimizer.rate).named(f"rate{index}")
    return program


def train(scope, program, steps=1):
    """The last step's rates."""
    executor, rates = mf.Executor(scope=scope), [name for name in ("rate0", "rate1") if program.find(name)]
    return [[round(float(rate), 9) for rate in executor.run(program, {}, rates)] for _ in range(steps)][-1]


@pytest.fixture(params=["in one process", "through a file"])
def then(request, tmp_path):
    """Trains a program. Returns the scope to go on with."""

    def then(scope, program, steps=1):
        train(scope, program, steps)
        if request.param == "in one process":
            return scope
        mf.save(tmp_path / "model", program, scope)
        return mf.load(tmp_path / "model")[1]

    return then


def test_another_schedule_starts_at_step_0(then):
    scope = then(mf.Scope(), build(O.Adam(O.cosine_decay(0.01, 100))), 100)
    assert train(scope, build(O.SGD(O.linear_decay(0.1, 50)))) == [0.1]
    assert float(scope["a@step"]) == 1


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        (O.linear_decay(1, 100), 0.5),
        (O.linear_decay(1, 200), 1),
        (O.linear_decay(2, 100), 2),
        (lambda step: 0.0 + 1 * mf.layers.clip(1 - step / 100, min=0), 0.5),
    ],
)
def test_a_schedule_is_known_by_its_ops_whatever_the_optimizer(then, schedule, rate):
    scope = then(mf.Scope(), build(O.SGD(LINEAR)), 50)
    assert train(scope, build(O.Adam(schedule, clip_norm=1))) == [rate]


@pytest.mark.parametrize(
    ("optimizer", "steps"),
    [
        (O.Adam(0.5), 4),
        (O.Adam(LINEAR, epsilon=0.1, clip_norm=9, weight_decay=0.1, lazy=True), 4),
        (O.Adam(beta1=0.8), 1),
        (O.Adam(beta2=0.9), 1),
        (O.AdamW(), 1),
    ],
)
def test_adams_moments_go_with_its_kind_and_betas(then, optimizer, steps):
    scope = then(then(mf.Scope(), build(O.Adam()), 3), build(optimizer))
    assert float(scope["a@beta1_pow"]) == pytest.approx(optimizer.beta1 ** (steps + 1))
    assert float(scope["a@moment1"]) == pytest.approx(1 - optimizer.beta1**steps, rel=1e-3)


@pytest.mark.parametrize(
    ("optimizer", "velocity"), [(O.Momentum(2, 0.5, True), 1.5), (O.Momentum(1, 0.9), 1)]
)
def test_a_velocity_goes_with_its_momentum(then, optimizer, velocity):
    scope = then(then(mf.Scope(), build(O.Momentum(1, 0.5))), build(optimizer))
    assert float(scope["a@velocity"]) == velocity


def test_displaced_state_resumes_when_its_owner_returns(then):
    scope = mf.Scope()
    for _ in range(2):
        scope = then(scope, build(O.Momentum(LINEAR, 0.5)), 2)
        scope = then(scope, build(O.Momentum(O.linear_decay(1, 10), 0.25)), 1)
        scope = then(scope, build(O.SGD(1)))
    assert (float(scope["a@step"]), float(scope["a@velocity"])) == (2, 1.25)
    assert train(scope, build(O.Momentum(LINEAR, 0.5))) == [0.96]
    assert float(scope["a@velocity"]) == 2 - 0.5**4


def test_two_programs_take_turns_on_one_executor(device):
    executor, programs = mf.Executor(device), [build(O.Momentum(LINEAR, 0.5)), build(O.Momentum(1, 0.25))]
    seen = []
    for program in programs * 3:
        executor.run(program)
        executor.run(programs[0].clone(for_test=True), {}, ["a"])
        seen.append(float(executor.scope["a@velocity"]))
    assert seen == [1, 1, 1.5, 1.25, 1.75, 1.3125]


def test_freezing_and_thawing_keep_the_step(then):
    scope = then(mf.Scope(), build(O.Adam(LINEAR)), 50)
    for step, trained in enumerate(["b", "a", "ab", "ba"], 50):
        program = build(O.Adam(LINEAR), trained=[trained])
        scope = then(scope, program)
        assert [name for name in scope if "@step" in name] == [f"{trained[0]}@step"]
        assert float(scope[f"{trained[0]}@step"]) == step + 1
    assert train(scope, program) == [0.46]


def test_groups_of_parameters_split_and_join(then):
    scope = then(mf.Scope(), build(O.SGD(LINEAR)), 10)
    scope = then(scope, build(O.SGD(LINEAR), O.SGD(LINEAR), trained="ab"), 10)
    assert [float(scope[name]) for name in ("a@step", "b@step")] == [20, 20]
    scope = then(scope, build(O.SGD(LINEAR)), 10)
    assert train(scope, build(O.SGD(LINEAR), trained="b")) == [0.7]


@pytest.mark.parametrize("names", ["ab", "cb"])
def test_one_schedule_on_other_parameters_counts_apart(then, names):
    scope = then(mf.Scope(), build(O.SGD(LINEAR), trained="b"), 10)
    assert train(scope, build(O.SGD(LINEAR), trained=names[0], names=names)) == [1]
    assert train(scope, build(O.SGD(LINEAR), trained="b")) == [0.9]


def test_a_second_optimizer_keeps_its_state_when_it_becomes_the_first(then):
    first, second = O.Momentum(LINEAR, 0.5), O.Momentum(O.linear_decay(1, 10), 0.25)
    scope = then(mf.Scope(), build(first, second), 2)
    assert [float(scope[name]) for name in ("a@velocity", "a@velocity_1")] == [1.5, 1.25]
    scope = then(scope, build(second))
    assert train(scope, build(second, first)) == [0.7, 0.98]
    assert [float(scope[name]) for name in ("a@velocity", "a@velocity_1")] == [1.328125, 1.75]


def test_two_equal_optimizers_both_come_back(then):
    scope = then(mf.Scope(), build(O.SGD(LINEAR), O.SGD(LINEAR)), 2)
    scope = then(then(scope, build(O.SGD(LINEAR))), build(O.SGD(O.linear_decay(1, 10))))
    assert train(scope, build(O.SGD(LINEAR), O.SGD(LINEAR))) == [0.97, 0.98]


def test_a_counter_can_be_set_and_deleted():
    scope, program = mf.Scope(), build(O.SGD(LINEAR))
    scope["a@step"] = 30
    assert train(scope, program) == [0.7]
    del scope["a@step"]
    assert train(scope, program) == [1]


def test_a_test_clones_file_keeps_the_owners(tmp_path):
    scope, program = mf.Scope(), build(O.SGD(LINEAR))
    train(scope, program, 50)
    mf.save(path := tmp_path / "model", program.clone(for_test=True), scope)
    assert train(mf.load(path)[1], build(O.SGD(O.linear_decay(1, 10)))) == [1]
    rewrite(path, lambda record, _: record["owners"]["state"]["a@step"].update(kind="other"))
    with pytest.raises(mf.MiniflowError, match="owners_checksum"):
        mf.load(path)


def test_the_state_in_version_1_has_owners():
    _, scope = mf.load(ROOT / "tests/saved/unnamed1.safetensors")
    program, optimizer = script(train=False), O.Adam(O.linear_decay(0.01, 10), beta1=0.5)
    optimizer.minimize(program.var("loss"))
    losses(program, scope, 1)
    table = program.parameters[0].name
    assert float(scope[f"{table}@step"]) == 4
    powers = [float(scope[f"{name}@beta1_pow"]) for name in (table, "out.w")]
    assert powers == [0.5**5, 0.5**2]  # the saved second optimizer trained only the first two parameters
