"""Random losses from all ops: on two ranks, each gives one process's gradient or is refused.

A loss starts from one op's sample, or from a batch of sentences, and goes on through random ops.
By default a third of the losses are checked; MINIFLOW_TEST_FULL=1 checks those of every op.
"""

import contextlib
import random
import re

import numpy as np
import pytest
from fuzzing import FUZZ, tally
from mpi_jobs import succeeds
from support import FULL

import miniflow as mf
from miniflow import distributed
from miniflow import layers as L
from miniflow.testing.references import known
from miniflow.testing.sampling import Case

BUILT_IN = [op for op in mf.registry.ops.values() if op.built_in]
OPS = {op.type: op for op in BUILT_IN if "Seed" not in op.slots or op.slots["Seed"].optional}
del OPS["if_training"]  # one process's answer comes from a program for inference
CASES = {type: [Case.of(op, sample) for sample in known(op)[0]] for type, op in OPS.items()}
# Updates seldom fit a random value, and most collectives are refused or meant to differ from one process.
ONLY_FIRST = {type for type, op in OPS.items() if op.infer.__module__.endswith(("optimizers", "collective"))}
# Ops with an axis or a size to choose come up more often.
LATER = sorted(OPS.keys() - ONLY_FIRST) + 4 * [
    *("all_gather", "concat", "gather", "layer_norm", "matmul", "reduce_mean", "reduce_sum", "reshape"),
    *("sequence_pad", "sequence_pool", "softmax", "transpose", "elementwise_sub", "gradient"),
]
ATTRIBUTES = {
    **{name: [0, 1, -1] for name in ("axis", "begin_norm_axis")},
    **{name: [False, True] for name in ("keep_dim", "normalize", "trans_x", "trans_y")},
    "dim": [None, 0, 1, -1],
    "perm": [[1, 0], [1, 0, 2], [0, 2, 1]],
    "shape": [[-1], [-1, 1], [-1, 2], [-1, 3], [0, -1], [2, -1], [0, 1, -1]],
    "padded_length": [-1],
}
ENDINGS = [L.mean, L.reduce_sum, lambda y: L.sqrt(L.mean(y * y)), lambda y: y if -1 in y.shape else L.mean(y)]


def joined(tensors):
    levels = zip(*(tensor.lod for tensor in tensors), strict=True)
    lengths = [np.concatenate([*map(np.diff, level)]) for level in levels]
    return mf.LoDTensor.from_lengths(np.concatenate([tensor.data for tensor in tensors]), lengths)


