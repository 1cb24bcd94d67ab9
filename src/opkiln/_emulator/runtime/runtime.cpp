// The emulator's one source, which is linked into each emulated library: launches, their limits, and their errors.
#include <assert.h>
#include <pthread.h>
#include <sched.h>
#include <unwind.h>

#include <map>
#include <vector>

#include "races.h"
#include "undefined.h"

__thread uint3 threadIdx, blockIdx;
__thread dim3 blockDim, gridDim;

namespace opkiln::emulator {
namespace {

__thread Kernel pending;
__thread const void* pending_function;
__thread cudaError_t last_error;
__thread char last_fault[text_bytes], told_fault[text_bytes], refusal[text_bytes];

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
Block* idle_blocks;
auto& shared_limits = *new std::map<const void*, size_t>;

struct Locked {
  Locked() { pthread_mutex_lock(&mutex); }
  ~Locked() { pthread_mutex_unlock(&mutex); }
};

void* work(void* erased) {
  Launch& launch = *static_cast<Launch*>(erased);
  Block* own = nullptr;
  if (const Locked locked; (own = idle_blocks)) idle_blocks = own->next_idle;
  if (!own && !(own = new_block())) return nullptr;
  const dim3 grid = gridDim = launch.grid, size = blockDim = launch.block;
  own->launch = &launch, own->count = size.x * size.y * size.z;
  own->current = most_threads;  // no thread has run on this core yet
  for (unsigned number = 0; number < own->count; ++number)
    own->threads[number].index = {number % size.x, number / size.x % size.y, number / size.x / size.y};
  OPKILN_IF_ASAN(
      __asan_poison_memory_region(shared_memory + launch.dynamic_bytes, sizeof shared_memory - launch.dynamic_bytes);)
  block = own;
  for (uint64_t number; !has_failed(*own) && (number = __atomic_fetch_add(&launch.next_block, 1, __ATOMIC_RELAXED)) <
                                                 1ull * grid.x * grid.y * grid.z;) {
    blockIdx = {unsigned(number % grid.x), unsigned(number / grid.x % grid.y), unsigned(number / grid.x / grid.y)};
    run_block(*own);
  }
  block = nullptr;
  OPKILN_IF_ASAN(__asan_unpoison_memory_region(shared_memory, sizeof shared_memory);)
  const Locked locked;
  own->next_idle = idle_blocks, idle_blocks = own;
  return nullptr;
}

uint64_t count_cores() {
  cpu_set_t allowed;
  const char* const chosen = getenv("OMP_NUM_THREADS");
  if (chosen && atoi(chosen) > 0) return atoi(chosen);
  return sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
}

// Gives why a GPU would refuse a launch, or null.
const char* why_refused(const Launch& launch, cudaError_t* error) {
  const dim3 grid = launch.grid, size = launch.block;
  *error = cudaErrorInvalidConfiguration;
  if (!grid.x || !grid.y || !grid.z || !size.x || !size.y || !size.z) return "no size may be 0";
  if (size.x > 1024 || size.y > 1024 || size.z > 64 || size.x * size.y * size.z > most_threads)
    return "a block may have 1024 threads, and 64 in z";
  if (grid.x > INT_MAX || grid.y > 65535 || grid.z > 65535)
    return "a grid may have 2147483647 blocks in x, and 65535 in y and z";
  *error = cudaErrorInvalidValue;
  if (long(size.x * size.y * size.z) > launch.kernel.most_threads)
    return "that is more threads than its __launch_bounds__";
  if (launch.kernel.bytes > 32764) return "its arguments may have 32764 bytes";
  if (launch.dynamic_bytes > launch.shared_limit)
    return "it may have 48 KB of shared memory, or what cudaFuncSetAttribute has allowed";
  return nullptr;
}

Thread& own_thread(Site site) {
  if (!block) fprintf(stderr, "%s: host code calls a function that only device code may.\n", Place(site).text), abort();
  return block->threads[block->current];
}

}  // namespace

void put_aside(const Kernel& kernel) {
  if (block) fault(block->launch->site, "a launch from device code cannot be emulated");
  if (pending.closure) pending.release(pending.closure), strcpy(last_fault, "a kernel was called without <<<...>>>");
  pending = kernel;
  pending_function = _Unwind_FindEnclosingFunction(__builtin_return_address(0));
}

void launch(Site site, dim3 grid, dim3 size, size_t shared_bytes, const void*) {
  Launch now{pending, site, grid, size, shared_bytes, usual_shared};
  if (!pending.closure)
    return (void)snprintf(last_fault, text_bytes, "%s: what is launched is no __global__ function", Place(site).text);
  pending.closure = nullptr;
  if (const Locked locked; shared_limits.count(pending_function)) now.shared_limit = shared_limits[pending_function];
  cudaError_t error;
  if (const char* const why = why_refused(now, &error)) {
    snprintf(
        refusal, text_bytes,
        "%s (%s launches (%u, %u, %u) blocks of (%u, %u, %u) threads, with %zu bytes of dynamic shared memory: %s)",
        (*refusal = 0, cudaGetErrorString(error)), Place(site).text, grid.x, grid.y, grid.z, size.x, size.y, size.z,
        shared_bytes, why);
    last_error = error;
  } else if (!*last_fault) {
    const uint64_t blocks = 1ull * grid.x * grid.y * grid.z, cores = count_cores();
    std::vector<pthread_t> helpers;
    for (pthread_t helper;
         helpers.size() + 1 < (blocks < cores ? blocks : cores) && !pthread_create(&helper, nullptr, work, &now);)
      helpers.push_back(helper);
    work(&now);
    for (const pthread_t helper : helpers) pthread_join(helper, nullptr);
    strcpy(last_fault,
           now.has_failed || now.next_block >= blocks ? now.fault : "there is no memory for the emulator's stacks");
    fflush(stdout);
  }
  now.kernel.release(now.kernel.closure);
}

bool is_on_device() { return block; }
void reach_end() { block->threads[block->current].is_at_end = !block->threads[block->current].has_left; }
void note_return() {
  if (block) block->threads[block->current].has_left = true;
}
void* dynamic_shared() { return shared_memory; }

void claim_shared(const void* declaration, size_t bytes) {
  Block& own = *block;
  if (own.claimed_count == sizeof own.claimed / sizeof *own.claimed) return;
  for (size_t index = 0; index < own.claimed_count; ++index)
    if (own.claimed[index] == declaration) return;
  own.claimed[own.claimed_count++] = declaration;
  own.static_bytes += bytes;
  memset(const_cast<void*>(declaration), unwritten_byte, bytes);
  const size_t limit = own.launch->shared_limit == usual_shared ? usual_shared : most_shared;
  if (own.static_bytes > usual_shared || own.static_bytes + own.launch->dynamic_bytes > limit)
    fault(own.launch->site,
          "the kernel needs more shared memory than a GPU gives it: 48 KB, or more of dynamic memory by "
          "cudaFuncSetAttribute");
}

void fault(Site site, const char* what) {
  own_thread(site);
  report(*block, block->current, Place(site).text, "%s", what);
  leave_thread();
}

int meet_block(Site site, bool vote) {
  Thread& thread = own_thread(site);
  thread.site = site, thread.vote = vote, thread.has_left = false;
  wait_in(State::at_barrier);
  return int(block->votes);
}

Meeting meet_warp(Site site, unsigned mask, uint64_t value) {
  Thread& thread = own_thread(site);
  const unsigned lane = block->current % 32;
  if (!(mask >> lane & 1)) {
    report(*block, block->current, Place(site).text, "the mask 0x%08x leaves out lane %u, which passes it", mask, lane);
    leave_thread();
  }
  thread.site = site, thread.mask = mask, thread.value = value;
  wait_in(State::in_meeting);
  return {block->values + block->current - lane, thread.present, lane};
}

unsigned converged_lanes(Site site) {
  Thread& thread = own_thread(site);
  Path path;
  const auto note = [](_Unwind_Context* frame, void* erased) {
    Path& calls = *static_cast<Path*>(erased);
    return calls.insert(calls.begin(), _Unwind_GetIP(frame)), _URC_NO_REASON;
  };
  _Unwind_Backtrace(note, &path);
  thread.path = &path;
  wait_in(State::converging);
  return thread.present;
}

uint64_t absent_lane(Site site, unsigned lane) {
  if (!is_strict) return 0;
  report(*block, block->current, Place(site).text,
         "a shuffle with the mask 0x%08x reads lane %u, which takes no part, so its value is undefined",
         block->threads[block->current].mask, lane);
  leave_thread();
}

void yield() {
  if (block) wait_in(State::ready);
}

cudaError_t fail_with(cudaError_t error) { return *refusal = 0, last_error = error; }

cudaError_t allow_shared(const void* kernel, int bytes) {
  if (bytes < 0 || size_t(bytes) > most_shared) return fail_with(cudaErrorInvalidValue);
  const Locked locked;
  shared_limits[kernel] = bytes;
  return cudaSuccess;
}

}  // namespace opkiln::emulator

