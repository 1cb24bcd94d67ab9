#include "bias_act.h"

template <class T>
__global__ void add_and_activate(In<T> x, Optional<In<T>> bias, Activation activation, Out<T> y) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < x.size()) y[i] = activate(activation, x[i] + (bias ? float((*bias)[i % x.shape(-1)]) : 0));
}

template <class T>
void bias_act(In<T> x, Optional<In<T>> bias, const char *act, Out<T> y) {
  add_and_activate<<<(x.size() + 255) / 256, 256, 0, opkiln::stream()>>>(x, bias, activation_named(act), y);
}
OPKILN_OP(BIAS_ACT_RULE, bias_act<float>, bias_act<opkiln::half>, bias_act<opkiln::bfloat16>);
