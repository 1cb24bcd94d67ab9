// Included before each .cu file that is built for AMD.
//
// A wavefront has 64 lanes on gfx9, where CUDA code counts on 32. So here each half of one is a warp.
#pragma once

#include "cuda_runtime_api.h"

namespace opkiln_warp {

// This warp's bits of a wavefront's.
__device__ inline unsigned own(unsigned long long lanes) { return static_cast<unsigned>(lanes >> (__lane_id() & 32)); }

template <class T, class Shuffle>
__device__ T by_words(T value, Shuffle shuffle) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, static_cast<void*>(&value), sizeof value);
  for (int& word : words) word = shuffle(word);
  __builtin_memcpy(static_cast<void*>(&value), words, sizeof value);
  return value;
}

}  // namespace opkiln_warp

#define OPKILN_SHUFFLE(name, Lane)                                                          \
  template <class T>                                                                        \
  __device__ T name##_sync(unsigned, T value, Lane lane, int width = 32) {                  \
    return opkiln_warp::by_words(value, [=](int word) { return name(word, lane, width); }); \
  }
OPKILN_SHUFFLE(__shfl, int)
OPKILN_SHUFFLE(__shfl_up, unsigned)
OPKILN_SHUFFLE(__shfl_down, unsigned)
OPKILN_SHUFFLE(__shfl_xor, int)
#undef OPKILN_SHUFFLE

__device__ inline unsigned __ballot_sync(unsigned mask, int holds) { return opkiln_warp::own(__ballot(holds)) & mask; }
__device__ inline int __any_sync(unsigned mask, int holds) { return __ballot_sync(mask, holds) != 0; }
__device__ inline int __all_sync(unsigned mask, int holds) { return __ballot_sync(mask, !holds) == 0; }

// These only tell the caches what to keep, or narrow an atomic's scope.
#define OPKILN_PLAIN_LOAD(name)         \
  template <class T>                    \
  __device__ T name(const T* address) { \
    return *address;                    \
  }
OPKILN_PLAIN_LOAD(__ldg)
OPKILN_PLAIN_LOAD(__ldca)
OPKILN_PLAIN_LOAD(__ldcs)
#undef OPKILN_PLAIN_LOAD
template <class T, class Value>
__device__ void __stcs(T* address, Value value) {
  *address = value;
}
#define atomicAdd_block atomicAdd

// The lanes run in step, so only the order of their reads and writes needs keeping.
__device__ inline void opkiln_syncwarp(unsigned = 0) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

constexpr int opkiln_warp_size = 32;
#define warpSize opkiln_warp_size
#define __syncwarp opkiln_syncwarp
#define __trap __builtin_trap
#define __grid_constant__
#define __activemask() __ballot_sync(~0u, 1)

// A source that tests these must take its GPU's branch. What only NVIDIA has then fails to compile.
#define __CUDACC__
#ifdef __HIP_DEVICE_COMPILE__
#define __CUDA_ARCH__ 800
#endif
