"""check_op finds what tiny samples and the CPU would hide, and says what it left out."""

import sys

import numpy as np
import pytest
from support import ragged, throwaway_op

import miniflow as mf
from miniflow import jit
from miniflow.jit import In, Out, Shared, SharedOut, lanes
from miniflow.testing import check_op

X = ragged([[[0.5, -1.0, 2.0], [0.25, 3.0, 1.0]], [[1.5, 0.75, -2.0]]], "float64")


@pytest.fixture
def planted():
    @mf.op(no_grad=True)
    def planted(x: mf.Variable) -> mf.Variable:
        return x.like()

    yield planted
    mf.registry.remove_op("planted")


def with_body(op, body, device=None):
    jit.kernel(op, "float32", device)(lambda ctx: body(ctx.input("X"), ctx.output("Out")))
    return op


@jit.per_sequence
def copies(x: In, out: Out):
    for i in lanes(x.size):
        out[i] = x[i]


@jit.per_row
def needs_two_columns(x: In, out: Out):
    for j in lanes(len(x)):
        out[j] = x[j] + 0 * x[1]


@jit.per_row
def has_little_scratch(x: In, out: Out):
    spare = jit.local(256)
    for j in lanes(len(x)):
        spare[j] = x[j]
        out[j] = spare[j]


@jit.per_sequence
def forgets_late_rows(x: In, out: Out):
    for t in range(len(x)):
        for j in lanes(x.width):
            out[t, j] = x[t & 255, j]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (needs_two_columns, "index 1 is out of bounds.*with narrow rows"),
        (has_little_scratch, "index 256 is out of bounds.*with wide rows"),
        (forgets_late_rows, "wrong value.*with long sequences"),
    ],
    ids=["narrow", "wide", "long"],
)
def test_other_sizes_are_tried(body, message, planted):
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        check_op(with_body(planted, body), [X], lambda x: x)
    assert check_op(planted, [X], lambda x: x, stretch=False).not_tried["with wide rows"] == "stretch=False"


@jit.per_row
def shares_a_cell(x: In, cell: SharedOut, out: Out):
    for j in range(len(x)):
        cell[0] = x[j]
        out[j] = cell[0]


@pytest.mark.parametrize("kind", [None, "cuda"])
def test_a_race_is_found_without_a_gpu(kind, planted):
    @jit.kernel(planted, "float32", kind)
    def launch(ctx):
        shares_a_cell(ctx.input("X"), ctx.temporary([1], "float32"), ctx.output("Out"))

    with pytest.raises(AssertionError, match=r"py:\d+, in shares_a_cell: row 1 writes element 0 of `cell`"):
        check_op(planted, [X], lambda x: x)


def test_the_report_names_each_kernel(planted, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    report = check_op(with_body(planted, copies), [X], lambda x: x)
    assert [(kernel.device, kernel.interpreted) for kernel in report.ran] == [("cpu", True), ("cpu", False)]
    ((kernel, reason),) = report.skipped.items()
    assert kernel[:3] == ("planted", "cuda", "float32") and "cupy" in reason.lower()
    assert len(report.tried) == 5 and not report.not_tried
    assert f"skipped planted (float32) for cuda: {reason}" in str(report)


def test_sizes_that_a_kernel_refuses_are_reported(planted):
    @mf.kernel(planted, "cpu", "float32")
    def forward(ctx):
        ctx.output("Out").data[...] = ctx.input("X").data @ np.eye(3)

    report = check_op(planted, [X], lambda x: x)
    assert "with long sequences" in report.tried
    assert all("matmul" in report.not_tried[f"with {kind} rows"] for kind in ("narrow", "wide"))


@jit.per_sequence
def chaos(x: In, rate: Shared, out: Out):
    for j in lanes(x.width):
        state = 0.3
        for t in range(len(x)):
            state = (rate[0] + x[t, j] / 100) * state * (1 - state)
            out[t, j] = state


def test_rounding_that_a_long_sequence_blows_up_is_no_fault(planted):
    @jit.kernel(planted)
    def launch(ctx):
        chaos(ctx.input("X"), ctx.constant([3.875], ctx.input("X").dtype), ctx.output("Out"))

    assert "with long sequences" in check_op(planted, [X], device="cpu").tried


@jit.per_row
def halves(x: In, out: Out):
    for j in range(len(x)):
        value = x[j]
        while abs(value) > 1.1:
            value /= 2
        out[j] = value


@pytest.mark.parametrize(("dtype", "reason"), [("float32", "`while` loop"), ("int64", "a float output")])
def test_a_gradient_that_cannot_be_derived_is_skipped(dtype, reason, recwarn):
    with throwaway_op(halves, lambda x: x.like(dtype=dtype)) as op:
        report = check_op(op, [X], device="cpu", dtype="float32", stretch=False)
    assert [kernel.type for kernel in report.ran] == ["throwaway"]
    assert reason in report.skipped["throwaway_grad", "cpu", "float32", "plain", False]
    assert len(recwarn) == (dtype == "float32")


@jit.per_row
def squares_into(x: In, column: int, out: SharedOut):
    out[jit.row(), column] = x[0] * x[0]


def test_a_derived_gradient_may_copy_an_output_that_is_half_written():
    def declare(x, out):
        for column in range(2):
            squares_into(x, column, out)

    with throwaway_op(declare, lambda x: x.like([x.rows, 2])) as op:
        report = check_op(op, [X], device="interpreter", dtype="float32", stretch=False)
    assert [kernel.type for kernel in report.ran] == ["throwaway", "throwaway_grad"]


@jit.per_row
def looks_up(ids: In, table: Shared, out: Out):
    for j in lanes(len(out)):
        out[j] = table[ids[0], j]


def test_ids_stay_within_a_table_that_is_made_narrow():
    @mf.op(no_grad=True)
    def embed(ids: mf.Variable, table: mf.Variable) -> mf.Variable:
        return table.like([ids.rows, table.dims[1]])

    jit.kernel(embed, "float32")(
        lambda ctx: looks_up(ctx.input("Ids"), ctx.input("Table"), ctx.output("Out"))
    )
    try:
        sample = np.array([7, 0, 5]), mf.testing.floats(8, 4)
        report = check_op(embed, [sample], lambda ids, table: table[ids], device="interpreter")
    finally:
        mf.registry.remove_op("embed")
    assert "with narrow rows" in report.tried
