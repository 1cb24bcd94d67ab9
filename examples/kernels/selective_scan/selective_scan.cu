#include "selective_scan.h"

template <class Work>
__global__ void one_thread_each(int64_t count, int64_t columns, Work work) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) work(i / columns, i % columns);
}

template <class Work>
static void for_each(int64_t rows, int64_t columns, Work work) {
  one_thread_each<<<rows * columns / 128 + 1, 128, 0, opkiln::stream()>>>(rows * columns, columns, work);
}
