#pragma once

#include <opkiln/op.h>

#include <cmath>

using opkiln::bfloat16, opkiln::float8_e4m3fn, opkiln::float8_e5m2, opkiln::In, opkiln::Out;

#define QUANTIZE_RULE "quantize(x[*, d]) -> (q[*, d], scale[*])"

// What makes a row's greatest magnitude the greatest number of Q.
template <class Q>
OPKILN_ANYWHERE float scale_for(float greatest) {
  return greatest > 0 ? greatest / (std::is_same_v<Q, float8_e4m3fn> ? 448 : 57344) : 1;
}
