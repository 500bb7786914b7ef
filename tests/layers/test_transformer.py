"""The options of the Transformer's layers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import miniflow as mf
from miniflow import layers as L

ROWS = np.random.default_rng(0).normal(size=(5, 8))


def encoder(**options):
    with mf.Program(seed=0) as program:
        out = L.transformer_encoder(mf.data("x", [-1, 8], lod_level=1), 1, 2, 8, name="e", **options)
    executor = mf.Executor()
    return program, lambda *sequences, program=program: executor.run(program, {"x": sequences}, [out])[0]


def test_without_positions_the_order_does_not_matter():
    ahead, back = encoder(positions=None)[1](ROWS, ROWS[::-1])
    assert_allclose(ahead, back[::-1], atol=1e-5)


def test_rotary_positions_are_relative():
    program, run = encoder(positions="rotary", num_kv_heads=1, window=2, causal=True)
    whole, tail, swapped = run(ROWS, ROWS[3:], ROWS[[4, 4, 3, 4]])
    assert_allclose(whole[-1], tail[-1], atol=1e-5)
    assert_allclose(whole[-1], swapped[-1], atol=1e-5)
    assert program.var("e.0.attention.k.w").shape == (8, 4)
    assert [o.attrs["num_heads"] for o in program.operations if o.type == "rotary_encoding"] == [2, 1]


def test_learned_positions_end_at_max_length_and_epsilon_reaches_both_norms():
    program, run = encoder(positions="learned", max_length=4, epsilon=1e-12)
    assert [o.attrs["epsilon"] for o in program.operations if o.type == "layer_norm"] == [1e-12] * 2
    assert len(np.unique(run(np.ones((4, 8))).data, axis=0)) == 4
    with pytest.raises(mf.MiniflowError, match="5 rows, but there are only 4 positions"):
        run(ROWS)


def test_dropout_on_the_weights_changes_with_each_run_and_leaves_a_test_clone():
    program, run = encoder(positions=None, attention_dropout_prob=0.5)
    clone = program.clone(for_test=True)
    assert not np.allclose(run(ROWS), run(ROWS))
    ahead, back = run(ROWS, ROWS[::-1], program=clone)
    assert_allclose(ahead, back[::-1], atol=1e-5)
    assert_array_equal(run(ROWS, program=clone), run(ROWS, program=clone))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": "learned"}, "needs a max_length"),
        ({"max_length": 9}, "no other positions"),
        ({"positions": "alibi"}, "but is 'alibi'"),
        ({"rotary": True}, 'positions="rotary"'),
        ({"num_kv_heads": 4}, "must divide num_heads"),
        ({"window": 0}, "window"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(mf.MiniflowError, match=message):
        encoder(**options)
