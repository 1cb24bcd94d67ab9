#include "quantize.h"

template <class T, class Q>
void quantize(In<T> x, Out<Q> q, Out<float> scale) {
  const int64_t d = x.shape(-1);
  opkiln::parallel_for(0, scale.size(), 16384 / (d + 1), [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      float greatest = 0;
      for (int64_t j = 0; j < d; ++j) greatest = fmaxf(greatest, fabsf(x(row, j)));
      scale[row] = scale_for<Q>(greatest);
      for (int64_t j = 0; j < d; ++j) q(row, j) = x(row, j) / scale[row];
    }
  });
}
// Two kernels take each input type, so a call chooses with out_dtype=. The first is the default.
OPKILN_OP(QUANTIZE_RULE, quantize<float, float8_e4m3fn>, quantize<float, float8_e5m2>,
          quantize<bfloat16, float8_e4m3fn>, quantize<bfloat16, float8_e5m2>);
