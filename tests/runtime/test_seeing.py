"""Listings, pictures, profiles, check_nan and `miniflow ops`."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import miniflow as mf
from miniflow import cli
from miniflow import layers as L

FEED = {"x": [[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0]]]}


def model(name="x", rate=0.1):
    with mf.Program(seed=0) as program:
        x = mf.data(name, [-1, 2], lod_level=1)
        scores = L.mv(x, mf.parameter("w", [2], init=[1.0, 2.0]))
        loss = L.mean(L.sequence_pool(L.log(scores), "sum")).named("loss")
        mf.optimizer.SGD(rate).minimize(loss)
    return program


def test_the_listing_shows_roles_shapes_lods_and_attributes():
    lines = str(model()).splitlines()
    assert "  data x: float32[-1, 2] lod_level=1" in lines
    assert "  parameter w: float32[2]" in lines
    assert "  sequence_pool = sequence_pool(X=log, pool_type='sum')  -> float32[-1]" in lines
    assert [line for line in lines[1:] if line[0] != " "] == ["forward:", "backward:", "optimize:"]
    assert "backward:" not in str(model().clone(for_test=True))


def test_a_name_cannot_forge_a_line_of_the_listing():
    assert str(model("x\nbackward:")).splitlines().count("backward:") == 1


@pytest.mark.needs("dot")
@pytest.mark.parametrize(
    "name", ['a"b\\', "<script>alert(1)</script>", "&lt; \\N \\l", '"]; n0 -> n0; //', "语"]
)
def test_names_stay_text_in_the_picture(name):
    root = ElementTree.fromstring(model(name)._repr_svg_())
    assert f"data {name}" in root.itertext()
    assert not root.findall(".//{*}script")


@pytest.mark.needs("dot")
def test_the_picture_tells_forward_from_backward():
    nodes = ElementTree.fromstring(model()._repr_svg_()).findall(".//{*}g[@class='node']")
    fills = {node.find("{*}text").text: node[1].get("fill") for node in nodes}
    assert fills["mv"] == fills["mean"] != fills["mv_grad"] == fills["mean_grad"] != fills["sgd"]


def test_a_notebook_without_graphviz_gets_the_listing(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert model()._repr_svg_() is None
    assert "mv(X=x, Vec=w)" in repr(model())


def test_a_profile_counts_calls_and_bytes(device, tmp_path):
    program, executor = model(), mf.Executor(device, fuse=False)
    executor.run(program, FEED, ["loss"])
    with mf.profile(tmp_path / "trace.json") as report:
        for _ in range(3):
            executor.run(program, FEED, ["loss"])
    executor.run(program, FEED, ["loss"])
    rows = {row.name: row for row in report.rows}
    assert (rows["log"].calls, rows["log"].bytes) == (3, 3 * (12 + 12))
    assert sum(row.share for row in report.rows) == pytest.approx(1)
    assert all(name in str(report) for name in rows)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == sum(row.calls for row in report.rows)
    assert all(event["ph"] == "X" and event["ts"] >= 0 and event["dur"] >= 0 for event in events)


def test_a_profile_shows_fused_groups_and_changes_no_result():
    plain, profiled = mf.Executor(), mf.Executor()
    plain.run(model(), FEED, ["loss"])
    with mf.profile() as report:
        profiled.run(model(), FEED, ["loss"])
    assert any(row.name.startswith("mv + log") for row in report.rows)
    assert plain.scope["w"].tolist() == profiled.scope["w"].tolist() != [1, 2]


def test_an_error_closes_the_profile():
    program, executor = model(), mf.Executor()
    with pytest.raises(mf.MiniflowError, match="needs the feed"), mf.profile() as report:
        executor.run(program, {}, ["loss"])
    executor.run(program, FEED, ["loss"])
    assert report.rows == []


@pytest.mark.parametrize(
    ("rows", "rate", "message"),
    [
        (
            [[1, 1], [-1, 0]],
            0.1,
            r"^log \(built at .*test_seeing.py:\d+\): its output 'log' has NaN at \[1\]$",
        ),
        ([[0, 0]], 0.1, r"^log .* an infinity \(-inf\) at \[0\]"),
        ([[np.nan, 0]], 0.1, r"^mv .* its input 'x' already has NaN at \[0, 0\]"),
        ([[2e10, -1e10 + 1024]], 1e35, r"^sgd .* an infinity"),
    ],
)
def test_check_nan_names_the_first_op_and_changes_nothing(rows, rate, message, device):
    executor = mf.Executor(device, check_nan=True)
    executor.scope["w"] = np.float32([1, 2])
    with pytest.raises(FloatingPointError, match=message):
        executor.run(model(rate=rate), {"x": [rows]}, ["loss"])
    assert executor.scope["w"].tolist() == [1, 2]


def test_check_nan_names_a_grad_op():
    with mf.Program() as program:
        x = mf.data("x", [-1])
        gradient = mf.gradients([L.sqrt(x)], [x])
    with pytest.raises(mf.MiniflowError, match=r"^sqrt_grad .*'x@GRAD' has an infinity"):
        mf.Executor(check_nan=True).run(program, {"x": [1, 0]}, gradient)


def test_check_nan_trains_like_a_plain_executor():
    executors = mf.Executor(), mf.Executor(check_nan=True)
    with mf.Program(seed=0) as program:
        words = L.lookup_table(mf.parameter("table", [5, 2]), mf.data("ids", [-1], "int64"))
        mf.optimizer.Adam(0.1).minimize(L.mean(words * words))
    for executor in executors * 2:
        executor.run(program, {"ids": [1, 3, 1]})
    np.testing.assert_allclose(*(np.asarray(executor.scope["table"]) for executor in executors), rtol=1e-5)


def test_the_ops_command(capsys):
    assert cli.main(["ops"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[0] == ["op", "cpu", "cuda", "gradient"]
    assert ["cos_sim", *mf.FLOATS, *mf.FLOATS, "cos_sim_grad"] in rows

    assert cli.main(["ops", "add_position_encoding"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "inputs X outputs Out attribute alpha float >= 0; default 1.0" in text
    assert "gradient add_position_encoding_grad" in text

    assert cli.main(["ops", "cosim"]) == 1
    assert "did you mean 'cos_sim'" in capsys.readouterr().err


def test_a_command_ends_quietly_when_its_reader_has_left():
    command = [sys.executable, "-m", "miniflow", "ops", "cos_sim"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 141
