"""docs/ops.md is fresh and whole, and each call that it shows works as it is written."""

import inspect
import re

import pytest
from support import ROOT

import miniflow as mf
from miniflow import layers as L
from miniflow.display import catalog
from miniflow.testing.references import known
from miniflow.testing.sampling import Case

PAGE = (ROOT / "docs/ops.md").read_text("utf-8")
CALLS = re.findall(r"^`((?:L|mf)\.[\w.]+)(\(.*\))`$", PAGE, re.MULTILINE)
FUNCTIONS = {name: signature for name, signature in CALLS if name != "mf.append_op"}
BY_SLOT = {arguments.split('"')[1]: name + arguments for name, arguments in CALLS if name == "mf.append_op"}
SIZES = {"L.embedding": [9, 4], "L.dynamic_lstm": 12}


def declared(held):
    if isinstance(held, tuple):
        return [*map(declared, held)]
    return mf.data(f"input {id(held)}", held.shape, held.dtype, len(held.lod))


def sample_arguments(op):
    """The op's first sample as variables and attributes, by parameter name."""
    case = Case.of(op, known(op)[0][0])
    return {op.slots[slot].parameter: declared(held) for slot, held in case.inputs.items()} | case.attrs


def composite_arguments(name):
    rows, ids = mf.data("rows", [-1, 12], lod_level=1), mf.data("ids", [-1], "int64", lod_level=1)
    numbers = {"size": SIZES.get(name, 4), "num_filters": 4, "num_heads": 2, "num_layers": 1}
    arrays = {"condition": mf.data("mask", [12], "bool"), "y": 2, "value": 2, "updates": 2, "low": 3}
    arrays |= {
        "index": ids,
        "indices": mf.data("places", [1, 2], "int64"),
        "parameter": mf.parameter("p", [2]),
    }
    arrays |= dict.fromkeys(["q", "k", "v", "query", "document", "logits"], rows)
    own = {
        "L.cross_entropy": {"label": ids},
        "L.sampled_softmax_loss": {"label": ids, "table": mf.parameter("table", [9, 12]), "num_samples": 3},
        "L.split": {"sections": 2, "axis": 1},
        "L.stack": {"xs": [rows], "axis": 1},
        "L.uniform_like": {"low": 0},
        "L.scan": {"step": lambda h, x: (h + x, h), "init": (row := mf.data("row", [1, 12])), "xs": rows},
        "L.beam_search": {"step": lambda h, _: (h, h), "init": row, "start_id": 0, "end_id": 1}
        | {"beam_size": 2, "max_length": 3},
    }
    return {"x": rows, "input": rows, "ids": ids} | numbers | arrays | own.get(name, {})


def test_the_reference_is_fresh():
    fresh = catalog.markdown() + "\n" == PAGE
    assert fresh, "run: python -m miniflow ops --markdown > docs/ops.md"


def test_every_layer_and_op_is_shown():
    assert {f"L.{name}" for name, value in vars(L).items() if callable(value)} <= FUNCTIONS.keys()
    built_in = {type for type, op in mf.registry.ops.items() if op.built_in}
    assert built_in <= {name.rpartition(".")[2] for name in FUNCTIONS} | BY_SLOT.keys()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_the_arguments_shown(name):
    function = eval(name, {"L": L, "mf": mf})
    shown = inspect.signature(eval(f"lambda {FUNCTIONS[name][1:-1]}: None", {"inf": float("inf")}))
    for by_name in False, True:
        with mf.Program() as program:
            is_op = isinstance(function, type(L.mean))
            values = sample_arguments(function) if is_op else composite_arguments(name)
            call = shown.bind(**{key: value for key, value in values.items() if key in shown.parameters})
            call.apply_defaults()
            if by_name:
                function(**dict(zip(shown.parameters, call.args, strict=False)), **call.kwargs)
            else:
                function(*call.args, **call.kwargs)
        assert program.operations


# The page shows no optional slots, and the steps in the loops' samples need one.
@pytest.mark.parametrize("type", sorted(BY_SLOT.keys() - {"scan", "beam_search"}))
def test_a_call_by_slot_runs_as_shown(type):
    op = mf.registry.op(type)
    with mf.Program():
        outputs = eval(BY_SLOT[type], {"mf": mf} | sample_arguments(op))
    assert set(op.outputs) <= outputs.keys()


def test_a_composite_is_described_before_the_op_of_its_name():
    assert catalog.describe("fc").startswith("L.fc(x, size")
    assert re.search(
        r'^L\.dropout\(x, dropout_prob.*^mf\.append_op\("dropout"', catalog.describe("dropout"), re.M | re.S
    )
    assert catalog.describe("cos_sim_grad") == catalog.describe("cos_sim")
