// For each batch b and channel d, along the sequence:  h = exp(delta A) h + delta B u,  y = C . h
#pragma once

#include <opkiln/op.h>

#include <cmath>

using opkiln::In, opkiln::Optional, opkiln::Out, opkiln::Saved, opkiln::Scratch;

// Calls `work(i, j)` for each pair, at once. The .cpp and the .cu file each define it for their device.
template <class Work>
static void for_each(int64_t rows, int64_t columns, Work work);

// The first index of an array runs over all the axes of its *.
template <class T>
int64_t batches(const In<T> &u) {
  int64_t count = 1;
  for (int64_t axis = 0; axis < u.ndim() - 2; ++axis) count *= u.shape(axis);
  return count;
}

template <class T>
void scan(In<T> u, In<T> delta, In<T> A, In<T> B, In<T> C, Optional<In<T>> h0, Out<T> y, Saved<T> h) {
  for_each(batches(u), u.shape(-1), [=] OPKILN_ANYWHERE(int64_t b, int64_t d) {
    for (int64_t t = 0; t < u.shape(-2); ++t) {
      T sum = 0;
      for (int64_t n = 0; n < A.shape(1); ++n) {
        const T before = t ? h(b, t - 1, d, n) : h0 ? (*h0)(b, d, n) : 0;
        h(b, t, d, n) = std::exp(delta(b, t, d) * A(d, n)) * before + delta(b, t, d) * B(b, t, n) * u(b, t, d);
        sum += C(b, t, n) * h(b, t, d, n);
      }
      y(b, t, d) = sum;
    }
  });
}
OPKILN_OP("scan(u[*, l, d], delta[*, l, d], A[d, n], B[*, l, n], C[*, l, n], h0[*, d, n]=None)"
          " -> (y[*, l, d], h[*, l, d, n])", scan<float>, scan<double>);

// The gradient of every state goes to scratch memory, from which a second pass sums without atomics.
// dA is given for each batch, since a * promises that none depends on another.
template <class T>
void scan_backward(In<T> dy, In<T> h, In<T> u, In<T> delta, In<T> A, In<T> B, In<T> C, Optional<In<T>> h0,
                   Out<T> du, Out<T> ddelta, Out<T> dA, Out<T> dB, Out<T> dC, Out<T> dh0, Scratch<T> dh) {
  for_each(batches(u), u.shape(-1), [=] OPKILN_ANYWHERE(int64_t b, int64_t d) {
    for (int64_t n = 0; n < A.shape(1); ++n) dh0(b, d, n) = dA(b, d, n) = 0;
    for (int64_t t = u.shape(-2) - 1; t >= 0; --t) {
      T through_B = 0, through_A = 0;
      for (int64_t n = 0; n < A.shape(1); ++n) {
        const T before = t ? h(b, t - 1, d, n) : h0 ? (*h0)(b, d, n) : 0;
        dh(b, t, d, n) = dh0(b, d, n) + C(b, t, n) * dy(b, t, d);
        dh0(b, d, n) = dh(b, t, d, n) * std::exp(delta(b, t, d) * A(d, n));
        dA(b, d, n) += dh0(b, d, n) * before * delta(b, t, d);
        through_A += dh0(b, d, n) * before * A(d, n);
        through_B += dh(b, t, d, n) * B(b, t, n);
      }
      du(b, t, d) = through_B * delta(b, t, d);
      ddelta(b, t, d) = through_B * u(b, t, d) + through_A;
    }
  });
  for_each(batches(u) * u.shape(-2), A.shape(1), [=] OPKILN_ANYWHERE(int64_t token, int64_t n) {
    dB(token, n) = dC(token, n) = 0;
    for (int64_t d = 0; d < u.shape(-1); ++d) {
      dB(token, n) += dh(token, d, n) * delta(token, d) * u(token, d);
      dC(token, n) += h(token, d, n) * dy(token, d);
    }
  });
}
OPKILN_OP("scan_backward(dy[*, l, d], h[*, l, d, n], u[*, l, d], delta[*, l, d], A[d, n], B[*, l, n], C[*, l, n],"
          " h0[*, d, n]=None) -> (du[*, l, d], ddelta[*, l, d], dA[*, d, n], dB[*, l, n], dC[*, l, n], dh0[*, d, n],"
          " dh[*, l, d, n])", scan_backward<float>, scan_backward<double>);
