// Finds races on shared memory, and has the lanes of a warp take turns at volatile memory.
//
// The compiler's instrumentation for ThreadSanitizer calls a function before each access. These are those functions:
// that sanitizer's own library is not used. Shared memory is thread-local, so it is all in this library's block of
// that.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "block.h"

namespace opkiln::emulator {

struct Access {
  const void* code;
  uint32_t period, clock;  // the number of the block's barrier, and of the thread's meeting
  uint16_t thread;
  bool is_atomic;
};

// The last plain write, the last atomic one, the last read, and an earlier read by another thread.
struct History {
  Access write, change, read, other_read;
};

struct Accesses {
  const char* start;
  size_t bytes;
  History* histories;  // of each byte
  uint32_t period;
  uint32_t known[most_threads][32];  // how many meetings of each lane of its warp a thread has heard of
};

inline void note_barrier(Block& own) { ++own.accesses->period; }

inline void note_block_start(Block& own) {
  Accesses& all = *(own.accesses = own.accesses ? own.accesses : new Accesses());
  if (shared_memory < all.start || shared_memory >= all.start + all.bytes || !all.period || own.current == most_threads)
    dl_iterate_phdr(
        [](dl_phdr_info* library, size_t, void* erased) {
          const char* const start = static_cast<const char*>(library->dlpi_tls_data);
          for (int index = 0; index < library->dlpi_phnum; ++index)
            if (const auto& part = library->dlpi_phdr[index];
                part.p_type == PT_TLS && start && shared_memory >= start && shared_memory < start + part.p_memsz)
              return static_cast<Accesses*>(erased)->start = start,
                     static_cast<Accesses*>(erased)->bytes = part.p_memsz, 1;
          return 0;
        },
        &all);
  if (!all.histories) all.histories = static_cast<History*>(calloc(all.bytes, sizeof(History)));
  ++all.period;
}

inline void note_meeting(Block& own, unsigned first_thread, unsigned lanes) {
  uint32_t (*const known)[32] = own.accesses->known + first_thread, joined[32] = {};
  for (unsigned lane = 0; lane < 32; ++lane) {
    if (!(lanes >> lane & 1)) continue;
    ++known[lane][lane];
    for (unsigned other = 0; other < 32; ++other)
      joined[other] = joined[other] > known[lane][other] ? joined[other] : known[lane][other];
  }
  for (unsigned lane = 0; lane < 32; ++lane)
    if (lanes >> lane & 1) memcpy(known[lane], joined, sizeof joined);
}

// Has addr2line find the innermost line of the program's own that some code belongs to.
inline Place place_of(const void* code, Site otherwise) {
  Place found(otherwise);
  Dl_info library;
  int ends[2];
  if (!dladdr(code, &library) || pipe(ends)) return found;
  char offset[24], line[sizeof found.text];
  snprintf(offset, sizeof offset, "%zx",
           size_t(static_cast<const char*>(code) - 1 - static_cast<char*>(library.dli_fbase)));
  const char* const words[] = {"addr2line", "-i", "-e", library.dli_fname, offset, nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], 1);
  pid_t child;
  const bool has_started = !posix_spawnp(&child, *words, &actions, nullptr, const_cast<char* const*>(words), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  FILE* const lines = fdopen(ends[0], "r");
  for (bool is_found = false; fgets(line, sizeof line, lines);) {
    line[strcspn(line, "\n")] = 0;
    if (char* const remark = strstr(line, " (discriminator")) *remark = 0;
    const bool is_others =
        strstr(line, "/opkiln/_emulator/") || strstr(line, "/opkiln/detail/") || strstr(line, "/include/c++/");
    if (!is_found && !is_others && *line != '?') strcpy(found.text, line), is_found = true;
  }
  fclose(lines);
  if (has_started) waitpid(child, nullptr, 0);
  return found;
}

inline bool conflicts(const Accesses& all, const Access& earlier, const Access& now) {
  if (earlier.period != now.period || earlier.thread == now.thread || (earlier.is_atomic && now.is_atomic))
    return false;
  return earlier.thread / 32 != now.thread / 32 || all.known[now.thread][earlier.thread % 32] <= earlier.clock;
}

__attribute__((noinline)) inline void check_shared(Block& own, const char* address, size_t bytes, bool writes,
                                                   bool is_atomic, const void* code) {
  Accesses& all = *own.accesses;
  const Site site = own.launch->site;
  if (address >= shared_memory && address < shared_memory + sizeof shared_memory &&
      address + bytes > shared_memory + own.launch->dynamic_bytes) {
    report(own, own.current, place_of(code, site).text,
           "byte %zu of dynamic shared memory is out of bounds: the launch asked for %zu",
           size_t(address - shared_memory), own.launch->dynamic_bytes);
    leave_thread();
  }
  const Access now{code, all.period, all.known[own.current][own.current % 32], uint16_t(own.current), is_atomic};
  for (size_t at = address - all.start, end = at + bytes; at < end && at < all.bytes; ++at) {
    History& history = all.histories[at];
    const Access* const earlier = conflicts(all, history.write, now)                  ? &history.write
                                  : conflicts(all, history.change, now)               ? &history.change
                                  : writes && conflicts(all, history.read, now)       ? &history.read
                                  : writes && conflicts(all, history.other_read, now) ? &history.other_read
                                                                                      : nullptr;
    if (earlier) {
      const uint3 other = own.threads[earlier->thread].index;
      report(own, own.current, place_of(code, site).text,
             "race on shared memory: this %s and the %s at %s by thread (%u, %u, %u) have no barrier between them",
             writes ? "write" : "read", earlier < &history.read ? "write" : "read", place_of(earlier->code, site).text,
             other.x, other.y, other.z);
      leave_thread();
    }
    if (!writes && history.read.thread != now.thread &&
        (history.other_read.period != now.period || history.read.thread / 32 != now.thread / 32))
      history.other_read = history.read;
    (!writes ? history.read : is_atomic ? history.change : history.write) = now;
  }
}

__attribute__((always_inline)) inline void note_access(const volatile void* place, size_t bytes, bool writes,
                                                       bool is_atomic = false) {
  const char* const address = static_cast<const char*>(const_cast<const void*>(place));
  if (Block* const own = is_strict ? block : nullptr;
      own && size_t(address - own->accesses->start) < own->accesses->bytes)
    check_shared(*own, address, bytes, writes, is_atomic, __builtin_return_address(0));
}

}  // namespace opkiln::emulator

