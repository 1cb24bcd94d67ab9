#include <opkiln/op.h>

#include <cmath>

using opkiln::In, opkiln::Out;

template <class T>
T inverse_rms(const T *row, int64_t d, double eps) {
  T squares = 0;
  for (int64_t j = 0; j < d; ++j) squares += row[j] * row[j];
  return 1 / std::sqrt(squares / d + eps);
}

template <class T>
void rms_norm(In<T> x, In<T> w, double eps, Out<T> y) {
  OPKILN_CHECK(eps >= 0, "eps is ", eps);
  const int64_t d = w.size();
  opkiln::parallel_for(0, x.size() / d, 32768 / d, [&](int64_t first, int64_t last) {
    for (int64_t row = first * d; row < last * d; row += d) {
      const T scale = inverse_rms(&x[row], d, eps);
      for (int64_t j = 0; j < d; ++j) y[row + j] = x[row + j] * scale * w[j];
    }
  });
}
OPKILN_OP("rms_norm(x[..., d], w[d], eps=1e-6) -> y[..., d]", rms_norm<float>, rms_norm<double>);

template <class T>
void rms_norm_backward(In<T> dy, In<T> x, In<T> w, double eps, Out<T> dx, Out<T> dw) {
  const int64_t d = w.size();
  for (T &sum : dw) sum = 0;
  for (int64_t row = 0; row < x.size(); row += d) {
    const T scale = inverse_rms(&x[row], d, eps);
    T along = 0;
    for (int64_t j = 0; j < d; ++j) along += dy[row + j] * w[j] * x[row + j];
    for (int64_t j = 0; j < d; ++j) {
      dx[row + j] = scale * (dy[row + j] * w[j] - x[row + j] * scale * scale * along / d);
      dw[j] += dy[row + j] * x[row + j] * scale;
    }
  }
}
OPKILN_OP("rms_norm_backward(dy[..., d], x[..., d], w[d], eps) -> (dx[..., d], dw[d])",
          rms_norm_backward<float>, rms_norm_backward<double>);
