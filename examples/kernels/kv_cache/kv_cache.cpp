#include <opkiln/op.h>

using opkiln::StridedIn, opkiln::StridedInOut;

// A strided array is the caller's own view, so only the new tokens are touched.
template <class T>
void copy_tokens(const StridedIn<T> &tokens, const StridedInOut<T> &cache, int64_t at) {
  const int64_t count = tokens.shape(-2), width = tokens.shape(-1), in = tokens.stride(-1), out = cache.stride(-1);
  for (int64_t i = 0; i < tokens.size() / width; ++i) {
    // The first index runs over all the axes of the *, such as batch and head.
    const T *from = &tokens(i / count, i % count, 0);
    T *to = &cache(i / count, at + i % count, 0);
    for (int64_t j = 0; j < width; ++j) to[j * out] = from[j * in];
  }
}

template <class T>
void append(StridedIn<T> k, StridedIn<T> v, StridedInOut<T> keys, StridedInOut<T> values, int64_t at) {
  OPKILN_CHECK(at >= 0 && at <= keys.shape(-2) - k.shape(-2), "the cache has no room at ", at);
  copy_tokens(k, keys, at);
  copy_tokens(v, values, at);
}
OPKILN_OP("append(k[*, t, d], v[*, t, d], keys[*, s, d], values[*, s, d], at)",
          append<float>, append<opkiln::half>, append<opkiln::bfloat16>);
