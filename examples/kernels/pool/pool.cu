#include "pool.h"

__global__ void reduce_windows(In<float> x, Pool reduce, Out<float> y) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x, line = i / y.shape(-1);
  if (i < y.size()) y[i] = reduce(x, line / y.shape(-2), line % y.shape(-2), i % y.shape(-1));
}

void pool(In<float> x, List<int64_t> window, List<int64_t> stride, Mode mode, Out<float> y) {
  reduce_windows<<<(y.size() + 255) / 256, 256, 0, opkiln::stream()>>>(x, Pool(window, stride, mode), y);
}
OPKILN_OP(POOL_RULE, pool);
