// For each batch b and channel d, along the sequence:  h = exp(delta A) h + delta B u,  y = C . h
#pragma once

#include <opkiln/op.h>

#include <cmath>

using opkiln::In, opkiln::Optional, opkiln::Out, opkiln::Saved, opkiln::Scratch;

// Calls `work(i, j)` for each pair, at once. The .cpp and the .cu file each define it for their device.
template <class Work>
static void for_each(int64_t rows, int64_t columns, Work work);

template <class T>
void scan(In<T> u, In<T> delta, In<T> A, In<T> B, In<T> C, Optional<In<T>> h0, Out<T> y, Saved<T> h) {
  for_each(u.shape(0), u.shape(2), [=] OPKILN_ANYWHERE(int64_t b, int64_t d) {
    for (int64_t t = 0; t < u.shape(1); ++t) {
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
OPKILN_OP("scan(u[b, l, d], delta[b, l, d], A[d, n], B[b, l, n], C[b, l, n], h0[b, d, n]=None)"
          " -> (y[b, l, d], h[b, l, d, n])", scan<float>, scan<double>);

// The gradient of every state goes to scratch memory, from which later passes sum without atomics.
template <class T>
void scan_backward(In<T> dy, In<T> h, In<T> u, In<T> delta, In<T> A, In<T> B, In<T> C, Optional<In<T>> h0,
                   Out<T> du, Out<T> ddelta, Out<T> dA, Out<T> dB, Out<T> dC, Out<T> dh0,
                   Scratch<T> dh, Scratch<T> dA_of_batch) {
  for_each(u.shape(0), u.shape(2), [=] OPKILN_ANYWHERE(int64_t b, int64_t d) {
    for (int64_t n = 0; n < A.shape(1); ++n) dh0(b, d, n) = dA_of_batch(b, d, n) = 0;
    for (int64_t t = u.shape(1) - 1; t >= 0; --t) {
      T through_B = 0, through_A = 0;
      for (int64_t n = 0; n < A.shape(1); ++n) {
        const T before = t ? h(b, t - 1, d, n) : h0 ? (*h0)(b, d, n) : 0;
        dh(b, t, d, n) = dh0(b, d, n) + C(b, t, n) * dy(b, t, d);
        dh0(b, d, n) = dh(b, t, d, n) * std::exp(delta(b, t, d) * A(d, n));
        dA_of_batch(b, d, n) += dh0(b, d, n) * before * delta(b, t, d);
        through_A += dh0(b, d, n) * before * A(d, n);
        through_B += dh(b, t, d, n) * B(b, t, n);
      }
      du(b, t, d) = through_B * delta(b, t, d);
      ddelta(b, t, d) = through_B * u(b, t, d) + through_A;
    }
  });
  for_each(u.shape(0) * u.shape(1), A.shape(1), [=] OPKILN_ANYWHERE(int64_t token, int64_t n) {
    dB(token, n) = dC(token, n) = 0;
    for (int64_t d = 0; d < u.shape(2); ++d) {
      dB(token, n) += dh(token, d, n) * delta(token, d) * u(token, d);
      dC(token, n) += h(token, d, n) * dy(token, d);
    }
  });
  for_each(A.shape(0), A.shape(1), [=] OPKILN_ANYWHERE(int64_t d, int64_t n) {
    dA(d, n) = 0;
    for (int64_t b = 0; b < u.shape(0); ++b) dA(d, n) += dA_of_batch(b, d, n);
  });
}
OPKILN_OP("scan_backward(dy[b, l, d], h[b, l, d, n], u[b, l, d], delta[b, l, d], A[d, n], B[b, l, n], C[b, l, n],"
          " h0[b, d, n]=None) -> (du[b, l, d], ddelta[b, l, d], dA[d, n], dB[b, l, n], dC[b, l, n], dh0[b, d, n],"
          " dh[b, l, d, n], dA_of_batch[b, d, n])", scan_backward<float>, scan_backward<double>);
