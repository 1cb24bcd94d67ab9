#include "nms.h"

#include <algorithm>
#include <numeric>

template <class Index>
void nms(In<float> boxes, In<float> scores, float overlap, Out<Index> keep, Scratch<int64_t> order,
         Scratch<bool> dropped) {
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t i, int64_t j) { return comes_before(scores, i, j); });
  std::fill(dropped.begin(), dropped.end(), false);
  int64_t kept = 0;
  for (int64_t i = 0; i < order.size(); ++i) {
    if (dropped[i]) continue;
    keep[kept++] = order[i];
    for (int64_t j = i + 1; j < order.size(); ++j)
      dropped[j] |= intersection_over_union(&boxes(order[i], 0), &boxes(order[j], 0)) > overlap;
  }
  keep.resize(kept);
}
// A call gets the first that its framework can hold: JAX has no int64 by default.
OPKILN_OP(NMS_RULE, nms<int64_t>, nms<int32_t>);
