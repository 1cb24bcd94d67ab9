#include <opkiln/op.h>
#include <pthread.h>
#include <unistd.h>

#include <complex>

using opkiln::In, opkiln::InOut, opkiln::Out;

template <class T>
void add(In<T> a, In<T> b, Out<T> sum) {
  for (int64_t i = 0; i < a.size(); ++i) sum[i] = static_cast<T>(a[i] + b[i]);
}
OPKILN_OP("add(a[...], b[...]) -> sum[...]", add<float>, add<double>, add<opkiln::half>, add<opkiln::bfloat16>,
          add<bool>, add<int8_t>, add<uint8_t>, add<int16_t>, add<int32_t>, add<int64_t>, add<std::complex<float>>);

template <class From, class To>
void convert(const In<From> &x, Out<To> y) noexcept {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = static_cast<float>(x[i]);
}
OPKILN_OP("widen(x[...]) -> y[...]", convert<opkiln::half, float>, convert<opkiln::bfloat16, float>);
OPKILN_OP("to_half(x[...]) -> y[...]", convert<float, opkiln::half>);
OPKILN_OP("to_bfloat16(x[...]) -> y[...]", convert<float, opkiln::bfloat16>);

template <class T>
void scaled(In<T> x, In<T> w, double by, bool negate, Out<T> y, Out<int32_t> count) {
  OPKILN_CHECK(by != 13, "by is ", by, ", 100% unlucky");
  if (by == 14) throw 14;
  if (by == 15) throw std::bad_exception();
  if (by == 16) x.shape(5);
  for (int64_t i = 0; i < x.size(); ++i) y[i] = static_cast<T>(x[i] * x[i] * w[i % w.size()] * (negate ? -by : by));
  count[0] = static_cast<int32_t>(x.ndim() * 100 + x.shape(-1));
}
OPKILN_OP("scaled(x[..., d], w[d], by=1, negate=false) -> (y[..., d], count[])", scaled<float>, scaled<double>);

void repeat(In<float> x, int16_t times, Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = x[i % x.size()];
}
OPKILN_OP("repeat(x[n], times) -> y[n * times]", repeat);

void head(In<float> x, Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = x[i];
}
OPKILN_OP("head(x) -> y", head);

void reverse_into(In<float> x, InOut<float> y, Out<float> old_first) {
  old_first[0] = y[0];
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[x.size() - 1 - i];
}
OPKILN_OP("reverse_into(x[n], y[n]) -> old_first[]", reverse_into);

void address(In<float> x, Out<uint8_t> bytes) {
  const float *data = x.data();
  __builtin_memcpy(bytes.data(), &data, 8);
}
OPKILN_OP("address(x[...]) -> bytes[8]", address);

void threads(In<float> x, int64_t fail_at, Out<int32_t> ids) {
  opkiln::parallel_for(0, x.size(), 1, [&](int64_t first, int64_t last) {
    usleep(20000);
    opkiln::parallel_for(first, last, 1, [&](int64_t from, int64_t to) {
      for (int64_t i = from; i < to; ++i) {
        OPKILN_CHECK(i != fail_at);
        ids[i] = gettid();
      }
    });
  });
}
OPKILN_OP("threads(x[n], fail_at=-1) -> ids[n]", threads);

void sizes(In<float>, In<float>, int8_t, Out<float> y, Out<float> z) {
  for (float &value : y) value = 1;
  for (float &value : z) value = 2;
}
OPKILN_OP("sizes(a[m, ..., n], b[..., n + k, 2], k) -> (y[..., (m - k) / n], z[2 * m, n / k])", sizes);
