"""The ranks of an MPI job, and the exchanges between them.

Every exchange opens with a roll call, in which each rank says what it has come for. A rank that has ended,
skipped a step or built another model is therefore an error on the others, where MPI alone would hang.
"""

import atexit
import faulthandler
import math
import os
import signal
import struct
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from miniflow.core.errors import MiniflowError
from miniflow.core.optional import optional

_LAUNCHER_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID")
JOIN_SECONDS = 1800.0  # that a rank waits for the others to join the job, or to use a sharded table with it
_SPIN = 0.005  # seconds that a rank waits for the others before it sleeps, from which a core is slow to wake
_ENDED, _FAILED = -1, -2  # in a roll call, in place of a purpose
_ANSWER = struct.Struct("<qqd")  # of one rank in a roll call
_SMALL_SUM = 2**16  # bytes from all ranks, up to which each rank adds them all up
_NEWS_BYTES = 1024  # of a failed rank's error, that the others get
_NEWS_SECONDS = 2.0  # that it waits for them to hear of it


class RankError(MiniflowError, RuntimeError):
    """Ranks that are not doing the same thing."""


class Parts(NamedTuple):
    """Where each rank's rows lie in an array."""

    counts: list[int]
    starts: list[int]

    @staticmethod
    def in_turn(counts: list[int]) -> "Parts":
        return Parts(counts, [0, *accumulate(counts[:-1])])


class World:
    """A job of one process, and the interface of any job. Arrays are contiguous and on the host."""

    rank = local_rank = 0
    size = 1

    def meet(self, purpose: str, number: int = 0, patience: float = math.inf) -> list[int]:
        """Wait for all ranks, which must give the same purpose. Returns each one's number."""
        return self.meet_with(purpose, number, 0.0, patience)[0]

    def meet_with(
        self, purpose: str, number: int, value: float, patience: float = math.inf
    ) -> tuple[list[int], list[float]]:
        """The same, with a float from each too, which saves a second exchange."""
        return [number], [value]

    def sum(self, array: np.ndarray) -> None:
        """Replace a vector by its sum over the ranks, with the same bits on each."""

    def sum_own(self, rows: np.ndarray, counts: list[int]) -> np.ndarray:
        """This rank's part of the sum of `rows` over the ranks. The parts are as in `gather`."""
        return rows

    def gather(self, rows: np.ndarray, counts: list[int]) -> None:
        """Fill in the other ranks' parts of `rows`, where rank r's `counts[r]` rows follow rank r - 1's."""

    def broadcast(self, array: np.ndarray) -> None:
        """Replace an array by rank 0's."""

    def swap_counts(self, counts: list[int]) -> list[int]:
        """Send each rank its number. Returns the one from each."""
        return counts

    def all_to_all(self, source: np.ndarray, sent: Parts, target: np.ndarray, got: Parts) -> None:
        """Send each rank its part of `source`, and put what it sends in its part of `target`."""
        target[got.starts[0] :][: got.counts[0]] = source[sent.starts[0] :][: sent.counts[0]]

    def give_up(self, error: Exception) -> None:
        """Make the other ranks' next roll call raise this error. They must be sure to make one."""

    @contextmanager
    def together(self, purpose: str) -> Iterator[None]:
        """A block that ends on all ranks at once, or raises on all."""
        try:
            yield
        except Exception as error:
            self.give_up(error)
            raise
        self.meet(purpose)


