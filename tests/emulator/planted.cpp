// Each operator but `right`, `sum` and `take` has one bug, which shows only for some inputs. test_check.py says what must be reported.
#include <opkiln/op.h>

using opkiln::In, opkiln::Out, opkiln::StridedIn;

template <class T>
void twice(In<T> x, Out<T> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = 2 * x[i];
}
OPKILN_OP("right(x[*]) -> y[*]", twice<float>, twice<double>);
OPKILN_OP("wrong_vjp(x[*]) -> y[*]", twice<float>);
OPKILN_OP("wrong_jvp(x[*]) -> y[*]", twice<float>, twice<double>);
OPKILN_OP("vjp_for_torch_only(x[*]) -> y[*]", twice<float>);
OPKILN_OP("one_block(x[n]) -> y[n]", twice<float>);
OPKILN_OP("cuda_differs(x[n]) -> y[n]", twice<float>);
OPKILN_OP("races(x[n]) -> y[n]", twice<float>);

void skips_the_tail(In<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.size() / 4 * 4; ++i) y[i] = 2 * x[i];
}
OPKILN_OP("skips_the_tail(x[n]) -> y[n]", skips_the_tail);

void overruns(In<float> x, Out<float> y) {
  for (int64_t i = 0; i < (x.size() + 3) / 4 * 4; ++i) y.data()[i] = 2 * x.data()[i];
}
OPKILN_OP("overruns(x[n]) -> y[n]", overruns);

void reads_past(In<float> x, Out<float> y) {
  twice(x, y);
  for (int64_t i = x.size(); i % 4; ++i) y[0] += 0 * x.data()[i];
}
OPKILN_OP("reads_past(x[n]) -> y[n]", reads_past);

void changes_its_input(In<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = const_cast<float &>(x[i]) *= 2;
}
OPKILN_OP("changes_its_input(x[n]) -> y[n]", changes_its_input);

void ignores_strides(StridedIn<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = 2 * x.data()[i];
}
OPKILN_OP("ignores_strides(x[n]) -> y[n]", ignores_strides);

void crashes_when_empty(In<float> x, Out<float> sum) {
  if (!x.size()) __builtin_trap();
  sum[0] = 0;
}
OPKILN_OP("crashes_when_empty(x[n]) -> sum[]", crashes_when_empty);

void through_a_float(In<double> x, Out<double> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = 2 * float(x[i]);
}
OPKILN_OP("loses_precision(x[n]) -> y[n]", twice<float>, through_a_float);

void has_a_short_index(In<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = 2 * x[uint8_t(i)];
}
OPKILN_OP("has_a_short_index(x[n]) -> y[n]", has_a_short_index);

void keeps_state(In<float> x, Out<float> y) {
  static float calls = 0;
  twice(x, y), y[0] += calls++;
}
OPKILN_OP("keeps_state(x[n]) -> y[n]", keeps_state);

void mixes_rows(In<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] - x[0];
}
OPKILN_OP("mixes_rows(x[*, d]) -> y[*, d]", mixes_rows);

void copies_one_more(In<float> x, Out<float> y) {
  for (int64_t i = 0; i <= x.size(); ++i) y.data()[i] = x.data()[i];
}
OPKILN_OP("copies_one_more(x[n]) -> y[n]", copies_one_more);

void largest(In<float> x, Out<float> y) {
  y[0] = 0;
  for (float each : x) y[0] = each > y[0] ? each : y[0];
}
OPKILN_OP("largest(x[9]) -> y[]", largest);

void sum(In<float> x, Out<float> y) {
  y[0] = 0;
  for (float each : x) y[0] += each;
}
OPKILN_OP("sum(x[n]) -> y[]", sum);

void take(In<float> x, In<int32_t> at, Out<float> y) {
  OPKILN_CHECK(x.size() != 7, "a kernel's own refusal is no bug");
  for (int64_t i = 0; i < at.size(); ++i) y[i] = x[at[i]];
}
OPKILN_OP("take(x[n], at[m]) -> y[m]", take);
