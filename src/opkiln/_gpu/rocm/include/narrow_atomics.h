// atomicAdd for floats of 16 bits, and for pairs of them.
#pragma once

#ifdef __HIP__
template <class T>
__device__ T opkiln_atomic_add(T* address, T value) {
  const size_t offset = reinterpret_cast<size_t>(address) % 4;
  unsigned* const word = reinterpret_cast<unsigned*>(reinterpret_cast<char*>(address) - offset);
  for (unsigned found = *word;;) {
    const unsigned before = found;
    unsigned after = before;
    T old;
    __builtin_memcpy(static_cast<void*>(&old), reinterpret_cast<const char*>(&before) + offset, sizeof old);
    const T sum = old + value;
    __builtin_memcpy(reinterpret_cast<char*>(&after) + offset, static_cast<const void*>(&sum), sizeof sum);
    if ((found = atomicCAS(word, before, after)) == before) return old;
  }
}

// A template, so that it gives way where a later ROCm has its own.
#define OPKILN_ATOMIC_ADD(T)                    \
  template <class = void>                       \
  __device__ T atomicAdd(T* address, T value) { \
    return opkiln_atomic_add(address, value);   \
  }
#else
#define OPKILN_ATOMIC_ADD(T)
#endif
