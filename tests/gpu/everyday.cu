// CUDA as it is commonly written, which must compile for AMD as it stands.
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <device_launch_parameters.h>
#include <math_constants.h>

template <class T>
__device__ void gather(T* x) {
  atomicAdd(x, __shfl_xor_sync(~0u, __ldg(x + 1), 1));
}

__global__ void __launch_bounds__(256, 2) narrow(half* a, half2* b, __nv_bfloat16* c, nv_bfloat162* d, float* f) {
  __shared__ __align__(16) float parts[8];
  parts[threadIdx.x / warpSize] = __ballot_sync(__activemask(), __ldcs(f) < CUDART_INF_F);
  __syncthreads();
  c[2] = __float2bfloat16_rn(parts[0]);
  d[2] = __floats2bfloat162_rn(f[0], f[1]) * __float2bfloat162_rn(f[2]);
  gather(a), gather(b), gather(c), gather(d), gather(f);
  __stcs(f, atomicAdd_block(f, CUDART_PI_F));
}

extern "C" int prepare() {
  float* host;
  int blocks, threads;
  cudaDeviceProp properties;
  return cudaGetDeviceProperties(&properties, 0) || cudaHostAlloc(&host, properties.warpSize, cudaHostAllocDefault) ||
         cudaMemcpy2D(host, 4, host + 1, 4, 4, 1, cudaMemcpyDefault) ||
         cudaOccupancyMaxPotentialBlockSize(&blocks, &threads, narrow) ||
         cudaFuncSetCacheConfig(narrow, cudaFuncCachePreferShared) ||
         cudaFuncSetAttribute(narrow, cudaFuncAttributeMaxDynamicSharedMemorySize, 1000);
}
