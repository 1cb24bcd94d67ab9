#include "adamw.h"

#include <algorithm>

void step(List<InOut<float>> params, List<In<float>> grads, List<InOut<float>> m, List<InOut<float>> v,
          int64_t t, double lr, List<double> betas, double eps, double weight_decay) {
  const Update update(t, lr, betas, eps, weight_decay);
  int64_t total = 0;
  for (InOut<float> param : params) total += param.size();
  // The threads share the elements of all the tensors, as if those lay end to end.
  opkiln::parallel_for(0, total, 32768, [=](int64_t first, int64_t last) {
    const Update own = update;  // so that the compiler sees that no write changes it
    for (int64_t item = 0, start = 0; start < last; start += params[item++].size()) {
      float *param = params[item].data(), *mean = m[item].data(), *square = v[item].data();
      const float *grad = grads[item].data();
      const int64_t end = std::min(last - start, params[item].size());
      for (int64_t i = std::max<int64_t>(first - start, 0); i < end; ++i) own(param[i], grad[i], mean[i], square[i]);
    }
  });
}
OPKILN_OP(ADAMW_RULE, step);
