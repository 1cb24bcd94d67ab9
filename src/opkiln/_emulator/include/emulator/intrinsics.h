// The functions of numbers and bits that CUDA has beyond the C library's.
#pragma once

#include <fenv.h>

#include <limits>

#include "vectors.h"
#include "warp.h"

// The C library declares the names of these quick approximations for itself. Here they are exact.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
#define __powf powf

namespace opkiln::emulator {

template <class A, class B>
using Common = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>, decltype(A() + B())>;

// Keeps the compiler from computing before a mode is set, and from fusing a product with a sum.
template <class T>
T opaque(T value) {
  __asm__ __volatile__("" : "+m"(value) : : "memory");
  return value;
}

template <class T, class Compute>
T rounding(int mode, Compute compute) {
  if (mode == FE_TONEAREST) return opaque(compute());
  fesetround(mode);
  const T result = opaque(compute());
  fesetround(FE_TONEAREST);
  return result;
}

// CUDA's conversions give the nearest integer that the type has. For NaN they give 0, or the highest bit alone.
template <class Integer, class Real>
constexpr Integer saturated(Real whole) {
  using Limits = std::numeric_limits<Integer>;
  if (whole != whole)
    return sizeof(Integer) == 8 || sizeof(Real) == 8 ? Integer(Integer(1) << (8 * sizeof(Integer) - 1)) : 0;
  return whole <= Real(Limits::min()) ? Limits::min() : whole >= Real(Limits::max()) ? Limits::max() : Integer(whole);
}

// rewrite.py has each cast to an integer of 32 or 64 bits go through this, since a GPU's casts saturate too.
template <class Integer>
struct Cast {
  template <class From, std::enable_if_t<std::is_scalar_v<From>, int> = 0>
  __attribute__((always_inline)) constexpr explicit Cast(From from) {
    if constexpr (std::is_floating_point_v<From>) value = saturated<Integer>(from);
    else value = (Integer)from;
  }
  template <class From, std::enable_if_t<!std::is_scalar_v<std::decay_t<From>>, int> = 0>
  __attribute__((always_inline)) constexpr explicit Cast(From&& from) : value((Integer) static_cast<From&&>(from)) {}
  __attribute__((always_inline)) constexpr operator Integer() const { return value; }
  Integer value = 0;
};

}  // namespace opkiln::emulator

// For each type that CUDA has them for, and as templates for the mixed pairs, so that a program's own come first.
#define OPKILN_EXTREMES(T, low, high)    \
  inline T min(T a, T b) { return low; } \
  inline T max(T a, T b) { return high; }
OPKILN_EXTREMES(int, a<b ? a : b, a> b ? a : b)
OPKILN_EXTREMES(unsigned, a<b ? a : b, a> b ? a : b)
OPKILN_EXTREMES(long, a<b ? a : b, a> b ? a : b)
OPKILN_EXTREMES(unsigned long, a<b ? a : b, a> b ? a : b)
OPKILN_EXTREMES(long long, a<b ? a : b, a> b ? a : b)
OPKILN_EXTREMES(unsigned long long, a<b ? a : b, a> b ? a : b)
OPKILN_EXTREMES(float, fminf(a, b), fmaxf(a, b))
OPKILN_EXTREMES(double, fmin(a, b), fmax(a, b))
template <class A, class B, class T = opkiln::emulator::Common<A, B>, class = std::enable_if_t<!std::is_same_v<A, B>>>
T min(A a, B b) {
  return min(T(a), T(b));
}
template <class A, class B, class T = opkiln::emulator::Common<A, B>, class = std::enable_if_t<!std::is_same_v<A, B>>>
T max(A a, B b) {
  return max(T(a), T(b));
}
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llmin(long long a, long long b) { return min(a, b); }
inline long long llmax(long long a, long long b) { return max(a, b); }
inline unsigned long long ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
inline unsigned long long ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }

namespace opkiln::emulator {

inline double sine_of_half_turns(double x, double quarter) {
  const double turns = remainder(x, 2) + quarter, folded = turns > 0.5 ? 1 - turns : turns < -0.5 ? -1 - turns : turns;
  return sin(M_PI * folded);
}

// By Newton's method, from a first guess that is good to three digits.
inline double inverse_erfc(double y) {
  if (!(y > 0 && y < 2)) return y == 0 ? INFINITY : y == 2 ? -INFINITY : NAN;
  if (y > 1) return -inverse_erfc(2 - y);
  const double logarithm = log(y * (2 - y)), middle = 4.33 + logarithm / 2;
  double x = sqrt(sqrt(middle * middle - logarithm / 0.147) - middle);
  for (int step = 0; step < 8; ++step) x += log(erfc(x) / y) * erfc(x) / (M_2_SQRTPI * exp(-x * x));
  return x;
}

inline double inverse_erf(double y) {
  double x = inverse_erfc(1 - y);
  for (int step = 0; step < 2 && fabs(y) < 0.5; ++step) x -= (erf(x) - y) / (M_2_SQRTPI * exp(-x * x));
  return x;
}

}  // namespace opkiln::emulator

