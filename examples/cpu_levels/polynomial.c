// A plain loop, which the compiler vectorises as widely as the level allows.
void polynomial(const float *restrict x, float *restrict y, long n) {
  for (long i = 0; i < n; i++) {
    float sum = 1;
#pragma GCC unroll 16
    for (int k = 16; k > 0; k--) sum = sum * x[i] + 1;
    y[i] = sum;
  }
}
