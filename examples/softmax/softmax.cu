#include <opkiln/op.h>

using opkiln::In, opkiln::Out;

// Combines a value of each of a block's 128 threads, and gives the result to all of them.
template <class Combine>
__device__ float over_block(float value, Combine combine) {
  __shared__ float of_warp[4];
  for (int bits = 16; bits; bits /= 2) value = combine(value, __shfl_xor_sync(~0u, value, bits));
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return combine(combine(of_warp[0], of_warp[1]), combine(of_warp[2], of_warp[3]));
}

__global__ void softmax_rows(In<float> x, Out<float> y) {
  const int64_t row = blockIdx.x, width = x.shape(-1);
  float most = -INFINITY, sum = 0;
  for (int64_t j = threadIdx.x; j < width; j += 128) most = fmaxf(most, x(row, j));
  most = over_block(most, [](float a, float b) { return fmaxf(a, b); });
  for (int64_t j = threadIdx.x; j < width; j += 128) sum += expf(x(row, j) - most);
  sum = over_block(sum, [](float a, float b) { return a + b; });
  for (int64_t j = threadIdx.x; j < width; j += 128) y(row, j) = expf(x(row, j) - most) / sum;
}

void softmax(In<float> x, Out<float> y) { softmax_rows<<<x.size() / x.shape(-1), 128, 0, opkiln::stream()>>>(x, y); }
OPKILN_OP("softmax(x[*, d]) -> y[*, d]", softmax);
