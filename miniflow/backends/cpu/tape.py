"""The loop that runs a tape of tasks, and the loop of a worker thread, both in the kernel language.

Names in capitals are the offsets in bytes of 64-bit words. In the pool, each writer has its own cache line.
"""

from miniflow.backends.backend import FAILURE, RESUME
from miniflow.backends.cpu.intrinsics import exchange, fetch_add, invoke, peek, poke
from miniflow.backends.cpu.tuner import TUNERS_SIZE, learn, threads_for, tuner_for
from miniflow.jit.function import helper

# The pool: its number of threads, the C functions and the clock that it uses, the wave that is being shared
# out, whether a tape has the pool, and how many of the wave's chunks are done.
THREADS, ACQUIRE, RELEASE, YIELD, CLOCK, MONOTONIC = range(0, 48, 8)
FIRST_TASK, WAVE_FRAME, SHARING = range(128, 152, 8)
BUSY, DONE = 256, 384
SEATS, SEAT_SIZE = 512, 128  # a seat is one thread's queue of chunks, and the lock that it sleeps on
LEFT, END, ASLEEP, LOCK, POOL, WORKER = range(0, 48, 8)  # the seat's chunks END - LEFT to END are unclaimed

# A tape: a header, the tuners, and tasks up to one whose routine is 0. SLOTS is as `Frame.slots` gives it.
POOL_HANDLE, FRAME, SECONDS, NANOSECONDS, TUNERS = range(0, 40, 8)
TASKS, TASK_SIZE = TUNERS + TUNERS_SIZE, 24
ROUTINE, SLOTS, WAVE_SIZE = range(0, TASK_SIZE, 8)  # the last counts its wave's tasks from this one on
# A task whose ROUTINE is JUMP moves on by DISTANCE bytes, if the frame's word CONDITION is 0.
JUMP, CONDITION, DISTANCE = 1, SLOTS, WAVE_SIZE

THREAD_WORK = 32768  # elements that are worth another thread's while
PATIENCE = 2000  # how often an idle worker yields its core before it sleeps: about a millisecond
SPINS = 2000  # how often the caller looks for the last chunk's end before it yields


@helper
def size_of(task: int, frame: int, which: int) -> int:
    """0 for a task's chunks, and 1 for its work."""
    return peek(frame + 8 * peek(peek(task + SLOTS) + 8 * which))


@helper
def run_chunk(task: int, frame: int, chunk: int, worker: int) -> None:
    invoke(peek(task + ROUTINE), frame, peek(task + SLOTS) + 16, chunk, size_of(task, frame, 0), worker)


@helper
def share_of(task: int, frame: int, seat: int, sharing: int) -> tuple[int, int]:
    """A seat's range of chunks. It is alike in every task, so rows stay on the core that wrote them."""
    chunks, turn = size_of(task, frame, 0), peek(task + WAVE_SIZE) % max(sharing, 1)
    turn = turn if chunks < sharing else 0  # small tasks go round the seats
    return (chunks * seat + turn) // max(sharing, 1), (chunks * (seat + 1) + turn) // max(sharing, 1)


@helper
def run_claimed(pool: int, seat: int, index: int, worker: int) -> None:
    """The wave cannot end before this chunk does, so its fields are steady."""
    task, frame, sharing = peek(pool + FIRST_TASK), peek(pool + WAVE_FRAME), peek(pool + SHARING)
    first, end = share_of(task, frame, seat, sharing)
    while index >= end - first:
        index, task = index - (end - first), task + TASK_SIZE
        first, end = share_of(task, frame, seat, sharing)
    run_chunk(task, frame, first + index, worker)


