#include "bias_act.h"

template <class T>
void bias_act(In<T> x, Optional<In<T>> bias, const char *act, Out<T> y) {
  const Activation activation = activation_named(act);
  const int64_t d = x.shape(-1);
  opkiln::parallel_for(0, x.size() / d, 16384 / d, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row)
      for (int64_t j = 0; j < d; ++j) y(row, j) = activate(activation, x(row, j) + (bias ? float((*bias)[j]) : 0));
  });
}
OPKILN_OP(BIAS_ACT_RULE, bias_act<float>, bias_act<opkiln::half>, bias_act<opkiln::bfloat16>);