class Loss:
    """A random program, with each rank's shard of each feed. Equal seeds build equal ones."""

    def __init__(self, seed, first):
        self.random, self.shards, self.values = random.Random(seed), {}, []
        self.executor = mf.Executor(fuse=False)  # so that the programs share their compiled kernels
        self.rng = np.random.default_rng(self.random.getrandbits(32))
        self.sizes = self.random.choice([(1, 2), (2, 1), (1, 1), (3, 2), (2, 0), (0, 2)])
        with mf.Program(seed=0) as self.program:
            self.start(first)
            more = self.random.randint(0, first != "per_rank") if first else self.random.randint(1, 5)
            for _ in range(more):
                self.go_on()
            result = L.tanh(L.cast(self.values[-1], "float64") * self.weight() + self.weight())
            self.loss = self.random.choice(ENDINGS)(result)
        # Most ops' gradients have nothing to do with ranks, and take long to compile.
        weights = [parameter for parameter in self.program.parameters if parameter.trainable]
        self.trained = weights[0 if self.random.random() < (0.1 if first else 0.5) else -2 :]
        self.types = [operation.type for operation in self.program.needed([self.loss])[0]]

    def weight(self, value=None):
        value = np.asarray(self.rng.uniform(0.3, 1) if value is None else value)
        name = f"w{len(self.program.parameters)}"
        self.executor.scope[name] = value.copy()
        return L.reshape(mf.parameter(name, value.shape, value.dtype), value.shape)  # no op can update this

    def feed(self, shards):
        self.shards[name := f"x{len(self.shards)}"] = shards = [*map(mf.LoDTensor, shards)]
        x = mf.data(name, [-1, *shards[0].shape[1:]], shards[0].dtype, len(shards[0].lod))
        return x * self.weight() if x.dtype == "float64" else x

    def input(self, case, tensor):
        """A sample's tensor as a parameter, or as a batch of copies of it whose floats differ."""
        floats = tensor.dtype.kind == "f"
        data = tensor.data.astype("float64") if floats else tensor.data
        if not tensor.lod and (not data.ndim or case.is_batch(tensor) == (self.random.random() < 0.1)):
            return self.weight(data)

        def copy():
            return mf.LoDTensor(data * self.rng.uniform(0.5, 1, data.shape) if floats else data, tensor.lod)

        return self.feed([joined([copy().take([]), *(copy() for _ in range(size))]) for size in self.sizes])

    def start(self, type):
        if type in (None, "row_offset"):
            lengths = [self.rng.integers(0, 5, size) for size in self.sizes]
            words = [mf.LoDTensor.from_lengths(self.rng.normal(size=(n.sum(), 3)), [n]) for n in lengths]
            self.values = [
                self.feed([self.rng.integers(0, 3, (size, 1)) for size in self.sizes]),
                self.weight(self.rng.normal(size=(3, 3))),
                self.weight(self.rng.normal(size=3)),
                self.weight(),
                self.feed(lengths),
                rows := self.feed([self.rng.normal(size=(size, 3)) for size in self.sizes]),
                self.feed(words),
            ]
            if type:
                self.shards["position"] = [mf.LoDTensor(np.arange(size)) for size in self.sizes]
                ids = mf.data("position", [-1], "int64") + distributed.row_offset(rows)
                self.values.append(L.gather(distributed.all_gather(rows), ids))
            return
        case = self.random.choice(CASES[type])
        self.append(type, case, case.mapped(lambda tensor: self.input(case, tensor)).inputs, 0.3)

    def append(self, type, case, inputs, change):
        attrs = dict(case.attrs)
        for name in sorted(ATTRIBUTES.keys() & OPS[type].attributes.keys()):
            if self.random.random() < change:
                attrs[name] = self.random.choice(ATTRIBUTES[name])
        outputs = mf.append_op(type, inputs, attrs)
        slots = OPS[type].outputs or outputs  # a scan's step decides them
        results = self.random.sample([outputs[slot] for slot in slots], len(slots))
        self.values += [*Case(inputs, {}).tensors, *results]

    def go_on(self):
        """Add the first random op that accepts the last value."""
        last = self.values[-1]
        stacked = any(operation.type == "concat" for operation in self.program.needed([last])[0])
        while last is self.values[-1]:
            type = self.random.choice(LATER)
            try:
                if type == "gradient":
                    target = self.random.choice(ENDINGS)(last)
                    (gradient,) = mf.gradients([target], [self.random.choice(self.values)])
                    self.values.append(L.stop_gradient(gradient))
                elif type != "all_gather" or not stacked:  # rank order would not be one process's order
                    case = self.random.choice(CASES[type])
                    inputs = case.mapped(lambda _: self.random.choice(self.values)).inputs
                    for slot in self.random.sample(sorted(inputs), min(1, len(inputs))):
                        inputs[slot] = (last, *inputs[slot][1:2]) if OPS[type].slots[slot].is_list else last
                    self.append(type, case, inputs, 0.8)
            except mf.MiniflowError:
                continue

    def in_one_process(self, answered):
        """The loss, and its gradients if they will be compared. A pruned program knows no other ranks."""
        pairs = mf.append_backward(self.loss, self.trained) if answered else []
        program = self.program.prune(fetches := [self.loss, *(gradient for _, gradient in pairs)])
        # A shard alone raises if paired inputs are equally long only in total.
        for rank in np.flatnonzero(self.sizes) if answered else ():
            self.run(program, shard := {x.name: self.shards[x.name][rank] for x in program.feeds}, fetches)
            self.check_cosines_are_paired(program, shard)
        feed = {name: joined(shards) for name, shards in self.shards.items()}
        feed["position"] = np.arange(sum(self.sizes))
        return self.run(program, {x.name: feed[x.name] for x in program.feeds}, fetches)

    def check_cosines_are_paired(self, program, shard):
        """`cos_sim` alone would not raise, since a shard's only row of Y serves all its rows of X."""
        for operation in program.operations:
            if operation.type == "cos_sim" and operation.inputs["Y"].shape[0] == -1:
                x, y = self.executor.run(program, shard, [operation.inputs[slot].name for slot in "XY"])
                if x.shape != y.shape:
                    raise mf.MiniflowError("the shard's rows are not paired")

    def minimize(self):
        """What to fetch for the same on the ranks, or None if the loss is refused."""
        optimizer = distributed.data_parallel(mf.optimizer.SGD(0.1))
        try:
            pairs = optimizer.minimize(self.loss, self.trained)
        except mf.MiniflowError as error:
            assert "distributed.all_gather" in str(error) and "distributed.per_rank" in str(error), error
            return None
        return [optimizer.loss, *(gradient for _, gradient in pairs)]

    def run(self, program, feed, fetches):
        with np.errstate(all="ignore"):
            loss, *gradients = self.executor.run(program, feed, fetches)
        return np.concatenate([[loss.data.sum()], *(gradient.data.ravel() for gradient in gradients)])


def draw(index, first):
    """The seed of a loss that uses the op `first`, and its finite result in one process; None if refused."""
    for seed in (f"{index} {attempt}" for attempt in range(200)):
        with contextlib.suppress(mf.MiniflowError):  # sizes that do not fit, or ids out of range
            if first in (None, *(loss := Loss(seed, first)).types):
                answered = Loss(seed, first).minimize() is not None
                if not answered and first and first.startswith("c_"):  # running it would take both ranks
                    return seed, None
                if np.abs(wanted := loss.in_one_process(answered)).max() < 1e6:
                    return seed, wanted if answered else None
    raise AssertionError(f"no valid loss starts with {first}")


def job_random_losses():
    from mpi4py import MPI

    rank = distributed.rank()
    starts = [*enumerate([*OPS, *[None] * (len(OPS) // 2)] * FUZZ)][:: 1 if FULL or FUZZ > 1 else 3]
    # Each rank draws half, and so compiles half of the kernels.
    halves = MPI.COMM_WORLD.allgather([draw(*start) for start in starts[rank::2]])
    answered = 0
    for index, (_, first) in enumerate(starts):
        seed, wanted = halves[index % 2][index // 2]
        if wanted is not None:
            loss, answered = Loss(seed, first), answered + 1
            try:
                feed = {name: shards[rank] for name, shards in loss.shards.items()}
                np.testing.assert_allclose(loss.run(loss.program, feed, loss.minimize()), wanted, 1e-5, 1e-7)
            except Exception as error:
                error.add_note(f"Loss({seed!r}, {first!r}), with shards of {loss.sizes}:\n{loss.program}")
                raise
    print(f"{answered} answered, {len(starts) - answered} refused")
    assert len(starts) / 2 <= answered < len(starts)


@pytest.mark.mpi
@pytest.mark.generated
def test_a_random_loss_gives_one_process_s_gradient_or_is_refused():
    answered, refused = re.search(r"(\d+) answered, (\d+) refused", succeeds(2, job_random_losses)).groups()
    tally("answered", int(answered))
    tally("refused", int(refused))