using namespace opkiln::emulator;

cudaError_t cudaDeviceSynchronize() { return *last_fault ? cudaErrorLaunchFailure : cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return *last_fault ? cudaErrorLaunchFailure : last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

#define OPKILN_ERRORS(each)                                              \
  each(cudaSuccess, "no error");                                         \
  each(cudaErrorInvalidValue, "invalid argument");                       \
  each(cudaErrorMemoryAllocation, "out of memory");                      \
  each(cudaErrorInvalidConfiguration, "invalid configuration argument"); \
  each(cudaErrorInvalidDevice, "invalid device ordinal");                \
  each(cudaErrorLaunchFailure, "unspecified launch failure")

const char* cudaGetErrorName(cudaError_t error) {
#define OPKILN_NAME(name, text) \
  if (error == name) return #name
  OPKILN_ERRORS(OPKILN_NAME);
  return "cudaErrorUnknown";
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorLaunchFailure && *last_fault) return last_fault;
#define OPKILN_TEXT(name, text) \
  if (error == name) return strncmp(refusal, text, strlen(text)) ? text : refusal
  OPKILN_ERRORS(OPKILN_TEXT);
  return "unknown error";
}

extern "C" __attribute__((visibility("default"))) const char* opkiln_emulator_fault() {
  strcpy(told_fault, last_fault);
  *last_fault = 0;
  return *told_fault ? told_fault : nullptr;
}

// rewrite.py has `assert` call this, so that in device code it ends the launch and not the process.
extern "C" __attribute__((visibility("hidden"))) void opkiln_assert_fail(const char* condition, const char* file,
                                                                         unsigned line, const char* function) {
  char what[text_bytes / 2];
  snprintf(what, sizeof what, "the assertion `%s` has failed", condition);
  if (block) fault({file, int(line)}, what);
  fprintf(stderr, "%s:%u: %s: %s.\n", file, line, function, what);
  abort();
}
