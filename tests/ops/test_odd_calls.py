"""Rare calls that random ones would meet too seldom to guard."""

import numpy as np
import pytest
from checkpoints import model, operation, rewrite
from support import ragged

import miniflow as mf
from miniflow import layers as L
from miniflow.core.subprogram import Subprogram
from miniflow.testing.references import expected

ROWS = np.ones((3, 4), "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mf.evaluate(L.lookup_table, ROWS, [0], padding_idx=2**64), "padding_idx"),
        (lambda: mf.evaluate(L.reshape, ROWS[:0], shape=[-1, 2**64]), "at most 32 axes and 2"),
        (lambda: mf.evaluate(L.reshape, ROWS, shape=[12] + [1] * 70), "at most 32 axes and 2"),
        (lambda: mf.evaluate(L.fill_constant, shape=[0, 2**62], value=1), "at most 32 axes and 2"),
        (lambda: mf.evaluate(L.fill_like, ROWS, value=10**400), "attribute 'value'"),
        (lambda: mf.LoDTensor.from_sequences([[1]], dtype="long ints"), "dtype must be"),
        (lambda: mf.LoDTensor.from_sequences([[1]], dtype=str), "dtype must be"),
    ],
)
def test_is_refused_for_its_cause(call, message):
    with pytest.raises(mf.MiniflowError, match=message):
        call()


def test_padding_rows_of_no_width_reads_no_pad_value(device):
    with mf.Program() as program:
        padded, _ = L.sequence_pad(mf.data("x", [-1, 0], lod_level=1), mf.data("fill", [0]))
    feed = {"x": mf.LoDTensor(ROWS[:, :0], [[0, 1, 3]]), "fill": []}
    assert mf.Executor(device, check_bounds=True).run(program, feed, [padded])[0].shape == (2, 2, 0)


def test_a_slice_has_no_levels_from_its_offsets():
    sliced = mf.evaluate(L.sequence_slice, ragged([[1, 2], [3]]), ragged([[1], [0]], "int64"), [1, 1])
    assert sliced.tolist() == [[2], [3]]


def test_a_float32_norm_clips_float64_at_full_precision():
    with mf.Program() as program:
        clipped = mf.registry.op("clip_by_global_norm")(mf.data("x", [1], "float64"), mf.data("norm", []), 1)
    assert float(mf.Executor().run(program, {"x": [1], "norm": 3}, [clipped])[0]) == 1 / 3


def test_a_valid_but_changed_program_does_not_load(tmp_path):
    mf.save(path := tmp_path / "model", model(), mf.Scope())
    rewrite(path, lambda record, _: operation(record, "dropout")["attrs"].update(dropout_prob=0.35))
    with pytest.raises(mf.MiniflowError, match="program_checksum"):
        mf.load(path)
    rewrite(path, lambda record, _: record.pop("program_checksum"))
    assert any(step.attrs.get("dropout_prob") == 0.35 for step in mf.load(path)[0].operations)


def test_references_promote_bools_and_keep_either_input_s_outer_levels():
    yes, no, nested = np.array([True]), np.array([False]), ragged([[[1], [2]]], "int64", 2)
    assert np.asarray(expected("elementwise_sub", no, yes)["Out"]).tolist() == [-1]
    assert np.asarray(expected("elementwise_add", yes, yes)["Out"]).tolist() == [2]
    flat = ragged([[1], [1]], "int64")
    found = mf.evaluate(L.edit_distance, flat, nested)
    assert found.tolist() == expected("edit_distance", flat, nested)["Out"].tolist() == [[[0], [1]]]


def test_the_reference_of_scan_knows_the_order_of_a_backward_one():
    delay = Subprogram(inputs=("state", "x"), statements=(), results=("x", "state"))
    given = [ragged([[1, 2, 3]])], delay, [np.zeros(1)]
    assert expected("scan", *given, init_depths=[0], backward=True)["Out0"].tolist() == [[2, 3, 0]]
