"""Outputs, LoDs and gradients against answers computed by PaddlePaddle 2.6.2 and 1.8.5."""

import json
from pathlib import Path

import numpy as np

import miniflow as mf

CASES = [
    case
    for path in sorted(Path(__file__).with_name("paddle_vectors").glob("*.json"))
    for case in json.loads(path.read_text())
]
OPS = {"lookup_table_v2": "lookup_table", "matmul_v2": "matmul", "sum": "add_n"}
ATTRS = {"pooltype": "pool_type", "contextLength": "context_length", "contextStart": "context_start"}
DTYPE_CODES = {0: "bool", 3: "int64", 5: "float32", 6: "float64"}


def attrs_of(case):
    attrs = {ATTRS.get(name, name): value for name, value in case["attrs"].items()}
    attrs.pop("use_peepholes", None)
    if case["op"].startswith("elementwise"):
        del attrs["axis"]
    if "out_dtype" in attrs:
        attrs["dtype"] = DTYPE_CODES[attrs.pop("out_dtype")]
    if attrs.pop("reduce_all", False):
        attrs["dim"] = None
    return attrs


def array_of(spec):
    return np.array(spec["data"], spec["dtype"]).reshape(spec["shape"])


def listed(held):
    return held if isinstance(held, list) else [held]


def assert_close(got, want, what):
    got = np.asarray(got)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    tolerance = {"float32": 1e-5, "float64": 1e-9}.get(want.dtype.name, 0)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=what)


def assert_matches_paddle(case, device):
    feed = {}

    def declare(array, lod=()):
        shape = [-1, *array.shape[1:]] if array.ndim and len(array) != 1 else array.shape
        variable = mf.data(f"feed {len(feed)}", shape, array.dtype, len(lod))
        feed[variable.name] = mf.LoDTensor(array, lod)
        return variable

    with mf.Program() as program:
        inputs = {
            slot: [declare(array_of(spec), spec["lod"]) for spec in listed(held)]
            for slot, held in case["inputs"].items()
        }
        outputs = mf.append_op(OPS.get(case["op"], case["op"]), inputs, attrs_of(case))
        seeds = [
            declare(array_of({**case["outputs"][s], "data": data})) for s, data in case["out_grads"].items()
        ]
        wrt = [variable for slot in case["grads"] for variable in inputs[slot]]
        grads = mf.gradients([outputs[slot] for slot in case["out_grads"]], wrt, seeds) if wrt else []
    results = iter(mf.Executor(device).run(program, feed, [outputs[s] for s in case["outputs"]] + grads))

    for slot, spec in case["outputs"].items():
        result = next(results)
        assert_close(result, array_of(spec), slot)
        if spec["lod"] or not any(variable.lod_level for held in inputs.values() for variable in held):
            assert [level.tolist() for level in result.lod] == spec["lod"], slot
    for slot, held in case["grads"].items():
        specs = case["inputs"][slot]
        for spec, data in zip(listed(specs), held if isinstance(specs, list) else [held], strict=True):
            result = next(results)
            assert_close(result, array_of({**spec, "data": data}), f"gradient of {slot}")
            assert [level.tolist() for level in result.lod] == spec["lod"], f"gradient of {slot}"