@helper
def help_out(pool: int, worker: int) -> bool:
    """Run unclaimed chunks: this thread's own share first, and then the others'."""
    sharing, ran = peek(pool + SHARING), 0
    for turn in range(sharing if worker < sharing else 0):
        number = worker + turn - (sharing if worker + turn >= sharing else 0)
        seat = pool + SEATS + SEAT_SIZE * number
        while peek(seat + LEFT) > 0:
            left = fetch_add(seat + LEFT, -1)
            if left > 0:
                run_claimed(pool, number, peek(seat + END) - left, worker)
                ran += 1
    if ran:
        fetch_add(pool + DONE, ran)
    return ran > 0


@helper
def work(seat: int) -> None:
    """A worker's life: help, keep watch for a while, then sleep until woken."""
    pool, idle = peek(seat + POOL), 0
    while True:
        idle = 0 if help_out(pool, peek(seat + WORKER)) else idle + 1
        if idle > PATIENCE:
            exchange(seat + ASLEEP, 1)
            invoke(peek(pool + ACQUIRE), peek(seat + LOCK), 1)
            idle = 0
        elif idle:
            invoke(peek(pool + YIELD))


@helper
def share_out(pool: int, first: int, end: int, frame: int, chunks: int, sharing: int) -> None:
    """Offer a wave's chunks to the workers. The caller works too, and never waits for a sleeper."""
    poke(pool + FIRST_TASK, first)
    poke(pool + WAVE_FRAME, frame)
    poke(pool + SHARING, sharing)
    poke(pool + DONE, 0)
    for number in range(sharing):
        seat, count = pool + SEATS + SEAT_SIZE * number, 0
        for task in range(first, end, TASK_SIZE):
            start, stop = share_of(task, frame, number, sharing)
            count += stop - start
        poke(seat + END, count)
        exchange(seat + LEFT, count)
        if peek(seat + ASLEEP) and exchange(seat + ASLEEP, 0):
            invoke(peek(pool + RELEASE), peek(seat + LOCK))
    help_out(pool, 0)
    spins = 0
    while peek(pool + DONE) < chunks:
        spins += 1
        if spins > SPINS:
            invoke(peek(pool + YIELD))


@helper
def now(pool: int, tape: int) -> int:
    invoke(peek(pool + CLOCK), peek(pool + MONOTONIC), tape + SECONDS)
    return peek(tape + SECONDS) * 10**9 + peek(tape + NANOSECONDS)


@helper
def play(tape: int) -> None:
    """Run the waves in turn, until one fails. While another thread has the pool, run them alone."""
    pool, frame = peek(peek(tape + POOL_HANDLE)), peek(tape + FRAME)
    first, most = tape + TASKS + peek(frame + 8 * RESUME), peek(pool + THREADS)
    tuner = threads = began = total = 0
    while peek(first + ROUTINE) and not peek(frame + 8 * FAILURE):
        if peek(first + ROUTINE) == JUMP:
            first += TASK_SIZE if peek(frame + 8 * peek(first + CONDITION)) else peek(first + DISTANCE)
            continue
        end, chunks, amount = first + TASK_SIZE * peek(first + WAVE_SIZE), 0, 0
        for task in range(first, end, TASK_SIZE):
            chunks, amount = chunks + size_of(task, frame, 0), amount + size_of(task, frame, 1)
        useful = min(most, chunks, amount // THREAD_WORK)
        if useful > 1 and not tuner:
            tuner = tuner_for(tape + TUNERS, amount)
            threads, began = threads_for(tuner, most), now(pool, tape)
        total += amount if tuner else 0
        if min(threads, useful) > 1 and not exchange(pool + BUSY, 1):
            share_out(pool, first, end, frame, chunks, min(threads, useful))
            exchange(pool + BUSY, 0)
        else:
            for task in range(first, end, TASK_SIZE):
                for chunk in range(size_of(task, frame, 0)):
                    run_chunk(task, frame, chunk, 0)
        first = end
    poke(frame + 8 * RESUME, first - tape - TASKS if peek(frame + 8 * FAILURE) else 0)
    if tuner and not peek(frame + 8 * FAILURE):
        learn(tuner, ((now(pool, tape) - began) << 20) // max(total, 1), most)
