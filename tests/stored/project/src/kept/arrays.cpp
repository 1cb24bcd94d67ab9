#include <opkiln/op.h>

// Between them these use every role and every step of the first ABI.
void spread(opkiln::In<float> x, int k, double by, bool negate, opkiln::Out<float> y) {
  opkiln::parallel_for(0, y.size(), 1, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) y[i] = x[i % x.size()] * (negate ? -by : by);
  });
}
OPKILN_OP("spread(x[..., n], k, by=1.5, negate=false) -> y[..., (4 * n + k) / 2 - 1]", spread);

void add_to(opkiln::In<float> x, opkiln::InOut<float> y) {
  OPKILN_CHECK(x[0] >= 0, "x starts with ", x[0]);
  for (int64_t i = 0; i < x.size(); ++i) y[i] += x[i];
}
OPKILN_OP("add_to(x[n], y[n])", add_to);
