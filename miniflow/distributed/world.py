"""Joins the MPI job that this process is a rank of, and ends the job if the rank fails."""

import faulthandler
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from miniflow.core.optional import optional
from miniflow.distributed.communicator import MPIWorld, World

_LAUNCHER_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID")
JOIN_SECONDS = 1800.0  # how long a rank waits for the others to join the job, or to use a sharded table


def _launched() -> bool:
    return any(name in os.environ for name in _LAUNCHER_VARIABLES)


def may_be_a_rank() -> bool:
    return _launched() or "mpi4py.MPI" in sys.modules


def world() -> World:
    """This process's job. MPI is started only under a launcher, or if the user has imported mpi4py."""
    return mpi_world() if may_be_a_rank() else World()


def rank() -> int:
    """This process's number in the job, from 0."""
    return mpi_world().rank


def local_rank() -> int:
    """This process's number on its machine, from 0: the GPU that it should take."""
    return mpi_world().local_rank


def world_size() -> int:
    """The number of processes in the job."""
    return mpi_world().size


@cache
def mpi_world() -> World:
    """Start MPI and join the job. This waits until all ranks have called it."""
    if not _launched():
        return _wait_for_all_ranks_to_join()
    # A rank that exits before it has joined tells nobody, and starting MPI cannot be interrupted.
    faulthandler.dump_traceback_later(JOIN_SECONDS, exit=True, file=2)
    try:
        return _wait_for_all_ranks_to_join()
    finally:
        faulthandler.cancel_dump_traceback_later()


def _wait_for_all_ranks_to_join() -> World:
    mpi = optional("mpi4py.MPI", "training across processes")
    if mpi.COMM_WORLD.size == 1:
        return World()
    _abort_on_errors()
    machine = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
    ranks = MPIWorld(mpi, machine.rank)
    if machine.size > 1:
        _share_cores(machine)
    machine.Free()
    return ranks


def _share_cores(machine: Any) -> None:
    """Keep this rank's kernels and BLAS to its share of the cores. `machine` has the ranks that run here."""
    from miniflow.backends.cpu import pool

    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    users = Counter(core for theirs in machine.allgather(cores) for core in theirs)
    threads = max(1, pool.usable_cores() // max(users[core] for core in cores))
    pool.limit(threads)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # for the libraries that load later
    controller = optional("threadpoolctl", "sharing cores between ranks").ThreadpoolController()
    for library in controller.lib_controllers:
        library.set_num_threads(min(library.num_threads, threads))


@cache
def _abort_on_errors() -> None:
    """Make an uncaught exception end the whole job. Otherwise the other ranks would wait for this one."""
    show = sys.excepthook

    def abort(*exception: Any) -> None:
        show(*exception)
        mpi: Any = sys.modules.get("mpi4py.MPI")
        if mpi and mpi.Is_initialized():
            if not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
                _end_job(mpi.COMM_WORLD.rank, lambda: mpi.COMM_WORLD.Abort(1))
        elif os.environ.get("PMI_SIZE", "1") != "1":  # until MPI starts, MPICH's launcher heeds only a signal
            _end_job(os.environ.get("PMI_RANK"), lambda: signal.raise_signal(signal.SIGKILL))

    sys.excepthook = abort


def _end_job(rank: object, end: Callable[[], None]) -> None:
    try:
        print(f"miniflow: rank {rank} failed, which ends the job", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(0.2)  # the launcher drops the output that it has not yet passed on
    finally:
        end()


if _launched():  # a rank may fail before it first needs the others
    _abort_on_errors()
