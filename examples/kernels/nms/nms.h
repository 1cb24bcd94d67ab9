#pragma once

#include <opkiln/op.h>

#include <cmath>

using opkiln::In, opkiln::Out, opkiln::Scratch;

// At most n boxes are kept. The other two outputs are scratch memory.
#define NMS_RULE "nms(boxes[n, 4], scores[n], overlap=0.5) -> (keep[<=n], order[n], dropped[n])"

// The higher score first, then the lower index. NaN comes last.
OPKILN_ANYWHERE inline bool comes_before(const In<float> &scores, int64_t i, int64_t j) {
  const float one = fmaxf(scores[i], -INFINITY), other = fmaxf(scores[j], -INFINITY);
  return one > other || (one == other && i < j);
}

// A box is x1, y1, x2, y2.
OPKILN_ANYWHERE inline float intersection_over_union(const float *a, const float *b) {
  const float width = fmaxf(0, fminf(a[2], b[2]) - fmaxf(a[0], b[0]));
  const float height = fmaxf(0, fminf(a[3], b[3]) - fmaxf(a[1], b[1]));
  return width * height / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height);
}
