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

constexpr bool is_gpu(int64_t type) { return type == OPKILN_CUDA || type == OPKILN_ROCM; }

inline namespace OPKILN_DETAIL_DEVICE {
#if defined(__HIP__) || (defined(__CUDACC__) && !defined(OPKILN_EMULATED))
#ifdef __HIP__
#define OPKILN_DETAIL_GPU(name) hip##name
constexpr int64_t device_type = OPKILN_ROCM;
#else
#define OPKILN_DETAIL_GPU(name) cuda##name
constexpr int64_t device_type = OPKILN_CUDA;
#endif
using Stream = OPKILN_DETAIL_GPU(Stream_t);

// A failure of these is kept by the runtime, and reported with those of the launches.
inline void fill(void* data, int byte, size_t bytes, void* stream) {
  if (bytes) (void)OPKILN_DETAIL_GPU(MemsetAsync)(data, byte, bytes, static_cast<Stream>(stream));
}

// Byte by byte, since a CUDA graph would record a copy as one from the host's stack.
inline void store(int64_t* place, int64_t value, void* stream) {
  fill(place, 0, sizeof value, stream);
  for (char* byte = reinterpret_cast<char*>(place); value; value >>= 8, ++byte) fill(byte, value & 0xff, 1, stream);
}

inline void fetch(void* into, const void* data, size_t bytes, void* stream) {
  (void)OPKILN_DETAIL_GPU(MemcpyAsync)(into, data, bytes, OPKILN_DETAIL_GPU(MemcpyDeviceToHost),
                                       static_cast<Stream>(stream));
  (void)OPKILN_DETAIL_GPU(StreamSynchronize)(static_cast<Stream>(stream));
}

// Makes a GPU the current one. `before` gets the one to go back to, or -1. Both give an error's text, or null.
inline const char* enter(int64_t index, int* before) {
  auto status = OPKILN_DETAIL_GPU(GetDevice)(before);
  if (status != OPKILN_DETAIL_GPU(Success) || index < 0 || index == *before) *before = -1;
  else status = OPKILN_DETAIL_GPU(SetDevice)(static_cast<int>(index));
  return status == OPKILN_DETAIL_GPU(Success) ? nullptr : OPKILN_DETAIL_GPU(GetErrorString)(status);
}

inline const char* leave(int before) {
  const auto status = OPKILN_DETAIL_GPU(GetLastError)();
  if (before >= 0) (void)OPKILN_DETAIL_GPU(SetDevice)(before);
  return status == OPKILN_DETAIL_GPU(Success) ? nullptr : OPKILN_DETAIL_GPU(GetErrorString)(status);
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
