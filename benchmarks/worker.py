"""Measure one side of one suite, in a process that loads no other side's library."""

import dataclasses
import gc
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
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
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or one worker would take most of a GPU's memory
}
FULL_FLOAT32 = {"JAX_DEFAULT_MATMUL_PRECISION": "float32", "NVIDIA_TF32_OVERRIDE": "0"}
MALLOC = {
    "default": {},
    "retained": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184", "MALLOC_ARENA_MAX": "1"},
}
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they would hide the processor from OpenBLAS


@dataclasses.dataclass(frozen=True)
class Job:
    """What one worker measures."""

    suite: str
    side: Side
    malloc: str
    entries: list[Entry]


def spawn(jobs: Sequence[Job], options: Options) -> Iterator[Record]:
    """Start a worker for each job, and yield their records as they come.

    Several workers have one entry each. They compile side by side, and are then timed in turn while the
    others sleep: each prints an empty line when it is ready, and waits for one in answer.
    """
    with ExitStack() as stack:
        workers = [stack.enter_context(_start(job, options)) for job in jobs]
        for _ in jobs[0].entries:
            lines = [worker.stdout.readline() for worker in workers]
            for job, worker, line in zip(jobs, workers, lines, strict=True):
                if line == b"\n":
                    with suppress(BrokenPipeError):  # its status is reported below
                        os.write(worker.stdin.fileno(), b"\n")
                    line = worker.stdout.readline()
                if line:
                    yield _record(job, json.loads(line))
        for worker in workers:
            worker.stdin.close()
    for job, worker in zip(jobs, workers, strict=True):
        if worker.returncode:
            case, form = ("", "") if job.entries[1:] else job.entries[0]
            error = f"the worker ended with status {worker.returncode}"
            yield _record(job, {"case": case, "form": form, "error": error})


def _record(job: Job, outcome: Record) -> Record:
    return {"suite": job.suite, "side": job.side.name, "malloc": job.malloc} | outcome


def _start(job: Job, options: Options) -> Any:
    inherited = {name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDES}
    environment = DEFAULTS | inherited | MALLOC[job.malloc] | FULL_FLOAT32 | {"JAX_PLATFORMS": options.device}
    confine = None
    if threads := job.side.threads:
        environment["MINIFLOW_NUM_THREADS"] = str(threads)
        confine = partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:threads])
    arguments = json.dumps([job.suite, job.side.name, job.entries, dataclasses.asdict(options)])
    command, pipe = [sys.executable, "-m", __name__, arguments], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, cwd=ROOT, preexec_fn=confine)


def fma_peak() -> float:
    """The CPU's float32 FLOP/s."""
    return float(subprocess.check_output([sys.executable, "-m", "benchmarks.peak"], cwd=ROOT))


def _work(suite: str, side_name: str, entries: list[list[str]], options: Mapping[str, Any]) -> None:
    turns, records = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a process that a form starts could take a turn
    os.dup2(2, 1)  # whatever a library prints must stay out of the records
    chosen = Options(**options)

    def wait_for_turn() -> None:
        print(file=records, flush=True)
        turns.readline()

    for case in load(suite, chosen)[1]:
        if not (names := [form for name, form in entries if name == case.name]):
            continue
        (side,), inputs = (side for side in case.forms if side.name == side_name), case.inputs()
        common = {"case": case.name} | ({"flops": case.flops(inputs)} if case.flops else {})
        for name in names:
            try:
                outcome = _run(case, side, case.forms[side][name], inputs, chosen.device, wait_for_turn)
            except Exception as error:
                traceback.print_exc()
                outcome = {"error": repr(error)[:200]}
            gc.collect()
            print(json.dumps(common | {"form": name} | outcome), file=records, flush=True)
    records.close()
    turns.read()  # shutting down would disturb the worker that is timed next


def _run(
    case: Case, side: Side, form: Form, inputs: Any, device: str, wait_for_turn: Callable[[], None]
) -> Record:
    if side.library == "torch":
        import torch

        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    built = form(inputs, device)
    step, changes = built if isinstance(built, tuple) else (built, list)
    results, synchronize = [*map(_fingerprint, (*step(), *changes()))], _synchronizer(side, device)
    synchronize()
    wait_for_turn()
    return {"value": case.measure.take(step, case.cycle, synchronize), "results": results}


def _synchronizer(side: Side, device: str) -> Callable[[], object]:
    if device == "cpu" or side.library == "jax":  # JAX's steps wait for their own results
        return lambda: None
    if side.library == "torch":
        return sys.modules["torch"].cuda.synchronize
    import cupy

    return cupy.cuda.runtime.deviceSynchronize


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
