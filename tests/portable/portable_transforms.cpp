#include <opkiln/op.h>

#include <cmath>

using opkiln::In, opkiln::InOut, opkiln::List, opkiln::Optional, opkiln::Out, opkiln::Saved, opkiln::StridedIn;

// Counts the calls of every kernel here.
static int calls = 0;
void count_calls(In<float>, Out<int32_t> count) { count[0] = __atomic_exchange_n(&calls, 0, __ATOMIC_RELAXED); }
OPKILN_OP("count_calls(x) -> count[]", count_calls);

template <class T, class B = In<T>>
void mul(In<T> a, B b, Out<T> y) {
  ++calls;
  for (int64_t i = 0; i < y.size(); ++i) y[i] = a[i] * b[i];
}
OPKILN_OP("mul(a[*], b[*]) -> y[*]", mul<float>, mul<double, StridedIn<double>>, mul<opkiln::bfloat16>);
OPKILN_OP("mul_wide(a[*], b[*]) -> y[*]", mul<float>, mul<double>);
OPKILN_OP("mul_whole(a[...], b[...]) -> y[...]", mul<float>, mul<double>);
OPKILN_OP("only_vjp(a[*], b[*]) -> y[*]", mul<double>);
OPKILN_OP("only_jvp(a[*], b[*]) -> y[*]", mul<double>);

template <class T>
void exponential(In<T> x, Out<T> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = std::exp(x[i]);
}
OPKILN_OP("exp(x[*]) -> y[*]", exponential<float>, exponential<double>);

template <class T>
void norm(In<T> x, In<T> w, double eps, Out<T> y, Saved<T> scale) {
  ++calls;
  for (int64_t row = 0; row < scale.size(); ++row) {
    T squares = 0;
    for (int64_t j = 0; j < w.size(); ++j) squares += x(row, j) * x(row, j);
    scale[row] = 1 / std::sqrt(squares + eps);
    for (int64_t j = 0; j < w.size(); ++j) y(row, j) = x(row, j) * scale[row] * w[j];
  }
}
OPKILN_OP("norm(x[*, d], w[d], eps=0.5) -> (y[*, d], scale[*])", norm<float>, norm<double>);
OPKILN_OP("first_order_norm(x[*, d], w[d], eps=0.5) -> (y[*, d], scale[*])", norm<double>);

// Its batch comes last.
template <class T>
void weigh(In<T> x, In<T> w, Optional<In<T>> bias, Out<T> y) {
  for (int64_t i = 0; i < y.size(); ++i) {
    y[i] = bias ? (*bias)[i] : 0;
    for (int64_t j = 0; j < w.size(); ++j) y[i] += w[j] * x[j * y.size() + i];
  }
}
OPKILN_OP("weigh(x[n, *], w[n], bias[*]=None) -> y[*]", weigh<float>, weigh<double>);

template <class T>
void dot_all(List<In<T>> xs, In<T> w, Out<T> y) {
  for (int64_t row = 0; row < y.size(); ++row) {
    y[row] = 0;
    for (In<T> x : xs)
      for (int64_t j = 0; j < w.shape(-1); ++j) y[row] += x(row, j) * w(row, j);
  }
}
OPKILN_OP("dot_all(xs[*, d], w[*, d]) -> y[*]", dot_all<double>);

void add_all(List<In<float>> xs, List<InOut<float>> ys) {
  ++calls;
  for (int64_t item = 0; item < xs.size(); ++item)
    for (int64_t i = 0; i < ys[item].size(); ++i) ys[item][i] += xs[item][i];
}
OPKILN_OP("add_all(xs[*], ys[*])", add_all);
OPKILN_OP("add_all_whole(xs[...], ys[...])", add_all);

// Its output has no *, so it cannot be split.
void total(In<float> x, Out<float> sum) {
  sum[0] = 0;
  for (float value : x) sum[0] += value;
}
OPKILN_OP("total(x[*]) -> sum[]", total);
