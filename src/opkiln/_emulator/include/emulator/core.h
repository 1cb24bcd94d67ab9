// What emulated code asks of the runtime in ../../runtime, and CUDA's keywords.
#pragma once

#include <assert.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

#define CUDART_VERSION 13000
#define CUDA_VERSION 13000
#define __host__
#define __device__
#define __constant__
#define __managed__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __maxnreg__(count)
#ifdef __CUDACC__
// rewrite.py replaces these, and `__noinline__`, which the C++ library uses inside attributes.
#define __global__ __opkiln_global__
#define __shared__ __opkiln_shared__
#define __launch_bounds__(...) __opkiln_bounds__(__VA_ARGS__)
#else
#define __global__
#define __launch_bounds__(...)
#endif

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 other) : x(other.x), y(other.y), z(other.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

#pragma GCC visibility push(hidden)
extern __thread uint3 threadIdx, blockIdx;
extern __thread dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace opkiln::emulator {

// As a default argument, it is the caller's place.
struct Site {
  const char* file;
  int line;
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

// A kernel's body with its arguments.
struct Kernel {
  void* closure;
  void (*run)(const void* closure), (*release)(void* closure);
  size_t bytes;
  long most_threads;
};

// `kernel<<<...>>>(...)` becomes a call of the kernel, whose body is only put aside, and then a call of `launch`.
void put_aside(const Kernel& kernel);
void launch(Site site, dim3 grid, dim3 block, size_t shared_bytes = 0, const void* stream = nullptr);

template <class Body>
__attribute__((always_inline)) inline void prepare(long most_threads, const Body& body) {
  const Kernel kernel{new Body(body), [](const void* closure) { Body (*static_cast<const Body*>(closure))(); },
                      [](void* closure) { delete static_cast<Body*>(closure); }, sizeof body, most_threads};
  put_aside(kernel);
}
constexpr long first_of(long most_threads, long = 0, long = 0) { return most_threads; }

bool is_on_device();
void reach_end();  // of a kernel's body, without a `return`
void note_return();
void claim_shared(const void* declaration, size_t bytes);
void* dynamic_shared();

struct DynamicShared {
  template <class Array>
  operator Array&() const {
    return *static_cast<Array*>(dynamic_shared());
  }
};

// Ends the launch, and with it the call.
[[noreturn]] void fault(Site site, const char* what);
__attribute__((error("inline PTX cannot be emulated. Give it an alternative under #ifdef OPKILN_EMULATED"))) void
inline_ptx();

// Waits for the block, and gives how many of its threads passed true.
int meet_block(Site site, bool vote);

// What the lanes of a mask have passed to `meet_warp`. It holds until the thread next waits.
struct Meeting {
  const uint64_t* values;
  unsigned present, lane;
};
Meeting meet_warp(Site site, unsigned mask, uint64_t value);
unsigned converged_lanes(Site site);
uint64_t absent_lane(Site site, unsigned lane);

// Lets the block's other threads run, for one that may be waiting for them.
void yield();

}  // namespace opkiln::emulator
#pragma GCC visibility pop

// Gives what has ended a launch of this thread's, or null, and forgets it.
extern "C" __attribute__((visibility("default"))) const char* opkiln_emulator_fault();
