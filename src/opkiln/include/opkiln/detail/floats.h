// opkiln::half and opkiln::bfloat16. They store 16 bits and compute as float.
#pragma once

#include "errors.h"

namespace opkiln {
namespace floats {

template <class To, class From>
OPKILN_ANYWHERE inline To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// To nearest, and ties to even.
OPKILN_ANYWHERE inline uint32_t rounded_shift(uint32_t bits, uint32_t by) {
  return (bits + (1u << (by - 1)) - 1 + ((bits >> by) & 1)) >> by;
}

constexpr uint32_t infinity = 0x7f800000, sign = 0x80000000;

struct Brain {
  OPKILN_ANYWHERE static uint32_t narrow(uint32_t bits) {
    return (bits & ~sign) > infinity ? 0x7fc0 : rounded_shift(bits, 16);
  }
  OPKILN_ANYWHERE static uint32_t widen(uint32_t bits) { return bits << 16; }
};

struct Ieee {
  static constexpr uint32_t rebias = (127 - 15) << 23, least_normal = rebias + (1 << 23), overflows = 0x477ff000;

  OPKILN_ANYWHERE static uint32_t narrow(uint32_t bits) {
    const uint32_t size = bits & ~sign, high = (bits & sign) >> 16;
    if (size >= overflows) return high | (size > infinity ? 0x7e00 : 0x7c00);
    if (size >= least_normal) return high | rounded_shift(size - rebias, 13);
    const uint32_t lost = 126 - (size >> 23);
    return high | (lost > 24 ? 0 : rounded_shift((size & 0x7fffff) | 0x800000, lost));
  }
  OPKILN_ANYWHERE static uint32_t widen(uint32_t bits) {
    const uint32_t size = bits & 0x7fff, high = (bits & 0x8000) << 16;
    if (size < 0x400) return high | same_bits<uint32_t>(static_cast<float>(size) * 0x1p-24f);
    return high | (size >= 0x7c00 ? infinity | size << 13 : (size << 13) + rebias);
  }
};

template <class Format>
struct Float16 {
  uint16_t bits;

  Float16() = default;
  OPKILN_ANYWHERE Float16(float value) : bits(static_cast<uint16_t>(Format::narrow(same_bits<uint32_t>(value)))) {}
  OPKILN_ANYWHERE operator float() const { return same_bits<float>(Format::widen(bits)); }
  OPKILN_ANYWHERE Float16 &operator+=(float other) { return *this = *this + other; }
  OPKILN_ANYWHERE Float16 &operator-=(float other) { return *this = *this - other; }
  OPKILN_ANYWHERE Float16 &operator*=(float other) { return *this = *this * other; }
  OPKILN_ANYWHERE Float16 &operator/=(float other) { return *this = *this / other; }
};

}  // namespace floats

using half = floats::Float16<floats::Ieee>;
using bfloat16 = floats::Float16<floats::Brain>;

}  // namespace opkiln
