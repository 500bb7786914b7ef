"""Every argument of a layer is used or refused."""

import numpy as np
import pytest
from support import ROOT, ragged

import miniflow as mf
from miniflow import layers as L

ROWS = ragged([[[1, 2]], [[3, 4]]])


@pytest.mark.parametrize("layer", [L.fc, L.sequence_conv])
def test_a_variable_is_the_bias(layer):
    def build(x):
        return layer(x, 2, init=0, bias=mf.parameter("shift", [2], init=[5, 6]))

    assert np.asarray(mf.evaluate(build, ROWS)).tolist() == [[5, 6], [5, 6]]


@pytest.mark.parametrize(("padding_idx", "wanted"), [(-1, [1, 0]), (-3, [0, 1]), (2, [1, 0]), (None, [1, 1])])
def test_a_negative_padding_id_counts_from_the_end(padding_idx, wanted):
    out = mf.evaluate(lambda ids: L.embedding(ids, [3, 1], padding_idx, init=1), [0, 2])
    assert np.ravel(out).tolist() == wanted


def test_the_ops_own_minus_one_means_no_padding():
    assert mf.evaluate(L.lookup_table, np.ones((3, 1)), [2], padding_idx=-1).tolist() == [[1]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, ids: L.fc(x, 2, bias=0.5), "True, False or a variable"),
        (lambda x, ids: L.fc(x, 2, bias=np.ones(2)), "True, False or a variable"),
        (lambda x, ids: L.fc(x, 2, bias=mf.parameter("b", [2, 1])), r"bias of shape \[2\]"),
        (lambda x, ids: L.fc(x, 2, name=""), "non-empty string"),
        (lambda x, ids: L.fc(L.fc(x, 2, name="f"), 2, name="f", init=1), "another init"),
        (lambda x, ids: L.embedding(ids, [3, 1], padding_idx=-4), "outside a table of 3 rows"),
        (lambda x, ids: L.transformer_encoder(x, 0, 1), "num_layers"),
        (lambda x, ids: L.lod_reset(x, ids, [0, 2]), "not as both"),
        (lambda x, ids: L.softmax_with_cross_entropy(x, x, soft_label=True, ignore_index=0), "ignore_index"),
        (lambda x, ids: mf.parameter("count", [], "int64", trainable=True), "only floats"),
        (lambda x, ids: [mf.parameter("w", [2], init=init) for init in ([1, 2], [1, 3])], "another init"),
        (
            lambda x, ids: [mf.parameter("w", [2], trainable=flag) for flag in (None, False)],
            "trainable=False",
        ),
        (lambda x, ids: [mf.parameter("w", [2], trainable=flag) for flag in (False, True)], "trainable=True"),
    ],
)
def test_is_refused(build, message):
    with pytest.raises(mf.MiniflowError, match=message):
        mf.evaluate(build, ROWS, ragged([[0], [1]], "int64"))


@pytest.mark.parametrize(
    "init",
    [lambda: [1, np.nan], lambda: mf.initializer.Normal(0, 2), lambda: lambda shape, rng: rng.random(shape)],
)
def test_a_parameter_may_be_declared_again_alike(init):
    with mf.Program():
        first = mf.parameter("w", [2], init=init(), trainable=False)
        assert first is mf.parameter("w", [2], init=init(), trainable=False) is mf.parameter("w", [2])


def test_a_layers_defaults_give_way_to_an_earlier_declaration():
    def build(ids):
        mf.parameter("table", [1, 2], init=[[1, 2]], trainable=False)
        mf.parameter("out.b", [1], init=10)
        return L.fc(L.embedding(ids, [1, 2], name="table"), 1, name="out", init=1)

    assert mf.evaluate(build, [0]).tolist() == [[13]]


@pytest.mark.parametrize("lod_level", [0, 1])
@pytest.mark.parametrize("combine", [L.elementwise_sub, L.less_than, lambda x, y: y * x])
def test_rows_do_not_broadcast_across_sequences(combine, lod_level):
    with mf.Program(), pytest.raises(mf.MiniflowError, match="rows of all sequences"):
        combine(mf.data("x", [-1], lod_level=1), mf.data("y", [-1, 1], lod_level=lod_level))


def test_version_1_opens_though_it_broadcasts_across_sequences():
    program, _ = mf.load(ROOT / "tests/saved/broadcast1.safetensors")
    assert np.asarray(mf.Executor().run(program, {"x": [[1], [3]]}, ["square"])[0]).tolist() == [
        [0, 2],
        [-2, 0],
    ]


def test_fc_of_a_mask_has_float_weights_that_train():
    with mf.Program() as program:
        x = mf.data("x", [-1, 2], "int64")
        out = L.fc(x > 0, 1, name="fc", init=0.5)
        with pytest.raises(TypeError, match="floats or a mask"):
            L.fc(x, 1)
        pairs = mf.append_backward(out.sum(), (p for p in program.parameters))
    assert [p.name for p, _ in pairs] == ["fc.w", "fc.b"]
    results = mf.Executor().run(program, {"x": [[3, 0]]}, [out, pairs[0][1]])
    assert [result.tolist() for result in results] == [[[0.5]], [[1], [0]]]


def test_a_faulty_initializer_names_its_parameter():
    with mf.Program() as program:
        with pytest.raises(TypeError, match=r"'w' is a class.*Normal\(\)"):
            mf.parameter("w", [2], init=mf.initializer.Normal)
        mf.parameter("w", [2], init=mf.initializer.Normal(std=-1))
    with pytest.raises(ValueError, match="initializer of parameter 'w'"):
        mf.Executor().run(program, {}, ["w"])
