#include <opkiln/op.h>

#include <cstring>
#include <vector>

using opkiln::In, opkiln::InOut, opkiln::List, opkiln::Optional, opkiln::Out, opkiln::Saved, opkiln::Scratch;
using opkiln::StridedIn, opkiln::StridedInOut;

// Reads each element in every way that an array offers.
template <class Array>
void gather(Array x, Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) {
    int64_t offset = 0, rest = i, at[8] = {};
    for (int64_t axis = x.ndim() - 1; axis >= 0; rest /= x.shape(axis--))
      offset += (at[axis] = rest % x.shape(axis)) * x.stride(axis - x.ndim());
    const float *element = x.data() + offset;
    OPKILN_CHECK(&x[i] == element && &x(i) == element);
    if (x.ndim() == 0) OPKILN_CHECK(&x() == element);
    if (x.ndim() >= 1) OPKILN_CHECK(&x(i / x.shape(-1), i % x.shape(-1)) == element);
    if (x.ndim() == 3) OPKILN_CHECK(&x(at[0], int(at[1]), size_t(at[2])) == element);
    y[i] = *element;
  }
}
OPKILN_OP("gather(x[...]) -> y[...]", gather<StridedIn<float>>);
OPKILN_OP("gather_dense(x[...]) -> y[...]", gather<In<float>>);

void addresses(StridedIn<float> x, StridedInOut<float> y, Out<uint8_t> bytes) {
  const float *data[] = {x.data(), y.data()};
  std::memcpy(bytes.data(), data, 16);
}
OPKILN_OP("addresses(x, y) -> bytes[16]", addresses);

void add_views(StridedIn<float> x, StridedInOut<float> y, StridedInOut<float> z) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] += x[i], z[i] += 100 * x[i];
}
OPKILN_OP("add_views(x[...], y[...], z[...])", add_views);

template <class T>
void affine(In<T> x, Optional<In<T>> w, Optional<StridedIn<T>> b, Optional<double> by, Optional<int8_t> shift, Out<T> y) {
  const int64_t d = x.shape(-1);
  for (int64_t i = 0; i < x.size(); ++i)
    y[i] = static_cast<T>((x[i] * (w ? (*w)[i % d] : 1) + (b.has_value() ? (*b)(i % d) : 0)) * by.value_or(1) + shift.value_or(0));
}
OPKILN_OP("affine(x[..., d], w[d], b[d]=None, by=None, shift=None) -> y[..., d]", affine<float>, affine<double>);

void either(Optional<In<float>> a, Optional<InOut<float>> b, bool careless, Out<float> sum) {
  sum() = 0;
  if (a || careless) for (float value : *a) sum() += value;
  if (b) for (int64_t i = 0; i < b->size(); ++i) sum() += b->data()[i]++;
}
OPKILN_OP("either(a[k]=None, b[k]=None, careless=false) -> sum[]", either);

template <class T>
void axpy_all(List<In<T>> xs, List<InOut<T>> ys, In<T> w, double by) {
  for (int64_t item = 0; item < xs.size(); ++item)
    for (int64_t i = 0; i < xs[item].size(); ++i) ys[item][i] += static_cast<T>(by * xs[item][i] * w[i % w.size()]);
}
OPKILN_OP("axpy_all(xs[n, d], ys[n, d], w[d], by=1)", axpy_all<float>, axpy_all<double>);

void sum_all(List<StridedIn<float>> xs, Out<float> sum) {
  sum[0] = 0;
  for (const auto &x : xs)
    for (int64_t i = 0; i < x.size(); ++i) sum[0] += x[i] * x[i];
}
OPKILN_OP("sum_all(xs) -> sum[]", sum_all);

void clear_all(List<InOut<float>> xs) {
  for (auto x : xs)
    for (float &value : x) value = 0;
}
OPKILN_OP("clear_all(xs)", clear_all);

