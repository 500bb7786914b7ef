// A stand-in for NVIDIA's driver. Work is queued on streams, and is put off for as long as CUDA allows.
//
// A command *runs* when later work on the device needs it. It *finishes*, as the host sees it, only when the
// host waits for it. Until then a copy's host memory must stay as it is, and a copy to the host gives nothing.
#include <stdint.h>
#include <string.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "device.h"

extern "C" {  // of machine.cpp
void allocated(uintptr_t start, size_t size), freed(uintptr_t start, uint64_t ticket), forget(uintptr_t start);
bool is_allocated(uintptr_t at, size_t size);
const char* first_fault();
void set_fault(const char* what);
void run_grid(const Entry* kernel, unsigned blocks, Coordinates size, void** arguments, uint64_t ticket);
}

namespace {

enum Result { SUCCESS, INVALID_VALUE, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, ILLEGAL_ADDRESS = 700 };
constexpr size_t MAX_QUEUED = 1024, MAX_ARGUMENT_BYTES = 4096, MAX_SHARED_BYTES = 48 << 10;

struct Command {
    uint64_t ticket;  // its place among all commands
    std::function<void()> act;
    uintptr_t host;  // that a copy uses
};
struct Stream { std::deque<Command> to_run, to_finish; };
struct Event { uintptr_t stream; uint64_t ticket; };

std::recursive_mutex mutex;  // tapes come without the GIL
std::map<uintptr_t, Stream> streams = {{0, {}}};
std::set<Event*> events;
std::map<uintptr_t, uintptr_t> pinned;  // the end, by the start
uint64_t tickets;
thread_local bool has_context;

#define LOCK std::lock_guard lock(mutex)
#define ENTER(stream) \
    LOCK; \
    if (!has_context) return INVALID_CONTEXT; \
    if (!streams.count(stream)) return INVALID_HANDLE; \
    if (*first_fault()) return ILLEGAL_ADDRESS

void drain(std::deque<Command>& commands, uint64_t ticket) {
    while (!commands.empty() && commands.front().ticket <= ticket) {
        const auto act = std::move(commands.front().act);
        commands.pop_front();
        if (!*first_fault()) act();
    }
}

void run(Event until) { drain(streams[until.stream].to_run, until.ticket); }

void finish(Event until) {
    run(until);
    drain(streams[until.stream].to_finish, until.ticket);
}

void queue(uintptr_t stream, std::function<void()> to_run, std::function<void()> to_finish = {}, uintptr_t host = 0) {
    auto& [running, finishing] = streams[stream];
    running.push_back({++tickets, to_run});
    if (to_finish) finishing.push_back({tickets, to_finish, host});
    if (running.size() > MAX_QUEUED) run({stream, running.front().ticket});
}

bool is_pinned(const void* pointer, size_t size) {
    auto found = pinned.upper_bound((uintptr_t)pointer);
    return found != pinned.begin() && (uintptr_t)pointer + size <= (--found)->second;
}

Result status() { return *first_fault() ? ILLEGAL_ADDRESS : SUCCESS; }

}  // namespace