// Macros, since newer C libraries declare some of these names.
#define OPKILN_REAL(name, result)                                                 \
  inline double opkiln_##name(double x) { return result; }                        \
  inline float opkiln_##name(float x) { return float(opkiln_##name(double(x))); } \
  inline float opkiln_##name##f(float x) { return opkiln_##name(x); }
OPKILN_REAL(rsqrt, 1 / sqrt(x))
OPKILN_REAL(sinpi, opkiln::emulator::sine_of_half_turns(x, 0))
OPKILN_REAL(cospi, opkiln::emulator::sine_of_half_turns(x, 0.5))
#define rsqrt opkiln_rsqrt
#define rsqrtf opkiln_rsqrtf
#define sinpi opkiln_sinpi
#define sinpif opkiln_sinpif
#define cospi opkiln_cospi
#define cospif opkiln_cospif
#undef OPKILN_REAL

#define OPKILN_REAL(name, result)                               \
  inline double name(double x) { return result; }               \
  inline float name(float x) { return float(name(double(x))); } \
  inline float name##f(float x) { return name(x); }
OPKILN_REAL(rcbrt, 1 / cbrt(x))
OPKILN_REAL(normcdf, erfc(-x* M_SQRT1_2) / 2)
OPKILN_REAL(normcdfinv, -M_SQRT2* opkiln::emulator::inverse_erfc(2 * x))
OPKILN_REAL(erfinv, opkiln::emulator::inverse_erf(x))
OPKILN_REAL(erfcinv, opkiln::emulator::inverse_erfc(x))
#undef OPKILN_REAL
inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline void sincospi(double x, double* sine, double* cosine) { *sine = sinpi(x), *cosine = cospi(x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sinpif(x), *cosine = cospif(x); }
inline double rhypot(double x, double y) { return 1 / hypot(x, y); }
inline float rhypotf(float x, float y) { return float(rhypot(x, y)); }
inline double norm3d(double x, double y, double z) { return hypot(hypot(x, y), z); }
inline float norm3df(float x, float y, float z) { return float(norm3d(x, y, z)); }
inline float rnorm3df(float x, float y, float z) { return float(1 / norm3d(x, y, z)); }
inline float fdividef(float x, float y) { return x / y; }
inline float __fdividef(float x, float y) { return x / y; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }

// Its first operand is called `a`.
#define OPKILN_ROUNDED(T, result, mode) \
  opkiln::emulator::rounding<T>(mode, [&] { return a = opkiln::emulator::opaque(a), T(result); })
#define OPKILN_ARITHMETIC(T, letter, fma_name, suffix, mode)                              \
  inline T __##letter##add##suffix(T a, T b) { return OPKILN_ROUNDED(T, a + b, mode); }   \
  inline T __##letter##sub##suffix(T a, T b) { return OPKILN_ROUNDED(T, a - b, mode); }   \
  inline T __##letter##mul##suffix(T a, T b) { return OPKILN_ROUNDED(T, (a * b), mode); } \
  inline T __##letter##div##suffix(T a, T b) { return OPKILN_ROUNDED(T, a / b, mode); }   \
  inline T __##letter##rcp##suffix(T a) { return OPKILN_ROUNDED(T, 1 / a, mode); }        \
  inline T __##letter##sqrt##suffix(T a) { return OPKILN_ROUNDED(T, sqrt(a), mode); }     \
  inline T __##fma_name##suffix(T a, T b, T c) { return OPKILN_ROUNDED(T, fma(a, b, c), mode); }
#define OPKILN_CONVERSIONS(Real, Integer, integer, suffix, mode, whole)                                          \
  inline Integer __##Real##2##integer##suffix(Real x) { return opkiln::emulator::saturated<Integer>(whole(x)); } \
  inline Real __##integer##2##Real##suffix(Integer a) { return OPKILN_ROUNDED(Real, a, mode); }
#define OPKILN_CONVERSIONS_OF(Real, ...)                \
  OPKILN_CONVERSIONS(Real, int, int, __VA_ARGS__)       \
  OPKILN_CONVERSIONS(Real, unsigned, uint, __VA_ARGS__) \
  OPKILN_CONVERSIONS(Real, long long, ll, __VA_ARGS__)  \
  OPKILN_CONVERSIONS(Real, unsigned long long, ull, __VA_ARGS__)
#define OPKILN_MODE(suffix, mode, whole)             \
  OPKILN_ARITHMETIC(float, f, fmaf, suffix, mode)    \
  OPKILN_ARITHMETIC(double, d, fma, suffix, mode)    \
  OPKILN_CONVERSIONS_OF(float, suffix, mode, whole)  \
  OPKILN_CONVERSIONS_OF(double, suffix, mode, whole) \
  inline float __double2float##suffix(double a) { return OPKILN_ROUNDED(float, a, mode); }
OPKILN_MODE(_rn, FE_TONEAREST, rint)
OPKILN_MODE(_rz, FE_TOWARDZERO, trunc)
OPKILN_MODE(_ru, FE_UPWARD, ceil)
OPKILN_MODE(_rd, FE_DOWNWARD, floor)

inline int __float_as_int(float x) { return opkiln::emulator::bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return opkiln::emulator::bits_as<unsigned>(x); }
inline float __int_as_float(int x) { return opkiln::emulator::bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return opkiln::emulator::bits_as<float>(x); }
inline long long __double_as_longlong(double x) { return opkiln::emulator::bits_as<long long>(x); }
inline double __longlong_as_double(long long x) { return opkiln::emulator::bits_as<double>(x); }
inline int __double2hiint(double x) { return int(__double_as_longlong(x) >> 32); }
inline int __double2loint(double x) { return int(__double_as_longlong(x)); }
inline double __hiloint2double(int high, int low) { return __longlong_as_double(uint64_t(high) << 32 | unsigned(low)); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned long long __brevll(unsigned long long x) {
  unsigned long long reversed = 0;
  for (int bit = 0; bit < 64; ++bit) reversed |= (x >> bit & 1) << (63 - bit);
  return reversed;
}
inline unsigned __brev(unsigned x) { return unsigned(__brevll(x) >> 32); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned found = 0;
  for (int at = 0; at < 4; ++at)
    found |= unsigned((uint64_t(high) << 32 | low) >> 8 * (choice >> 4 * at & 7) & 255) << 8 * at;
  return found;
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) {
  return unsigned((uint64_t(high) << 32 | low) << min(by, 32u) >> 32);
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned by) {
  return unsigned((uint64_t(high) << 32 | low) >> min(by, 32u));
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return __funnelshift_lc(low, high, by & 31);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return __funnelshift_rc(low, high, by & 31);
}
inline int __mulhi(int a, int b) { return int(int64_t(a) * b >> 32); }
inline unsigned __umulhi(unsigned a, unsigned b) { return unsigned(uint64_t(a) * b >> 32); }
inline long long __mul64hi(long long a, long long b) { return (long long)(__int128(a) * b >> 64); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned long long)(__uint128_t(a) * b >> 64);
}
inline int __mul24(int a, int b) { return int(int64_t(int(unsigned(a) << 8) >> 8) * (int(unsigned(b) << 8) >> 8)); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __hadd(int a, int b) { return int((int64_t(a) + b) >> 1); }
inline int __rhadd(int a, int b) { return int((int64_t(a) + b + 1) >> 1); }
inline unsigned __uhadd(unsigned a, unsigned b) { return unsigned((uint64_t(a) + b) >> 1); }
inline unsigned __urhadd(unsigned a, unsigned b) { return unsigned((uint64_t(a) + b + 1) >> 1); }
inline unsigned __sad(int a, int b, unsigned sum) { return unsigned(llabs(int64_t(a) - b)) + sum; }
inline unsigned __usad(unsigned a, unsigned b, unsigned sum) { return max(a, b) - min(a, b) + sum; }
inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8)
    sum = int(unsigned(sum) + unsigned(int8_t(a >> shift) * int8_t(b >> shift)));
  return sum;
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}
inline int __dp4a(char4 a, char4 b, int sum) {
  return __dp4a(opkiln::emulator::bits_as<int>(a), opkiln::emulator::bits_as<int>(b), sum);
}

// Hints for a cache that is not there.
#define OPKILN_LOAD(name)    \
  template <class T>         \
  T name(const T* address) { \
    return *address;         \
  }
#define OPKILN_STORE(name)                           \
  template <class T>                                 \
  void name(T* address, std::remove_cv_t<T> value) { \
    *address = value;                                \
  }
OPKILN_LOAD(__ldg)
OPKILN_LOAD(__ldca)
OPKILN_LOAD(__ldcg)
OPKILN_LOAD(__ldcs)
OPKILN_LOAD(__ldlu)
OPKILN_LOAD(__ldcv)
OPKILN_STORE(__stwb)
OPKILN_STORE(__stcg)
OPKILN_STORE(__stcs)
OPKILN_STORE(__stwt)
#ifndef __clang__
#define __builtin_assume(condition) ((void)0)
#endif
