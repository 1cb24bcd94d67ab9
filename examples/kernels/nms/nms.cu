#include "nms.h"

// Each box counts those that come before it.
__global__ void rank(In<float> scores, Scratch<int64_t> order, Scratch<bool> dropped) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i >= scores.size()) return;
  int64_t place = 0;
  for (int64_t j = 0; j < scores.size(); ++j) place += comes_before(scores, j, i);
  order[place] = i;
  dropped[i] = false;
}

// One block takes the boxes in order. The count stays on the GPU, so a padded call waits for nothing.
template <class Index>
__global__ void suppress(In<float> boxes, float overlap, Out<Index> keep, Scratch<int64_t> order,
                         Scratch<bool> dropped) {
  int64_t kept = 0;
  for (int64_t i = 0; i < order.size(); ++i) {
    if (dropped[i]) continue;
    if (threadIdx.x == 0) keep[kept++] = order[i];
    for (int64_t j = i + 1 + threadIdx.x; j < order.size(); j += blockDim.x)
      dropped[j] |= intersection_over_union(&boxes(order[i], 0), &boxes(order[j], 0)) > overlap;
    __syncthreads();
  }
  if (threadIdx.x == 0) keep.resize(kept);
}

template <class Index>
void nms(In<float> boxes, In<float> scores, float overlap, Out<Index> keep, Scratch<int64_t> order,
         Scratch<bool> dropped) {
  rank<<<(scores.size() + 255) / 256, 256, 0, opkiln::stream()>>>(scores, order, dropped);
  suppress<<<1, 512, 0, opkiln::stream()>>>(boxes, overlap, keep, order, dropped);
}
OPKILN_OP(NMS_RULE, nms<int64_t>, nms<int32_t>);
