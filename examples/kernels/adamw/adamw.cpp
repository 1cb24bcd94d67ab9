#include "adamw.h"

void step(List<InOut<float>> params, List<In<float>> grads, List<InOut<float>> m, List<InOut<float>> v,
          int64_t t, double lr, List<double> betas, double eps, double weight_decay) {
  const Update update(t, lr, betas, eps, weight_decay);
  for (int64_t item = 0; item < params.size(); ++item) {
    float *param = params[item].data(), *mean = m[item].data(), *square = v[item].data();
    const float *grad = grads[item].data();
    opkiln::parallel_for(0, params[item].size(), 32768, [=](int64_t first, int64_t last) {
      const Update own = update;  // so that the compiler sees that no write changes it
      for (int64_t i = first; i < last; ++i) own(param[i], grad[i], mean[i], square[i]);
    });
  }
}
OPKILN_OP(ADAMW_RULE, step);
