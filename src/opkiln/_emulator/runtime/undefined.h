// Ends a launch at an operation that a CPU would do otherwise than a GPU, or die of.
//
// The compiler's instrumentation for UBSan calls these first. Each gets a structure that starts with file and line.
#pragma once

#include "block.h"

#pragma GCC visibility push(hidden)
extern "C" {
using opkiln::emulator::Site;

static void refuse(void* place, const char* what) {
  if (opkiln::emulator::block) opkiln::emulator::fault(*static_cast<const Site*>(place), what);
}

void __ubsan_handle_float_cast_overflow(void* place, void*) {
  refuse(place,
         "a float is converted to an integer that cannot hold it, which cannot be emulated in this form. "
         "Write (int)x, static_cast<int>(x) or __float2int_rz(x)");
}

void __ubsan_handle_shift_out_of_bounds(void* place, void*, void*) {
  refuse(place, "a shift by a type's width or more cannot be emulated. Shift a wider type, as in (1ull << n) - 1");
}

void __ubsan_handle_divrem_overflow(void* place, void*, void*) { refuse(place, "an integer is divided by zero"); }
void __ubsan_handle_out_of_bounds(void* place, void*) { refuse(place, "an index is out of its array's bounds"); }

void __ubsan_handle_type_mismatch_v1(void* place, void* address) {
  struct Access {
    Site site;
    void* type;
    uint8_t log_alignment, kind;
  } const& access = *static_cast<Access*>(place);
  constexpr int load = 0, store = 1, member = 3;
  // The frameworks align their CPU arrays to 16 bytes, which is also the most that a GPU asks for.
  if (reinterpret_cast<uintptr_t>(address) % (1 << (access.log_alignment < 4 ? access.log_alignment : 4)))
    refuse(place, "misaligned address");
  if (!address && (access.kind == load || access.kind == store || access.kind == member))
    refuse(place, "a null pointer is followed");
}
}
#pragma GCC visibility pop
