"""Measure one side of one suite, in a process that loads no other side's library."""

import dataclasses
import gc
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from benchmarks.case import Case, Form, Options, Side, load

Record = dict[str, Any]  # suite, case, side, form, malloc, and either value and results, or error
Entry = tuple[str, str]  # the names of a case and of a form

ROOT = Path(__file__).parent.parent
CACHE = user_cache_path("miniflow-benchmarks")
DEFAULTS = {
    "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
    "JAX_COMPILATION_CACHE_DIR": str(CACHE / "jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false",  # every step is waited for, so a hand-over only costs time
    "JAX_DEFAULT_MATMUL_PRECISION": "float32",  # as the other sides have on a GPU
}
MALLOC = {
    "default": {},
    "retained": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184", "MALLOC_ARENA_MAX": "1"},
}
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they would hide the processor from OpenBLAS


def spawn(suite: str, side: Side, malloc: str, entries: list[Entry], options: Options) -> Iterator[Record]:
    """Start a worker, and yield its records as they come."""
    inherited = {name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDES}
    environment = DEFAULTS | inherited | MALLOC[malloc] | {"JAX_PLATFORMS": options.device}
    confine = None
    if side.threads:
        environment["MINIFLOW_NUM_THREADS"] = str(side.threads)
        confine = partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[: side.threads])
    arguments = json.dumps([suite, side.name, entries, dataclasses.asdict(options)])
    command = [sys.executable, "-m", __name__, arguments]
    common = {"suite": suite, "side": side.name, "malloc": malloc}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=environment, cwd=ROOT, preexec_fn=confine
    ) as worker:
        yield from (common | json.loads(line) for line in worker.stdout or ())
    if worker.returncode:
        yield common | {"case": "", "form": "", "error": f"the worker ended with status {worker.returncode}"}


def fma_peak() -> float:
    """The CPU's float32 FLOP/s."""
    return float(subprocess.check_output([sys.executable, "-m", "benchmarks.peak"], cwd=ROOT))


def _work(suite: str, side_name: str, entries: list[list[str]], options: Mapping[str, Any]) -> None:
    records = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must stay out of the records
    chosen = Options(**options)
    for case in load(suite, chosen)[1]:
        if not (names := [form for name, form in entries if name == case.name]):
            continue
        (side,), inputs = (side for side in case.forms if side.name == side_name), case.inputs()
        common = {"case": case.name} | ({"flops": case.flops(inputs)} if case.flops else {})
        for name in names:
            try:
                outcome = _run(case, side, case.forms[side][name], inputs, chosen.device)
            except Exception as error:
                traceback.print_exc()
                outcome = {"error": repr(error)[:200]}
            print(json.dumps(common | {"form": name} | outcome), file=records, flush=True)
            gc.collect()


def _run(case: Case, side: Side, form: Form, inputs: Any, device: str) -> Record:
    built = form(inputs, device)
    step, changes = built if isinstance(built, tuple) else (built, list)
    results = [_fingerprint(result) for result in (*step(), *changes())]
    return {"value": case.measure.take(step, case.cycle, _synchronizer(side, device)), "results": results}


def _synchronizer(side: Side, device: str) -> Callable[[], object]:
    if device == "cpu" or side.library == "jax":  # JAX's steps wait for their own results
        return lambda: None
    if side.library == "torch":
        return sys.modules["torch"].cuda.synchronize
    return sys.modules["cupy"].cuda.runtime.deviceSynchronize


def _fingerprint(result: Any) -> list[float]:
    """The norm and some random projections: small, and every element has a say in each."""
    host = result.detach().cpu() if hasattr(result, "detach") else result
    values = np.asarray(host).ravel()
    rng = np.random.default_rng(0)
    grid = np.zeros((-(-values.size // 1024), 1024))
    grid.ravel()[: values.size] = values
    projections = np.sum(rng.standard_normal((8, len(grid))) @ grid * rng.standard_normal((8, 1024)), axis=1)
    return [float(np.linalg.norm(grid)), *projections.tolist()]


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]))
