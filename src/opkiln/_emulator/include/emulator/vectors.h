// CUDA's vector types, with its alignments.
#pragma once

#include "core.h"

#define OPKILN_VECTORS_BUT_3(name, T)                                           \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  constexpr name##1 make_##name##1(T x) { return {x}; }                         \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define OPKILN_VECTORS(name, T)  \
  struct name##3 { T x, y, z; }; \
  OPKILN_VECTORS_BUT_3(name, T)

OPKILN_VECTORS(char, signed char)
OPKILN_VECTORS(uchar, unsigned char)
OPKILN_VECTORS(short, short)
OPKILN_VECTORS(ushort, unsigned short)
OPKILN_VECTORS(int, int)
OPKILN_VECTORS_BUT_3(uint, unsigned)
OPKILN_VECTORS(long, long)
OPKILN_VECTORS(ulong, unsigned long)
OPKILN_VECTORS(longlong, long long)
OPKILN_VECTORS(ulonglong, unsigned long long)
OPKILN_VECTORS(float, float)
OPKILN_VECTORS(double, double)
#undef OPKILN_VECTORS
#undef OPKILN_VECTORS_BUT_3
