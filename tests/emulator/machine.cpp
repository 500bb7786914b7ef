// Runs a CUDA grid on the host: one block at a time, with a fiber for each thread.
//
// Kernels are compiled with -fsanitize=thread, which reports each memory access to the hooks below, and with
// UBSan's traps. A launch fails on an access outside the allocations, a misaligned one, a race, a barrier or
// shuffle that not all of its threads reach, or undefined arithmetic.
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <map>

#include "device.h"

namespace {

constexpr unsigned STACK = 1 << 18;
constexpr uint32_t SEVERAL = ~0u;

enum State { READY, DONE, AT_BLOCK_BARRIER, AT_WARP_BARRIER, AT_SHUFFLE };

struct Thread {
    jmp_buf place;
    State state;
    unsigned mask, source, barriers;
    uint64_t bits, received;
};

// Who last touched a word. Two accesses are ordered if one thread made both, or a team's barrier parts them.
struct Touch { uint32_t thread, team, barriers; };
struct Shadow { uint32_t stamp; Touch write, read; };
struct Allocation { uintptr_t end; uint64_t last_ticket; Shadow* shadow; unsigned grain; };

Thread threads[MAX_THREADS];
char stacks[MAX_THREADS][STACK];
jmp_buf scheduler;
std::map<uintptr_t, Allocation> allocations;
char fault[256];

const Entry* entry;
void** arguments;
Coordinates block_size;
unsigned block, current;
unsigned at_block_barrier;  // the threads' count of barriers after the block's last one
uint64_t launch_ticket;  // its place in the driver's order
uint32_t launch_stamp, block_stamp, stamps;
Shadow shared_shadow[48 << 10];

void yield(State state) {
    threads[current].state = state;
    if (!_setjmp(threads[current].place)) _longjmp(scheduler, 1);
}

void refuse(const char* what) {
    if (!*fault) snprintf(fault, sizeof fault, "the emulator found %s (block %u, thread %u)", what, block, current);
}

void stop(const char* what) {
    refuse(what);
    yield(DONE);
}

void live() {
    for (;;) {
        yield(DONE);
        entry->run(arguments);
    }
}

void start_fibers() {
    for (current = 0; current < MAX_THREADS; ++current) {
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[current], 0, STACK};
        makecontext(&context, live, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

void resume(unsigned thread) {
    current = thread;
    if (!_setjmp(scheduler)) _longjmp(threads[current].place, 1);
}

// Lets the threads that wait with this one go on, if all of them have arrived.
bool release(unsigned thread, unsigned count) {
    const State state = threads[thread].state;
    const unsigned mask = threads[thread].mask;
    const bool all = state == AT_BLOCK_BARRIER;
    const unsigned first = all ? 0 : thread & ~31u, end = all ? count : first + 32;
    unsigned live = count;  // a block's barrier does not wait for its last warps if they have exited
    while (all && threads[live - 1].state == DONE) --live;
    auto takes_part = [&](unsigned other) { return all ? other / 32 * 32 < live : mask >> (other & 31) & 1; };
    for (unsigned other = first; other < end; ++other) {
        if (takes_part(other) && (other >= count || threads[other].state != state || threads[other].mask != mask)) return false;
    }
    unsigned barriers = 0;  // warps may have passed different numbers of their own
    uint64_t votes = 0;
    for (unsigned other = first; other < end; ++other) {
        if (takes_part(other)) votes |= threads[other].bits;
        if (takes_part(other) && threads[other].barriers > barriers) barriers = threads[other].barriers;
    }
    for (unsigned other = first; other < end; ++other) {
        if (!takes_part(other)) continue;
        threads[other].state = READY;
        if (state == AT_SHUFFLE) threads[other].received = threads[threads[other].source].bits;
        else threads[other].barriers = barriers + 1, threads[other].received = votes;
    }
    if (all) at_block_barrier = barriers + 1;
    return true;
}

void run_block() {
    const unsigned count = block_size.x * block_size.y;
    block_stamp = ++stamps, at_block_barrier = 0;
    memset(entry->shared, 0xff, entry->shared_end - entry->shared);
    for (unsigned i = 0; i < count; ++i) threads[i].state = READY, threads[i].barriers = 0;
    for (bool waiting = true; waiting;) {
        for (unsigned i = 0; i < count && !*fault; ++i) {
            if (threads[i].state == READY) resume(i);
        }
        bool moved = waiting = false;
        for (unsigned i = 0; i < count && !*fault; ++i) {
            if (threads[i].state > DONE) waiting = true, moved |= release(i, count);
        }
        if (waiting && !moved) return refuse("threads wait at a barrier or shuffle that others never reach");
    }
}

bool races(const Touch& earlier, const Touch& now) {
    if (!earlier.team || earlier.thread == now.thread) return false;
    if (earlier.team != now.team || earlier.barriers == now.barriers) return true;
    if (earlier.barriers < at_block_barrier || earlier.thread == SEVERAL) return false;
    // A row of the block may be cut into smaller teams, whose barriers order only their own threads.
    return earlier.thread / 32 != now.thread / 32 || !(threads[current].mask >> (earlier.thread & 31) & 1);
}

void record(Shadow& shadow, uint32_t stamp, bool writes) {
    if (shadow.stamp != stamp) shadow = {stamp};
    const uint32_t thread = block * block_size.x * block_size.y + current;
    const Touch now = {thread, thread / block_size.x + 1, threads[current].barriers};
    if (races(shadow.write, now) || (writes && races(shadow.read, now))) stop("a race on memory");
    if (writes) shadow.write = now;
    else if (!races(shadow.read, now)) shadow.read = now;
    else shadow.read = {SEVERAL, shadow.read.team == now.team ? now.team : SEVERAL, now.barriers};
}

inline void touch(void* pointer, size_t size, bool writes) {
    const uintptr_t at = (uintptr_t)pointer;
    if (at - (uintptr_t)stacks[current] < STACK) return;
    if (at % (size < 16 ? size : 16)) stop("a misaligned access");
    if (pointer >= entry->shared && (char*)pointer + size <= entry->shared_end) {
        Shadow* shadow = shared_shadow + ((char*)pointer - entry->shared);
        for (size_t i = 0; i < size; i += 4) record(shadow[i], block_stamp, writes);
        return;
    }
    auto found = allocations.upper_bound(at);
    if (found == allocations.begin() || at + size > (--found)->second.end) stop("an access out of bounds");
    auto& [start, allocation] = *found;
    if (launch_ticket > allocation.last_ticket) stop("memory that was freed before the launch");
    if (const unsigned grain = size % 4 ? 1 : 4; !allocation.shadow || grain < allocation.grain) {
        free(allocation.shadow);
        allocation.shadow = (Shadow*)calloc((allocation.end - start) / grain + 1, sizeof(Shadow));
        allocation.grain = grain;
    }
    for (size_t i = 0; i < size; i += allocation.grain) {
        record(allocation.shadow[(at + i - start) / allocation.grain], launch_stamp, writes);
    }
}

void trapped(int) { stop("undefined behaviour"); }

}  // namespace

extern "C" {

Coordinates emulated_thread() { return {current % block_size.x, current / block_size.x}; }
Coordinates emulated_block() { return {block, 0}; }
Coordinates emulated_block_size() { return block_size; }

int __syncthreads_or(int truth) {
    threads[current].mask = 0, threads[current].bits = truth != 0;
    yield(AT_BLOCK_BARRIER);
    return threads[current].received;
}

void __syncthreads() { __syncthreads_or(0); }

void __syncwarp(unsigned mask) {
    if (!(mask >> (current & 31) & 1)) stop("a thread is missing from its own mask");
    threads[current].mask = mask;
    yield(AT_WARP_BARRIER);
}

unsigned long long emulated_shuffle(unsigned mask, unsigned long long bits, int lane, bool by_xor, int width) {
    Thread& thread = threads[current];
    thread.source = (current & -width) | ((by_xor ? current ^ lane : lane) & (width - 1));
    if (!(mask >> (current & 31) & mask >> (thread.source & 31) & 1)) stop("a shuffle outside its mask");
    thread.mask = mask, thread.bits = bits;
    yield(AT_SHUFFLE);
    return thread.received;
}

unsigned long long atomicCAS(unsigned long long* at, unsigned long long expected, unsigned long long value) {
    const unsigned long long old = *at;
    if (old == expected) *at = value;
    return old;
}

#define HOOKS(size) \
    void __tsan_read##size(void* at) { touch(at, size, false); } \
    void __tsan_write##size(void* at) { touch(at, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t size) { touch(at, size, false); }
void __tsan_write_range(void* at, size_t size) { touch(at, size, true); }
void __tsan_init() {}

// For driver.cpp.

void allocated(uintptr_t start, size_t size) { allocations[start] = {start + size, ~0ull}; }
void freed(uintptr_t start, uint64_t ticket) { allocations[start].last_ticket = ticket; }

void forget(uintptr_t start) {
    free(allocations[start].shadow);
    allocations.erase(start);
}

bool is_allocated(uintptr_t at, size_t size) {
    auto found = allocations.upper_bound(at);
    return found != allocations.begin() && at + size <= (--found)->second.end && found->second.last_ticket == ~0ull;
}

// The first fault, or nothing. As on a GPU, it is reported late, and no kernel runs until it is cleared.
const char* first_fault() { return fault; }

void set_fault(const char* what) {
    if (!what) *fault = 0;
    else if (!*fault) snprintf(fault, sizeof fault, "the emulator found %s", what);
}

void run_grid(const Entry* kernel, unsigned blocks, Coordinates size, void** given, uint64_t ticket) {
    static bool intact;
    if (!intact) start_fibers();
    entry = kernel, arguments = given, block_size = size, launch_stamp = ++stamps, launch_ticket = ticket;
    struct sigaction action = {}, illegal, trap;
    action.sa_handler = trapped, action.sa_flags = SA_NODEFER;
    sigaction(SIGILL, &action, &illegal), sigaction(SIGTRAP, &action, &trap);
    for (block = 0; block < blocks && !*fault; ++block) run_block();
    sigaction(SIGILL, &illegal, nullptr), sigaction(SIGTRAP, &trap, nullptr);
    intact = !*fault;
}
}
