// Barriers, and the functions that the lanes of a warp call together.
#pragma once

#include "core.h"

namespace opkiln::emulator {

template <class To, class From>
To bits_as(const From& from) {
  To to{};
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

// `source(lane)` gives the lane to read. A larger value goes in parts.
template <class T, class Source>
T shuffle(Site site, unsigned mask, T value, int width, Source source) {
  if (width < 1 || width > 32 || (width & (width - 1)))
    fault(site, "a shuffle's width must be a power of two up to 32");
  for (size_t start = 0; start < sizeof value; start += 8) {
    char* const part = reinterpret_cast<char*>(&value) + start;
    const size_t bytes = sizeof value - start < 8 ? sizeof value - start : 8;
    uint64_t word = 0;
    __builtin_memcpy(&word, part, bytes);
    const Meeting met = meet_warp(site, mask, word);
    const unsigned from = source(met.lane);
    word = met.present >> from & 1 ? met.values[from] : absent_lane(site, from);
    __builtin_memcpy(part, &word, bytes);
  }
  return value;
}

template <class Test>
unsigned lanes_where(const Meeting& met, Test test) {
  unsigned found = 0;
  for (unsigned lane = 0; lane < 32; ++lane)
    found |= unsigned(met.present >> lane & 1 && test(met.values[lane])) << lane;
  return found;
}

template <class T, class Combine>
T reduce(Site site, unsigned mask, T value, Combine combine) {
  const Meeting met = meet_warp(site, mask, bits_as<uint64_t>(value));
  for (unsigned lane = 0; lane < 32; ++lane)
    if (met.present >> lane & 1 && lane != met.lane) value = combine(value, bits_as<T>(met.values[lane]));
  return value;
}

}  // namespace opkiln::emulator

#define OPKILN_SITE ::opkiln::emulator::Site site = {}

inline void __syncthreads(OPKILN_SITE) { opkiln::emulator::meet_block(site, false); }
inline int __syncthreads_count(int vote, OPKILN_SITE) { return opkiln::emulator::meet_block(site, vote); }
inline int __syncthreads_or(int vote, OPKILN_SITE) { return opkiln::emulator::meet_block(site, vote) > 0; }
inline int __syncthreads_and(int vote, OPKILN_SITE) { return opkiln::emulator::meet_block(site, !vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u, OPKILN_SITE) { opkiln::emulator::meet_warp(site, mask, 0); }
inline unsigned __activemask(OPKILN_SITE) { return opkiln::emulator::converged_lanes(site); }

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST), opkiln::emulator::yield(); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) { opkiln::emulator::yield(); }
[[noreturn]] inline void __trap(OPKILN_SITE) { opkiln::emulator::fault(site, "the kernel called __trap()"); }

template <class T>
T __shfl_sync(unsigned mask, T value, int from, int width = 32, OPKILN_SITE) {
  const auto source = [=](unsigned lane) { return lane / width * width + (from & (width - 1)); };
  return opkiln::emulator::shuffle(site, mask, value, width, source);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32, OPKILN_SITE) {
  const auto source = [=](unsigned lane) { return lane % width >= by % 32 ? lane - by % 32 : lane; };
  return opkiln::emulator::shuffle(site, mask, value, width, source);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = 32, OPKILN_SITE) {
  const auto source = [=](unsigned lane) { return lane % width + by % 32 < unsigned(width) ? lane + by % 32 : lane; };
  return opkiln::emulator::shuffle(site, mask, value, width, source);
}

// A lane may read an earlier group of `width` lanes, but not a later one.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32, OPKILN_SITE) {
  const auto source = [=](unsigned lane) {
    return (lane ^ (bits & 31)) / width > lane / width ? lane : lane ^ (bits & 31);
  };
  return opkiln::emulator::shuffle(site, mask, value, width, source);
}

inline unsigned __ballot_sync(unsigned mask, int vote, OPKILN_SITE) {
  using namespace opkiln::emulator;
  return lanes_where(meet_warp(site, mask, vote != 0), [](uint64_t each) { return each != 0; });
}
inline int __any_sync(unsigned mask, int vote, OPKILN_SITE) { return __ballot_sync(mask, vote, site) != 0; }
inline int __all_sync(unsigned mask, int vote, OPKILN_SITE) { return __ballot_sync(mask, !vote, site) == 0; }
inline int __uni_sync(unsigned mask, int vote, OPKILN_SITE) {
  const bool any = __any_sync(mask, vote, site), all = __all_sync(mask, vote, site);
  return any == all;
}

template <class T>
unsigned __match_any_sync(unsigned mask, T value, OPKILN_SITE) {
  using namespace opkiln::emulator;
  const uint64_t own = bits_as<uint64_t>(value);
  return lanes_where(meet_warp(site, mask, own), [=](uint64_t each) { return each == own; });
}

template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* are_equal, OPKILN_SITE) {
  using namespace opkiln::emulator;
  const uint64_t own = bits_as<uint64_t>(value);
  *are_equal = !lanes_where(meet_warp(site, mask, own), [=](uint64_t each) { return each != own; });
  return *are_equal ? mask : 0;
}

#define OPKILN_REDUCTION(T, name, result)                                                   \
  inline T __reduce_##name##_sync(unsigned mask, T value, OPKILN_SITE) {                    \
    return opkiln::emulator::reduce(site, mask, value, [](T a, T b) { return T(result); }); \
  }
OPKILN_REDUCTION(int, add, unsigned(a) + unsigned(b))
OPKILN_REDUCTION(int, min, a < b ? a : b)
OPKILN_REDUCTION(int, max, a > b ? a : b)
OPKILN_REDUCTION(unsigned, add, a + b)
OPKILN_REDUCTION(unsigned, min, a < b ? a : b)
OPKILN_REDUCTION(unsigned, max, a > b ? a : b)
OPKILN_REDUCTION(unsigned, and, a& b)
OPKILN_REDUCTION(unsigned, or, a | b)
OPKILN_REDUCTION(unsigned, xor, a ^ b)
#undef OPKILN_REDUCTION