void numbers(In<float>, List<int64_t> sizes, List<double> weights, Optional<List<int64_t>> more, Out<float> y,
             Out<float> echo) {
  for (float &value : y) value = static_cast<float>(more ? more->size() : -1);
  const std::vector<double> copied(weights.begin(), weights.end());
  for (int64_t i = 0; i < echo.size(); ++i) echo[i] = static_cast<float>(copied.at(size_t(i)) * double(sizes[0]));
}
OPKILN_OP("numbers(x[n], sizes, weights[k]=[0.5, -2], more[2]=None) -> (y[min(n, sizes[0], 5), max(sizes[1] - n, 0)], echo[k])",
          numbers);

enum class Colour : uint8_t { red, green = 200 };
void spell(In<float>, const char *word, Optional<const char *> suffix, Colour colour, Out<uint8_t> bytes) {
  std::memset(bytes.data(), 0, 64);
  std::strcat(std::strcpy(reinterpret_cast<char *>(bytes.data()), word), suffix.value_or(""));
  bytes[63] = static_cast<uint8_t>(colour);
}
OPKILN_OP("spell(x, word='a -> b, =[]', suffix=None, colour=200) -> bytes[64]", spell);

template <class From, class To>
void convert(In<From> x, Out<To> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = static_cast<float>(x[i]);
}
OPKILN_OP("convert(x[...]) -> y[...]", convert<float, double>, convert<float, opkiln::half>,
          convert<float, opkiln::float8_e4m3fn>, convert<float, opkiln::float8_e5m2>,
          convert<opkiln::float8_e4m3fn, float>, convert<opkiln::float8_e5m2, float>);

// The saved output comes first, and the scratch is of a type that JAX may lack.
void cube(In<float> x, float by, Saved<float> square, Scratch<double> wide, Out<float> y) {
  const opkiln::Workspace<double> more(x.size());
  for (int64_t i = 0; i < x.size(); ++i) wide[i] = more.data()[i] = x[i];
  for (int64_t i = 0; i < x.size(); ++i) square[i] = float(wide[i] * more.data()[i]), y[i] = by * square[i] * x[i];
}
OPKILN_OP("cube(x[...], by=1) -> (square[...], wide[...], y[...])", cube);

void hoard(In<float>, int64_t size, Out<float>) { opkiln::Workspace<double>{size}; }
OPKILN_OP("hoard(x, size) -> y[]", hoard);

// The columns whose first number is over a limit, squared.
void select(In<float> x, float limit, int64_t claim, Out<float> kept, Saved<int32_t> where, Out<int32_t> tried) {
  int64_t used = 0;
  for (int64_t j = 0; j < x.shape(1); ++j) {
    if (x.shape(0) && !(x(0, j) > limit)) continue;
    for (int64_t i = 0; i < x.shape(0); ++i) kept(i, used) = x(i, j) * x(i, j);
    where[used++] = static_cast<int32_t>(j);
  }
  kept.resize(used);
  *where.count() = used;
  tried[0] = static_cast<int32_t>(x.shape(1));
  if (claim == 1) kept.resize(x.shape(1) + 1);
  if (claim == 2) *kept.count() = -1;
  if (claim == 3) tried.resize(0);
}
OPKILN_OP("select(x[m, n], limit=0, claim=0) -> (kept[m, <=n], where[<=n], tried[])", select);

template <class T>
void ramp(int64_t n, double step, Out<T> y) {
  for (int64_t i = 0; i < n; ++i) y[i] = static_cast<T>(double(i) * step);
}
OPKILN_OP("ramp(n, step=1) -> y[<=n]", ramp<int64_t>, ramp<float>);

void scalars(In<float>, double real, int64_t whole, uint64_t seed, bool flag, Out<uint8_t> bytes) {
  std::memcpy(&bytes[0], &real, 8), std::memcpy(&bytes[8], &whole, 8), std::memcpy(&bytes[16], &seed, 8);
  bytes[24] = flag;
}
OPKILN_OP("scalars(x, real, whole, seed, flag) -> bytes[25]", scalars);
