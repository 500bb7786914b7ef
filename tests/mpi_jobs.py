"""Real MPI jobs on this machine. Each rank runs a test file's `job_` function."""

import importlib.util
import inspect
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from fuzzing import FUZZ

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec (the mpich wheel)"
)


def launch(ranks, job, *arguments):
    """Returns the job's exit status and all that it printed."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    script = [__file__, inspect.getfile(job), job.__name__, *map(str, arguments)]
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *script]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=240 * FUZZ)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            pytest.fail("the job hung")
    return process.returncode, output


def succeeds(ranks, job, *arguments):
    status, output = launch(ranks, job, *arguments)
    assert status == 0 and output.count("passed") == ranks, output
    return output


if __name__ == "__main__":
    file, job, *arguments = sys.argv[1:]
    sys.path.append(str(Path(file).parent))
    getattr(importlib.import_module(Path(file).stem), job)(*arguments)
    print("passed")
