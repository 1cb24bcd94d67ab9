// Runs one block at a time on one core. Each warp goes as far as it can before the next starts, so that a missing
// barrier shows.
#pragma once

#include <stdarg.h>
#include <sys/mman.h>

#include <exception>
#include <vector>

#include "../include/cuda_runtime.h"
#include "fibers.h"

namespace opkiln::emulator {

#ifdef OPKILN_DEBUG
constexpr bool is_strict = true;
#else
constexpr bool is_strict = false;
#endif
constexpr unsigned most_threads = 1024;
constexpr size_t usual_shared = 48 << 10, most_shared = 163 << 10, text_bytes = 900;
constexpr int longest_wait_seconds = 20;
constexpr int unwritten_byte = 0xff;  // shared memory does not start as zeros, but as NaN or -1

struct Launch {
  Kernel kernel;
  Site site;
  dim3 grid, block;
  size_t dynamic_bytes, shared_limit;
  uint64_t next_block = 0;
  bool has_failed = false;
  char fault[text_bytes] = "";
};

enum class State : uint8_t { fresh, ready, at_barrier, in_meeting, converging, returned, ended };

// The calls that have led a thread to where it is, the outermost first.
using Path = std::vector<uintptr_t>;

struct Thread {
  void* context;
  char* stack;
  uint3 index;
  State state;
  bool vote, is_at_end, has_left;
  const Path* path;
  unsigned mask, present;
  uint64_t value;
  Site site;
};

struct Block {
  Launch* launch;
  unsigned count, current, votes;
  Thread threads[most_threads];
  uint64_t values[most_threads];  // those of the last meeting of each lane
  void* scheduler;
  char *stacks, *free_stacks[most_threads];
  unsigned free_count;
  const void* claimed[64];
  size_t claimed_count, static_bytes;
  struct Accesses* accesses;
  OPKILN_IF_ASAN(const void* home; size_t home_bytes;)
  Block* next_idle;
};

inline __thread Block* block;  // null outside device code
alignas(256) __thread char shared_memory[most_shared + 256] __asm__("opkiln_dynamic_shared");

// races.h has these.
void note_block_start(Block& block);
void note_barrier(Block& block);
void note_meeting(Block& block, unsigned first_thread, unsigned lanes);

// Only the first fault of a launch is told.
__attribute__((format(printf, 4, 5))) inline void report(const Block& own, unsigned thread, const char* place,
                                                         const char* format, ...) {
  if (__atomic_exchange_n(&own.launch->has_failed, true, __ATOMIC_SEQ_CST)) return;
  char what[text_bytes / 2];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(what, sizeof what, format, arguments);
  va_end(arguments);
  const uint3 at = own.threads[thread].index;
  snprintf(own.launch->fault, text_bytes, "%.300s%s%s, in block (%u, %u, %u), thread (%u, %u, %u)", place,
           *place ? ": " : "", what, blockIdx.x, blockIdx.y, blockIdx.z, at.x, at.y, at.z);
}

struct Place {
  char text[300];
  Place(Site site) { snprintf(text, sizeof text, "%s:%d", site.file, site.line); }
};

inline void wait_in(State state) {
  Block& own = *block;
  Thread& thread = own.threads[own.current];
  thread.state = state;
  OPKILN_IF_ASAN(void* fake = nullptr;
                 __sanitizer_start_switch_fiber(state >= State::returned ? nullptr : &fake, own.home, own.home_bytes);)
  opkiln_switch_stack(&thread.context, own.scheduler);
  OPKILN_IF_ASAN(__sanitizer_finish_switch_fiber(fake, &own.home, &own.home_bytes);)
}

[[noreturn]] inline void leave_thread() {
  wait_in(block->threads[block->current].is_at_end ? State::ended : State::returned);
  __builtin_unreachable();
}

inline void start_thread() {
  Block& own = *block;
  OPKILN_IF_ASAN(__sanitizer_finish_switch_fiber(nullptr, &own.home, &own.home_bytes);)
  try {
    own.launch->kernel.run(own.launch->kernel.closure);
  } catch (const std::exception& error) {
    report(own, own.current, "", "%s", error.what());
  } catch (...) {
    report(own, own.current, "", "device code has thrown an exception");
  }
  leave_thread();
}

inline void release_stack(Block& own, Thread& thread) {
  OPKILN_IF_ASAN(
      __asan_unpoison_memory_region(thread.context, thread.stack + stack_bytes - static_cast<char*>(thread.context));)
  own.free_stacks[own.free_count++] = thread.stack;
}

inline void resume(Block& own, unsigned number) {
  Thread& thread = own.threads[own.current = number];
  if (thread.state == State::fresh)
    thread.context = new_context(thread.stack = own.free_stacks[--own.free_count], start_thread);
  threadIdx = thread.index;
  OPKILN_IF_ASAN(void* fake = nullptr; __sanitizer_start_switch_fiber(&fake, thread.stack, stack_bytes);)
  opkiln_switch_stack(&own.scheduler, thread.context);
  OPKILN_IF_ASAN(__sanitizer_finish_switch_fiber(fake, nullptr, nullptr);)
  if (thread.state >= State::returned) release_stack(own, thread);
}

inline bool is_same(Site one, Site other) {
  return one.line == other.line && (one.file == other.file || !strcmp(one.file, other.file));
}

// Frees each set of lanes that has all arrived, and gives whether there was one. A lane that has left is not waited
// for.
inline bool end_meetings(Block& own, unsigned first, unsigned lanes, unsigned waiting, unsigned alive) {
  Thread* const warp = own.threads + first;
  bool any = false;
  for (unsigned left = waiting; left;) {
    const Thread& leader = warp[__builtin_ctz(left)];
    const unsigned mask = leader.mask;
    unsigned present = 0;
    for (unsigned lane = 0; lane < lanes; ++lane)
      present |= unsigned(left >> lane & 1 && warp[lane].mask == mask) << lane;
    left &= ~present;
    if (present != (mask & alive)) continue;
    for (unsigned lane = 0; lane < lanes; ++lane)
      if (present >> lane & 1)
        own.values[first + lane] = warp[lane].value, warp[lane].present = present, warp[lane].state = State::ready;
    if (is_strict) note_meeting(own, first, present);
    any = true;
  }
  return any;
}

// Lanes count as converged if they ask by one path, once no other can go on. The earliest in the program go first,
// since they may yet join the others.
inline void end_converging(Thread* warp, unsigned lanes, unsigned asking) {
  const Path* first = warp[__builtin_ctz(asking)].path;
  for (unsigned lane = 0; lane < lanes; ++lane)
    if (asking >> lane & 1 && *warp[lane].path < *first) first = warp[lane].path;
  unsigned present = 0;
  for (unsigned lane = 0; lane < lanes; ++lane)
    present |= unsigned(asking >> lane & 1 && *warp[lane].path == *first) << lane;
  for (unsigned lane = 0; lane < lanes; ++lane)
    if (present >> lane & 1) warp[lane].present = present, warp[lane].state = State::ready;
}

inline bool has_failed(const Block& own) { return __atomic_load_n(&own.launch->has_failed, __ATOMIC_RELAXED); }

// Gives whether a lane has only made way for others, and so can go on.
inline bool run_warp(Block& own, unsigned first) {
  const unsigned lanes = own.count - first < 32 ? own.count - first : 32;
  for (;;) {
    unsigned in_state[7] = {};
    for (unsigned lane = 0; lane < lanes; ++lane) {
      if (own.threads[first + lane].state <= State::ready && !has_failed(own)) resume(own, first + lane);
      in_state[int(own.threads[first + lane].state)] |= 1u << lane;
    }
    const unsigned alive = ~0u >> (32 - lanes) & ~in_state[int(State::returned)] & ~in_state[int(State::ended)];
    if (has_failed(own)) return false;
    const bool has_met = end_meetings(own, first, lanes, in_state[int(State::in_meeting)], alive);
    if (!has_met && in_state[int(State::converging)])
      end_converging(own.threads + first, lanes, in_state[int(State::converging)]);
    else if (!has_met || in_state[int(State::ready)]) return has_met || in_state[int(State::ready)];
  }
}

// No thread can go on by itself. Frees those at a barrier, and gives whether there were any.
inline bool end_barrier(Block& own) {
  const Thread *first = nullptr, *skipping = nullptr;
  own.votes = 0;
  for (unsigned number = 0; number < own.count; ++number) {
    Thread& thread = own.threads[number];
    if (thread.state == State::in_meeting) {
      report(own, number, Place(thread.site).text,
             "the mask 0x%08x names a lane that does not come here with that mask", thread.mask);
      return false;
    }
    if (thread.state == State::ended) skipping = &thread;
    if (thread.state != State::at_barrier) continue;
    if (is_strict && first && !is_same(first->site, thread.site)) {
      report(own, number, Place(thread.site).text, "divergent barrier: other threads wait at %s",
             Place(first->site).text);
      return false;
    }
    first = first ? first : &thread;
    own.votes += thread.vote;
    thread.state = State::ready;
  }
  if (is_strict && first && skipping)
    report(own, unsigned(skipping - own.threads), Place(first->site).text,
           "divergent barrier: a thread has gone past it to the kernel's end");
  if (is_strict) note_barrier(own);
  return first;
}

inline void run_block(Block& own) {
  for (Thread* thread = own.threads; thread < own.threads + own.count; ++thread)
    thread->state = State::fresh, thread->is_at_end = thread->has_left = false;
  own.claimed_count = own.static_bytes = 0;
  memset(shared_memory, unwritten_byte, own.launch->dynamic_bytes);
  if (is_strict) note_block_start(own);
  time_t waiting_since = 0;
  for (uint64_t rounds = 1; !has_failed(own); ++rounds) {
    bool can_go_on = false;
    for (unsigned first = 0; first < own.count; first += 32) can_go_on |= run_warp(own, first);
    if (!can_go_on) {
      if (has_failed(own) || !end_barrier(own)) break;
      waiting_since = 0;
    } else if (rounds % 1024 == 0 &&
               time(nullptr) - (waiting_since = waiting_since ? waiting_since : time(nullptr)) > longest_wait_seconds) {
      report(own, own.current, Place(own.launch->site).text,
             "the kernel seems to wait for ever. Its blocks run in turn, so none can wait for a later one");
    }
  }
  for (unsigned number = 0; has_failed(own) && number < own.count; ++number)
    if (Thread& thread = own.threads[number]; thread.state > State::fresh && thread.state < State::returned)
      release_stack(own, thread);
}

inline Block* new_block() {
  void* const stacks = mmap(nullptr, most_threads * stack_bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) return nullptr;
  madvise(stacks, most_threads * stack_bytes, MADV_NOHUGEPAGE);
  Block* const made = new Block();
  made->stacks = static_cast<char*>(stacks);
  while (made->free_count < most_threads)
    made->free_stacks[made->free_count] = made->stacks + made->free_count * stack_bytes, ++made->free_count;
  return made;
}

}  // namespace opkiln::emulator
