"""The host's loop that queues a tape of commands on a GPU, in the kernel language.

Names in capitals are the offsets in bytes of 64-bit words. A WORD is the address of one in the frame.
"""

from miniflow.backends.backend import FAILURE, RESUME
from miniflow.backends.cpu.intrinsics import invoke, peek, poke
from miniflow.backends.cpu.objects import C_INT
from miniflow.backends.cuda import driver, teams
from miniflow.jit.function import helper

# A queue, which a plan's tapes share.
#   STATUS     the GPU memory in which kernels report a failed `require`
#   REPORT     its copy in pinned memory
#   UNREAD     whether a kernel that can fail has been launched since the status was last known to be zero
#   EVENT      recorded after each copy
#   WAITS      counts the waits for that event
#   FAULT      the failure code under which an error of the driver is reported
#   FUNCTIONS  the addresses of the driver's functions, and then of C_FUNCTIONS
FRAME, STREAM, STATUS, REPORT, UNREAD, EVENT, WAITS, FAULT, FUNCTIONS = range(0, 72, 8)
C_FUNCTIONS = ("memcpy", "memcmp")
_AT = {name: FUNCTIONS + 8 * index for index, name in enumerate((*driver.FUNCTIONS, *C_FUNCTIONS))}
STATUS_SIZE = 8 * RESUME  # it is laid out as the start of a frame

# A tape: its queue, and the addresses of its commands, up to a 0. A command starts with its kind.
QUEUE, COMMANDS, KIND = 0, 8, 0
JUMP, HOST_TASK, LAUNCH, UPLOAD, SEND_REPORT, READ_REPORT = range(6)
CONDITION_WORD, TARGET = 8, 16  # a jump goes to the command of this number if the word is 0
ROUTINE, SLOTS = 8, 16  # of a host task, which is one chunk; a slot for each of its sources follows
# A launch.
#   HANDLER    the failure code that makes Python load the kernel
#   KERNEL     0 until then
#   ARGUMENTS  points to the addresses of its arguments, as cuLaunchKernel takes them
#   GUARDS     pairs of a word and a truth, up to a 0. If there are any, it runs only if one of them holds.
HANDLER, KERNEL, CHUNKS_WORD, TEAM_WORD, CAN_FAIL, ARGUMENTS, GUARDS = range(8, 64, 8)
# An upload. Its HANDLER makes Python allocate PINNED on the host and BLOCK on the GPU.
#   LEAST, MOST  the range of sizes, in bytes, that those two suit
#   SENT         how many bytes of BLOCK are a copy of PINNED
#   SENT_AFTER   the queue's WAITS when they were sent
#   ITEMS        the address of each item, up to a 0. The last line below lays out an item.
PINNED, BLOCK, LEAST, MOST, SENT, SENT_AFTER, ITEMS = range(16, 72, 8)
SOURCE_WORD, TARGET_WORD, IS_OFFSETS, ITEM_SIZE, AXIS_WORDS = range(0, 40, 8)  # the last go on up to a 0

ALIGNMENT = 256

teams_in_block = helper(teams.teams_in_block)


@helper
def named(queue: int, name: str) -> int:
    return peek(queue + _AT[name])


@helper
def stop(queue: int, code: int, value: int) -> None:
    """Leave a failure in the frame, unless there is one."""
    failure = peek(queue + FRAME) + 8 * FAILURE
    if not peek(failure):
        poke(failure, code)
        poke(failure + 8, value)


@helper
def check(queue: int, result: int) -> bool:
    """Whether a call of the driver has succeeded."""
    if result & C_INT:
        stop(queue, peek(queue + FAULT), result & C_INT)
    return result & C_INT == 0


@helper
def has_work(command: int) -> bool:
    guard, found = command + GUARDS, peek(command + GUARDS) == 0
    while peek(guard):
        found = found or (peek(peek(guard)) != 0) == (peek(guard + 8) != 0)
        guard += 16
    return found and peek(peek(command + CHUNKS_WORD)) > 0


