// __half and __nv_bfloat16, alone and in pairs, which differ only in their format and their names.
#pragma once

#include "../../../include/opkiln/detail/floats.h"
#include "../cuda_runtime.h"

namespace opkiln::emulator {

// A float that rounds to a narrower format as the double would: an inexact one is odd, so that it is never a tie.
inline float ready_to_narrow(double x) {
  const float near = float(x);
  if (near == x || x != x) return near;
  return __uint_as_float((__float_as_uint(near) - (fabs(near) > fabs(x))) | 1);
}

// Rounds towards minus infinity (-1), zero (0) or plus infinity (1).
template <class Small>
Small narrowed_towards(int direction, float x) {
  const Small near(x);
  const float back = near;
  const bool is_past = direction == 0 ? fabsf(back) > fabsf(x) : direction > 0 ? back < x : back > x;
  return is_past ? bits_as<Small>(uint16_t(bits_as<uint16_t>(near) + (fabsf(back) > fabsf(x) ? -1 : 1))) : near;
}

}  // namespace opkiln::emulator

#define OPKILN_OPERATOR(H, H2, sign, name)                                     \
  inline H operator sign(H a, H b) { return H(float(a) sign float(b)); }       \
  inline H& operator sign## = (H & a, H b) { return a = a sign b; }            \
  inline H2 operator sign(H2 a, H2 b) { return {a.x sign b.x, a.y sign b.y}; } \
  inline H2& operator sign## = (H2 & a, H2 b) { return a = a sign b; }         \
  inline H __h##name(H a, H b) { return a sign b; }                            \
  inline H __h##name##_rn(H a, H b) { return a sign b; }                       \
  inline H __h##name##_sat(H a, H b) { return H(__saturatef(a sign b)); }      \
  inline H2 __h##name##2(H2 a, H2 b) { return a sign b; }                      \
  inline H2 __h##name##2_rn(H2 a, H2 b) { return a sign b; }
#define OPKILN_COMPARISON(H, H2, sign, name, unordered)                                                     \
  inline bool operator sign(H a, H b) { return float(a) sign float(b); }                                    \
  inline bool __h##name(H a, H b) { return a sign b && !__hisnan(a) && !__hisnan(b); }                      \
  inline bool __h##unordered(H a, H b) { return a sign b || __hisnan(a) || __hisnan(b); }                   \
  inline H2 __h##name##2(H2 a, H2 b) { return {H(int(__h##name(a.x, b.x))), H(int(__h##name(a.y, b.y)))}; } \
  inline bool __hb##name##2(H2 a, H2 b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); }
#define OPKILN_FUNCTION(H, H2, name, result) \
  inline H h##name(H a) {                    \
    const double x = float(a);               \
    return H(double(result));                \
  }                                          \
  inline H2 h2##name(H2 a) { return {h##name(a.x), h##name(a.y)}; }
#define OPKILN_TO_INTEGER(H, half, Integer, integer)                                                        \
  inline Integer __##half##2##integer##_rn(H a) { return opkiln::emulator::saturated<Integer>(rintf(a)); }  \
  inline Integer __##half##2##integer##_rz(H a) { return opkiln::emulator::saturated<Integer>(truncf(a)); } \
  inline Integer __##half##2##integer##_ru(H a) { return opkiln::emulator::saturated<Integer>(ceilf(a)); }  \
  inline Integer __##half##2##integer##_rd(H a) { return opkiln::emulator::saturated<Integer>(floorf(a)); } \
  inline H __##integer##2##half##_rn(Integer a) { return H(a); }

