"""PyTorch and DLPack."""

import copy
import pickle

import numpy as np
import pytest
from support import ragged

import miniflow as mf
from miniflow import LoDTensor
from miniflow import layers as L
from miniflow.interop import torch_function

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.needs("torch"), pytest.mark.filterwarnings("ignore:The PyTorch API of nested")]


def jagged(values, offsets, lengths=None):
    lengths = None if lengths is None else torch.tensor(lengths)
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets), lengths)


def test_a_round_trip_shares_memory():
    tensor = ragged([[[1, 2]], [], [[3, 4], [5, 6]]])
    nested = tensor.to_torch()
    back = LoDTensor.from_torch(nested)
    assert [part.tolist() for part in nested.unbind()] == back.tolist() == tensor.tolist()
    assert np.shares_memory(back.data, tensor.data)
    assert nested.to_padded_tensor(0).shape == (3, 2, 2)
    assert LoDTensor.from_torch(ragged([]).to_torch()).tolist() == []


PADDED = torch.arange(24.0).reshape(3, 4, 2)


@pytest.mark.parametrize(
    "nested",
    [
        torch.nested.narrow(PADDED, 1, torch.tensor([1, 0, 2]), torch.tensor([2, 0, 2]), layout=torch.jagged),
        jagged(torch.arange(6), [2, 3, 5]),
        jagged(torch.arange(6), [3, 0, 6], [2, 4]),
        jagged(torch.arange(8.0).reshape(2, 4).T, [0, 1, 4]),
        jagged(torch.ones(3, dtype=torch.bfloat16, requires_grad=True), [0, 1, 3]),
    ],
    ids=["gaps", "margins", "overlap", "strided", "bfloat16"],
)
def test_views(nested):
    values, starts = nested.values(), nested.offsets()
    lengths = starts.diff() if nested.lengths() is None else nested.lengths()
    wanted = [values[start : start + n].tolist() for start, n in zip(starts, lengths, strict=False)]
    assert LoDTensor.from_torch(nested).tolist() == wanted


def test_other_tensors():
    parts = [torch.ones(2, 3), torch.zeros(1, 3)]
    assert LoDTensor(torch.nested.nested_tensor(parts)).tolist() == [part.tolist() for part in parts]
    assert LoDTensor.from_sequences([part.requires_grad_() for part in parts]).lod[0].tolist() == [0, 2, 3]
    assert LoDTensor(torch.tensor(2.0, requires_grad=True)).to_torch().shape == ()
    assert LoDTensor(np.arange(3)[::-1]).to_torch().tolist() == [2, 1, 0]


def test_pytorch_cannot_write_to_read_only_memory_or_to_the_lod():
    tensor = LoDTensor(np.frombuffer(bytes(16)), [[0, 2]])
    nested = tensor.to_torch()
    nested.values().fill_(1)
    nested.offsets().fill_(9)
    assert tensor.tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda: LoDTensor.from_torch(jagged(torch.ones(3, 2), [0, 1, 3]).transpose(1, 2)), "axis 1"),
        (lambda: LoDTensor.from_torch(jagged(torch.ones(3), [0, 9])), "must lie in its 3 rows"),
        (lambda: LoDTensor.from_torch(torch.eye(2).to_sparse()), "DLPack"),
        (lambda: LoDTensor.from_torch(torch.ones(2, dtype=torch.cfloat)), "real numbers"),
        (lambda: LoDTensor.from_torch([1]), "expected a PyTorch tensor"),
        (lambda: ragged([[[1]]], lod_level=2).to_torch(), "one ragged axis"),
    ],
)
def test_what_cannot_be_converted(convert, message):
    with pytest.raises(mf.MiniflowError, match=message):
        convert()


def test_dlpack_in_both_directions():
    array = np.arange(4.0)

    class Foreign:
        def __dlpack__(self, **options):
            return array.__dlpack__(**options)

        def __dlpack_device__(self):
            return array.__dlpack_device__()

    tensor = LoDTensor(Foreign(), [[0, 1, 4]])
    assert torch.from_dlpack(tensor).data_ptr() == np.from_dlpack(tensor).ctypes.data == array.ctypes.data


def test_feeds_and_parameters_take_pytorch(device):
    with mf.Program() as program:
        w = mf.parameter("w", [], init=torch.tensor(2.0, requires_grad=True))
        out = L.sequence_pool(mf.data("x", [-1], lod_level=1), "sum") * w
    executor, feed = mf.Executor(device), {"x": jagged(torch.arange(6), [0, 3, 6], [2, 3])}
    assert executor.run(program, feed, [out])[0].tolist() == [2, 24]
    executor.scope["w"] = torch.nn.Parameter(torch.tensor(1.0))
    assert executor.run(program, feed, [out])[0].tolist() == [1, 12]


def attention_pooling():
    with mf.Program() as program:
        words, query = mf.data("words", [-1, 3], "float64", lod_level=1), mf.data("query", [3], "float64")
        weights = L.sequence_softmax(L.mv(words, query))
        pooled = L.sequence_pool(words * L.reshape(weights, [-1, 1]), "sum")
    return program, pooled, weights


def random(*shape, grad=True):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=grad)


@pytest.mark.parametrize("lengths", [None, [1, 0, 3]])
def test_gradcheck_on_attention_pooling(lengths):
    program, pooled, weights = attention_pooling()
    pool = torch_function(program, ["words", "query"], [pooled, weights])

    def function(rows, query):
        vectors, shares = pool(jagged(rows, [0, 2, 2, 6], lengths), query)
        return vectors, shares.values()

    assert torch.autograd.gradcheck(function, (random(6, 3), random(3)))
    assert torch.autograd.gradcheck(function, (random(6, 3, grad=False), random(3)))


