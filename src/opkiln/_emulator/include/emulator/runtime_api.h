// The calls of CUDA's runtime that launchers make. Device memory is host memory, and every call has ended when it
// returns.
#pragma once

#include <time.h>

#include <utility>

#include "warp.h"

enum cudaError {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorNoDevice = 100,
  cudaErrorInvalidDevice = 101,
  cudaErrorNotReady = 600,
  cudaErrorLaunchOutOfResources = 701,
  cudaErrorLaunchFailure = 719,
  cudaErrorNotSupported = 801,
  cudaErrorUnknown = 999,
};
enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize = 8,
  cudaFuncAttributePreferredSharedMemoryCarveout
};
enum cudaFuncCache {
  cudaFuncCachePreferNone,
  cudaFuncCachePreferShared,
  cudaFuncCachePreferL1,
  cudaFuncCachePreferEqual
};
enum cudaDeviceAttr {
  cudaDevAttrMaxThreadsPerBlock = 1,
  cudaDevAttrMaxGridDimX = 5,
  cudaDevAttrMaxSharedMemoryPerBlock = 8,
  cudaDevAttrWarpSize = 10,
  cudaDevAttrMultiProcessorCount = 16,
  cudaDevAttrMaxThreadsPerMultiProcessor = 39,
  cudaDevAttrComputeCapabilityMajor = 75,
  cudaDevAttrComputeCapabilityMinor = 76,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 97,
};
enum {
  cudaStreamDefault,
  cudaStreamNonBlocking,
  cudaEventDefault = 0,
  cudaEventDisableTiming = 2,
  cudaHostAllocDefault = 0
};
using cudaError_t = cudaError;
using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct timespec*;
#define cudaStreamLegacy (cudaStream_t())
#define cudaStreamPerThread (cudaStream_t())

// The limits are those of compute capability 8.0.
struct cudaDeviceProp {
  char name[256] = "opkiln's emulator";
  size_t totalGlobalMem = size_t(16) << 30, totalConstMem = 64 << 10;
  size_t sharedMemPerBlock = 48 << 10, sharedMemPerBlockOptin = 163 << 10, sharedMemPerMultiprocessor = 164 << 10;
  int major = 8, minor = 0, warpSize = 32, multiProcessorCount = 8, regsPerBlock = 65536;
  int maxThreadsPerBlock = 1024, maxThreadsPerMultiProcessor = 2048;
  int maxThreadsDim[3] = {1024, 1024, 64}, maxGridSize[3] = {INT_MAX, 65535, 65535};
};

#pragma GCC visibility push(hidden)
namespace opkiln::emulator {
cudaError_t fail_with(cudaError_t error);
cudaError_t allow_shared(const void* kernel, int bytes);
}  // namespace opkiln::emulator

cudaError_t cudaGetLastError();
cudaError_t cudaPeekAtLastError();
cudaError_t cudaDeviceSynchronize();
const char* cudaGetErrorString(cudaError_t error);
const char* cudaGetErrorName(cudaError_t error);
#pragma GCC visibility pop

inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) {
  return device ? opkiln::emulator::fail_with(cudaErrorInvalidDevice) : cudaSuccess;
}
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int device) {
  return *found = {}, cudaSetDevice(device);
}
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const cudaDeviceProp all;
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock: *value = all.maxThreadsPerBlock; break;
    case cudaDevAttrMaxGridDimX: *value = all.maxGridSize[0]; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = int(all.sharedMemPerBlock); break;
    case cudaDevAttrWarpSize: *value = all.warpSize; break;
    case cudaDevAttrMultiProcessorCount: *value = all.multiProcessorCount; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = all.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrComputeCapabilityMajor: *value = all.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = all.minor; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = int(all.sharedMemPerBlockOptin); break;
    default: return opkiln::emulator::fail_with(cudaErrorInvalidValue);
  }
  return cudaSetDevice(device);
}

// New memory is not zero, so that a kernel which takes it for that fails here too.
template <class T>
cudaError_t cudaMalloc(T** place, size_t bytes) {
  void* memory = nullptr;
  if (bytes && (bytes > cudaDeviceProp().totalGlobalMem || posix_memalign(&memory, 256, bytes)))
    return opkiln::emulator::fail_with(cudaErrorMemoryAllocation);
  *place = static_cast<T*>(bytes ? memset(memory, 0xa5, bytes) : nullptr);
  return cudaSuccess;
}
#define OPKILN_LIKE_MALLOC(name, extra)                   \
  template <class T>                                      \
  cudaError_t name(T** place, size_t bytes, extra = {}) { \
    return cudaMalloc(place, bytes);                      \
  }