// `half` is the word for the type in CUDA's names, and `Format` is opkiln's own type of the same bits.
#define OPKILN_SMALL_FLOAT(H, H2, half, Format)                                                                 \
  struct alignas(2) H##_raw {                                                                                   \
    unsigned short x;                                                                                           \
  };                                                                                                            \
  struct alignas(2) H {                                                                                         \
    H() = default;                                                                                              \
    H(float x) : held(x) {}                                                                                     \
    template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>                             \
    H(Number x) : held(opkiln::emulator::ready_to_narrow(double(x))) {}                                         \
    H(H##_raw raw) { held.bits = raw.x; }                                                                       \
    operator float() const { return held; }                                                                     \
    operator H##_raw() const { return {held.bits}; }                                                            \
    Format held;                                                                                                \
  };                                                                                                            \
  struct alignas(4) H2 {                                                                                        \
    H x, y;                                                                                                     \
    H2() = default;                                                                                             \
    H2(H x, H y) : x(x), y(y) {}                                                                                \
  };                                                                                                            \
  inline bool __hisnan(H a) { return isnan(float(a)); }                                                         \
  inline int __hisinf(H a) { return isinf(float(a)) ? (float(a) < 0 ? -1 : 1) : 0; }                            \
  OPKILN_OPERATOR(H, H2, +, add)                                                                                \
  OPKILN_OPERATOR(H, H2, -, sub)                                                                                \
  OPKILN_OPERATOR(H, H2, *, mul)                                                                                \
  OPKILN_OPERATOR(H, H2, /, div)                                                                                \
  OPKILN_COMPARISON(H, H2, ==, eq, equ)                                                                         \
  OPKILN_COMPARISON(H, H2, !=, ne, neu)                                                                         \
  OPKILN_COMPARISON(H, H2, <, lt, ltu)                                                                          \
  OPKILN_COMPARISON(H, H2, <=, le, leu)                                                                         \
  OPKILN_COMPARISON(H, H2, >, gt, gtu)                                                                          \
  OPKILN_COMPARISON(H, H2, >=, ge, geu)                                                                         \
  OPKILN_FUNCTION(H, H2, sqrt, sqrt(x))                                                                         \
  OPKILN_FUNCTION(H, H2, rsqrt, 1 / sqrt(x))                                                                    \
  OPKILN_FUNCTION(H, H2, rcp, 1 / x)                                                                            \
  OPKILN_FUNCTION(H, H2, exp, exp(x))                                                                           \
  OPKILN_FUNCTION(H, H2, exp2, exp2(x))                                                                         \
  OPKILN_FUNCTION(H, H2, exp10, exp10(x))                                                                       \
  OPKILN_FUNCTION(H, H2, log, log(x))                                                                           \
  OPKILN_FUNCTION(H, H2, log2, log2(x))                                                                         \
  OPKILN_FUNCTION(H, H2, log10, log10(x))                                                                       \
  OPKILN_FUNCTION(H, H2, sin, sin(x))                                                                           \
  OPKILN_FUNCTION(H, H2, cos, cos(x))                                                                           \
  OPKILN_FUNCTION(H, H2, tanh, tanh(x))                                                                         \
  OPKILN_FUNCTION(H, H2, ceil, ceil(x))                                                                         \
  OPKILN_FUNCTION(H, H2, floor, floor(x))                                                                       \
  OPKILN_FUNCTION(H, H2, rint, rint(x))                                                                         \
  OPKILN_FUNCTION(H, H2, trunc, trunc(x))                                                                       \
  OPKILN_TO_INTEGER(H, half, short, short)                                                                      \
  OPKILN_TO_INTEGER(H, half, unsigned short, ushort)                                                            \
  OPKILN_TO_INTEGER(H, half, int, int)                                                                          \
  OPKILN_TO_INTEGER(H, half, unsigned, uint)                                                                    \
  OPKILN_TO_INTEGER(H, half, long long, ll)                                                                     \
  OPKILN_TO_INTEGER(H, half, unsigned long long, ull)                                                           \
  inline H operator-(H a) { return H(-float(a)); }                                                              \
  inline H2 operator-(H2 a) { return {-a.x, -a.y}; }                                                            \
  inline H __hneg(H a) { return -a; }                                                                           \
  inline H2 __hneg2(H2 a) { return -a; }                                                                        \
  inline H __habs(H a) { return H(fabsf(a)); }                                                                  \
  inline H2 __habs2(H2 a) { return {__habs(a.x), __habs(a.y)}; }                                                \
  inline H __hmax(H a, H b) { return H(fmaxf(a, b)); }                                                          \
  inline H __hmin(H a, H b) { return H(fminf(a, b)); }                                                          \
  inline H __hmax_nan(H a, H b) { return __hisnan(a) || __hisnan(b) ? H(NAN) : __hmax(a, b); }                  \
  inline H __hmin_nan(H a, H b) { return __hisnan(a) || __hisnan(b) ? H(NAN) : __hmin(a, b); }                  \
  inline H2 __hmax2(H2 a, H2 b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; }                                \
  inline H2 __hmin2(H2 a, H2 b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; }                                \
  inline H2 __h2div(H2 a, H2 b) { return a / b; }                                                               \
  inline H __hfma(H a, H b, H c) { return H(double(float(a)) * float(b) + float(c)); }                          \
  inline H __hfma_relu(H a, H b, H c) { return __hmax_nan(__hfma(a, b, c), H(0)); }                             \
  inline H2 __hfma2(H2 a, H2 b, H2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }                \
  inline H2 __hfma2_relu(H2 a, H2 b, H2 c) { return {__hfma_relu(a.x, b.x, c.x), __hfma_relu(a.y, b.y, c.y)}; } \
  inline float __##half##2float(H a) { return a; }                                                              \
  inline H __float2##half(float x) { return x; }                                                                \
  inline H __double2##half(double x) { return x; }                                                              \
  inline H __float2##half##_rn(float x) { return x; }                                                           \
  inline H __float2##half##_rd(float x) { return opkiln::emulator::narrowed_towards<H>(-1, x); }                \
  inline H __float2##half##_rz(float x) { return opkiln::emulator::narrowed_towards<H>(0, x); }                 \
  inline H __float2##half##_ru(float x) { return opkiln::emulator::narrowed_towards<H>(1, x); }                 \
  inline short __##half##_as_short(H a) { return short(a.held.bits); }                                          \
  inline unsigned short __##half##_as_ushort(H a) { return a.held.bits; }                                       \
  inline H __short_as_##half(short bits) { return H##_raw{(unsigned short)bits}; }                              \
  inline H __ushort_as_##half(unsigned short bits) { return H##_raw{bits}; }                                    \
  inline H2 make_##half##2(H x, H y) { return {x, y}; }                                                         \
  inline H2 __halves2##half##2(H x, H y) { return {x, y}; }                                                     \
  inline H2 __##half##2##half##2(H x) { return {x, x}; }                                                        \
  inline H2 __float2##half##2_rn(float x) { return {x, x}; }                                                    \
  inline H2 __floats2##half##2_rn(float x, float y) { return {x, y}; }                                          \
  inline H2 __float22##half##2_rn(float2 a) { return {a.x, a.y}; }                                              \
  inline float2 __##half##22float2(H2 a) { return {a.x, a.y}; }                                                 \
  inline float __low2float(H2 a) { return a.x; }                                                                \
  inline float __high2float(H2 a) { return a.y; }                                                               \
  inline H __low2##half(H2 a) { return a.x; }                                                                   \
  inline H __high2##half(H2 a) { return a.y; }                                                                  \
  inline H2 __low2##half##2(H2 a) { return {a.x, a.x}; }                                                        \
  inline H2 __high2##half##2(H2 a) { return {a.y, a.y}; }                                                       \
  inline H2 __lows2##half##2(H2 a, H2 b) { return {a.x, b.x}; }                                                 \
  inline H2 __highs2##half##2(H2 a, H2 b) { return {a.y, b.y}; }                                                \
  inline H2 __lowhigh2highlow(H2 a) { return {a.y, a.x}; }                                                      \
  OPKILN_ATOMIC_IN(, H, Add, old + value)                                                                       \
  OPKILN_ATOMIC_IN(, H2, Add, old + value)
