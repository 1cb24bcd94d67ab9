#include <opkiln/op.h>

using opkiln::StridedIn, opkiln::StridedInOut;

// One block for each token of each head.
template <class T>
__global__ void copy_tokens(StridedIn<T> k, StridedIn<T> v, StridedInOut<T> keys, StridedInOut<T> values, int64_t at) {
  const int64_t t = blockIdx.x % k.shape(2), head = blockIdx.x / k.shape(2);
  const int64_t b = head / k.shape(1), h = head % k.shape(1);
  for (int64_t j = threadIdx.x; j < k.shape(3); j += blockDim.x) {
    keys(b, h, at + t, j) = k(b, h, t, j);
    values(b, h, at + t, j) = v(b, h, t, j);
  }
}

template <class T>
void append(StridedIn<T> k, StridedIn<T> v, StridedInOut<T> keys, StridedInOut<T> values, int64_t at) {
  OPKILN_CHECK(at >= 0 && at <= keys.shape(2) - k.shape(2), "the cache has no room at ", at);
  if (k.size()) copy_tokens<<<k.size() / k.shape(3), 128, 0, opkiln::stream()>>>(k, v, keys, values, at);
}
OPKILN_OP("append(k[b, h, t, d], v[b, h, t, d], keys[b, h, s, d], values[b, h, s, d], at)",
          append<float>, append<opkiln::half>, append<opkiln::bfloat16>);