@helper
def launch(queue: int, command: int) -> None:
    """Launch a team for each chunk. The driver copies the arguments before it returns."""
    kernel, team = peek(command + KERNEL), peek(peek(command + TEAM_WORD))
    if not kernel:
        stop(queue, peek(command + HANDLER), 0)
        return
    rows = teams_in_block(team)
    blocks = -(-peek(peek(command + CHUNKS_WORD)) // max(rows, 1))
    blocks = min(blocks, C_INT)  # too many must be refused, not cut to 32 bits
    launcher, stream, given = named(queue, "cuLaunchKernel"), peek(queue + STREAM), peek(command + ARGUMENTS)
    poke(queue + UNREAD, peek(queue + UNREAD) | peek(command + CAN_FAIL))
    check(queue, invoke(launcher, kernel, blocks, 1, 1, team, rows, 1, 0, stream, given, 0))


@helper
def record(queue: int) -> bool:
    return check(queue, invoke(named(queue, "cuEventRecord"), peek(queue + EVENT), peek(queue + STREAM)))


@helper
def wait(queue: int) -> bool:
    """Wait for the last copy, though not for the kernels behind it."""
    done = check(queue, invoke(named(queue, "cuEventSynchronize"), peek(queue + EVENT)))
    poke(queue + WAITS, peek(queue + WAITS) + done)
    return done


@helper
def size_of(item: int) -> int:
    """The bytes to send. They are 0 for a feed that is on the GPU already, and so has no source."""
    count, axis = 1, item + AXIS_WORDS
    while peek(axis):
        count, axis = count * peek(peek(axis)), axis + 8
    return (count + peek(item + IS_OFFSETS)) * peek(item + ITEM_SIZE) if peek(peek(item + SOURCE_WORD)) else 0


@helper
def lay_out(queue: int, command: int) -> tuple[int, bool]:
    """Place the items in the block. Returns their size, and whether all are offsets that it still holds."""
    entry, end, is_there = command + ITEMS, 0, True
    while peek(entry):
        item = peek(entry)
        source, size = peek(peek(item + SOURCE_WORD)), size_of(item)
        if source:
            poke(peek(item + TARGET_WORD), peek(command + BLOCK) + end)
            is_there = is_there and peek(item + IS_OFFSETS) != 0 and end + size <= peek(command + SENT)
            if is_there:
                difference = invoke(named(queue, "memcmp"), peek(command + PINNED) + end, source, size)
                is_there = difference & C_INT == 0
        entry, end = entry + 8, end + size + -size % ALIGNMENT
    return end, is_there


@helper
def upload(queue: int, command: int) -> None:
    """Gather the items in pinned memory, and send them in one copy."""
    total, is_there = lay_out(queue, command)
    if is_there:
        return
    if not peek(command + LEAST) <= total <= peek(command + MOST):
        stop(queue, peek(command + HANDLER), total)
        return
    if peek(command + SENT_AFTER) == peek(queue + WAITS):  # the last copy may still be reading
        if not wait(queue):
            return
    entry, pinned, block = command + ITEMS, peek(command + PINNED), peek(command + BLOCK)
    while peek(entry):
        item = peek(entry)
        if size_of(item):
            place = pinned + peek(peek(item + TARGET_WORD)) - block
            invoke(named(queue, "memcpy"), place, peek(peek(item + SOURCE_WORD)), size_of(item))
        entry += 8
    poke(command + SENT, 0)
    poke(command + SENT_AFTER, peek(queue + WAITS))
    if check(queue, invoke(named(queue, "cuMemcpyHtoDAsync_v2"), block, pinned, total, peek(queue + STREAM))):
        poke(command + SENT, total if record(queue) else 0)


@helper
def send_report(queue: int) -> None:
    copy, stream = named(queue, "cuMemcpyDtoHAsync_v2"), peek(queue + STREAM)
    if check(queue, invoke(copy, peek(queue + REPORT), peek(queue + STATUS), STATUS_SIZE, stream)):
        record(queue)


@helper
def read_report(queue: int) -> None:
    if wait(queue):
        invoke(named(queue, "memcpy"), peek(queue + FRAME) + 8 * FAILURE, peek(queue + REPORT), STATUS_SIZE)
        poke(queue + UNREAD, peek(peek(queue + REPORT)))


@helper
def play(tape: int) -> None:
    """Stops at a failure. The next call goes on after a host task, and tries any other command again."""
    queue = peek(tape + QUEUE)
    frame = peek(queue + FRAME)
    number, failure = peek(frame + 8 * RESUME), frame + 8 * FAILURE
    while not peek(failure) and peek(tape + COMMANDS + 8 * number):
        command = peek(tape + COMMANDS + 8 * number)
        kind = peek(command + KIND)
        if kind == JUMP:
            number = number if peek(peek(command + CONDITION_WORD)) else peek(command + TARGET) - 1
        elif kind == HOST_TASK:
            invoke(peek(command + ROUTINE), frame, command + SLOTS, 0, 1, 0)
        elif kind == LAUNCH:
            if has_work(command):
                launch(queue, command)
        elif kind == UPLOAD:
            upload(queue, command)
        elif peek(queue + UNREAD):
            if kind == SEND_REPORT:
                send_report(queue)
            else:
                read_report(queue)
        number += kind == HOST_TASK or not peek(failure)
    poke(frame + 8 * RESUME, number if peek(failure) else 0)
