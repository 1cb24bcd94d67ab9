#pragma once

#include "cuda_bf16.h"

using __nv_fp8_storage_t = unsigned char;
using __nv_fp8x2_storage_t = unsigned short;
using __nv_fp8x4_storage_t = unsigned;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

inline __nv_fp8_storage_t __nv_cvt_float_to_fp8(float x, __nv_saturation_t saturation,
                                                __nv_fp8_interpretation_t format) {
  if (x != x) return 0x7f;
  if (format == __NV_E5M2) return opkiln::float8_e5m2(saturation ? fminf(fmaxf(x, -57344), 57344) : x).bits;
  return saturation || fabsf(x) <= 464 ? opkiln::float8_e4m3fn(x).bits : x < 0 ? 0xff : 0x7f;
}
inline __nv_fp8_storage_t __nv_cvt_double_to_fp8(double x, __nv_saturation_t saturation,
                                                 __nv_fp8_interpretation_t format) {
  return __nv_cvt_float_to_fp8(opkiln::emulator::ready_to_narrow(x), saturation, format);
}
inline __nv_fp8_storage_t __nv_cvt_halfraw_to_fp8(__half_raw x, __nv_saturation_t saturation,
                                                  __nv_fp8_interpretation_t format) {
  return __nv_cvt_float_to_fp8(__half(x), saturation, format);
}
inline __nv_fp8_storage_t __nv_cvt_bfloat16raw_to_fp8(__nv_bfloat16_raw x, __nv_saturation_t saturation,
                                                      __nv_fp8_interpretation_t format) {
  return __nv_cvt_float_to_fp8(__nv_bfloat16(x), saturation, format);
}
inline __nv_fp8x2_storage_t __nv_cvt_float2_to_fp8x2(float2 a, __nv_saturation_t saturation,
                                                     __nv_fp8_interpretation_t format) {
  return __nv_fp8x2_storage_t(__nv_cvt_float_to_fp8(a.y, saturation, format) << 8 |
                              __nv_cvt_float_to_fp8(a.x, saturation, format));
}
inline __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t bits, __nv_fp8_interpretation_t format) {
  using namespace opkiln;
  return __half(format == __NV_E5M2 ? float(emulator::bits_as<float8_e5m2>(bits))
                                    : float(emulator::bits_as<float8_e4m3fn>(bits)));
}

#define OPKILN_FP8(name, format)                                                                                      \
  struct __nv_fp8_##name {                                                                                            \
    __nv_fp8_storage_t __x;                                                                                           \
    __nv_fp8_##name() = default;                                                                                      \
    template <class Number, class = std::enable_if_t<std::is_convertible_v<Number, double>>>                          \
    explicit __nv_fp8_##name(Number x) : __x(__nv_cvt_double_to_fp8(x, __NV_SATFINITE, format)) {}                    \
    explicit operator __half() const { return __nv_cvt_fp8_to_halfraw(__x, format); }                                 \
    explicit operator float() const { return __half(__nv_cvt_fp8_to_halfraw(__x, format)); }                          \
    explicit operator double() const { return float(*this); }                                                         \
    explicit operator __nv_bfloat16() const { return float(*this); }                                                  \
  };                                                                                                                  \
  struct alignas(2) __nv_fp8x2_##name {                                                                               \
    __nv_fp8x2_storage_t __x;                                                                                         \
    __nv_fp8x2_##name() = default;                                                                                    \
    explicit __nv_fp8x2_##name(float2 a) : __x(__nv_cvt_float2_to_fp8x2(a, __NV_SATFINITE, format)) {}                \
    explicit operator float2() const {                                                                                \
      return {__half(__nv_cvt_fp8_to_halfraw(__x & 255, format)), __half(__nv_cvt_fp8_to_halfraw(__x >> 8, format))}; \
    }                                                                                                                 \
  };                                                                                                                  \
  struct alignas(4) __nv_fp8x4_##name {                                                                               \
    __nv_fp8x4_storage_t __x;                                                                                         \
    __nv_fp8x4_##name() = default;                                                                                    \
    explicit __nv_fp8x4_##name(float4 a)                                                                              \
        : __x(unsigned(__nv_fp8x2_##name(float2{a.z, a.w}).__x) << 16 | __nv_fp8x2_##name(float2{a.x, a.y}).__x) {}   \
    explicit operator float4() const {                                                                                \
      const float2 low(opkiln::emulator::bits_as<__nv_fp8x2_##name>(__x));                                            \
      const float2 high(opkiln::emulator::bits_as<__nv_fp8x2_##name>(__x >> 16));                                     \
      return {low.x, low.y, high.x, high.y};                                                                          \
    }                                                                                                                 \
  };
OPKILN_FP8(e4m3, __NV_E4M3)
OPKILN_FP8(e5m2, __NV_E5M2)
#undef OPKILN_FP8
