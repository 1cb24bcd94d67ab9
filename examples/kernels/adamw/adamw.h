#pragma once

#include <opkiln/op.h>

#include <cmath>

using opkiln::In, opkiln::InOut, opkiln::List;

// The items of one index have one shape, and each index has its own.
#define ADAMW_RULE \
  "step(params[*], grads[*], m[*], v[*], t, lr, betas[2]=(0.9, 0.999), eps=1e-8, weight_decay=0.01)"

struct Update {
  float kept, rate, beta1, beta2, rest1, rest2, correction, eps;

  Update(int64_t t, double lr, List<double> betas, double eps, double weight_decay)
      : kept(1 - lr * weight_decay), rate(lr / (1 - std::pow(betas[0], t))), beta1(betas[0]), beta2(betas[1]),
        rest1(1 - betas[0]), rest2(1 - betas[1]), correction(1 / std::sqrt(1 - std::pow(betas[1], t))), eps(eps) {
    OPKILN_CHECK(t >= 1, "the first step is 1, not ", t);
  }

  OPKILN_ANYWHERE void operator()(float &param, float grad, float &m, float &v) const {
    m = beta1 * m + rest1 * grad;
    v = beta2 * v + rest2 * grad * grad;
    param = kept * param - rate * m / (sqrtf(v) * correction + eps);
  }
};