#pragma GCC visibility push(hidden)
extern "C" {
using opkiln::emulator::note_access;

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_vptr_read(void*) {}
void __tsan_read_range(void* place, size_t bytes) { note_access(place, bytes, false); }
void __tsan_write_range(void* place, size_t bytes) { note_access(place, bytes, true); }
void* __tsan_memset(void* to, int byte, size_t bytes) { return note_access(to, bytes, true), memset(to, byte, bytes); }
void* __tsan_memmove(void* to, void* from, size_t bytes) {
  return note_access(from, bytes, false), note_access(to, bytes, true), memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, void* from, size_t bytes) __attribute__((alias("__tsan_memmove")));
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(int) {}

#define OPKILN_ACCESS(name, bytes, writes)                                                \
  void __tsan_##name##bytes(void* place) { note_access(place, bytes, writes); }           \
  void __tsan_unaligned_##name##bytes(void* place) { note_access(place, bytes, writes); } \
  void __tsan_volatile_##name##bytes(void* place) {                                       \
    opkiln::emulator::yield(), note_access(place, bytes, writes, true);                   \
  }                                                                                       \
  void __tsan_unaligned_volatile_##name##bytes(void* place) {                             \
    opkiln::emulator::yield(), note_access(place, bytes, writes, true);                   \
  }
#define OPKILN_ACCESSES(bytes)      \
  OPKILN_ACCESS(read, bytes, false) \
  OPKILN_ACCESS(write, bytes, true)
OPKILN_ACCESSES(1)
OPKILN_ACCESSES(2)
OPKILN_ACCESSES(4)
OPKILN_ACCESSES(8)
OPKILN_ACCESSES(16)

#define OPKILN_CHANGE(bits, name, builtin)                                                                 \
  uint##bits##_t __tsan_atomic##bits##_##name(volatile uint##bits##_t* place, uint##bits##_t value, int) { \
    return note_access(place, bits / 8, true, true), builtin(place, value, __ATOMIC_SEQ_CST);              \
  }
#define OPKILN_EXCHANGE(bits, name)                                                                           \
  int __tsan_atomic##bits##_compare_exchange_##name(volatile uint##bits##_t* place, uint##bits##_t* expected, \
                                                    uint##bits##_t value, int, int) {                         \
    return note_access(place, bits / 8, true, true),                                                          \
           __atomic_compare_exchange_n(place, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);    \
  }
#define OPKILN_ATOMICS(bits)                                                                                         \
  uint##bits##_t __tsan_atomic##bits##_load(const volatile uint##bits##_t* place, int) {                             \
    return __atomic_load_n(place, __ATOMIC_SEQ_CST);                                                                 \
  }                                                                                                                  \
  uint##bits##_t __tsan_atomic##bits##_compare_exchange_val(volatile uint##bits##_t* place, uint##bits##_t expected, \
                                                            uint##bits##_t value, int, int) {                        \
    return note_access(place, bits / 8, true, true), __sync_val_compare_and_swap(place, expected, value);            \
  }                                                                                                                  \
  OPKILN_CHANGE(bits, store, __atomic_exchange_n)                                                                    \
  OPKILN_CHANGE(bits, exchange, __atomic_exchange_n)                                                                 \
  OPKILN_CHANGE(bits, fetch_add, __atomic_fetch_add)                                                                 \
  OPKILN_CHANGE(bits, fetch_sub, __atomic_fetch_sub)                                                                 \
  OPKILN_CHANGE(bits, fetch_and, __atomic_fetch_and)                                                                 \
  OPKILN_CHANGE(bits, fetch_or, __atomic_fetch_or)                                                                   \
  OPKILN_CHANGE(bits, fetch_xor, __atomic_fetch_xor)                                                                 \
  OPKILN_EXCHANGE(bits, weak)                                                                                        \
  OPKILN_EXCHANGE(bits, strong)
OPKILN_ATOMICS(8)
OPKILN_ATOMICS(16)
OPKILN_ATOMICS(32)
OPKILN_ATOMICS(64)
}
#pragma GCC visibility pop
