#include <opkiln/op.h>

using opkiln::In, opkiln::Out;

__global__ void scale(In<float> x, float by, Out<float> y) {
  const int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < x.size()) y[i] = by * x[i];
}
void one_block(In<float> x, Out<float> y) { scale<<<1, x.size()>>>(x, 2, y); }
OPKILN_OP("one_block(x[n]) -> y[n]", one_block);

void cuda_differs(In<float> x, Out<float> y) { scale<<<x.size(), 1>>>(x, x.size() > 4 ? 2.1f : 2, y); }
OPKILN_OP("cuda_differs(x[n]) -> y[n]", cuda_differs);

__global__ void through_shared(In<float> x, Out<float> y) {
  __shared__ float by;
  if (!threadIdx.x) by = 2;
  for (int64_t i = threadIdx.x; i < x.size(); i += 64) y[i] = by * x[i];
}
void races(In<float> x, Out<float> y) { through_shared<<<1, 64>>>(x, y); }
OPKILN_OP("races(x[n]) -> y[n]", races);
