// CUDA's atomic functions. Blocks run on several cores, so these are atomic on the CPU too.
#pragma once

#include "warp.h"

namespace opkiln::emulator {

// One that changes nothing may be part of a wait for another thread.
template <class T, class Change>
T change_atomically(T* address, Change change) {
  using Word = std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  Word* const place = reinterpret_cast<Word*>(address);
  Word before = __atomic_load_n(place, __ATOMIC_RELAXED), after;
  do after = bits_as<Word>(T(change(bits_as<T>(before))));
  while (!__atomic_compare_exchange_n(place, &before, after, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
  if (after == before) yield();
  return bits_as<T>(before);
}

}  // namespace opkiln::emulator

#define OPKILN_ATOMIC_IN(scope, T, name, result)                                                   \
  inline T atomic##name##scope(T* address, T value) {                                              \
    return opkiln::emulator::change_atomically(address, [=](T old) { return (void)old, result; }); \
  }
#define OPKILN_ATOMIC(...)              \
  OPKILN_ATOMIC_IN(, __VA_ARGS__)       \
  OPKILN_ATOMIC_IN(_block, __VA_ARGS__) \
  OPKILN_ATOMIC_IN(_system, __VA_ARGS__)
#define OPKILN_COMPARE_IN(scope, T)                                                                            \
  inline T atomicCAS##scope(T* address, T expected, T value) {                                                 \
    return opkiln::emulator::change_atomically(address, [=](T old) { return old == expected ? value : old; }); \
  }
#define OPKILN_COMPARE(T)      \
  OPKILN_COMPARE_IN(, T)       \
  OPKILN_COMPARE_IN(_block, T) \
  OPKILN_COMPARE_IN(_system, T)
#define OPKILN_ORDERING(T)                         \
  OPKILN_ATOMIC(T, Min, old < value ? old : value) \
  OPKILN_ATOMIC(T, Max, old > value ? old : value)
#define OPKILN_BITWISE(T)           \
  OPKILN_ATOMIC(T, And, old& value) \
  OPKILN_ATOMIC(T, Or, old | value) \
  OPKILN_ATOMIC(T, Xor, old ^ value)
#define OPKILN_INTEGER(T)                                                              \
  OPKILN_ATOMIC(T, Add, std::make_unsigned_t<T>(old) + std::make_unsigned_t<T>(value)) \
  OPKILN_ATOMIC(T, Exch, value)                                                        \
  OPKILN_ORDERING(T)                                                                   \
  OPKILN_BITWISE(T)                                                                    \
  OPKILN_COMPARE(T)

// Exactly the types that CUDA has, so that what it refuses does not compile here either.
OPKILN_INTEGER(int)
OPKILN_INTEGER(unsigned)
OPKILN_INTEGER(unsigned long long)
OPKILN_ORDERING(long long)
OPKILN_BITWISE(long long)
OPKILN_COMPARE(unsigned short)
OPKILN_ATOMIC(int, Sub, unsigned(old) - unsigned(value))
OPKILN_ATOMIC(unsigned, Sub, old - value)
OPKILN_ATOMIC(unsigned, Inc, old >= value ? 0 : old + 1)
OPKILN_ATOMIC(unsigned, Dec, old == 0 || old > value ? value : old - 1)
OPKILN_ATOMIC(float, Add, old + value)
OPKILN_ATOMIC(float, Exch, value)
OPKILN_ATOMIC(double, Add, old + value)