def test_rows_and_offsets_do_for_a_nested_tensor():
    program, pooled, weights = attention_pooling()
    pool, offsets = torch_function(program, ["words", "query"], [pooled, weights]), torch.tensor([0, 2, 2, 6])

    def function(rows, query):
        vectors, (shares, their_offsets) = pool((rows, offsets), query)
        assert their_offsets.equal(offsets)
        return vectors, shares

    assert torch.autograd.gradcheck(function, (random(6, 3), random(3)))
    with pytest.raises(mf.MiniflowError, match="input 'words': offsets must rise"):
        function(random(5, 3), random(3))


def test_calls_keep_their_own_inputs_until_backward():
    program, pooled, _ = attention_pooling()
    pool, query = torch_function(program, ["words", "query"], pooled), random(3)
    texts = [random(4, 3, grad=False), random(2, 3, grad=False)]
    got = sum(pool(LoDTensor(text, [[0, len(text)]]), query).sum() for text in texts)
    wanted = sum(((text @ query).softmax(0) @ text).sum() for text in texts)
    torch.testing.assert_close(torch.autograd.grad(got, query), torch.autograd.grad(wanted, query))


def test_a_ragged_output_combines_with_its_input():
    with mf.Program() as program:
        x, ids = mf.data("x", [-1, 3], lod_level=1), mf.data("ids", [-1], "int64")
        double = torch_function(program, [x, ids], [2 * x, ids + 1, x])
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    twice, next_ids, same = double(nested.requires_grad_(), torch.arange(2))
    (nested + twice + same).values().sum().backward()
    assert next_ids.tolist() == [1, 2] and nested.grad.values().unique().tolist() == [4]


def test_parameters_come_from_the_scope_and_are_not_trained():
    with mf.Program(seed=0) as program:
        x, w = mf.data("x", [-1]), mf.parameter("w", [])
        out = L.dropout(x * w)
        mf.optimizer.SGD(1).minimize(L.mean(out))
    scope, test = mf.Scope(), program.clone(for_test=True)
    with pytest.raises(mf.MiniflowError, match="pass a scope"):
        torch_function(test, x, out, scope)
    with pytest.raises(mf.MiniflowError, match="no call would advance"):
        torch_function(program, x, out)
    mf.Executor(scope=scope).run(program, {"x": [1, 2]})
    scope["w"], count = 3, len(test.operations)
    given = torch.ones(2, dtype=torch.float64, requires_grad=True)
    torch_function(test, x, out, scope)(given).sum().backward()
    assert (given.grad.tolist(), float(scope["w"]), len(test.operations)) == ([3, 3], 3, count)
    total = torch_function(test, x, out, scope)(given).sum()
    scope["w"] = 5
    with pytest.raises(mf.MiniflowError, match="changed between forward and backward"):
        total.backward()


def test_misuse_of_torch_function():
    program, pooled, weights = attention_pooling()
    for inputs, message in (["words"], "need .*'query'"), ([weights], "mf.data"), (["words"] * 2, "once"):
        with pytest.raises(mf.MiniflowError, match=message):
            torch_function(program, inputs, pooled)
    pool = torch_function(program, ["words", "query"], pooled)
    with pytest.raises(mf.MiniflowError, match="a tensor for each"):
        pool(random(3))
    with pytest.raises(mf.MiniflowError, match=r"feed 'words'.*lod_level 1"):
        pool(random(2, 3), random(3))
    query = random(3, grad=False)
    out = pool(jagged(random(2, 3), [0, 2]), query)
    query += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


class Pooler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        program, pooled, weights = attention_pooling()
        self.pool = torch_function(program, ["words", "query"], [pooled, weights])
        self.query = torch.nn.Parameter(random(3))

    def forward(self, words):
        vectors, shares = self.pool(words, self.query * 2)
        shares = shares[0] if isinstance(shares, tuple) else shares.values()
        return vectors.tanh().sum() + shares.square().sum()


def assert_pools(model, query, ragged_of=jagged):
    for offsets in [0, 2, 2, 6], [0, 1, 4], [0, 3, 4, 5, 9]:
        rows = random(offsets[-1], 3)
        wanted = 0
        for text in rows.split(np.diff(offsets).tolist()):
            shares = (text @ query * 2).softmax(0)
            wanted += (shares @ text).tanh().sum() + shares.square().sum()
        got = model(ragged_of(rows, offsets))
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(total, [rows, query]) for total in (got, wanted)))


@pytest.mark.parametrize("ragged_of", [jagged, lambda rows, offsets: (rows, torch.tensor(offsets))])
def test_ragged_input_under_torch_compile(ragged_of):
    torch.compiler.reset()
    model = Pooler()
    assert_pools(torch.compile(model, backend="aot_eager"), model.query, ragged_of)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_that_has_run_can_be_copied(duplicate):
    model = Pooler()
    assert_pools(model, model.query)
    model = duplicate(model)
    assert_pools(model, model.query)


def test_a_pickled_function_keeps_its_parameters_and_an_unused_input():
    with mf.Program() as program:
        x, unused = mf.data("x", [-1]), mf.data("unused", [-1])
        out = x * mf.parameter("w", [])
    scope = mf.Scope()
    scope["w"] = 3
    function = pickle.loads(pickle.dumps(torch_function(program, [x, unused], out, scope)))
    scope["w"] = 5
    assert function(torch.ones(2), torch.ones(1)).tolist() == [3, 3]
