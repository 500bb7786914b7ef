"""Real MPI jobs on this machine. Each rank runs a test file's `job_` function."""

import fcntl
import gc
import importlib.util
import inspect
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import pytest
from fuzzing import FUZZ
from support import GC_THRESHOLD

import miniflow as mf
from miniflow import distributed
from miniflow.backends import cache

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


def launch(ranks, job, *arguments):
    """Returns the job's exit status and all that it printed."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    locks = tempfile.TemporaryDirectory()
    script = [__file__, locks.name, inspect.getfile(job), job.__name__, *map(str, arguments)]
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *script]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        locks,
        subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as process,
    ):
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


def shard(batch, step):
    """This rank's part of a batch. The parts are unequal, and in some steps one rank has everything."""
    count, ranks = mf.LoDTensor(next(iter(batch.values()))).count, distributed.world_size()
    cuts = np.sort(np.random.default_rng(step).integers(0, count + 1, ranks - 1))
    if step % 4 == 3:
        cuts[:] = count * (step % 8 == 3)
    mine = np.split(np.arange(count), cuts)[distributed.rank()]
    return {k: column if k == "weights" else mf.LoDTensor(column).take(mine) for k, column in batch.items()}


def compile_on_one_rank(locks):
    """Ranks need the same code at the same time. One compiles it, and the others wait and read the cache."""
    fetch = cache.fetch

    def locked_fetch(key, build):
        with Path(locks, key).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return fetch(key, build)

    cache.fetch = locked_fetch


if __name__ == "__main__":
    locks, file, job, *arguments = sys.argv[1:]
    gc.set_threshold(GC_THRESHOLD)
    compile_on_one_rank(locks)
    sys.path.append(str(Path(file).parent))
    getattr(importlib.import_module(Path(file).stem), job)(*arguments)
    print("passed")
