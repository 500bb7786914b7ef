"""The exchanges between the ranks of an MPI job.

Every exchange opens with a roll call, in which each rank says what it has come for. A rank that has ended,
skipped a step or built another model is therefore an error on the others, where MPI alone would hang.
"""

import atexit
import math
import os
import struct
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from miniflow.core.errors import MiniflowError

_SPIN_SECONDS = 0.005  # a waiting rank polls for this long before it sleeps, since a core is slow to wake
_WARNING_SECONDS = 10.0  # after this long, a rank that will not wait for ever says what it is waiting for
_ENDED, _FAILED = -1, -2  # in a roll call, in place of a purpose
_ANSWER = struct.Struct("<qqd")  # one rank's part of a roll call: its purpose, a number and a float
_SMALL_SUM = 2**16  # if all ranks' terms together have at most this many bytes, each rank adds them all
_ERROR_BYTES = 1024  # the other ranks get this much of a failed rank's error message
_ERROR_SECONDS = 2.0  # a failed rank waits this long for them to receive it


class RankError(MiniflowError, RuntimeError):
    """Ranks that are not doing the same thing."""


class Parts(NamedTuple):
    """Where each rank's rows lie in an array."""

    counts: list[int]
    starts: list[int]

    @staticmethod
    def in_turn(counts: list[int]) -> "Parts":
        """Parts that lie end to end, in the order of the ranks."""
        return Parts(counts, [0, *accumulate(counts[:-1])])

    def times(self, width: int) -> tuple[list[int], list[int]]:
        """The counts and starts in elements, for rows of this width."""
        return [count * width for count in self.counts], [start * width for start in self.starts]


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
        """Like `meet`, but also returns each rank's float, which saves a second exchange."""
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
        """Send `counts[r]` to each rank r. Returns the count that each rank sent to this one."""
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
    def __init__(self, mpi: Any, local_rank: int) -> None:
        self._mpi, self._comm = mpi, mpi.COMM_WORLD.Dup()  # apart from the user's own messages
        self.rank, self.size, self.local_rank = self._comm.rank, self._comm.size, local_rank
        self._unfinished: list[tuple[Any, ...]] = []  # requests in progress, with their buffers
        # Set once this rank has given up waiting. MPI cannot withdraw its roll call, so the job cannot go on.
        self._timeout: RankError | None = None
        # MPI deletes this attribute when the user finalizes it. At exit it would be too late for Python.
        key = mpi.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        mpi.COMM_SELF.Set_attr(key, True)
        atexit.register(lambda: mpi.Is_finalized() or mpi.COMM_SELF.Delete_attr(key))

    def _post(self, mine: bytes) -> bytearray:
        """Start to gather this many bytes from every rank. Returns the buffer that they will arrive in."""
        answers = bytearray(self.size * len(mine))
        self._unfinished.append((self._comm.Iallgather(mine, answers), mine, answers))
        return answers

    def _finish(self, patience: float = math.inf) -> bool:
        """Wait for all posted requests, for at most `patience` seconds. Returns whether they finished."""
        start = time.perf_counter()
        while self._unfinished and (waited := time.perf_counter() - start) < patience:
            if self._unfinished[0][0].Test():
                del self._unfinished[0]
            elif waited > _SPIN_SECONDS:  # MPI's own wait would hold on to the core
                time.sleep(min(waited / 50, 0.005))
            else:
                os.sched_yield()
        return not self._unfinished

    def _wait_to(self, purpose: str, patience: float) -> None:
        """Wait for a roll call. A slow rank looks like one that will never come, so warn before giving up."""
        quiet = math.inf if patience == math.inf else min(patience, _WARNING_SECONDS)
        if self._finish(quiet):
            return
        waiting = f"for the others to {purpose}"
        print(
            f"miniflow: rank {self.rank} is waiting {waiting}; it will give up after {patience:g} s",
            file=sys.stderr,
            flush=True,
        )
        if not self._finish(patience - quiet):
            self._timeout = RankError(f"rank {self.rank} has waited {patience:g} s {waiting}")
            raise self._timeout

    def _answers(self, packed: bytearray) -> list[tuple[Any, ...]]:
        """The purposes, numbers and values in a finished roll call. Raises a failed rank's error."""
        answers = [*zip(*_ANSWER.iter_unpack(packed), strict=True)]
        if _FAILED in answers[0]:
            raise self._error_of(answers[0].index(_FAILED))
        return answers

    def _error_of(self, rank: int) -> Exception:
        """Receive the error that a rank sends in `give_up`."""
        packed = self._post(bytes(_ERROR_BYTES))
        self._finish()
        text = packed[rank * _ERROR_BYTES :][:_ERROR_BYTES].rstrip(b"\0").decode(errors="ignore")
        name, _, message = text.partition(" ")
        kind = _error_kinds(MiniflowError).get(name, RankError)
        error = kind(f"rank {rank} failed, so all ranks do: {message}")
        error.from_rank = rank
        return error

    def give_up(self, error: Exception) -> None:
        if isinstance(error, RankError) or hasattr(error, "from_rank"):  # the others have no need to be told
            return
        text = f"{type(error).__name__} {error}".encode(errors="replace")[:_ERROR_BYTES]
        self._post(_ANSWER.pack(_FAILED, 0, 0.0))
        self._post(text.ljust(_ERROR_BYTES, b"\0"))
        self._finish(_ERROR_SECONDS)

    def _leave(self) -> None:
        """Tell every roll call that this rank has ended, until all ranks have."""
        if self._timeout:
            self._comm.Abort(1)
        while True:
            packed = self._post(_ANSWER.pack(_ENDED, 0, 0.0))
            self._finish()
            with suppress(MiniflowError):
                if set(self._answers(packed)[0]) == {_ENDED}:
                    return

    def meet_with(
        self, purpose: str, number: int, value: float, patience: float = math.inf
    ) -> tuple[list[int], list[float]]:
        if self._timeout:
            raise RankError(f"the job cannot go on, since {self._timeout}")
        packed = self._post(_ANSWER.pack(zlib.crc32(purpose.encode()), number, value))
        self._wait_to(purpose, patience)
        purposes, numbers, values = self._answers(packed)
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
            array[...] = _add_up(terms)
            return
        bounds = np.arange(self.size + 1) * len(array) // self.size
        counts = np.diff(bounds).tolist()
        self._comm.Allgatherv(self.sum_own(array, counts), (array, counts))

    def sum_own(self, rows: np.ndarray, counts: list[int]) -> np.ndarray:
        # This is a Reduce_scatter, but MPICH's takes several times as long.
        mine = counts[self.rank]
        terms = np.empty((self.size * mine, *rows.shape[1:]), rows.dtype)
        self.all_to_all(rows, Parts.in_turn(counts), terms, Parts.in_turn([mine] * self.size))
        return _add_up(terms.reshape(self.size, mine, *rows.shape[1:]))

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
        self._comm.Alltoallv((source, sent.times(width)), (target, got.times(width)))


@np.errstate(all="ignore")  # as in any kernel; a warning that was made an error would stop only one rank
def _add_up(terms: np.ndarray) -> np.ndarray:
    """The sum over the first axis, taken in order and in place."""
    for term in terms[1:]:
        terms[0] += term
    return terms[0]


def _error_kinds(base: type[Exception]) -> dict[str, Any]:
    """An exception class and all below it, by name."""
    below = (pair for kind in base.__subclasses__() for pair in _error_kinds(kind).items())
    return {base.__name__: base, **dict(below)}