extern "C" {

struct { uint64_t launches, library_calls, copies, waits; } counts;

// The driver's own functions, as cuda.h declares them. CUDA would take pageable memory too, but might block.

Result cuLaunchKernel(const Entry* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                      unsigned z, unsigned shared_bytes, uintptr_t stream, void** given, void** extra) {
    ENTER(stream);
    if (!kernel) return INVALID_HANDLE;
    if (!grid_x || grid_x >> 31 || grid_y != 1 || grid_z != 1 || z != 1 || shared_bytes || extra) return INVALID_VALUE;
    if (!x || !y || (uint64_t)x * y > MAX_THREADS || kernel->shared_end - kernel->shared > MAX_SHARED_BYTES) return INVALID_VALUE;
    std::vector<std::string> values;
    size_t total = 0;
    for (const size_t* size = kernel->sizes; *size; ++size) {
        values.emplace_back((const char*)given[values.size()], *size);
        total += (*size < 8 ? -total % *size : -total % 8) + *size;
    }
    if (total > MAX_ARGUMENT_BYTES) return INVALID_VALUE;
    ++counts.launches;
    queue(stream, [=, ticket = tickets + 1]() mutable {
        std::vector<void*> arguments;
        for (auto& value : values) arguments.push_back(value.data());
        run_grid(kernel, grid_x, {x, y}, arguments.data(), ticket);
    });
    return SUCCESS;
}

Result cuMemcpyHtoDAsync_v2(uintptr_t to, const char* from, size_t size, uintptr_t stream) {
    ENTER(stream);
    if (!is_allocated(to, size) || !is_pinned(from, size)) return INVALID_VALUE;
    ++counts.copies;
    const auto sent = std::make_shared<std::string>(from, size);
    queue(stream, [=] { memcpy((void*)to, sent->data(), size); }, [=] {
        if (memcmp(from, sent->data(), size)) set_fault("host memory that changed before its copy had finished");
    }, (uintptr_t)from);
    return SUCCESS;
}

Result cuMemcpyDtoHAsync_v2(char* to, uintptr_t from, size_t size, uintptr_t stream) {
    ENTER(stream);
    if (!is_allocated(from, size) || !is_pinned(to, size)) return INVALID_VALUE;
    ++counts.copies;
    const auto sent = std::make_shared<std::string>();
    queue(stream, [=] { sent->assign((char*)from, size); }, [=] { memcpy(to, sent->data(), size); }, (uintptr_t)to);
    return SUCCESS;
}

Result cuMemsetD8Async(uintptr_t to, unsigned char value, size_t size, uintptr_t stream) {
    ENTER(stream);
    if (!is_allocated(to, size)) return INVALID_VALUE;
    ++counts.copies;
    queue(stream, [=] { memset((void*)to, value, size); });
    return SUCCESS;
}

Result cuEventRecord(Event* event, uintptr_t stream) {
    ENTER(stream);
    if (!events.count(event)) return INVALID_HANDLE;
    *event = {stream, tickets};
    return SUCCESS;
}

Result cuEventSynchronize(Event* event) {
    LOCK;
    if (!events.count(event)) return INVALID_HANDLE;
    ++counts.waits;
    finish(*event);
    return status();
}

Result cuStreamSynchronize(uintptr_t stream) {
    LOCK;
    ++counts.waits;
    finish({stream, tickets});
    return status();
}

Result cuCtxSynchronize() {
    LOCK;
    ++counts.waits;
    for (auto& [stream, _] : streams) finish({stream, tickets});
    return status();
}

Result cuStreamWaitEvent(uintptr_t stream, Event* event, unsigned flags) {
    ENTER(stream);
    const Event recorded = *event;
    queue(stream, [=] { run(recorded); }, [=] { finish(recorded); });
    return SUCCESS;
}

Result cuGetErrorName(int code, const char** name) {
    *name = code == INVALID_VALUE     ? "CUDA_ERROR_INVALID_VALUE"
            : code == INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT"
            : code == INVALID_HANDLE  ? "CUDA_ERROR_INVALID_HANDLE"
                                      : "CUDA_ERROR_ILLEGAL_ADDRESS";
    return SUCCESS;
}

Result cuGetErrorString(int code, const char** meaning) {
    *meaning = code == ILLEGAL_ADDRESS ? first_fault() : "the emulator refused a call";
    return SUCCESS;
}

// For the stand-ins of CuPy and cuDNN.

// A library's routine runs at once, so the work before it must have run. That finishes nothing.
Result catch_up(uintptr_t stream) {
    LOCK;
    run({stream, tickets});
    return status();
}

Result library_call(uintptr_t stream) {
    LOCK;
    ++counts.library_calls;
    return catch_up(stream);
}

void make_context_current() { has_context = true; }
uintptr_t new_stream() { LOCK; return streams.emplace(0x100 + streams.size(), Stream()).first->first; }
Event* new_event() { LOCK; return *events.insert(new Event()).first; }
void delete_event(Event* event) { LOCK; events.erase(event), delete event; }
void add_memory(uintptr_t start, size_t size) { LOCK; allocated(start, size); }

// As in CuPy's pool, work that is already queued may still use it. Returns the ticket of the last such work.
uint64_t free_memory(uintptr_t start) { LOCK; return freed(start, tickets), tickets; }

// Whether it is gone, which it can be once that work has run.
bool reclaim_memory(uintptr_t start, uint64_t ticket) {
    LOCK;
    for (auto& [_, stream] : streams) {
        if (!stream.to_run.empty() && stream.to_run.front().ticket <= ticket) return false;
    }
    return forget(start), true;
}

void pin(uintptr_t start, size_t size) { LOCK; pinned[start] = start + size; }

void unpin(uintptr_t start) {
    LOCK;
    for (auto& [_, stream] : streams) {
        for (auto& copy : stream.to_finish) {
            if (start <= copy.host && copy.host < pinned[start]) set_fault("host memory that was freed before its copy had finished");
        }
    }
    pinned.erase(start);
}

void reset() {
    LOCK;
    for (auto& [_, stream] : streams) stream = {};
    set_fault(nullptr);
}
}
