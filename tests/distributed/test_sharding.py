"""What `data_parallel` refuses, and how it judges users' ops. One process is enough to build a graph."""

import contextlib

import numpy as np
import pytest

import miniflow as mf
from miniflow import distributed, jit
from miniflow import layers as L

BOTH_WAYS = r"test_sharding.py:\d+.*only its own share.*distributed\.all_gather.*distributed\.per_rank"


def minimize(mix, rows=-1, rate=0.1):
    with mf.Program():
        h = L.fc(mf.data("x", [rows, 4]), 4)
        optimizer = mf.optimizer.SGD(rate(h) if callable(rate) else rate)
        distributed.DataParallel(optimizer).minimize(L.mean(mix(h)))


MIXING = {
    "softmax": lambda h: L.softmax(h, 0),
    "softmax after a transpose": lambda h: L.softmax(L.transpose(h, [1, 0])),
    "layer_norm": lambda h: L.layer_norm(h, False, False, begin_norm_axis=0),
    "maximum": L.reduce_max,
    "argmax": lambda h: h * L.cast(L.argmax(h, 0), "float32"),
    "in-batch negatives": lambda h: L.matmul(h, h, trans_y=True),
    "gather": lambda h: L.gather(h, L.argmax(h)),
    "lookup_table": lambda h: L.lookup_table(h, L.argmax(h)),
    "slice": lambda h: L.slice(h, [0], [1], [3]),
    "rows of two examples": lambda h: L.reshape(h, [-1, 8]),
    "reshape to a fixed height": lambda h: L.reshape(h, [2, -1]),
    "lod_reset": lambda h: L.sequence_pool(L.lod_reset(h, target_lod=[0, 1, 4])),
    "concat with a parameter": lambda h: L.concat([h, mf.parameter("row", [1, 4])]),
    "rows in two orders": lambda h: L.concat([h, h]) * mf.data("y", [max(2 * h.shape[0], -1), 4]),
    "a parameter for each row": lambda h: h * mf.parameter("rows", [4, 4]),
    "cos_sim with a row of the batch": lambda h: L.cos_sim(h, L.slice(h, [0], [0], [1])),
    "indexing the rows": lambda h: h[::-1],
    "one row": lambda h: h - h[0],
    "ids into the rows": lambda h: h[L.argmin(h)],
    "ids along the rows": lambda h: L.take_along_axis(h, (h > 0).astype("int64"), 0),
    "adding to given rows": lambda h: L.scatter_add(h, np.array([0]), 1.0),
    "adding rows to a table": lambda h: L.scatter_add(np.ones((4, 4)), L.argmax(h), h),
    "minimum": lambda h: h.min(0),
    "log_softmax": lambda h: L.log_softmax(h, 0),
    "logsumexp": lambda h: L.logsumexp(h, 0),
    "cumsum": lambda h: L.cumsum(h, 0),
    "topk": lambda h: L.topk(h.T, 2)[0],
    "l2_normalize": lambda h: L.l2_normalize(h, 0),
    "rms_norm": lambda h: L.rms_norm(h.T, False),
    "rotations along the batch": lambda h: L.rotary_encoding(h[None]),
    "positions along the batch": lambda h: L.add_position_encoding(
        L.transpose(L.reshape(h, [0, 2, 2]), [1, 0, 2])
    ),
}


@pytest.mark.parametrize("rows", [-1, 4])
@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_refused_unless_it_is_meant(name, rows):
    with pytest.raises(mf.MiniflowError, match=BOTH_WAYS):
        minimize(MIXING[name], rows)
    if name != "rows in two orders":
        minimize(lambda h: MIXING[name](distributed.all_gather(h)), rows)
    minimize(lambda h: MIXING[name](distributed.per_rank(h)), rows)


def test_padding_of_an_unknown_size_is_refused():
    def pad(h):
        return L.sequence_pad(mf.data("words", [-1, 4], lod_level=1), distributed.all_gather(h))[0]

    with pytest.raises(mf.MiniflowError, match=BOTH_WAYS):
        minimize(pad)


def test_per_rank_excuses_only_the_rows_that_it_marks():
    with pytest.raises(mf.MiniflowError, match=BOTH_WAYS):
        minimize(lambda h: L.softmax(h - L.mean(distributed.per_rank(h)), 0))


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        (lambda h: distributed.all_gather(distributed.all_gather(h)), "is the same on all ranks"),
        (lambda h: distributed.all_gather(L.transpose(h, [1, 0])), "is split on another"),
        (lambda h: mf.append_op("c_allreduce_sum", {"X": L.mean(h)})["Out"], "adds those that it needs"),
        (lambda h: h * mf.gradients([distributed.all_gather(h)], [h])[0], "cannot join a gradient"),
    ],
)
def test_a_misused_collective_is_refused(mix, message):
    with pytest.raises(mf.MiniflowError, match=message):
        minimize(mix)


