"""All that Numba compiles: kernels, and the two loops of the thread pool. Imported only on a cache miss."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from miniflow.jit import tree
from miniflow.jit.cpu import emit, layout
from miniflow.jit.cpu.values import I32, I64

WORDS = types.CPointer(types.int64)


def _cfunc(function: Callable[..., None], *arguments: Any) -> Any:
    return numba.cfunc(types.void(*arguments), error_model="numpy", boundscheck=False)(function)


def _instruction(result: Any, build: Callable[..., Any]) -> Any:
    """A Numba intrinsic whose code is `build(builder, *arguments)`. It takes them as a tuple."""

    @intrinsic
    def instruction(_: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            values = [builder.extract_value(given[0], index) for index in range(len(arguments))]
            value = build(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        return result(arguments), generate

    return instruction


def kernel(definition: tree.Kernel) -> Any:
    body = _instruction(
        types.void, lambda b, *arguments: b.call(emit.define(b.module, definition), arguments)
    )

    def entry(frame: Any, slots: Any, chunk: int, chunks: int, worker: int) -> None:
        body((frame, slots, chunk, chunks, worker))

    return _cfunc(entry, WORDS, WORDS, types.int64, types.int64, types.int64)


def _call(b: Any, address: Any, *arguments: Any) -> Any:
    return b.call(b.inttoptr(address, ir.FunctionType(I32, [I64] * len(arguments)).as_pointer()), arguments)


call = _instruction(types.void, _call)
words = _instruction(WORDS, lambda b, address: b.inttoptr(address, I64.as_pointer()))
load = _instruction(types.int64, lambda b, at, i: b.load_atomic(b.gep(at, [i]), "seq_cst", 8))
add = _instruction(types.int64, lambda b, at, i, n: b.atomic_rmw("add", b.gep(at, [i]), n, "seq_cst"))
swap = _instruction(types.int64, lambda b, at, i, n: b.atomic_rmw("xchg", b.gep(at, [i]), n, "seq_cst"))

inlined = numba.njit(error_model="numpy", boundscheck=False, forceinline=True, no_cpython_wrapper=True)


@inlined
def help_out(pool: Any, worker: int) -> bool:
    """Run unclaimed chunks: this thread's own share first, so that its cache stays warm, then the others'."""
    threads, ran = pool[layout.THREADS], 0
    for turn in range(threads if worker < threads else 0):
        seat = layout.SEATS + layout.SEAT * ((worker + turn) % threads)
        while load((pool, seat + layout.LEFT)) > 0:
            left = add((pool, seat + layout.LEFT, -1))
            if left > 0:  # the job cannot end before this chunk does, so its fields are steady
                job = pool[layout.KERNEL], pool[layout.FRAME], pool[layout.SLOTS]
                call((*job, pool[seat + layout.END] - left, pool[layout.CHUNKS], worker))
                ran += 1
    if ran:
        add((pool, layout.DONE, ran))
    return ran > 0


def _work(seat: Any) -> None:
    """A worker's life: help, keep watch for a while, then sleep until woken."""
    pool, idle = words((seat[layout.POOL],)), 0
    while True:
        idle = 0 if help_out(pool, seat[layout.WORKER]) else idle + 1
        if idle > layout.PATIENCE:
            swap((seat, layout.ASLEEP, 1))
            call((pool[layout.ACQUIRE], seat[layout.LOCK], 1))
            idle = 0
        elif idle:
            call((pool[layout.YIELD],))


@inlined
def share_out(pool: Any, kernel: int, frame: int, slots: int, chunks: int) -> None:
    """Offer a kernel's chunks to the workers. The caller works too, and never waits for a sleeper."""
    threads = pool[layout.THREADS]
    pool[layout.KERNEL], pool[layout.FRAME], pool[layout.SLOTS] = kernel, frame, slots
    pool[layout.CHUNKS], pool[layout.DONE] = chunks, 0
    sharing = min(threads, chunks)
    for thread in range(sharing):
        seat = layout.SEATS + layout.SEAT * thread
        pool[seat + layout.END] = chunks * (thread + 1) // sharing
        swap((pool, seat + layout.LEFT, pool[seat + layout.END] - chunks * thread // sharing))
        if load((pool, seat + layout.ASLEEP)) and swap((pool, seat + layout.ASLEEP, 0)):
            call((pool[layout.RELEASE], pool[seat + layout.LOCK]))
    help_out(pool, 0)
    spins = 0
    while load((pool, layout.DONE)) < chunks:
        spins += 1
        if spins > layout.SPINS:
            call((pool[layout.YIELD],))


def _play(tape: Any) -> None:
    """Run a tape's kernels in turn, until one fails. While another thread has the pool, run them alone."""
    pool, address = words((words((tape[0],))[0],)), tape[1]
    frame, entry = words((address,)), 2
    while tape[entry] and not frame[0]:
        kernel, slots, chunks = tape[entry], tape[entry + 1], frame[tape[entry + 2]]
        if chunks > 1 and pool[layout.THREADS] > 1 and not swap((pool, layout.BUSY, 1)):
            share_out(pool, kernel, address, slots, chunks)
            swap((pool, layout.BUSY, 0))
        else:
            for chunk in range(chunks):
                call((kernel, address, slots, chunk, chunks, 0))
        if not frame[0]:
            call((kernel, address, slots, chunks, chunks, 0))
        entry += 3


def work() -> Any:
    return _cfunc(_work, WORDS)


def play() -> Any:
    return _cfunc(_play, WORDS)
