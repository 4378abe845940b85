// Runs a grid on the host, and checks what compute-sanitizer would: bounds, alignment, barriers.
//
// Threads are fibers. Each warp runs as far as it can before the next one starts, and the order of
// warps alternates, so a missing barrier gives a wrong result.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>

struct Coordinates { unsigned x; };
Coordinates threadIdx, blockIdx;

namespace {

constexpr size_t ARENA = size_t(1) << 38, PAGE = 4096, STACK = 256 << 10, POISONED = 64 << 20;
constexpr unsigned WARP = 32, MOST_THREADS = 1024;

uintptr_t map(size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return uintptr_t(mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0));
}

const uintptr_t arena = map(ARENA), stacks = map(STACK * MOST_THREADS);
uintptr_t unused = arena + PAGE;
std::map<uintptr_t, size_t> live;
char problem[200];

void report(const char* what, uintptr_t address = 0, size_t size = 0) {
  const char* format = "%s (%zu bytes at %#zx) in block %u, thread %u";
  if (!*problem) snprintf(problem, sizeof problem, format, what, size, address, blockIdx.x, threadIdx.x);
}

enum State { READY, SHUFFLING, AT_BARRIER, DONE };

struct Thread {
  ucontext_t context;
  State state;
  unsigned distance;
  uint64_t offered, received;
} threads[MOST_THREADS];

ucontext_t scheduler;
void (*kernel)(const void*);
const void* arguments;
char* shared;

void start() {
  kernel(arguments);
  threads[threadIdx.x].state = DONE;
}

void pause(State state) {
  threads[threadIdx.x].state = state;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}

unsigned count(State state, unsigned first, unsigned size) {
  return std::count_if(threads + first, threads + first + size, [&](auto& t) { return t.state == state; });
}

void run_warp(unsigned first) {
  for (;;) {
    for (threadIdx.x = first; threadIdx.x < first + WARP; ++threadIdx.x)
      if (threads[threadIdx.x].state == READY) swapcontext(&scheduler, &threads[threadIdx.x].context);
    const unsigned shuffling = count(SHUFFLING, first, WARP);
    if (shuffling == 0) return;
    if (shuffling < WARP) return report("part of a warp missed a shuffle");
    for (unsigned t = first; t < first + WARP; ++t) {
      threads[t].received = threads[t ^ threads[t].distance].offered;
      threads[t].state = READY;
    }
  }
}

void run_block(unsigned size) {
  for (unsigned t = 0; t < size; ++t) {
    ucontext_t& context = threads[t].context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = (void*)(stacks + t * STACK), .ss_flags = 0, .ss_size = STACK};
    context.uc_link = &scheduler;
    makecontext(&context, start, 0);
    threads[t].state = READY;
  }
  for (unsigned round = blockIdx.x; !*problem; ++round) {
    for (unsigned first = 0; first < size; first += WARP) run_warp(round % 2 ? size - WARP - first : first);
    if (count(DONE, 0, size) == size) return;
    if (count(AT_BARRIER, 0, size) < size) return report("part of a block missed a barrier");
    for (unsigned t = 0; t < size; ++t) threads[t].state = READY;
  }
}

}  // namespace

extern "C" {

// Addresses are never used twice, so a use after free is always seen. New memory reads as NaN.
uintptr_t allocate(size_t size) {
  const uintptr_t address = unused;
  unused += (size / PAGE + 2) * PAGE;
  live[address] = size;
  if (size <= POISONED) memset((void*)address, 0xff, size);
  return address;
}

void release(uintptr_t address) {
  madvise((void*)address, live[address], MADV_DONTNEED);
  live.erase(address);
}

bool is_allocated(uintptr_t address, size_t size) {
  auto block = live.upper_bound(address);
  if (block == live.begin()) return false;
  --block;
  return address + size <= block->first + block->second;
}

// The kernels are compiled with a sanitizer that calls these before each access.
static void check(uintptr_t address, size_t size) {
  if (address - arena >= ARENA) return;
  if (!is_allocated(address, size)) report("an access out of bounds", address, size);
  if (address % size) report("a misaligned access", address, size);
}
#define SIZED(size) \
  void __asan_load##size##_noabort(uintptr_t address) { check(address, size); } \
  void __asan_store##size##_noabort(uintptr_t address) { check(address, size); }
SIZED(1) SIZED(2) SIZED(4) SIZED(8) SIZED(16)
void __asan_loadN_noabort(uintptr_t address, size_t size) { check(address, size); }
void __asan_storeN_noabort(uintptr_t address, size_t size) { check(address, size); }
void __asan_handle_no_return() {}

void __syncthreads() { pause(AT_BARRIER); }

uint64_t shuffle_bits(uint64_t bits, unsigned distance) {
  Thread& me = threads[threadIdx.x];
  if (distance >= WARP) report("a shuffle beyond the warp");
  me.offered = bits;
  me.distance = distance % WARP;
  pause(SHUFFLING);
  return me.received;
}

char* shared_memory() { return shared; }

// Runs the blocks from `first` up to `last`, and returns the first problem, or "".
const char* launch(void (*entry)(const void*), const void* packed, unsigned first, unsigned last,
                   unsigned size, size_t shared_bytes, bool cooperates) {
  kernel = entry, arguments = packed, *problem = 0;
  shared = shared_bytes ? (char*)allocate(shared_bytes) : nullptr;
  for (blockIdx.x = first; blockIdx.x < last && !*problem; ++blockIdx.x) {
    if (shared) memset(shared, 0xff, shared_bytes);
    if (cooperates) run_block(size);
    else for (threadIdx.x = 0; threadIdx.x < size; ++threadIdx.x) kernel(arguments);
  }
  if (shared) release(uintptr_t(shared));
  return problem;
}

}  // extern "C"
