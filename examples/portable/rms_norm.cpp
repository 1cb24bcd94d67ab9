#include <opkiln/op.h>

#include <cmath>

using opkiln::In, opkiln::Out, opkiln::Saved;

template <class T>
void rms_norm(In<T> x, In<T> w, double eps, Out<T> y, Saved<T> scale) {
  OPKILN_CHECK(eps >= 0, "eps is ", eps);
  const int64_t d = w.size();
  opkiln::parallel_for(0, scale.size(), 32768 / (d + 1), [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      T squares = 0;
      for (int64_t j = 0; j < d; ++j) squares += x(row, j) * x(row, j);
      const T factor = scale[row] = 1 / std::sqrt(squares / d + eps);
      for (int64_t j = 0; j < d; ++j) y(row, j) = x(row, j) * factor * w[j];
    }
  });
}
// The * says that the rows do not depend on one another, so they may be mapped and sharded.
OPKILN_OP("rms_norm(x[*, d], w[d], eps=1e-6) -> (y[*, d], scale[*])", rms_norm<float>, rms_norm<double>);

template <class T>
void rms_norm_backward(In<T> dy, In<T> x, In<T> w, In<T> scale, Out<T> dx) {
  const int64_t d = w.size();
  for (int64_t row = 0; row < scale.size(); ++row) {
    T along = 0;
    for (int64_t j = 0; j < d; ++j) along += dy(row, j) * w[j] * x(row, j);
    along *= scale[row] * scale[row] / d;
    for (int64_t j = 0; j < d; ++j) dx(row, j) = scale[row] * (dy(row, j) * w[j] - x(row, j) * along);
  }
}
OPKILN_OP("rms_norm_backward(dy[*, d], x[*, d], w[d], scale[*]) -> dx[*, d]",
          rms_norm_backward<float>, rms_norm_backward<double>);
