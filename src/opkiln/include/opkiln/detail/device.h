// What differs between a kernel in a .cpp file and one in a .cu file: how the host reaches the arrays' memory.
#pragma once

#include "errors.h"

namespace opkiln {
namespace OPKILN_DETAIL {

// Null on the other threads and within a part of a parallel_for, so that a nested loop is serial.
inline thread_local OpkilnCall* current_call = nullptr;

inline OpkilnCall& own_call(const char* asker) {
  if (!current_call) fail("%s is for the kernel's own thread, outside parallel_for", asker);
  return *current_call;
}

inline namespace OPKILN_DETAIL_DEVICE {
#if defined(__CUDACC__) && !defined(OPKILN_EMULATED)
constexpr int64_t device_type = OPKILN_CUDA;

// A failure of these is kept by the runtime, and reported with those of the launches.
inline void fill(void* data, int byte, size_t bytes, void* stream) {
  if (bytes) cudaMemsetAsync(data, byte, bytes, static_cast<cudaStream_t>(stream));
}

// Byte by byte, since a CUDA graph would record a copy as one from the host's stack.
inline void store(int64_t* place, int64_t value, void* stream) {
  fill(place, 0, sizeof value, stream);
  for (char* byte = reinterpret_cast<char*>(place); value; value >>= 8, ++byte) fill(byte, value & 0xff, 1, stream);
}

inline void fetch(void* into, const void* data, size_t bytes, void* stream) {
  cudaMemcpyAsync(into, data, bytes, cudaMemcpyDeviceToHost, static_cast<cudaStream_t>(stream));
  cudaStreamSynchronize(static_cast<cudaStream_t>(stream));
}

// Makes a GPU the current one. `before` gets the one to go back to, or -1. Both give an error's text, or null.
inline const char* enter(int64_t index, int* before) {
  cudaError_t status = cudaGetDevice(before);
  if (status != cudaSuccess || index < 0 || index == *before) *before = -1;
  else status = cudaSetDevice(static_cast<int>(index));
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

inline const char* leave(int before) {
  const cudaError_t status = cudaGetLastError();
  if (before >= 0) cudaSetDevice(before);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
#else
inline void fill(void* data, int byte, size_t bytes, void*) {
  if (bytes) __builtin_memset(data, byte, bytes);
}
inline void store(int64_t* place, int64_t value, void*) { *place = value; }
inline void fetch(void* into, const void* data, size_t bytes, void*) { __builtin_memcpy(into, data, bytes); }
inline const char* enter(int64_t, int*) { return nullptr; }
#ifdef __CUDACC__
constexpr int64_t device_type = OPKILN_EMULATOR;

inline const char* leave(int) {
  const char* const fault = opkiln_emulator_fault();
  const cudaError_t status = cudaGetLastError();
  return fault || status == cudaSuccess ? fault : cudaGetErrorString(status);
}
#else
constexpr int64_t device_type = OPKILN_CPU;

inline const char* leave(int) { return nullptr; }
#endif
#endif
}  // namespace OPKILN_DETAIL_DEVICE

}  // namespace OPKILN_DETAIL
}  // namespace opkiln
