"""Test and race miniflow on a GPU, in under 8 minutes and with no network.

Each stage is a process with a time limit. FOLDER/summary.md gets its verdict and table when it ends, and
FOLDER/log.txt and the races' JSON files grow while it runs.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from benchmarks import report
from benchmarks.case import COMPILED, COPY, CUDNN, MINIFLOW, TORCH, Options, Side, load
from benchmarks.worker import ROOT

GRACE = 4  # seconds of a stage's limit in which an interrupted pytest prints the failures so far
MPI_TESTS = "tests/distributed"
JOBS = min(os.cpu_count() or 1, 16)
PYTEST = sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors"


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float  # it also gets what earlier stages have left
    command: tuple[str, ...] = ()
    optional: bool = False  # whether it may fail


@dataclass(frozen=True, kw_only=True)
class Race(Stage):
    suite: str
    only: str = ""
    against: tuple[Side, ...] = (TORCH, COMPILED)
    goal: float  # the least that their best time may be, over miniflow's

    def arguments(self, folder: Path) -> list[str]:
        sides = (f"--side={side.name}" for side in (MINIFLOW, *self.against))
        options = f"--only={self.only}", f"--jobs={JOBS}", f"--json={folder / self.name}.json"
        return [sys.executable, "-m", "benchmarks", self.suite, "--device=cuda", *options, *sides]

    def results(self, folder: Path) -> tuple[bool, str]:
        """Whether all cases were measured and met the goal; and the table of what was measured."""
        saved = folder / f"{self.name}.json"
        records = json.loads(saved.read_text())["records"] if saved.exists() else []
        cases = load(self.suite, Options("cuda", self.only))[1]
        ratios = report.ratios(cases, records, None if self.against[0].rival else self.against[0])
        short = [f"{name} ({ratio:.2f}x)" for name, ratio in ratios.items() if ratio < self.goal]
        met = len(ratios) - len(short)
        parts = [f"Of {len(cases)} cases, {len(ratios)} were measured and {met} reached {self.goal:g}x."]
        parts += [f"Short of it: {'; '.join(short)}."] if short else []
        parts += [report.table(cases, [records])] if any("value" in record for record in records) else []
        parts += [f"**Fault.** {fault}" for fault in report.faults(records)]
        return met == len(cases), "\n\n".join(parts)


def stages() -> list[Stage]:
    # Only the files with a function that takes a device, since others need packages that may be missing.
    takes_device = re.compile(r"def \w+\([^)]*\b(device|cuda)[,)]|mark\.gpu")
    paths = (path for path in sorted(ROOT.glob("tests/**/test_*.py")) if path.parent != ROOT / MPI_TESTS)
    files = [str(path.relative_to(ROOT)) for path in paths if takes_device.search(path.read_text("utf-8"))]
    parallel = [f"--numprocesses={JOBS}", "--dist=worksteal"] if importlib.util.find_spec("xdist") else []
    sanitizer = "compute-sanitizer", "--error-exitcode=1"
    loops, kernels = "tests/backends/test_cuda_loops.py", "tests/backends/test_cuda_kernels.py"
    return [
        Stage("tests", 110, (*PYTEST, *parallel, *files)),
        Race("cudnn", 15, suite="five", only="4,096", against=(CUDNN,), goal=50),
        Race("copy", 40, suite="five", only="large|huge", against=(COPY,), goal=0.8),
        Race("ranker", 55, suite="ranker", goal=2),
        Stage("memcheck", 35, (*sanitizer, "--tool=memcheck", *PYTEST, loops, kernels)),
        Race("transformer", 65, suite="models", only="Transformer", goal=1),
        Race("steps", 115, suite="steps", goal=2),
        Stage("racecheck", 20, (*sanitizer, "--tool=racecheck", *PYTEST, loops)),
        Stage("mpi", 15, (*PYTEST, MPI_TESTS), optional=True),  # Open MPI refuses to run as root
    ]


def run(command: list[str], seconds: float, log: TextIO) -> str:
    """Says how the command ended. None of the processes in its group outlives it."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # Workers compile side by side already, so none needs a pool of compilers.
    added = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    try:
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | added, process_group=0, **streams)
    except OSError as error:
        return f"could not start ({error})"
    try:
        status = process.wait(max(seconds - GRACE, 0))
        return f"failed with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def carry_out(stage: Stage, seconds: float, folder: Path) -> tuple[bool, str]:
    """Whether the stage passed, and its section of the summary."""
    command = stage.arguments(folder) if isinstance(stage, Race) else [*stage.command]
    start = time.monotonic()
    with (folder / "log.txt").open("a+", errors="replace") as log:
        print(f"\n## {stage.name}\n\n$ {shlex.join(command)}", file=log, flush=True)
        first = log.tell()
        verdict = run(command, seconds, log)
        log.seek(first)
        totals = re.findall(
            r"^(?:FAILED .*|ERROR .*|=+ .*(?:SUMMARY: .*|\d+ \w+.* in \d.*))", log.read(), re.M
        )
    details = "\n".join(f"    {line}" for line in totals)
    if isinstance(stage, Race):
        met, details = stage.results(folder)
        verdict = "missed its goal" if verdict == "passed" and not met else verdict
    note = " (this does not count as a fault)" if stage.optional and verdict != "passed" else ""
    heading = f"## {stage.name}: {verdict}{note}, in {time.monotonic() - start:.0f} s"
    return verdict == "passed" or stage.optional, f"{heading}\n\n{details}".strip()


def main() -> int:
    every = {stage.name: stage for stage in stages()}
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="for the results; empty or new")
    parser.add_argument("stages", nargs="*", metavar="stage", help=f"{', '.join(every)}; all by default")
    args = parser.parse_args()
    folder = args.folder.resolve()
    if unknown := set(args.stages) - set(every):
        parser.error(f"no stage named {', '.join(unknown)}; there are: {', '.join(every)}")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder")
    chosen = [every[name] for name in args.stages or every]
    scale = sum(stage.seconds for stage in every.values()) / sum(stage.seconds for stage in chosen)
    deadline, status = time.monotonic(), 0

    # Without a GPU the tests would only skip, and so pass.
    code = "import miniflow, cupy; miniflow.Executor('cuda'); cupy.show_config()"
    found = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=60)
    if found.returncode:
        parser.exit(1, f"{found.stderr.strip().splitlines()[-1]}\n")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "summary.md").open("w") as summary:
        print(f"```\n{found.stdout.strip()}\n```", file=summary, flush=True)
        for stage in chosen:
            deadline += scale * stage.seconds
            passed, section = carry_out(stage, deadline - time.monotonic(), folder)
            status |= not passed
            for file in summary, sys.stdout:
                print(f"\n{section}", file=file, flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
