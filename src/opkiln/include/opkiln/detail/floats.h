// The floats of 16 and of 8 bits. They store their bits and compute as float.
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

// A format without infinity has one NaN, and gives its greatest number for any greater one.
template <uint32_t exponent, uint32_t fraction, bool has_infinity>
struct Ieee {
  static constexpr uint32_t width = exponent + fraction, dropped = 23 - fraction, ones = (1u << width) - 1;
  static constexpr uint32_t rebias = (128 - (1u << (exponent - 1))) << 23, least_normal = rebias + (1 << 23);
  static constexpr uint32_t greatest = has_infinity ? ones >> fraction << fraction : ones - 1;
  static constexpr uint32_t nan = has_infinity ? greatest | 1u << (fraction - 1) : ones;

  OPKILN_ANYWHERE static uint32_t narrow(uint32_t bits) {
    const uint32_t size = bits & ~sign, high = bits >> 31 << width;
    if (size >= (greatest << dropped) + rebias) return high | (size > infinity ? nan : greatest);
    if (size >= least_normal) return high | rounded_shift(size - rebias, dropped);
    const uint32_t lost = dropped + (least_normal >> 23) - (size >> 23);
    return high | (lost > 24 ? 0 : rounded_shift((size & 0x7fffff) | 0x800000, lost));
  }
  OPKILN_ANYWHERE static uint32_t widen(uint32_t bits) {
    const uint32_t size = bits & ones, high = bits >> width << 31;
    const float least = same_bits<float>(least_normal - (fraction << 23));
    if (size >> fraction == 0) return high | same_bits<uint32_t>(static_cast<float>(size) * least);
    return high | (size >= greatest + !has_infinity ? infinity | size << dropped : (size << dropped) + rebias);
  }
};

template <class Bits, class Format>
struct Float {
  Bits bits;

  Float() = default;
  OPKILN_ANYWHERE Float(float value) : bits(static_cast<Bits>(Format::narrow(same_bits<uint32_t>(value)))) {}
  OPKILN_ANYWHERE operator float() const { return same_bits<float>(Format::widen(bits)); }
  OPKILN_ANYWHERE Float& operator+=(float other) { return *this = *this + other; }
  OPKILN_ANYWHERE Float& operator-=(float other) { return *this = *this - other; }
  OPKILN_ANYWHERE Float& operator*=(float other) { return *this = *this * other; }
  OPKILN_ANYWHERE Float& operator/=(float other) { return *this = *this / other; }
};

}  // namespace floats

using half = floats::Float<uint16_t, floats::Ieee<5, 10, true>>;
using bfloat16 = floats::Float<uint16_t, floats::Brain>;
using float8_e4m3fn = floats::Float<uint8_t, floats::Ieee<4, 3, false>>;
using float8_e5m2 = floats::Float<uint8_t, floats::Ieee<5, 2, true>>;

}  // namespace opkiln