def test_state_and_rates_cannot_come_from_one_shard():
    def with_running_sum(rows):
        return rows * L.assign(mf.parameter("total", []), L.mean(rows))

    def with_noise(rows):
        L.assign(total := mf.parameter("total", []), L.normal_like(total))
        return rows

    for arguments in ({"mix": with_running_sum}, {"mix": with_noise}, {"mix": L.tanh, "rate": L.mean}):
        with pytest.raises(mf.MiniflowError, match="state or a learning rate"):
            minimize(**arguments)
    minimize(lambda h: with_running_sum(distributed.all_gather(h)))
    minimize(lambda h: with_running_sum(distributed.per_rank(h)))


@contextlib.contextmanager
def users_op(compute, infer=lambda x, y: x.like(), kernel=None):
    """An op of two inputs, with a NumPy kernel or a `jit` one."""

    @mf.op(no_grad=True)
    def custom(x: mf.Variable, y: mf.Variable) -> mf.Variable:
        return infer(x, y)

    def numpy_kernel(ctx):
        ctx.output("Out").data[...] = compute(ctx.input("X").data, ctx.input("Y").data)

    if kernel:
        jit.kernel(custom)(lambda ctx: kernel(ctx.input("X"), ctx.output("Out")))
    else:
        mf.kernel(custom, "cpu", mf.FLOATS)(numpy_kernel)
    try:
        yield custom
    finally:
        mf.registry.remove_op("custom")


@jit.per_row
def minus_first_row(x: jit.In, whole: jit.Shared, out: jit.Out):
    for j in jit.lanes(len(x)):
        out[j] = x[j] - whole[0, j]


@jit.per_row
def row_numbers(x: jit.In, out: jit.Out):
    for j in jit.lanes(len(x)):
        out[j] = x[j] + jit.row()


@jit.per_row
def minus_first_of_sequence(x: jit.In, siblings: jit.Siblings, out: jit.Out):
    for j in jit.lanes(len(x)):
        out[j] = x[j] - siblings[0, j]


@pytest.mark.parametrize(
    "definition",
    [
        {"compute": lambda x, y: x - y.mean(0)},
        {"compute": lambda x, y: np.cumsum(x, 0)},
        {"compute": lambda x, y: x / len(x)},
        {"compute": lambda x, y: x.sum(0), "infer": lambda x, y: x.like(x.dims[1:])},
        {"compute": lambda x, y: x @ y.T, "infer": lambda x, y: x.like([x.rows, y.rows])},
        {"compute": None, "kernel": lambda x, out: minus_first_row(x, x, out)},
        {"compute": None, "kernel": row_numbers},
    ],
)
def test_a_users_op_that_mixes_is_refused(definition):
    with users_op(**definition) as op:
        with pytest.raises(mf.MiniflowError, match=BOTH_WAYS):
            minimize(lambda h: L.mean(op(h, h)) * h)
        minimize(lambda h: L.mean(op(*[distributed.per_rank(h)] * 2)) * h)


def test_a_users_op_that_keeps_examples_apart_is_accepted():
    def words():
        return mf.data("words", [-1, 4], lod_level=2)

    def one_for_each_row(x, y):
        return x.like(rows=mf.agree(x.rows, y.rows))

    with users_op(lambda x, y: np.cumsum(x, 1) * y) as op:
        minimize(lambda h: op(h, mf.data("y", [-1, 4])) * h)
        minimize(lambda h: op(h, mf.parameter("scale", [4])) * h, rows=4)
    with users_op(lambda x, y: x * y, one_for_each_row) as op:
        minimize(lambda h: op(words(), h) * h)
    with users_op(None, kernel=lambda x, out: minus_first_of_sequence(x, x, out)) as op:
        minimize(lambda h: L.mean(op(words(), h)) * h)


def test_an_author_can_state_what_an_op_mixes():
    def picky(x, y):
        raise ValueError("these are no real rows")

    with users_op(picky) as op:
        with pytest.raises(mf.MiniflowError, match=r"no real rows.*declare_mixing\(custom, \{\}\)"):
            minimize(lambda h: op(h, h) * h)
        for harmless in ({}, {"X": [-1]}):
            distributed.declare_mixing(op, harmless)
            minimize(lambda h: op(h, h) * h)
        distributed.declare_mixing(op, lambda operation: {"Y": [0]})
        with pytest.raises(mf.MiniflowError, match=BOTH_WAYS):
            minimize(lambda h: op(h, h) * h)
        distributed.declare_mixing(op, {"x": [0]})
        with pytest.raises(mf.MiniflowError, match="did you mean 'X'"):
            minimize(lambda h: op(h, h) * h)
