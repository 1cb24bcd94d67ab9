#include <opkiln/op.h>

using opkiln::StridedIn, opkiln::StridedInOut;

// One block for each token of each head. The first index runs over all the axes of the *.
template <class T>
__global__ void copy_tokens(StridedIn<T> k, StridedIn<T> v, StridedInOut<T> keys, StridedInOut<T> values, int64_t at) {
  const int64_t head = blockIdx.x / k.shape(-2), t = blockIdx.x % k.shape(-2);
  for (int64_t j = threadIdx.x; j < k.shape(-1); j += blockDim.x) {
    keys(head, at + t, j) = k(head, t, j);
    values(head, at + t, j) = v(head, t, j);
  }
}

template <class T>
void append(StridedIn<T> k, StridedIn<T> v, StridedInOut<T> keys, StridedInOut<T> values, int64_t at) {
  OPKILN_CHECK(at >= 0 && at <= keys.shape(-2) - k.shape(-2), "the cache has no room at ", at);
  if (k.size()) copy_tokens<<<k.size() / k.shape(-1), 128, 0, opkiln::stream()>>>(k, v, keys, values, at);
}
OPKILN_OP("append(k[*, t, d], v[*, t, d], keys[*, s, d], values[*, s, d], at)",
          append<float>, append<opkiln::half>, append<opkiln::bfloat16>);