OPKILN_LIKE_MALLOC(cudaMallocAsync, cudaStream_t)
OPKILN_LIKE_MALLOC(cudaMallocManaged, unsigned)
OPKILN_LIKE_MALLOC(cudaMallocHost, unsigned)
OPKILN_LIKE_MALLOC(cudaHostAlloc, unsigned)
inline cudaError_t cudaFree(void* memory) { return free(memory), cudaSuccess; }
inline cudaError_t cudaFreeAsync(void* memory, cudaStream_t) { return cudaFree(memory); }
inline cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t = {}) {
  if (bytes && !(to && from)) return opkiln::emulator::fail_with(cudaErrorInvalidValue);
  if (bytes) memmove(to, from, bytes);
  return cudaDeviceSynchronize();
}
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind);
}
inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t = {}) {
  if (bytes && !to) return opkiln::emulator::fail_with(cudaErrorInvalidValue);
  if (bytes) memset(to, byte, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaMemset(void* to, int byte, size_t bytes) { return cudaMemsetAsync(to, byte, bytes); }

template <class T>
cudaError_t cudaGetSymbolAddress(void** address, T& symbol) {
  return *address = (void*)&symbol, cudaSuccess;
}
template <class T>
cudaError_t cudaMemcpyToSymbolAsync(T& symbol, const void* from, size_t bytes, size_t start = 0,
                                    cudaMemcpyKind kind = {}, cudaStream_t = {}) {
  return start + bytes > sizeof symbol ? opkiln::emulator::fail_with(cudaErrorInvalidValue)
                                       : cudaMemcpy((char*)&symbol + start, from, bytes, kind);
}
template <class T>
cudaError_t cudaMemcpyFromSymbolAsync(void* to, T& symbol, size_t bytes, size_t start = 0, cudaMemcpyKind kind = {},
                                      cudaStream_t = {}) {
  return start + bytes > sizeof symbol ? opkiln::emulator::fail_with(cudaErrorInvalidValue)
                                       : cudaMemcpy(to, (const char*)&symbol + start, bytes, kind);
}
#define cudaMemcpyToSymbol cudaMemcpyToSymbolAsync
#define cudaMemcpyFromSymbol cudaMemcpyFromSymbolAsync

inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return *stream = {}, cudaSuccess; }
inline cudaError_t cudaStreamCreate(cudaStream_t* stream) { return *stream = {}, cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
inline cudaError_t cudaStreamQuery(cudaStream_t) { return cudaDeviceSynchronize(); }
inline cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned = 0) { return cudaSuccess; }
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = new timespec(), cudaSuccess;
}
inline cudaError_t cudaEventCreate(cudaEvent_t* event, unsigned flags = 0) {
  return cudaEventCreateWithFlags(event, flags);
}
inline cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t = {}) {
  return clock_gettime(CLOCK_MONOTONIC, event), cudaSuccess;
}
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaDeviceSynchronize(); }
inline cudaError_t cudaEventQuery(cudaEvent_t) { return cudaDeviceSynchronize(); }
inline cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return *milliseconds = float((end->tv_sec - start->tv_sec) * 1e3 + (end->tv_nsec - start->tv_nsec) / 1e6),
         cudaSuccess;
}

template <class Function>
cudaError_t cudaFuncSetAttribute(Function* kernel, cudaFuncAttribute attribute, int value) {
  return attribute == cudaFuncAttributeMaxDynamicSharedMemorySize
             ? opkiln::emulator::allow_shared((const void*)kernel, value)
             : cudaSuccess;
}
template <class Function>
cudaError_t cudaFuncSetCacheConfig(Function*, cudaFuncCache) {
  return cudaSuccess;
}
template <class Function>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function, int threads, size_t) {
  return *blocks = threads > 64 ? 2048 / threads : 32, cudaSuccess;
}
template <class Function>
cudaError_t cudaOccupancyMaxPotentialBlockSize(int* blocks, int* threads, Function, size_t = 0, int most = 0) {
  return *threads = most > 0 && most < 256 ? most : 256, *blocks = 8 * cudaDeviceProp().multiProcessorCount,
         cudaSuccess;
}

namespace opkiln::emulator {
template <class... Parameters, size_t... indices>
void call_with(void (*kernel)(Parameters...), void** arguments, std::index_sequence<indices...>) {
  kernel(*static_cast<Parameters*>(arguments[indices])...);
}
}  // namespace opkiln::emulator

// It needs the kernel's type, so a kernel that is cast to `void *` does not compile.
template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes = 0, cudaStream_t = {}, OPKILN_SITE) {
  opkiln::emulator::call_with(kernel, arguments, std::index_sequence_for<Parameters...>());
  opkiln::emulator::launch(site, grid, block, shared_bytes);
  return cudaPeekAtLastError();
}
