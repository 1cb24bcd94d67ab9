#include "quantize.h"

// One warp for each row.
template <class T, class Q>
__global__ void quantize_rows(In<T> x, Out<Q> q, Out<float> scale) {
  const int64_t row = blockIdx.x, d = x.shape(-1);
  float greatest = 0;
  for (int64_t j = threadIdx.x; j < d; j += 32) greatest = fmaxf(greatest, fabsf(x(row, j)));
  for (int lanes = 16; lanes; lanes /= 2) greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, lanes));
  const float unit = scale_for<Q>(greatest);
  for (int64_t j = threadIdx.x; j < d; j += 32) q(row, j) = x(row, j) / unit;
  if (threadIdx.x == 0) scale[row] = unit;
}

template <class T, class Q>
void quantize(In<T> x, Out<Q> q, Out<float> scale) {
  quantize_rows<<<scale.size(), 32, 0, opkiln::stream()>>>(x, q, scale);
}
OPKILN_OP(QUANTIZE_RULE, quantize<float, float8_e4m3fn>, quantize<float, float8_e5m2>,
          quantize<bfloat16, float8_e4m3fn>, quantize<bfloat16, float8_e5m2>);
