#include <algorithm>

#include "adamw.h"

// A list is in the host's memory, so its pointers travel as a launch's argument, which may have 4 KB.
struct Batch {
  static constexpr int most = 64;
  struct {
    float *param, *m, *v;
    const float *grad;
    int64_t size;
  } items[most];
};

// A row of blocks for each tensor.
__global__ void update_batch(const __grid_constant__ Batch batch, Update update) {
  const auto &item = batch.items[blockIdx.y];
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < item.size; i += gridDim.x * blockDim.x)
    update(item.param[i], item.grad[i], item.m[i], item.v[i]);
}

void step(List<InOut<float>> params, List<In<float>> grads, List<InOut<float>> m, List<InOut<float>> v,
          int64_t t, double lr, List<double> betas, double eps, double weight_decay) {
  const Update update(t, lr, betas, eps, weight_decay);
  for (int64_t next = 0; next < params.size();) {
    Batch batch{};
    int64_t count = 0, longest = 0;
    for (; count < Batch::most && next < params.size(); ++count, ++next) {
      batch.items[count] = {params[next].data(), m[next].data(), v[next].data(), grads[next].data(), params[next].size()};
      longest = std::max(longest, params[next].size());
    }
    const dim3 blocks(std::min<int64_t>(longest / 1024 + 1, 1024), count);
    update_batch<<<blocks, 256, 0, opkiln::stream()>>>(batch, update);
  }
}
OPKILN_OP(ADAMW_RULE, step);
