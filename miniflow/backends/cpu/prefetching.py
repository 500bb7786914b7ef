"""Prefetches a routine's next block of rows during its products, while memory would otherwise be idle.

The routine puts that block's ranges of addresses in a queue, and `dot` takes a part of the first one for each
column of tiles. A queue's words are the address of its first range, each range's start and end, and a zero.
"""

from collections.abc import Sequence

from miniflow.backends.cpu.intrinsics import peek, poke
from miniflow.jit import tree
from miniflow.jit.builder import Builder, Region
from miniflow.jit.function import helper
from miniflow.jit.tree import INT, ZERO, Buffer, Expr

MAX_RANGES = 14
QUEUE = Buffer("prefetch_queue", INT, 2 * MAX_RANGES + 2)
MAX_STEP = 32  # bytes from one iteration's prefetch to the next; a faster pace would only wait for memory


def fill_queue(b: Builder, regions: Sequence[Region]) -> None:
    def address(buffer: Buffer, index: Expr) -> Expr:
        b.block.append(tree.Intrinsic(found := b.var(INT), "address", (index,), (buffer,)))
        return found

    words = [address(QUEUE, ZERO + 1)]
    for region in regions[:MAX_RANGES]:
        words += address(region.buffer, region.offset), address(region.buffer, region.offset + region.size)
    for index, word in enumerate([*words, ZERO]):
        b.store(Region(QUEUE, ZERO, None, ZERO), index, word)
    b.locals.append(QUEUE)


@helper
def plan_prefetches(queue: int, iterations: int, start: int, size: int) -> tuple[int, int]:
    """The first address and the step of a prefetch in each of a loop's iterations.

    They go through the queue's first range. If there is none, they go through `size` bytes from `start`.
    """
    first = peek(queue) if queue else 0
    queued = first != 0 and peek(first) != 0
    at, left = start, size
    if queued:
        at, left = peek(first), peek(first + 8) - peek(first)
    step = min((left + iterations - 1) // max(iterations, 1), MAX_STEP)
    if queued:
        poke(first, at + step * iterations)
        if step * iterations >= left:
            poke(queue, first + 16)
    return at, step
