#include <opkiln/op.h>

#include <complex>

using opkiln::In, opkiln::InOut, opkiln::Out;

void square(In<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * x[i];
}
// Tests give a vjp to the first only, and call the last only through torch.ops.
OPKILN_OP("square(x[...]) -> y[...]", square);
OPKILN_OP("bare(x[...]) -> y[...]", square);
OPKILN_OP("raw(x[...]) -> y[...]", square);

void inverse(In<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = 1 / x[i];
}
OPKILN_OP("inverse(x[...]) -> y[...]", inverse);

void square_into(In<float> x, InOut<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * x[i];
}
OPKILN_OP("square_into(x[...], y[...])", square_into);

template <class T>
void add_to(In<T> x, InOut<T> y, Out<T> first) {
  first[0] = y[0];
  for (int64_t i = 0; i < x.size(); ++i) y[i] += x[i];
}
OPKILN_OP("add_to(x[...], y[...]) -> first[]", add_to<float>, add_to<std::complex<float>>);

template <class T>
void bump(InOut<T> a, InOut<T> b) {
  for (T &value : a) value += 1;
  for (T &value : b) value += 10;
}
OPKILN_OP("bump(a, b)", bump<float>, bump<std::complex<float>>);

template <class T, class Scalar>
void echo(In<T>, Scalar value, Out<T> y) {
  y[0] = static_cast<T>(value);
}
OPKILN_OP("echo_int(x, value) -> y[]", echo<float, int>);
OPKILN_OP("echo_long(x, value) -> y[]", echo<float, int64_t>);
OPKILN_OP("echo_bool(x, value) -> y[]", echo<float, bool>);
OPKILN_OP("echo_real(x, value) -> y[]", echo<float, float>, echo<double, double>);

void digits(In<float> x, uint64_t value, int sign, Out<float> y) {
  for (int i = 0; i < 4; ++i) y[i] = x[0] * static_cast<float>(sign) * static_cast<uint16_t>(value >> (48 - 16 * i));
}
OPKILN_OP("digits(x[1], value, sign=1) -> y[4]", digits);
OPKILN_OP("all_ones(x[1], value=18446744073709551615, sign=1) -> y[4]", digits);
