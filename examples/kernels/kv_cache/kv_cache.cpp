#include <opkiln/op.h>

using opkiln::StridedIn, opkiln::StridedInOut;

// A strided array is the caller's own view, so only the new tokens are touched.
template <class T>
void append(StridedIn<T> k, StridedIn<T> v, StridedInOut<T> keys, StridedInOut<T> values, int64_t at) {
  OPKILN_CHECK(at >= 0 && at <= keys.shape(2) - k.shape(2), "the cache has no room at ", at);
  const int64_t width = k.shape(3);
  for (int64_t b = 0; b < k.shape(0); ++b)
    for (int64_t h = 0; h < k.shape(1); ++h)
      for (int64_t t = 0; t < k.shape(2); ++t) {
        for (int64_t j = 0; j < width; ++j) keys(b, h, at + t, j) = k(b, h, t, j);
        for (int64_t j = 0; j < width; ++j) values(b, h, at + t, j) = v(b, h, t, j);
      }
}
OPKILN_OP("append(k[b, h, t, d], v[b, h, t, d], keys[b, h, s, d], values[b, h, s, d], at)",
          append<float>, append<opkiln::half>, append<opkiln::bfloat16>);
