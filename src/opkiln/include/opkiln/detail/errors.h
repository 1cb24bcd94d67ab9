// Messages in fixed buffers, since <string> alone takes longer to compile than a small operator.
#pragma once

#include <stdarg.h>

#include <exception>
#include <type_traits>

#include "abi.h"

// Each library has its own copy of all that is in `detail`.
#define OPKILN_DETAIL detail __attribute__((visibility("hidden")))

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define OPKILN_DETAIL_TRAP __builtin_trap
#else
#define OPKILN_DETAIL_TRAP __trap
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define OPKILN_ANYWHERE __host__ __device__
#define OPKILN_DETAIL_DEVICE on_gpu
#else
#define OPKILN_ANYWHERE
#define OPKILN_DETAIL_DEVICE on_cpu
#endif

// The entries are in every library, and optimising them would double a small build to save a tenth of a microsecond
// a call. What runs for each item of a list is optimised a little.
#if defined(__clang__) || defined(__CUDACC__) || !defined(__OPTIMIZE__) || defined(OPKILN_DEBUG)
#define OPKILN_PLUMBING __attribute__((noinline)) inline
#define OPKILN_PER_ITEM OPKILN_PLUMBING
#else
#define OPKILN_PLUMBING __attribute__((noinline, optimize("O0"))) inline
#define OPKILN_PER_ITEM __attribute__((noinline, optimize("O1"))) inline
#endif

// Emulated device code is host code, which may throw.
#if (defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)) && !defined(OPKILN_EMULATED)
#define OPKILN_DETAIL_ON_GPU
#define OPKILN_DETAIL_HOST_APART
#else
#define OPKILN_DETAIL_HOST_APART __attribute__((pure, noinline))
#endif

namespace opkiln {
namespace OPKILN_DETAIL {

struct Error : std::exception {
  char text[OPKILN_ERROR_LENGTH];
  const char* what() const noexcept override { return text; }
};

[[noreturn]] __attribute__((format(printf, 1, 2))) OPKILN_PLUMBING void fail(const char* format, ...) {
  Error error;
  va_list arguments;
  va_start(arguments, format);
  __builtin_vsnprintf(error.text, sizeof error.text, format, arguments);
  va_end(arguments);
  throw error;
}

// Only inside a catch block. The text lives as long as the exception.
OPKILN_PLUMBING const char* what_was_thrown() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (const char* text) {
    return text;
  } catch (...) {
    return "it threw a C++ exception that is no std::exception";
  }
}

template <class Piece>
void append(char (&text)[OPKILN_ERROR_LENGTH / 2], const Piece& piece) {
  const size_t used = __builtin_strlen(text), left = sizeof text - used;
  if constexpr (std::is_convertible_v<Piece, const char*>) {
    __builtin_snprintf(text + used, left, "%s", static_cast<const char*>(piece));
  } else if constexpr (std::is_same_v<Piece, char>) {
    __builtin_snprintf(text + used, left, "%c", piece);
  } else if constexpr (std::is_unsigned_v<Piece>) {
    __builtin_snprintf(text + used, left, "%llu", static_cast<unsigned long long>(piece));
  } else if constexpr (std::is_integral_v<Piece> || std::is_enum_v<Piece>) {
    __builtin_snprintf(text + used, left, "%lld", static_cast<long long>(piece));
  } else if constexpr (std::is_convertible_v<Piece, double>) {
    __builtin_snprintf(text + used, left, "%g", static_cast<double>(piece));
  } else {
    __builtin_snprintf(text + used, left, "%s", piece.c_str());
  }
}

template <class... Pieces>
[[noreturn]] __attribute__((cold, noinline)) void fail_check(const char* condition, const char* file, int line,
                                                             Pieces... pieces) {
  char text[OPKILN_ERROR_LENGTH / 2] = "";
  (append(text, pieces), ...);
  fail("%s (expected %s, at %s:%d)", *text ? text : "a check failed", condition, file, line);
}

}  // namespace OPKILN_DETAIL
}  // namespace opkiln
