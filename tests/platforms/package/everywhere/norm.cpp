#include <opkiln/op.h>

#include <stdexcept>

using namespace opkiln;

void scale(In<float> x, In<float> w, Optional<In<float>> bias, double limit, Out<float> y) {
  OPKILN_CHECK(limit >= 0, "limit is ", limit, " for ", x.size() << 32);
  parallel_for(0, x.size(), 1000, [&](int64_t first, int64_t last) {
    if (limit == 1 && last == x.size()) throw std::domain_error("thrown in a thread");
    for (int64_t i = first; i < last; ++i) y[i] = x[i] * w[i % w.size()] + (bias ? (*bias)[i % w.size()] : 0);
  });
}
OPKILN_OP("scale(x[*, d], w[d], bias[d]=None, limit=0) -> y[*, d]", scale);

void positives(List<In<float>> parts, const char* sign, int64_t most, Out<int32_t> found) {
  int64_t count = 0;
  for (int64_t i = 0; i < parts.size(); ++i)
    if ((parts[i][0] > 0) == (*sign == '+') && count < most) found[count++] = i;
  found.resize(count);
}
OPKILN_OP("positives(parts[n], sign, most) -> found[<=most]", positives);