class MPIWorld(World):
    def __init__(self, mpi: Any) -> None:
        _abort_on_errors()
        self._mpi, self._comm = mpi, mpi.COMM_WORLD.Dup()  # apart from the user's own messages
        self.rank, self.size = self._comm.rank, self._comm.size
        self._unfinished: list[tuple[Any, ...]] = []  # requests in progress, with their buffers
        machine = self._comm.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank = machine.rank
        if machine.size > 1:
            cores = (
                os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
            )
            users = Counter(core for theirs in machine.allgather(cores) for core in theirs)
            _limit_threads(max(1, len(cores) // max(users[core] for core in cores)))
        machine.Free()
        # MPI deletes this attribute when the user finalizes it. At exit it would be too late for Python.
        key = mpi.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        mpi.COMM_SELF.Set_attr(key, True)
        atexit.register(lambda: mpi.Is_finalized() or mpi.COMM_SELF.Delete_attr(key))

    def _roll_call(
        self, purpose: int, number: int = 0, value: float = 0.0, patience: float = math.inf
    ) -> list[tuple[Any, ...]]:
        """The ranks' purposes, numbers and values, if they come in time. Raises a failed rank's error."""
        packed = self._post(_ANSWER.pack(purpose, number, value))
        if not self._finish(patience):
            return []
        purposes, *_ = answers = [*zip(*_ANSWER.iter_unpack(packed), strict=True)]
        if _FAILED in purposes:
            packed = self._post(bytes(_NEWS_BYTES))
            self._finish()
            news = packed[(rank := purposes.index(_FAILED)) * _NEWS_BYTES :][:_NEWS_BYTES]
            kind, _, message = news.rstrip(b"\0").decode(errors="ignore").partition(" ")
            error = _error_kinds(MiniflowError).get(kind, RankError)(
                f"rank {rank} failed, so all ranks do: {message}"
            )
            error.from_rank = rank
            raise error
        return answers

    def _post(self, mine: bytes) -> bytearray:
        """Start to gather as many bytes from every rank. Returns where they will be."""
        answers = bytearray(self.size * len(mine))
        self._unfinished.append((self._comm.Iallgather(mine, answers), mine, answers))
        return answers

    def _finish(self, patience: float = math.inf) -> bool:
        """Wait for all that was posted, but only for so many seconds. Returns whether it came."""
        start = time.perf_counter()
        while self._unfinished and (waited := time.perf_counter() - start) < patience:
            if self._unfinished[0][0].Test():
                del self._unfinished[0]
            elif waited > _SPIN:  # MPI's own wait would hold on to the core
                time.sleep(min(waited / 50, 0.005))
            else:
                os.sched_yield()
        return not self._unfinished

    def give_up(self, error: Exception) -> None:
        if not (isinstance(error, RankError) or hasattr(error, "from_rank")):  # all ranks raise those
            news = f"{type(error).__name__} {error}".encode(errors="replace")[:_NEWS_BYTES]
            self._post(_ANSWER.pack(_FAILED, 0, 0.0))
            self._post(news.ljust(_NEWS_BYTES, b"\0"))
            self._finish(_NEWS_SECONDS)

    def _leave(self) -> None:
        while True:
            with suppress(MiniflowError):
                if set(self._roll_call(_ENDED)[0]) == {_ENDED}:
                    return

    def meet_with(
        self, purpose: str, number: int, value: float, patience: float = math.inf
    ) -> tuple[list[int], list[float]]:
        if not (answers := self._roll_call(zlib.crc32(purpose.encode()), number, value, patience)):
            raise RankError(f"rank {self.rank} has waited {patience:g} s for the others to {purpose}")
        purposes, numbers, values = answers
        if _ENDED in purposes:
            raise RankError(
                f"rank {purposes.index(_ENDED)} has ended, but rank {self.rank} still needs it to {purpose}; "
                "every rank must run the same number of steps, so feed an empty batch to one that is out "
                "of data"
            )
        if len(set(purposes)) > 1:
            all_purposes = self._comm.allgather(purpose)
            other = next(rank for rank, theirs in enumerate(all_purposes) if theirs != purpose)
            raise RankError(
                f"the ranks built different programs, or one gave up a step: rank {self.rank} is to "
                f"{purpose}, but rank {other} is to {all_purposes[other]}"
            )
        return [*numbers], [*values]

    def sum(self, array: np.ndarray) -> None:
        # MPI does not promise that Allreduce rounds alike on all ranks, so each element is summed on one,
        # or in the same order on all.
        if array.nbytes * self.size <= _SMALL_SUM:
            self._comm.Allgather(array, terms := np.empty((self.size, len(array)), array.dtype))
            np.add.reduce(terms, axis=0, out=array)
            return
        bounds = np.arange(self.size + 1) * len(array) // self.size
        counts = np.diff(bounds).tolist()
        self._comm.Allgatherv(self.sum_own(array, counts), (array, counts))

    def sum_own(self, rows: np.ndarray, counts: list[int]) -> np.ndarray:
        mine, width = np.empty((counts[self.rank], *rows.shape[1:]), rows.dtype), math.prod(rows.shape[1:])
        self._comm.Reduce_scatter(rows, mine, [count * width for count in counts])
        return mine

    def gather(self, rows: np.ndarray, counts: list[int]) -> None:
        if rows.size:
            width = rows.size // len(rows)
            self._comm.Allgatherv(self._mpi.IN_PLACE, (rows, [count * width for count in counts]))

    def broadcast(self, array: np.ndarray) -> None:
        flat = array.reshape(-1)
        for start in range(0, len(flat), 2**30):  # before MPI 4, a count has 32 bits
            self._comm.Bcast(flat[start : start + 2**30])

    def swap_counts(self, counts: list[int]) -> list[int]:
        self._comm.Alltoall(np.array(counts, np.int64), theirs := np.empty(self.size, np.int64))
        return theirs.tolist()

    def all_to_all(self, source: np.ndarray, sent: Parts, target: np.ndarray, got: Parts) -> None:
        width = math.prod(source.shape[1:])
        sent_sizes, got_sizes = (tuple([n * width for n in rows] for rows in parts) for parts in (sent, got))
        self._comm.Alltoallv((source, sent_sizes), (target, got_sizes))


def _error_kinds(base: type[Exception]) -> dict[str, Any]:
    """An exception class and all below it, by name."""
    below = (pair for kind in base.__subclasses__() for pair in _error_kinds(kind).items())
    return {base.__name__: base, **dict(below)}


def _limit_threads(threads: int) -> None:
    """Keep this rank's kernels and BLAS to its share of the machine."""
    from miniflow.backends.cpu import pool

    pool.limit(threads)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # for the libraries that load later
    controller = optional("threadpoolctl", "sharing cores between ranks").ThreadpoolController()
    for library in controller.lib_controllers:
        library.set_num_threads(min(library.num_threads, threads))


def _launched() -> bool:
    return any(name in os.environ for name in _LAUNCHER_VARIABLES)


def may_be_a_rank() -> bool:
    return _launched() or "mpi4py.MPI" in sys.modules


def world() -> World:
    """The job that this process is part of. A process that nothing suggests is a rank leaves MPI alone."""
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
    """Join the job. All ranks must."""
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
    return MPIWorld(mpi) if mpi.COMM_WORLD.size > 1 else World()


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
